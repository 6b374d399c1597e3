"""Building the records of a deletion log, and testing chunks and documents against them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import batched, product, zip_longest

import numpy as np
from numpy.typing import NDArray

from kvblend.chunk import ChunkInfo, decode_token_ids
from kvblend.store.documents.overlap import (
    Hashes,
    decode_windows,
    get_learned_id,
    hash_windows,
    is_mostly_covered,
)
from kvblend.store.documents.types import Document
from kvblend.store.entries import (
    MAX_DELETION_KEYS,
    MAX_DELETION_WINDOW_BYTES,
    ChunkEntry,
    ChunkFilter,
    Deletion,
    DeletionDetail,
)

# Indices into the deletions, which are sorted by time, so the greatest is the latest. -1 is none.
type _Indices = NDArray[np.intp]
type _IndicesByLabels = dict[tuple[str | None, str | None, str | None], int]
type _Chunk = ChunkInfo | ChunkEntry
type _WindowsByModel = dict[str | None, tuple[Hashes, _Indices]]


def build_deletions(
    windows_by_filter: Mapping[ChunkFilter, bytes],
    keys: Iterable[str],
    deleted_at: float,
    *,
    is_replaced: bool = False,
) -> list[Deletion]:
    """At least one record for each filter, and as many as `keys` and the windows need."""
    deletions = [Deletion(each, deleted_at) for each in windows_by_filter if not each.document]
    parts = [
        (chunk_filter, windows[start : start + MAX_DELETION_WINDOW_BYTES])
        for chunk_filter, windows in windows_by_filter.items()
        if chunk_filter.document
        for start in range(0, len(windows) or 1, MAX_DELETION_WINDOW_BYTES)
    ]
    key_batches = batched(sorted(keys), MAX_DELETION_KEYS, strict=False)
    for part, key_batch in zip_longest(parts, key_batches if parts else ()):
        chunk_filter, windows = part or (parts[-1][0], b"")
        deletions.append(
            Deletion(
                chunk_filter, deleted_at, DeletionDetail(key_batch or (), windows, is_replaced)
            )
        )
    return deletions


class Tombstones:
    """A set of deletions. Each covers only what was saved up to its time."""

    def __init__(self, deletions: Iterable[Deletion]) -> None:
        self._deletions = sorted(deletions, key=lambda deletion: deletion.time)
        self._times = [deletion.time for deletion in self._deletions]
        self._selectors: _IndicesByLabels = {}
        self._labels: _IndicesByLabels = {}  # of the deletions without a detail
        self._keys: dict[str, int] = {}
        for index, deletion in enumerate(self._deletions):
            selector = deletion.selector
            labels = (selector.model, selector.tenant, selector.document)
            self._selectors[labels] = index
            if deletion.detail is None:
                self._labels[labels] = index
            else:
                self._keys |= dict.fromkeys(deletion.detail.keys, index)
        self._document_labels = {document for _, _, document in self._selectors}

    @property
    def keys(self) -> set[str]:
        """The chunks that the deletions list."""
        return set(self._keys)

    @property
    def tenants(self) -> set[str | None]:
        """The tenants that are affected. None stands for all."""
        return {tenant for _, tenant, _ in self._selectors}

    def is_deleted(self, chunk: _Chunk, stored_at: float = 0) -> bool:
        """Whether the tier that logged a deletion removed the chunk, if it had it."""
        index = max(self._keys.get(chunk.key, -1), _find_index(self._labels, chunk, chunk.document))
        return self._get_deletion(index, stored_at) is not None

    def is_selected(self, chunk: _Chunk, stored_at: float = 0) -> bool:
        """Whether the chunk must be removed unless another document contains it."""
        return self.find_selecting(chunk, stored_at) is not None

    def is_affected(self, info: ChunkInfo) -> bool:
        """Whether a copy in memory must be invalidated unless the tier still has the chunk."""
        return self.is_selected(info) or self.find_overlapping(info) is not None

    def has_shared_window(self, chunk: _Chunk) -> bool:
        """Whether the chunk shares a window with a deleted document of its tenant."""
        return bool((self._match_chunk(chunk, 0, model=None) >= 0).any())

    def find_selecting(self, chunk: _Chunk, stored_at: float = 0) -> Deletion | None:
        """The latest deletion that lists the chunk's key or matches its labels."""
        index = self._keys.get(chunk.key, -1)
        if None in self._document_labels or chunk.document in self._document_labels:
            index = max(index, _find_index(self._selectors, chunk, chunk.document))
        return self._get_deletion(index, stored_at)

    def find_overlapping(self, chunk: _Chunk, stored_at: float = 0) -> Deletion | None:
        """The latest deletion of text of which the chunk is a copy.

        For a learned chunk, one window under any model id suffices. Any other chunk may be a
        document with a common header, so deletions for its model id must cover most of it.
        """
        indices = self._match_chunk(chunk, stored_at, model=None)
        if indices.max(initial=-1) < 0:
            return None
        if not is_learned(chunk):
            indices = self._match_chunk(chunk, stored_at, chunk.model)
            if indices.max(initial=-1) < 0 or not is_mostly_covered(indices >= 0):
                return None
        return self._deletions[int(indices.max())]

    def find_document_deletion(self, document: Document) -> Deletion | None:
        """The latest deletion that matches the document's id or name."""
        references = (document.document, document.reference)
        index = max(_find_index(self._selectors, document, each) for each in references)
        return self._get_deletion(index, document.stored)

    def is_document_described(self, document: Document) -> bool:
        """Whether the deletions already identify every copy of the document's text."""
        if self._get_deletion(_find_index(self._labels, document, None), document.stored):
            return True
        hashes = decode_windows(document.owned_windows)
        indices = self._match_hashes(hashes, document.tenant, document.stored, document.model)
        return bool((indices >= 0).all())

    @cached_property
    def _windows_by_tenant(self) -> dict[str | None, _WindowsByModel]:
        """Sorted hashes, with the latest deletion of each. Only tests for overlap build them."""
        groups = defaultdict(list)
        # Reversed, so that a window's first occurrence is in its latest deletion.
        for index, deletion in reversed(list(enumerate(self._deletions))):
            if deletion.detail and len(hashes := decode_windows(deletion.detail.windows)):
                groups[deletion.selector.tenant, deletion.selector.model].append((index, hashes))
        windows_by_tenant: dict[str | None, _WindowsByModel] = {}
        for (tenant, model), group in groups.items():
            indices, arrays = zip(*group, strict=True)
            hashes, positions = np.unique(np.concatenate(arrays), return_index=True)
            window_indices = np.repeat(indices, list(map(len, arrays)))[positions]
            windows_by_tenant.setdefault(tenant, {})[model] = (hashes, window_indices)
        return windows_by_tenant

    def _match_chunk(self, chunk: _Chunk, stored_at: float, model: str | None) -> _Indices:
        if None not in self._windows_by_tenant and chunk.tenant not in self._windows_by_tenant:
            return np.empty(0, np.intp)
        hashes = hash_windows(chunk.tenant, decode_token_ids(chunk.token_bytes))
        return self._match_hashes(hashes, chunk.tenant, stored_at, model)

    def _match_hashes(
        self, hashes: Hashes, tenant: str, stored_at: float, model: str | None
    ) -> _Indices:
        """The latest deletion of each of `hashes`, for `model` or with None for any model id."""
        result = np.full(len(hashes), -1, np.intp)
        for label in (None, tenant):
            for each_model, (windows, indices) in self._windows_by_tenant.get(label, {}).items():
                if model is None or each_model in (None, model):
                    positions = windows[:-1].searchsorted(hashes)
                    np.maximum(
                        result, indices[positions], out=result, where=windows[positions] == hashes
                    )
        result[result < bisect_left(self._times, stored_at)] = -1
        return result

    def _get_deletion(self, index: int, stored_at: float) -> Deletion | None:
        return self._deletions[index] if index >= 0 and stored_at <= self._times[index] else None


def is_learned(chunk: _Chunk) -> bool:
    """False for the chunks that version 0.1.0 learned, which have the label of a document."""
    return chunk.document == get_learned_id(chunk.tenant, chunk.token_bytes)


def _find_index(
    indices: _IndicesByLabels, item: _Chunk | Document, document_label: str | None
) -> int:
    """Of the latest deletion whose filter matches."""
    if not indices:
        return -1
    filters = product((None, item.model), (None, item.tenant), (None, document_label))
    return max(indices.get(labels, -1) for labels in filters)
