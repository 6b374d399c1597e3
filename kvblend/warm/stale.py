"""Finding the stored documents that have left the corpus."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kvblend.warm.names import escape_component, parse_name, remove_part_suffix
from kvblend.warm.sources import Source


@dataclass
class RunRecord:
    """What a run found in its sources. A path name is the name of a file or a directory."""

    stored_names: set[str] = field(default_factory=set)  # including the names of parts
    stored_paths: set[str] = field(default_factory=set)  # files with a stored document
    seen_paths: set[str] = field(default_factory=set)
    nonempty_paths: set[str] = field(default_factory=set)
    incomplete_paths: set[str] = field(default_factory=set)  # with a read error or a store error
    failed_names: set[str] = field(default_factory=set)  # documents with a store error

    def add_document(self, path_name: str | None, *, is_empty: bool) -> None:
        if path_name:
            self.seen_paths.add(path_name)
            if not is_empty:
                self.nonempty_paths.add(path_name)

    def add_stored_names(self, path_name: str | None, names: Iterable[str]) -> None:
        self.stored_names.update(names)
        if path_name:
            self.stored_paths.add(path_name)


@dataclass(frozen=True)
class StaleNames:
    removable: list[str]
    unconfirmed: list[str]  # their file or source was empty, or was not stored completely


def find_stale_names(
    previous_names: Iterable[str], sources: Sequence[Source], text_field: str, record: RunRecord
) -> StaleNames:
    """Those `previous_names` that `sources` have stored in an earlier run, but not in this one."""
    stale = StaleNames([], [])
    documents = set(map(remove_part_suffix, record.stored_names)) - record.failed_names
    unconfirmed_paths = record.incomplete_paths | (record.seen_paths - record.nonempty_paths)
    stored_ancestors = {name for path in record.stored_paths for name in _list_ancestors(path)}
    # The end of a stream may be the failure of the program that writes it.
    sources_by_name = {source.name: source for source in sources if not source.is_stream}
    for name in sorted(set(previous_names) - record.stored_names):
        parsed = parse_name(name)
        if not parsed or (parsed.row_id and parsed.field != escape_component(text_field)):
            continue
        if remove_part_suffix(name) in documents and parsed.path not in record.incomplete_paths:
            stale.removable.append(name)  # a surplus part of a document that became shorter
            continue
        ancestors = _list_ancestors(parsed.path)
        owners = [
            ancestor
            for ancestor in ancestors
            if ancestor in sources_by_name and sources_by_name[ancestor].includes_file(parsed.path)
        ]
        if not owners:
            continue
        if stored_ancestors.isdisjoint(owners) or unconfirmed_paths.intersection(ancestors):
            stale.unconfirmed.append(name)
        else:
            stale.removable.append(name)
    return stale


def _list_ancestors(path_name: str) -> list[str]:
    """`path_name` and the names of the directories that contain it."""
    components = path_name.split("/")
    return ["/".join(components[:length]) for length in range(len(components), 0, -1)]
