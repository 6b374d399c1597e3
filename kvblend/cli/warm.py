"""`kvblend warm`."""

import os
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from kvblend.cli.common import (
    ApiKeyOption,
    CacheSaltOption,
    EngineArgumentsOption,
    ServedModelOption,
    ServerUrlOption,
    SettingsOption,
    TimeoutOption,
    create_progress_bar,
    exit_on_error,
    parse_key_values,
)
from kvblend.clients.defaults import DEFAULT_TIMEOUT_SECONDS, DEFAULT_URL
from kvblend.errors import ConfigError, KVBlendError
from kvblend.utils import escape_control_characters
from kvblend.warm.line_ends import LineEnds

if TYPE_CHECKING:
    from rich.progress import Progress

    from kvblend.clients.offline import Driver
    from kvblend.warm.corpus import Corpus
    from kvblend.warm.warmer import Warmer, WarmSummary


def warm_corpus(
    sources: Annotated[
        list[Path],
        Argument(help="Directories, text files, JSON or JSONL files, or - for standard input."),
    ],
    field: Annotated[str, Option(help="The key of the text in JSON; may be a.b.")] = "text",
    id_field: Annotated[
        str | None, Option(help="The key of each row's id; by default, id or _id.")
    ] = None,
    name: Annotated[
        str | None, Option(help="The source's name in document names; by default, its path.")
    ] = None,
    cache_salt: CacheSaltOption = None,
    url: ServerUrlOption = DEFAULT_URL,
    api_key: ApiKeyOption = None,
    model: ServedModelOption = None,
    offline: Annotated[
        bool, Option("--offline", help="Use no server: load --model, and fill a shared store.")
    ] = False,
    raw_settings: SettingsOption = None,
    engine_arguments: EngineArgumentsOption = None,
    line_ends: Annotated[LineEnds, Option(help="Which forms of a CRLF file to store.")] = "both",
    excerpts: Annotated[
        bool | None,
        Option(
            help="Also store chunks that let parts of a document match, at 2.9 times its size. "
            "By default, for text files and long records."
        ),
    ] = None,
    batch_size: Annotated[
        int, Option(min=1, max=1024, help="The number of concurrent requests.")
    ] = 16,
    restart: Annotated[
        bool, Option("--restart", help="Discard the progress of an interrupted run.")
    ] = False,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
    as_json: Annotated[bool, Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Store a corpus, or bring its stored documents up to date."""
    import msgspec

    from kvblend.clients.server import Client
    from kvblend.warm.checkpoint import Checkpoint
    from kvblend.warm.corpus import Corpus
    from kvblend.warm.sources import STDIN, SkippedDocument, Source
    from kvblend.warm.targets import OfflineTarget, ServerTarget, Target
    from kvblend.warm.warmer import Warmer

    with exit_on_error(), ExitStack() as stack:
        if not any(source == STDIN or os.access(source, os.F_OK) for source in sources):
            raise ConfigError(f"{sources[0]}: no such file or directory")
        if name is not None and len(sources) > 1:
            raise ConfigError(f"--name needs exactly one source, got {len(sources)}")
        named_sources = [Source(path, name) for path in sources]
        target: Target
        if offline:
            driver = _start_offline_engine(model, raw_settings, engine_arguments)
            target = OfflineTarget(stack.enter_context(closing(driver)), cache_salt)
            target_key = [model, raw_settings, engine_arguments]
        elif raw_settings or engine_arguments:
            raise ConfigError("--set and --engine need --offline; they cannot configure a server")
        else:
            target = ServerTarget(Client(url, api_key, timeout), model, cache_salt, batch_size)
            target_key = [url, target.model]
        # This key names the progress file. If it changes, interrupted runs no longer resume.
        absolute_sources = [source.absolute() for source in sources]
        run_key = [target_key, cache_salt, absolute_sources, line_ends]
        checkpoint = Checkpoint(ascii(run_key if excerpts is None else [*run_key, excerpts]))
        if restart:
            checkpoint.discard()
        corpus, progress_bar = Corpus(named_sources, field, id_field), create_progress_bar()

        def print_error(skipped: SkippedDocument) -> None:
            message = f"{skipped.location}: {skipped.error_message}"
            progress_bar.console.out(escape_control_characters(message), highlight=False)

        warmer = Warmer(target, checkpoint, print_error, line_ends, batch_size, excerpts)
        summary = warmer.summary
        try:
            _store_with_progress(warmer, corpus, progress_bar)
        finally:
            typer.echo(msgspec.json.encode(summary) if as_json else str(summary))
            if notice := _describe_other_files(warmer.other_file_locations):
                typer.echo(escape_control_characters(notice), err=True)
        _check_summary(summary)


def _describe_other_files(locations: list[str]) -> str | None:
    from kvblend.warm.sources import JSON_SUFFIXES, TEXT_SUFFIXES

    if not locations:
        return None
    counts = Counter(Path(location).suffix.lower() or "no suffix" for location in locations)
    kinds = ", ".join(f"{suffix}: {count:,}" for suffix, count in counts.most_common(10))
    return (
        f"skipped other file types ({kinds}), such as {locations[0]}; in a directory, only "
        f"{', '.join(TEXT_SUFFIXES)} files and the rows with --field of {', '.join(JSON_SUFFIXES)} "
        "files are read; pass other text files and links to directories as arguments"
    )


def _check_summary(summary: WarmSummary) -> None:
    """Fail unless the store now has the whole corpus, and no document that has left it."""
    error_messages = []
    if not (summary.documents or summary.resumed):
        error_messages.append("no document was stored")
    if summary.kept:
        error_messages.append(
            f"{summary.kept:,} earlier documents were kept, because their file or directory was "
            "empty or had an error; to remove them, run `kvblend store delete --file PATH`"
        )
    if summary.evicted:
        error_messages.append(
            f"{summary.evicted:,} of {summary.documents + summary.resumed:,} documents were "
            f"evicted or expired before the run ended; it stored {summary.bytes / 2**20:,.1f} MiB, "
            "so increase disk_gib, Redis's maxmemory or, without a shared tier, host_gib; "
            "--no-excerpts reduces the size of text files by 60%"
        )
    if error_messages:
        raise KVBlendError("\n".join(error_messages))
    if summary.faults:
        raise typer.Exit(1)


def _start_offline_engine(
    model: str | None, raw_settings: list[str] | None, engine_arguments: list[str] | None
) -> Driver:
    from kvblend.clients.offline import start_vllm
    from kvblend.config import Settings, parse_config

    settings = parse_config(Settings, {"learn": False, **parse_key_values(raw_settings)})
    if not (model and settings.has_shared_tier):
        raise ConfigError(
            "--offline needs --model and a shared tier: "
            "--set disk_path=DIR, redis_url=URL, store_url=URL or s3_url=URL"
        )
    return start_vllm(model, settings, parse_key_values(engine_arguments))


def _store_with_progress(warmer: Warmer, corpus: Corpus, progress_bar: Progress) -> None:
    with progress_bar:
        task_id = progress_bar.add_task("storing", total=corpus.num_total_bytes)

        def update_progress() -> None:
            description = f"{warmer.summary.documents + warmer.summary.resumed:,} stored"
            progress_bar.update(task_id, completed=corpus.num_read_bytes, description=description)

        warmer.store_corpus(corpus, update_progress)
