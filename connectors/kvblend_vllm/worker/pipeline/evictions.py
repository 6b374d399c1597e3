"""Keeping the stages' memory tiers consistent, since the scheduler sees only the first stage's.

Stages with different numbers of layers evict at different times. A chunk that one of them has
evicted is removed on the others, so the scheduler stops matching it, and no part outlives a
deletion.
"""

from collections.abc import Iterable, Sequence

from kvblend.chunk import ChunkInfo
from kvblend.store.base import CacheEvent
from kvblend.store.tiered_store import TieredStore

type Evictions = dict[str, ChunkInfo]  # by the key of shard 0


class EvictionReplicator:
    def __init__(self, store: TieredStore, shard: int) -> None:
        self._store, self._shard = store, shard
        self._unreported: Evictions = {}
        self._replicated: Evictions = {}  # since the last `record_events`

    def record_events(self, events: Iterable[CacheEvent]) -> None:
        for event in events:
            info = event.info.with_tp_rank(0)
            if event.kind == "added":
                self._unreported.pop(info.key, None)
            elif info.key not in self._replicated:
                self._unreported[info.key] = info
        self._replicated.clear()

    def take_evictions(self) -> Evictions:
        evictions, self._unreported = self._unreported, {}
        return evictions

    def apply_evictions(self, evictions_by_stage: Sequence[Evictions]) -> None:
        """A chunk that all stages have evicted is left alone: they may have loaded it again."""
        partial_evictions = {
            key: info.with_tp_rank(self._shard)
            for evictions in evictions_by_stage
            for key, info in evictions.items()
            if not all(key in other for other in evictions_by_stage)
        }
        self._replicated |= partial_evictions
        self._store.invalidate(list(partial_evictions.values()))
