"""`kvblend store`: list, pin and delete the documents in the shared tiers."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from kvblend.cli.command import StrictCommand
from kvblend.cli.common import (
    NO_TIER_MESSAGE,
    DiskPathOption,
    RedisUrlOption,
    S3UrlOption,
    StoreUrlOption,
    check_disk_store_exists,
    exit_on_error,
)
from kvblend.errors import ConfigError, KVBlendError
from kvblend.utils import escape_control_characters

if TYPE_CHECKING:
    from kvblend.cli.selection import Matches, Selection
    from kvblend.store.documents.types import DocumentCounts, DocumentEntry
    from kvblend.store.entries import ChunkEntry
    from kvblend.store.tiers.shared import SharedTier

app = typer.Typer(no_args_is_help=True, help="List, pin and delete stored documents.")

NameOption = Annotated[
    list[str] | None,
    Option("--name", help="A document's name, a row's id, or NAME/ for a corpus. Repeatable."),
]
FileOption = Annotated[
    list[Path] | None,
    Option("--file", readable=False, help="A file or directory that `warm` stored. Repeatable."),
]
DocumentOption = Annotated[
    list[str] | None, Option("--document", help="A document id, or its start. Repeatable.")
]
TenantOption = Annotated[str | None, Option(help="A tenant, by its cache_salt or its id.")]
CacheSaltOption = Annotated[str | None, Option(help="A tenant, by its cache_salt.")]
TenantIdOption = Annotated[str | None, Option(help="A tenant, by the id that `list` shows.")]
ModelIdOption = Annotated[str | None, Option(help="A model id, as `list` shows it.")]
SelectAllOption = Annotated[bool, Option("--all", help="Select every document.")]
JsonLinesOption = Annotated[bool, Option("--json", help="Print a JSON object on each line.")]


@dataclass
class _ChunkTotals:
    """Field names are keys of the `--json` output."""

    chunks: int = 0
    tokens: int = 0  # of TP rank 0, since every rank stores the same tokens
    bytes: int = 0
    pinned: int = 0

    @classmethod
    def from_document(cls, entry: DocumentEntry) -> _ChunkTotals:
        return cls(entry.chunks, entry.tokens, entry.bytes, entry.chunks if entry.pinned else 0)

    def add_entry(self, entry: ChunkEntry) -> None:
        self.chunks += 1
        self.tokens += 0 if entry.shard else len(entry.token_bytes) // 4
        self.bytes += entry.nbytes
        self.pinned += entry.pinned

    def __str__(self) -> str:
        size = f"{self.bytes / 2**20:,.1f} MiB"
        return f"{self.chunks:,} chunks, {self.tokens:,} tokens, {size}, {self.pinned:,} pinned"


class _TierGroup:
    """The tiers that a command names. A tier that fails does not stop the others."""

    def __init__(self, tiers: list[SharedTier]) -> None:
        self._tiers = tiers
        self.errors_by_tier: dict[str, str] = {}

    def run_on_each[Result](self, action: Callable[[SharedTier], Result]) -> dict[str, Result]:
        """The result by tier name, for the tiers on which `action` succeeds."""
        results = {}
        for tier in self._tiers:
            try:
                results[tier.name] = action(tier)
            except KVBlendError as error:
                self.errors_by_tier[tier.name] = f"{tier.name}: {error}"
        return results

    def find_matches(self, selection: Selection) -> tuple[Matches, dict[str, list[DocumentEntry]]]:
        """Also returns the matching entries of each tier."""
        scopes = selection.list_scopes()
        entries_by_tier = self.run_on_each(
            lambda tier: [entry for scope in scopes for entry in tier.documents.select(scope)]
        )
        matches = selection.match_entries(
            [entry for entries in entries_by_tier.values() for entry in entries]
        )
        matched_entries = set(matches.entries)
        return matches, {
            name: [entry for entry in entries if entry in matched_entries]
            for name, entries in entries_by_tier.items()
        }


@app.command("list", cls=StrictCommand)
@exit_on_error()
def list_documents(
    disk_path: DiskPathOption = None,
    redis_url: RedisUrlOption = None,
    store_url: StoreUrlOption = None,
    s3_url: S3UrlOption = None,
    names: NameOption = None,
    paths: FileOption = None,
    document_ids: DocumentOption = None,
    tenant: TenantOption = None,
    cache_salt: CacheSaltOption = None,
    tenant_id: TenantIdOption = None,
    model: ModelIdOption = None,
    as_json: JsonLinesOption = False,
) -> None:
    """Show each stored document, grouped by model and tenant."""
    from kvblend.cli.selection import Selection

    selection = Selection(
        names or (), paths or (), document_ids or (), tenant, cache_salt, tenant_id, model
    )
    with _open_tiers(disk_path, redis_url, store_url, s3_url, is_read_only=True) as tiers:
        matches, entries_by_tier = tiers.find_matches(selection)
        for tier_name, entries in entries_by_tier.items():
            entries.sort(key=lambda e: (e.model, e.tenant, e.name or "", e.document))
            (_print_json_rows if as_json else _print_text_rows)(tier_name, entries)
    _check_all_matched(matches)


@app.command("stats", cls=StrictCommand)
@exit_on_error()
def show_stats(
    disk_path: DiskPathOption = None,
    redis_url: RedisUrlOption = None,
    store_url: StoreUrlOption = None,
    s3_url: S3UrlOption = None,
    as_json: JsonLinesOption = False,
) -> None:
    """Show the number of chunks, tokens and bytes in each tier."""
    from kvblend.store.entries import ChunkFilter

    def print_totals(tier: SharedTier) -> None:
        totals = _ChunkTotals()
        for entry in tier.select(ChunkFilter()):
            totals.add_entry(entry)
        fields = {"tier": tier.name, **asdict(totals)}
        typer.echo(json.dumps(fields) if as_json else f"{tier.name}: {totals}")

    with _open_tiers(disk_path, redis_url, store_url, s3_url, is_read_only=True) as tiers:
        tiers.run_on_each(print_totals)


@app.command("pin", cls=StrictCommand)
@exit_on_error()
def pin_documents(
    disk_path: DiskPathOption = None,
    redis_url: RedisUrlOption = None,
    store_url: StoreUrlOption = None,
    s3_url: S3UrlOption = None,
    names: NameOption = None,
    paths: FileOption = None,
    document_ids: DocumentOption = None,
    tenant: TenantOption = None,
    cache_salt: CacheSaltOption = None,
    tenant_id: TenantIdOption = None,
    model: ModelIdOption = None,
    select_all: SelectAllOption = False,
    undo: Annotated[bool, Option("--undo", help="Unpin the documents.")] = False,
) -> None:
    """Exempt the selected documents from eviction and expiry."""
    from kvblend.cli.selection import Selection

    selection = Selection(
        names or (), paths or (), document_ids or (), tenant, cache_salt, tenant_id, model
    )
    _check_explicit_selection(selection, select_all)
    with _open_tiers(disk_path, redis_url, store_url, s3_url) as tiers:
        matches, entries_by_tier = tiers.find_matches(selection)
        _check_unambiguous(matches)
        if matches.entries or select_all:
            counts = tiers.run_on_each(lambda tier: tier.documents.pin(matches.selectors, not undo))
            _print_counts("unpinned" if undo else "pinned", counts)
    _check_all_matched(matches)
    if not undo:
        _check_complete(entries_by_tier)


@app.command("delete", cls=StrictCommand)
@exit_on_error()
def delete_documents(
    disk_path: DiskPathOption = None,
    redis_url: RedisUrlOption = None,
    store_url: StoreUrlOption = None,
    s3_url: S3UrlOption = None,
    names: NameOption = None,
    paths: FileOption = None,
    document_ids: DocumentOption = None,
    tenant: TenantOption = None,
    cache_salt: CacheSaltOption = None,
    tenant_id: TenantIdOption = None,
    model: ModelIdOption = None,
    select_all: SelectAllOption = False,
) -> None:
    """Delete the selected documents, pinned or not. Engines invalidate their copies within 5 s."""
    from kvblend.cli.selection import Selection

    selection = Selection(
        names or (), paths or (), document_ids or (), tenant, cache_salt, tenant_id, model
    )
    _check_explicit_selection(selection, select_all)
    with _open_tiers(disk_path, redis_url, store_url, s3_url) as tiers:
        matches, _ = tiers.find_matches(selection)
        _check_unambiguous(matches)
        # Even without a match, the deletion log reaches what engines have only in memory.
        if matches.selectors:
            counts = tiers.run_on_each(lambda tier: tier.documents.delete(matches.selectors))
            _print_counts("deleted", counts)
    _check_all_matched(matches)


@contextmanager
def _open_tiers(
    disk_path: str | None,
    redis_url: str | None,
    store_url: str | None,
    s3_url: str | None,
    *,
    is_read_only: bool = False,
) -> Iterator[_TierGroup]:
    """On exit, raises the errors of the tiers that failed."""
    from kvblend.config import Settings
    from kvblend.store.tiers.factory import open_tiers

    settings = Settings(
        disk_path=disk_path,
        redis_url=redis_url,
        store_url=store_url,
        s3_url=s3_url,
        read_only=is_read_only,
    )
    if not settings.has_shared_tier:
        raise ConfigError(NO_TIER_MESSAGE)
    if disk_path:
        check_disk_store_exists(disk_path)
    with ExitStack() as stack:
        tiers = _TierGroup([stack.enter_context(closing(tier)) for tier in open_tiers(settings)])
        yield tiers
    if tiers.errors_by_tier:
        raise KVBlendError("\n".join(tiers.errors_by_tier.values()))


def _check_explicit_selection(selection: Selection, select_all: bool) -> None:
    """A command that modifies documents needs exactly one of a selector and `--all`."""
    if select_all != selection.is_empty:
        raise ConfigError(
            "pass either a selector (--name, --file, --document, --tenant, --model) or --all"
        )


def _check_unambiguous(matches: Matches) -> None:
    if matches.ambiguities:
        raise ConfigError("\n".join(matches.ambiguities))


def _check_all_matched(matches: Matches) -> None:
    if labels := matches.unmatched_labels:
        raise KVBlendError("\n".join(f"no document matches {label}" for label in labels))


def _check_complete(entries_by_tier: dict[str, list[DocumentEntry]]) -> None:
    """A pin does not restore chunks that were evicted before it."""
    error_messages = [
        f"{tier_name}: {num_incomplete:,} pinned documents have evicted chunks; store them again"
        for tier_name, entries in entries_by_tier.items()
        if (
            num_incomplete := sum(
                entry.missing_chunks + entry.missing_excerpt_chunks > 0 for entry in entries
            )
        )
    ]
    if error_messages:
        raise KVBlendError("\n".join(error_messages))


def _print_counts(verb: str, counts_by_tier: dict[str, DocumentCounts]) -> None:
    for tier_name, counts in counts_by_tier.items():
        typer.echo(f"{tier_name}: {verb} {counts.documents:,} documents, {counts.chunks:,} chunks")


def _print_json_rows(tier_name: str, entries: list[DocumentEntry]) -> None:
    for entry in entries:
        labels = {key: getattr(entry, key) for key in ("model", "tenant", "document", "name")}
        totals = asdict(_ChunkTotals.from_document(entry))
        count_keys = ("missing_chunks", "excerpt_chunks", "missing_excerpt_chunks")
        counts = {key: getattr(entry, key) for key in count_keys}
        typer.echo(json.dumps({"tier": tier_name, **labels, **totals, **counts}))


def _print_text_rows(tier_name: str, entries: list[DocumentEntry]) -> None:
    if not entries:
        typer.echo(f"{tier_name}: no documents")
    for (model, tenant), group in groupby(entries, lambda entry: (entry.model, entry.tenant)):
        typer.echo(f"{tier_name}: model {model}\n  tenant {tenant}")
        for entry in group:
            totals = str(_ChunkTotals.from_document(entry))
            if entry.missing_chunks:
                totals += f", {entry.missing_chunks:,} evicted"
            if num_excerpts := entry.excerpt_chunks + entry.missing_excerpt_chunks:
                totals += f", {entry.excerpt_chunks:,} of {num_excerpts:,} excerpt chunks"
            row = f"    {entry.document}  {totals}  {entry.name or ''}"
            typer.echo(escape_control_characters(row.rstrip()))
