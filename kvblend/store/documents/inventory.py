"""Queries that combine a tier's chunks with its table of records."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import batched, chain, product
from typing import Protocol

from msgspec.structs import astuple

from kvblend.chunk import decode_token_ids
from kvblend.store.documents.overlap import sample_windows
from kvblend.store.documents.table import DocumentTable
from kvblend.store.documents.types import (
    Document,
    DocumentSelector,
)
from kvblend.store.entries import (
    MAX_BATCH_SIZE,
    ChunkEntry,
    Deletion,
)


class ChunkTier(Protocol):
    """The part of `SharedTier` that documents need."""

    def count_chunks(self) -> int: ...
    def list_keys(self) -> list[str]: ...
    def lookup(self, keys: Sequence[str]) -> list[ChunkEntry]: ...
    def refresh_ttl(self, key: str) -> bool: ...
    def pin(self, keys: Sequence[str], pinned: bool) -> None: ...
    def remove(self, keys: Sequence[str]) -> None: ...
    def prepare_deletion(self) -> None: ...
    def publish_deletions(self, deletions: Collection[Deletion]) -> None: ...


class SelectorIndex:
    """Finds the selectors that match a document, in a time independent of their number."""

    def __init__(self, selectors: Iterable[DocumentSelector]) -> None:
        self._selectors = {astuple(selector): selector for selector in selectors}

    def find_matches(self, item: Document | ChunkEntry, name: str | None) -> list[DocumentSelector]:
        values = (item.model, item.tenant, item.document, name)
        candidates = product(*({None, value} for value in values))
        return [self._selectors[each] for each in candidates if each in self._selectors]


class Inventory:
    """A chunk is *unowned* if no record contains it."""

    def __init__(self, tier: ChunkTier, table: DocumentTable) -> None:
        self._tier, self._table = tier, table

    def select_documents(
        self, selectors: Sequence[DocumentSelector], unowned: Sequence[ChunkEntry] | None = None
    ) -> tuple[list[Document], list[Document]]:
        """The matching documents that have a record, and those that consist of unowned chunks."""
        index = SelectorIndex(selectors)
        documents = self._table.list_documents()
        recorded = [each for each in documents if index.find_matches(each, each.name)]
        if all(selector.name is not None for selector in selectors):
            return recorded, []
        if unowned is None:
            unowned = self.list_unowned_chunks()
        groups = group_by_labels(entry for entry in unowned if index.find_matches(entry, None))
        return recorded, list(map(build_unnamed_document, groups.values()))

    def list_unowned_chunks(self) -> list[ChunkEntry]:
        keys = set(self._tier.list_keys())
        return list(self.lookup_chunks(keys - self._table.list_owned_keys()))

    def lookup_chunks(self, keys: Iterable[str]) -> Iterator[ChunkEntry]:
        for key_batch in batched(keys, MAX_BATCH_SIZE, strict=False):
            yield from self._tier.lookup(key_batch)

    def get_owning_documents(self, keys: Collection[str]) -> Collection[Document]:
        record_keys = list(set(chain(*self._table.get_owners(keys).values())))
        return self._table.get_documents(record_keys).values()

    def get_pinned_keys(self, keys: Collection[str]) -> set[str]:
        """Those of `keys` that a pinned document contains."""
        documents = self.get_owning_documents(keys)
        return get_chunk_keys(each for each in documents if each.pinned).intersection(keys)

    def update_pins(self, keys: Collection[str]) -> None:
        pinned_keys = self.get_pinned_keys(keys)
        self._tier.pin(list(pinned_keys), True)
        self._tier.pin(list(set(keys) - pinned_keys), False)


def get_chunk_keys(documents: Iterable[Document]) -> set[str]:
    return {key for document in documents for key in document.owned_keys}


def group_by_labels(entries: Iterable[ChunkEntry]) -> dict[tuple[str, ...], list[ChunkEntry]]:
    groups: dict[tuple[str, ...], list[ChunkEntry]] = defaultdict(list)
    for entry in entries:
        groups[entry.model, entry.tenant, entry.document].append(entry)
    return groups


def build_unnamed_document(entries: Sequence[ChunkEntry]) -> Document:
    first = entries[0]
    texts = [decode_token_ids(text) for text in {entry.token_bytes for entry in entries}]
    return Document(
        *(first.model, first.tenant, first.document),
        name=None,
        chunk_keys=tuple(entry.key for entry in entries),
        windows=sample_windows(first.tenant, texts),
        tokens=sum(map(len, texts)),
        stored=max(entry.stored for entry in entries),
        pinned=any(entry.pinned for entry in entries),
    )
