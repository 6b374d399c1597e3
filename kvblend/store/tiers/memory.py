"""A tier in this process's memory: an engine's device and host tiers, and the service's RAM."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from kvblend.chunk import ChunkInfo
from kvblend.store.base import TierFullError
from kvblend.store.tiers.eviction import EvictionPolicy, Origin

PROTECTED_RATIO = 0.75  # the largest fraction of the capacity that the protected segment takes


class Storable(Protocol):
    @property
    def info(self) -> ChunkInfo: ...

    @property
    def nbytes(self) -> int: ...


class MemoryTier[Item: Storable]:
    """A thread-safe cache by `ChunkInfo.key`, which follows `EvictionPolicy`.

    `on_removed` is called, with the lock held, for each chunk that is evicted, expired or removed.
    """

    def __init__(
        self,
        name: str,
        capacity_bytes: int,
        ttl: float | None = None,
        on_removed: Callable[[ChunkInfo], None] = lambda info: None,
    ) -> None:
        self.name = name
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self._ttl = ttl
        self._on_removed = on_removed
        self._lock = threading.RLock()
        self._items: dict[str, Item] = {}
        self._policy = EvictionPolicy()
        self._expiry_times: OrderedDict[str, float] = OrderedDict()  # earliest first

    def __len__(self) -> int:
        return len(self._items)

    def __contains__(self, key: str) -> bool:
        return key in self._items

    def items(self) -> list[Item]:
        with self._lock:
            self.remove_expired()
            return list(self._items.values())

    def peek(self, key: str) -> Item | None:
        """Like `get`, but without side effects."""
        return self._items.get(key)

    def get(self, key: str, *, is_use: bool = True) -> Item | None:
        """Removes all expired chunks. A use counts as a read of `key`."""
        with self._lock:
            self.remove_expired()
            if is_use and key in self._items:
                self.record_use(key)
            return self._items.get(key)

    def record_use(self, key: str) -> None:
        """Also for a chunk that a slower tier served, whether or not this one admitted it."""
        with self._lock:
            self._policy.record_use(key, self.capacity_bytes * PROTECTED_RATIO)

    def put(self, item: Item, origin: Origin = "stored") -> None:
        """Add `item`, evicting others if necessary. If it is present, refresh its TTL.

        Raises `TierFullError`, and evicts nothing, if it is too large or is not admitted.
        """
        key, num_bytes = item.info.key, item.nbytes
        with self._lock:
            self.remove_expired()
            if key not in self._items:
                self.remove(self.select_victims(num_bytes, origin, key))
                self._items[key] = item
                self.used_bytes += num_bytes
            self._policy.add_key(key, num_bytes, origin)
            self._refresh_ttl(key)

    def select_victims(self, num_bytes: int, origin: Origin, key: str | None = None) -> list[str]:
        """The keys that `put` would evict. Raises `TierFullError` if it would."""
        self.check_chunk_size(num_bytes)
        with self._lock:
            missing_bytes = self.used_bytes + num_bytes - self.capacity_bytes
            keys, victims = [], self.iterate_victims(origin, key)
            while missing_bytes > 0:
                if (victim := next(victims, None)) is None:
                    raise TierFullError(
                        f"the {self.name} tier is full of recently stored or used documents"
                    )
                keys.append(victim.info.key)
                missing_bytes -= victim.nbytes
            return keys

    def iterate_victims(self, origin: Origin, key: str | None) -> Iterator[Item]:
        """What a new chunk may evict, in order. The caller must exclude other threads' calls."""
        return map(self._items.__getitem__, self._policy.iterate_victims(origin, key))

    def check_chunk_size(self, num_bytes: int) -> None:
        if num_bytes > self.capacity_bytes:
            raise TierFullError(
                f"chunk size ({num_bytes} bytes) exceeds the capacity of the {self.name} tier "
                f"({self.capacity_bytes} bytes); increase {self.name}_gib"
            )

    def remove(self, keys: Sequence[str]) -> None:
        with self._lock:
            for key in keys:
                if (item := self._items.pop(key, None)) is not None:
                    self.used_bytes -= item.nbytes
                    self._policy.remove_key(key)
                    self._expiry_times.pop(key, None)
                    self._on_removed(item.info)

    def remove_expired(self) -> None:
        with self._lock:
            while self._expiry_times:
                key, expires_at = next(iter(self._expiry_times.items()))
                if expires_at > time.monotonic():
                    return
                self.remove([key])

    def _refresh_ttl(self, key: str) -> None:
        if self._ttl:
            self._expiry_times[key] = time.monotonic() + self._ttl
            self._expiry_times.move_to_end(key)
