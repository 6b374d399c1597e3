"""Writing learned chunks to the shared tiers without restoring deleted text."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import batched

from kvblend.chunk import ChunkInfo
from kvblend.store.base import TierError
from kvblend.store.documents.tombstones import Tombstones
from kvblend.store.entries import MAX_BATCH_SIZE, Deletion
from kvblend.store.format.record import Record
from kvblend.store.tiers.shared import SharedTier

# A chunk that is written this soon after a deletion may have been learned before it.
_RECENT_SECONDS = 10
_MAX_RECENT_WRITES = 1024


class LearnedChunkWriter:
    """A worker hears of a deletion only at its next poll, so a recent write may be undone."""

    def __init__(self, get_deletions: Callable[[], set[Deletion]]) -> None:
        self._get_deletions = get_deletions
        self._cache: tuple[set[Deletion], Tombstones] = (set(), Tombstones([]))
        self._recent_writes: deque[tuple[float, SharedTier, ChunkInfo]] = deque(
            maxlen=_MAX_RECENT_WRITES
        )

    def write_record(self, tier: SharedTier, record: Record) -> None:
        """Does nothing if the chunk overlaps a document that is in a deletion log."""
        if not _is_deleted(record.info, self._get_tombstones()):
            tier.write(record)
            self._recent_writes.append((time.monotonic(), tier, record.info))
            if _is_deleted(record.info, self._get_tombstones()):
                tier.documents.remove_unowned([record.info.key])

    def remove_deleted(self, tier: SharedTier, tombstones: Tombstones) -> None:
        cutoff = time.monotonic() - _RECENT_SECONDS
        keys = [
            info.key
            for written_at, written_tier, info in self._recent_writes.copy()
            if written_at > cutoff and written_tier is tier and _is_deleted(info, tombstones)
        ]
        with suppress(TierError):
            for key_batch in batched(keys, MAX_BATCH_SIZE, strict=False):
                tier.documents.remove_unowned(key_batch)

    def _get_tombstones(self) -> Tombstones:
        if (deletions := self._get_deletions()) is not self._cache[0]:
            self._cache = (deletions, Tombstones(deletions))
        return self._cache[1]


def _is_deleted(info: ChunkInfo, tombstones: Tombstones) -> bool:
    is_selected = tombstones.is_selected(info, time.time() - _RECENT_SECONDS)
    return is_selected or tombstones.has_shared_window(info)
