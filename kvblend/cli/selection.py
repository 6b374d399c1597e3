"""The selectors of `kvblend store`, and the documents that they match."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kvblend.chunk import get_tenant_id
from kvblend.errors import ConfigError
from kvblend.store.documents.types import DocumentEntry, DocumentSelector
from kvblend.store.entries import KEY_PATTERN
from kvblend.warm.names import (
    escape_component,
    escape_row_id,
    get_path_name,
    is_within,
    parse_name,
    remove_part_suffix,
)

_DOCUMENT_ID_PATTERN = r"[0-9a-f]{8,64}"  # `kvblend explain` shows 8 digits
_MAX_NUM_EXAMPLES = 5


@dataclass
class Matches:
    entries: list[DocumentEntry]  # of all tiers
    selectors: list[DocumentSelector]  # select `entries` in any tier
    unmatched_labels: list[str] = field(default_factory=list)  # flags that matched nothing
    ambiguities: list[str] = field(default_factory=list)  # error messages


@dataclass(frozen=True)
class Selection:
    """A document must match every given flag, and any one value of a repeated flag."""

    names: Sequence[str]
    paths: Sequence[Path]
    document_ids: Sequence[str]
    tenant: str | None  # a `cache_salt` or a tenant id
    cache_salt: str | None
    tenant_id: str | None
    model: str | None

    def __post_init__(self) -> None:
        if [self.tenant, self.cache_salt, self.tenant_id].count(None) < 2:
            raise ConfigError("pass only one of --tenant, --cache-salt and --tenant-id")
        # The messages omit the value, which may be a secret `cache_salt`.
        for flag, value in {"--model": self.model, "--tenant-id": self.tenant_id}.items():
            if value is not None and not re.match(KEY_PATTERN, value):
                raise ConfigError(
                    f"{flag} must be an id of 64 hexadecimal digits, as `kvblend store list` shows"
                )
        if not all(re.fullmatch(_DOCUMENT_ID_PATTERN, value) for value in self.document_ids):
            raise ConfigError(
                "--document must be the first 8 to 64 hexadecimal digits of an id; "
                "for a name or a path, pass --name or --file"
            )

    @property
    def is_empty(self) -> bool:
        return not (self._has_document_flag or self.model) and self._list_tenant_ids() == [None]

    @property
    def _has_document_flag(self) -> bool:
        return bool(self.document_ids or self.names or self.paths)

    def list_scopes(self) -> list[DocumentSelector]:
        """Selectors that cover every document that can match."""
        return [DocumentSelector(self.model, tenant_id) for tenant_id in self._list_tenant_ids()]

    def match_entries(self, entries: list[DocumentEntry]) -> Matches:
        """`entries` are the documents that `list_scopes` selects."""
        matches = Matches(entries, self.list_scopes())
        if self.tenant and len({entry.tenant for entry in entries}) > 1:
            matches.ambiguities.append(
                "--tenant is both one tenant's cache_salt and another's id; "
                "pass --cache-salt or --tenant-id"
            )
        if not (entries or self.is_empty or self._has_document_flag):
            flags = {"--model": self.model, "--tenant": self.tenant, "--tenant-id": self.tenant_id}
            flags["--cache-salt"] = self.cache_salt
            matches.unmatched_labels.append(" with ".join(flag for flag in flags if flags[flag]))
        _apply_flag(matches, "--file", list(map(get_path_name, self.paths)), _match_path)
        _apply_flag(matches, "--name", self.names, _match_name)
        _apply_flag(matches, "--document", self.document_ids, _match_id)
        if self._has_document_flag:
            matches.selectors = self._build_selectors(matches.entries)
        return matches

    def _list_tenant_ids(self) -> list[str | None]:
        """None selects every tenant. A `cache_salt` may look like an id, so both are candidates."""
        if self.tenant and re.match(KEY_PATTERN, self.tenant):
            return [get_tenant_id(self.tenant), self.tenant]
        cache_salt = self.tenant or self.cache_salt
        return [get_tenant_id(cache_salt) if cache_salt else self.tenant_id]

    def _build_selectors(self, entries: list[DocumentEntry]) -> list[DocumentSelector]:
        selectors = []
        for entry in entries:
            if entry.name is None:
                selectors.append(DocumentSelector(self.model, entry.tenant, entry.document))
            else:
                # Under another model id, the name may have a version with another id.
                model = entry.model if self.document_ids else self.model
                selectors.append(DocumentSelector(model, entry.tenant, name=entry.name))
        if not (self.names or self.paths):
            # An engine may have a document that no tier has, such as a learned span.
            selectors += [
                DocumentSelector(scope.model, scope.tenant, document_id)
                for scope in self.list_scopes()
                for document_id in self.document_ids
                if re.match(KEY_PATTERN, document_id)
            ]
        return list(dict.fromkeys(selectors))


# Returns the matching entries, and the candidates of which the value should identify only one.
type _Matcher = Callable[[str, list[DocumentEntry]], tuple[list[DocumentEntry], set[str]]]


def _apply_flag(matches: Matches, flag: str, values: Sequence[str], match_value: _Matcher) -> None:
    """Keep those `matches.entries` that match any of `values`."""
    if not values:
        return
    selected: set[DocumentEntry] = set()
    for value in values:
        entries, candidates = match_value(value, matches.entries)
        selected.update(entries)
        label = f"{flag} {value}"
        if not entries:
            matches.unmatched_labels.append(label + _suggest_names(value, matches.entries))
        elif len(candidates) > 1:
            matches.ambiguities.append(f"{label} is ambiguous: {_format_examples(candidates)}")
        elif len(tenants := {entry.tenant for entry in entries}) > 1:
            matches.ambiguities.append(
                f"{label} matches several tenants; pass --tenant with a cache_salt, or one of "
                f"{_format_examples(tenants)}"
            )
    matches.entries = [entry for entry in matches.entries if entry in selected]


def _match_path(
    path_name: str, entries: list[DocumentEntry]
) -> tuple[list[DocumentEntry], set[str]]:
    def is_match(name: str) -> bool:
        parsed = parse_name(name)
        return parsed is not None and is_within(parsed.path, path_name)

    return _filter_by_name(entries, is_match), set()


def _match_name(value: str, entries: list[DocumentEntry]) -> tuple[list[DocumentEntry], set[str]]:
    """An exact name takes precedence over a prefix, and both over the id of a row."""
    spellings = (value, escape_component(value))
    row_id = escape_row_id(value)

    def is_exact(name: str) -> bool:
        return name == value or remove_part_suffix(name) in spellings

    def is_in_corpus(name: str) -> bool:
        parsed = parse_name(name)
        return parsed is not None and is_within(parsed.path, escape_component(value[:-1]))

    def has_row_id(name: str) -> bool:
        parsed = parse_name(name)
        return parsed is not None and parsed.row_id == row_id

    if exact := _filter_by_name(entries, is_exact):
        return exact, set()
    if value.endswith("/") and value.strip("/"):
        return _filter_by_name(entries, is_in_corpus), set()
    rows = _filter_by_name(entries, has_row_id)
    return rows, {remove_part_suffix(entry.name or "") for entry in rows}


def _match_id(prefix: str, entries: list[DocumentEntry]) -> tuple[list[DocumentEntry], set[str]]:
    """The id of any part selects all parts of a document."""

    def get_key(entry: DocumentEntry) -> tuple[str, str, bool, str]:
        reference = remove_part_suffix(entry.name or entry.document)
        return entry.model, entry.tenant, entry.name is None, reference

    parts = [entry for entry in entries if entry.document.startswith(prefix)]
    keys = set(map(get_key, parts))
    return [entry for entry in entries if get_key(entry) in keys], {part.document for part in parts}


def _filter_by_name(
    entries: list[DocumentEntry], is_match: Callable[[str], bool]
) -> list[DocumentEntry]:
    return [entry for entry in entries if entry.name is not None and is_match(entry.name)]


def _suggest_names(value: str, entries: list[DocumentEntry]) -> str:
    file_name = value.rstrip("/").rpartition("/")[2]
    names = {entry.name for entry in entries if entry.name and file_name in entry.name}
    return f" (similar names: {_format_examples(names)})" if names and file_name else ""


def _format_examples(values: Iterable[str]) -> str:
    examples = sorted(values)
    suffix = ", ..." if len(examples) > _MAX_NUM_EXAMPLES else ""
    return ", ".join(examples[:_MAX_NUM_EXAMPLES]) + suffix
