"""Removing deleted and replaced documents from a tier, and logging their deletion."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from kvblend.chunk import TokenIds, get_document_id
from kvblend.store.base import TierError
from kvblend.store.documents.inventory import (
    ChunkTier,
    Inventory,
    SelectorIndex,
    get_chunk_keys,
)
from kvblend.store.documents.overlap import subtract_windows
from kvblend.store.documents.table import DocumentTable
from kvblend.store.documents.tombstones import Tombstones, build_deletions, is_learned
from kvblend.store.documents.types import (
    Document,
    DocumentCounts,
    DocumentSelector,
)
from kvblend.store.entries import (
    MAX_DELETION_LOG_LENGTH,
    ChunkEntry,
    ChunkFilter,
    Deletion,
)

type _Cause = tuple[ChunkFilter, float]  # the selector and the time of a deletion


class _Removal(NamedTuple):
    """Of one chunk."""

    stored: float  # the chunk's save time, or 0 if the tier did not have it
    cause: Deletion


class DocumentDeleter:
    def __init__(self, tier: ChunkTier, table: DocumentTable) -> None:
        self._tier, self._table, self._inventory = tier, table, Inventory(tier, table)

    def delete(self, selectors: Sequence[DocumentSelector]) -> DocumentCounts:
        self._tier.prepare_deletion()
        unowned = self._inventory.list_unowned_chunks()
        recorded, unrecorded = self._inventory.select_documents(selectors, unowned)
        documents = recorded + unrecorded
        # Other tiers may have what this one lacks, but a log cannot express name and id both.
        windows: dict[ChunkFilter, list[bytes]] = {
            selector.to_filter(): []
            for selector in selectors
            if selector.name is None or selector.document is None
        }
        index = SelectorIndex(selectors)
        for document in documents:
            for selector in index.find_matches(document, document.name):
                chunk_filter = selector.to_filter()
                document_windows = document.owned_windows if chunk_filter.document else b""
                windows.setdefault(chunk_filter, []).append(document_windows)
        windows_by_filter = {each: b"".join(parts) for each, parts in windows.items()}
        planned = build_deletions(windows_by_filter, get_chunk_keys(documents), math.inf)
        if len(planned) > MAX_DELETION_LOG_LENGTH:
            raise TierError(
                f"the deletion needs {len(planned)} log records, but the limit is"
                f" {MAX_DELETION_LOG_LENGTH}: delete fewer documents at once, or the whole tenant"
            )
        tombstones = Tombstones(build_deletions(windows_by_filter, (), math.inf))
        removed = self._remove_chunks(recorded, tombstones, unowned)
        save_times = [removal.stored for removal in removed.values()]
        # A writer's clock may be ahead of this process's.
        deleted_at = max([time.time(), *save_times, *(each.stored for each in documents)])
        is_bulk = all(chunk_filter.document is None for chunk_filter in windows_by_filter)
        keys = () if is_bulk else removed
        self._finish_deletion(recorded, build_deletions(windows_by_filter, keys, deleted_at))
        return DocumentCounts(len(documents), sum(map(bool, save_times)))

    def apply_deletions(self, deletions: Collection[Deletion]) -> None:
        self._tier.prepare_deletion()
        tombstones = Tombstones(deletions)
        # The other tier may have lacked a document, and so could not log its chunks and windows.
        documents = []
        windows: dict[_Cause, list[bytes]] = defaultdict(list)
        for document in self._table.list_documents():
            if cause := tombstones.find_document_deletion(document):
                documents.append(document)
                if not tombstones.is_document_described(document):
                    windows[cause.selector, cause.time].append(document.owned_windows)
        all_tombstones = Tombstones([*deletions, *_build_additions(windows, {})])
        removed = self._remove_chunks(
            documents, all_tombstones, self._inventory.list_unowned_chunks()
        )
        keys: dict[_Cause, list[str]] = defaultdict(list)
        for key in removed.keys() - tombstones.keys:
            keys[removed[key].cause.selector, removed[key].cause.time].append(key)
        self._finish_deletion(documents, [*deletions, *_build_additions(windows, keys)])
        # Engines ignore a logged chunk until it is saved again, even if another document has it.
        for entry in self._inventory.lookup_chunks(tombstones.keys | get_chunk_keys(documents)):
            if tombstones.is_selected(entry, entry.stored):
                self._tier.refresh_ttl(entry.key)

    def remove_version(
        self, previous: Document, new_token_ids: TokenIds, replaced_at: float
    ) -> None:
        """Remove what only a replaced version contained. Its record is replaced already."""
        chunk_filter = ChunkFilter(previous.model, previous.tenant, previous.reference)
        windows = subtract_windows(previous.owned_windows, previous.tenant, new_token_ids)
        removed_text, whole_text = (
            Tombstones(build_deletions({chunk_filter: each}, (), math.inf))
            for each in (windows, previous.owned_windows)
        )
        unowned = self._inventory.list_unowned_chunks()
        # A copy of the earlier version may consist mostly of text that both versions have.
        removed = self._remove_chunks(
            [previous], whole_text, unowned, is_outdated=removed_text.has_shared_window
        )
        if previous.pinned:
            self._inventory.update_pins(previous.owned_keys)
        deleted_at = math.nextafter(replaced_at, 0)  # the new version is not covered
        deletions = build_deletions({chunk_filter: windows}, removed, deleted_at, is_replaced=True)
        self._tier.publish_deletions(deletions)

    def _remove_chunks(
        self,
        documents: Sequence[Document],
        tombstones: Tombstones,
        unowned: Sequence[ChunkEntry],
        *,
        is_outdated: Callable[[ChunkEntry], bool] | None = None,
    ) -> dict[str, _Removal]:
        """Remove the chunks that only `documents` own, and the `unowned` ones that are covered.

        A replacement passes `is_outdated`, which an overlapping chunk must also satisfy.
        """
        causes_by_key: dict[str, Deletion] = {}
        causes_by_labels = {}
        for document in documents:
            if cause := tombstones.find_document_deletion(document):
                causes_by_key |= dict.fromkeys(document.owned_keys, cause)
                causes_by_labels[cause.selector.model, document.tenant, document.document] = cause
        removed: dict[str, _Removal] = {}
        remaining_labels = set()  # of the documents without a record
        for entry in unowned:
            if entry.key in causes_by_key:
                continue
            cause = tombstones.find_selecting(entry, entry.stored)
            if not cause and not entry.pinned:
                for model in (None, entry.model):
                    cause = cause or causes_by_labels.get((model, entry.tenant, entry.document))
                if not cause and (overlap := tombstones.find_overlapping(entry, entry.stored)):
                    is_copy = _may_be_learned(entry) and (not is_outdated or is_outdated(entry))
                    cause = overlap if is_copy else None
            if cause:
                removed[entry.key] = _Removal(entry.stored, cause)
            else:
                remaining_labels.add((entry.model, entry.document))
        record_keys = set() if is_outdated else {document.key for document in documents}
        owners = self._table.get_owners(causes_by_key)
        keys = {key for key in causes_by_key if owners.get(key, set()) <= record_keys}
        removed |= {key: _Removal(0, causes_by_key[key]) for key in keys}
        for entry in self._inventory.lookup_chunks(keys):
            if (entry.model, entry.document) in remaining_labels:
                del removed[entry.key]
            else:
                removed[entry.key] = _Removal(entry.stored, causes_by_key[entry.key])
        self._tier.remove(list(removed))
        return removed

    def _finish_deletion(self, documents: Sequence[Document], deletions: list[Deletion]) -> None:
        """The records are removed last, so that a deletion that fails can be repeated."""
        self._tier.publish_deletions(deletions)
        self._table.swap_documents([(document, None) for document in documents])
        self._inventory.update_pins(get_chunk_keys(each for each in documents if each.pinned))


def _may_be_learned(entry: ChunkEntry) -> bool:
    """Version 0.1.0 gave a learned chunk the id of a document that consists of it alone."""
    return is_learned(entry) or entry.document == get_document_id(entry.tenant, entry.token_bytes)


def _build_additions(
    windows: Mapping[_Cause, list[bytes]], keys: Mapping[_Cause, list[str]]
) -> list[Deletion]:
    """Each has its cause's selector and time, so it matches no other document in any tier."""
    return [
        addition
        for cause in windows.keys() | keys.keys()
        if cause[0].document
        for addition in build_deletions(
            {cause[0]: b"".join(windows.get(cause, ()))}, keys.get(cause, ()), cause[1]
        )
    ]
