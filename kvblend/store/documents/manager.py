"""Saving, listing and pinning documents, for any tier that has chunks and a table of records."""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain

from msgspec.structs import replace

from kvblend.chunk import decode_token_ids, get_document_id
from kvblend.store.base import TierFullError
from kvblend.store.documents.deleter import DocumentDeleter
from kvblend.store.documents.inventory import (
    ChunkTier,
    Inventory,
    build_unnamed_document,
    get_chunk_keys,
    group_by_labels,
)
from kvblend.store.documents.overlap import sample_windows
from kvblend.store.documents.table import DocumentTable
from kvblend.store.documents.tombstones import is_learned
from kvblend.store.documents.types import (
    Document,
    DocumentCounts,
    DocumentEntry,
    DocumentSelector,
    get_record_key,
)
from kvblend.store.entries import (
    ChunkEntry,
    Deletion,
)

# A record outlives its chunks, so that a deletion by name still reaches the copies in engines'
# memory. A tier keeps at most this many more records than chunks.
MAX_SURPLUS_RECORDS = 100_000


class DocumentManager:
    """Implements `DocumentStore`."""

    def __init__(self, tier: ChunkTier, table: DocumentTable) -> None:
        self._tier, self._table = tier, table
        self._inventory, self._deleter = Inventory(tier, table), DocumentDeleter(tier, table)

    def save(self, document: Document) -> bool:
        keys = document.chunk_keys
        owned_keys = [*keys, *document.optional_keys]
        entries = {entry.key: entry for entry in self._inventory.lookup_chunks(keys)}
        is_complete = len(entries) == len(set(keys))
        # An excerpt chunk may equal a document without a record, whose pin must not be lost.
        excerpts = self._inventory.lookup_chunks(document.optional_keys)
        entries |= {entry.key: entry for entry in excerpts if entry.pinned}
        unowned_keys = entries.keys() - self._table.get_owners(entries).keys()
        # Version 0.1.0 pinned chunks without a record.
        was_pinned = all(key in unowned_keys and entries[key].pinned for key in keys)
        was_pinned &= any(entry.document == document.document for entry in entries.values())
        self._infer_records(document, [entries[key] for key in owned_keys if key in unowned_keys])
        inferred = self._get_inferred_record(document)
        was_pinned |= bool(inferred and inferred.pinned)
        while True:
            previous = self._table.get_documents([document.key]).get(document.key)
            if previous is None:
                self._limit_records()
            elif not is_complete:
                if self._table.swap_document(previous, self._add_pending(previous, document)):
                    return False
                continue
            document = replace(document, pinned=previous.pinned if previous else was_pinned)
            if self._table.swap_document(previous, document):
                break
        if document.pinned:
            self._tier.pin(owned_keys, True)
        # Read again, because a concurrent save may have inferred it from this document's chunks.
        inferred = self._get_inferred_record(document)
        if inferred and (document.pinned or not inferred.pinned):
            self._table.swap_document(inferred, None)
        if previous and previous.owned_keys - document.owned_keys:
            text = b"".join(entries[key].token_bytes for key in keys if not entries[key].shard)
            self._deleter.remove_version(previous, decode_token_ids(text), document.stored)
        return is_complete

    def lookup(self, record_keys: Sequence[str]) -> list[DocumentEntry | None]:
        documents = self._table.get_documents(record_keys)
        entries = dict(zip(documents, self._build_entries(documents.values()), strict=True))
        return [entries.get(key) for key in record_keys]

    def select(self, selector: DocumentSelector) -> list[DocumentEntry]:
        return self._build_entries(chain(*self._inventory.select_documents([selector])))

    def pin(self, selectors: Sequence[DocumentSelector], pinned: bool) -> DocumentCounts:
        recorded, unrecorded = self._inventory.select_documents(selectors)
        if pinned:
            self._table.swap_documents([(None, replace(each, pinned=True)) for each in unrecorded])
        pending = recorded
        while pending:
            swaps = [(each, replace(each, pinned=pinned)) for each in pending]
            results = zip(pending, self._table.swap_documents(swaps), strict=True)
            changed_keys = [each.key for each, is_swapped in results if not is_swapped]
            pending = list(self._table.get_documents(changed_keys).values())
        keys = get_chunk_keys(recorded + unrecorded)
        self._inventory.update_pins(keys)
        num_chunks = sum(1 for _ in self._inventory.lookup_chunks(keys))
        return DocumentCounts(len(recorded) + len(unrecorded), num_chunks)

    def delete(self, selectors: Sequence[DocumentSelector]) -> DocumentCounts:
        return self._deleter.delete(selectors)

    def apply_deletions(self, deletions: Collection[Deletion]) -> None:
        self._deleter.apply_deletions(deletions)

    def get_pinned_keys(self, keys: Collection[str]) -> set[str]:
        return self._inventory.get_pinned_keys(keys)

    def remove_unowned(self, keys: Sequence[str]) -> None:
        self._tier.remove(list(set(keys) - self._table.get_owners(keys).keys()))

    def _infer_records(self, document: Document, unowned: Sequence[ChunkEntry]) -> None:
        """Record the other documents that have `document`'s `unowned` chunks, so they keep them."""
        shared = group_by_labels(
            entry
            for entry in unowned
            if entry.document != document.document and not is_learned(entry)
        )
        groups = group_by_labels(self._inventory.list_unowned_chunks()) if shared else {}
        for labels, entries in shared.items():
            if not (group := groups.get(labels)):
                continue
            inferred = replace(build_unnamed_document(group), is_inferred=True)
            text = b"".join(entry.token_bytes for entry in entries if not entry.shard)
            is_contained = inferred.document == get_document_id(inferred.tenant, text)
            # Otherwise nothing but a label remains of the other document.
            if inferred.pinned or is_contained or inferred.owned_keys - document.owned_keys:
                self._table.swap_document(None, inferred)
                # A concurrent save may have recorded it since the scan.
                owners = self._inventory.get_owning_documents(inferred.chunk_keys)
                if any(each.name and each.document == inferred.document for each in owners):
                    self._table.swap_document(inferred, None)

    def _get_inferred_record(self, document: Document) -> Document | None:
        key = get_record_key(document.model, document.tenant, document.document)
        record = self._table.get_documents([key]).get(key)
        return record if record and record.is_inferred else None

    def _add_pending(self, previous: Document, incomplete: Document) -> Document:
        """Earlier attempts count only while the tier has their chunks, which bounds the record."""
        earlier = list(
            self._inventory.lookup_chunks(set(previous.optional_keys) - incomplete.owned_keys)
        )
        texts = (decode_token_ids(entry.token_bytes) for entry in earlier)
        keys = {*incomplete.owned_keys, *(entry.key for entry in earlier)}
        return replace(
            previous,
            optional_keys=tuple(sorted(keys - set(previous.chunk_keys))),
            pending_windows=incomplete.windows + sample_windows(previous.tenant, texts),
        )

    def _limit_records(self) -> None:
        """At the limit, remove the older half of the unpinned records that have no chunk left."""
        if (num_records := self._table.count_documents()) < MAX_SURPLUS_RECORDS:
            return
        if num_records < self._tier.count_chunks() + MAX_SURPLUS_RECORDS:
            return
        keys = set(self._tier.list_keys())
        evicted = [
            document
            for document in self._table.list_documents()
            if not document.pinned and keys.isdisjoint(document.owned_keys)
        ]
        if not evicted:
            raise TierFullError(f"the tier has {MAX_SURPLUS_RECORDS} more documents than chunks")
        evicted.sort(key=lambda document: document.stored)
        self._table.swap_documents([(each, None) for each in evicted[: len(evicted) // 2 + 1]])

    def _build_entries(self, documents: Iterable[Document]) -> list[DocumentEntry]:
        documents = list(documents)
        sizes = {
            each.key: each.nbytes
            for each in self._inventory.lookup_chunks(get_chunk_keys(documents))
        }
        entries = []
        for document in documents:
            whole_keys = set(document.chunk_keys)
            excerpt_keys = document.owned_keys - whole_keys
            present_keys = {key for key in whole_keys | excerpt_keys if key in sizes}
            entry = DocumentEntry(
                *(document.model, document.tenant, document.document, document.name),
                tokens=document.tokens,
                chunks=len(present_keys),
                missing_chunks=len(whole_keys - present_keys),
                bytes=sum(sizes[key] for key in present_keys),
                stored=document.stored,
                pinned=document.pinned,
                excerpt_chunks=len(excerpt_keys & present_keys),
                missing_excerpt_chunks=len(excerpt_keys - present_keys),
            )
            entries.append(entry)
        return entries
