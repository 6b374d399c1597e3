"""The chunks in one worker's memory: its device and host tiers, and their cache events."""

import math
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kvblend.chunk import Chunk, ChunkInfo
from kvblend.config import Settings
from kvblend.device import Marker, release_completed, retain_until_complete
from kvblend.store.arena import Arena
from kvblend.store.base import GIB, CacheEvent, LoadResult, TierFullError
from kvblend.store.format.buffer_pool import Bytes, allocate_buffer
from kvblend.store.format.record import RecordHeader
from kvblend.store.tiers.eviction import Origin
from kvblend.store.tiers.memory import MemoryTier

_MAX_EVICTION_ATTEMPTS = 4  # in the arena; one fails if a request still reads an evicted chunk


@dataclass(frozen=True)
class BlockCopy:
    """A chunk in leased blocks of the engine's own cache. The engine decides when it is evicted."""

    info: ChunkInfo
    nbytes: int
    lease_id: int
    pages: Any


def create_arena(num_bytes: int, device: torch.device) -> Arena | None:
    """None without a GPU, because only copies to a GPU are faster from pinned memory."""
    if device.type != "cuda" or not num_bytes:
        return None
    arena = Arena(num_bytes)
    arena.pin()
    return arena


class LocalCache:
    """Copies are made before `lock` is taken, so no thread holds it for long."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.lock = threading.RLock()
        self._device, self._ttl = device, settings.ttl_seconds
        self._events: list[CacheEvent] = []
        self._infos: dict[str, ChunkInfo] = {}
        self._max_verified_bytes = 0  # of the KV of any chunk that was saved or loaded
        capacities_gib = {"device": settings.device_gib, "host": settings.host_gib}
        self.tiers = [
            MemoryTier[Chunk](name, int(gib * GIB), self._ttl, self._on_removed)
            for name, gib in capacities_gib.items()
            if gib
        ]
        self.block_copies = MemoryTier[BlockCopy]("device", sys.maxsize, None, self._on_removed)
        self._arena = create_arena(int(settings.host_gib * GIB), device)

    def get(self, info: ChunkInfo, *, is_use: bool = True) -> LoadResult | None:
        """A use delays eviction, and copies a host hit to the device tier, which may evict."""
        with self.lock:
            # Read every tier, so that the host tier keeps the chunks that hit on the device.
            reads = ((tier, tier.get(info.key, is_use=is_use)) for tier in self.tiers)
            hits = [(tier, chunk) for tier, chunk in reads if chunk]
        if not hits:
            return None
        tier, chunk = hits[0]
        if is_use and tier is not self.tiers[0]:
            with suppress(TierFullError):
                chunk = self.copy_for_tier(self.tiers[0], chunk, "stored", non_blocking=True)
                with self.lock:
                    if info.key in tier:  # and not deleted meanwhile
                        self.put(self.tiers[0], chunk, "stored")
        return LoadResult(chunk, tier.name)

    def find_block_copy(self, info: ChunkInfo, lease_id: int, is_use: bool) -> BlockCopy | None:
        with self.lock:
            for tier in self.tiers:
                tier.get(info.key, is_use=is_use)  # a use counts there too; it applies the TTL
            copy = self.block_copies.peek(info.key)
            return copy if copy and copy.lease_id == lease_id else None

    def add_block_copy(self, info: ChunkInfo, lease_id: int, pages: Any) -> None:
        """Ignored unless another tier has the chunk: it may have been deleted meanwhile."""
        with self.lock:
            if chunk := next(filter(None, (tier.peek(info.key) for tier in self.tiers)), None):
                self.block_copies.remove([info.key])
                self.block_copies.put(BlockCopy(info, chunk.nbytes, lease_id, pages))

    def remove_block_copy(self, info: ChunkInfo, lease_id: int) -> None:
        with self.lock:
            if (copy := self.block_copies.peek(info.key)) and copy.lease_id == lease_id:
                self.block_copies.remove([info.key])

    def can_admit(self, num_bytes: int, origin: Origin) -> bool:
        """Whether any tier would accept a chunk that had no earlier use."""
        for tier in self.tiers:
            with suppress(TierFullError):
                tier.select_victims(num_bytes, origin)
                return True
        return False

    def copy_for_tier(
        self, tier: MemoryTier[Chunk], chunk: Chunk, origin: Origin, non_blocking: bool = False
    ) -> Chunk:
        """Copy a host chunk to the memory that `tier` uses, unless it is already there.

        It may evict from the host tier, and does not add the copy to `tier`.
        With `non_blocking`, a copy on the device is valid only on the current stream.
        """
        tier.select_victims(chunk.nbytes, origin, chunk.info.key)  # a refused chunk is not copied
        kv = chunk.kv
        if tier.name == "device":
            try:
                kv = kv.to(self._device, non_blocking=non_blocking)
            except RuntimeError as error:
                raise TierFullError(
                    f"cannot allocate {kv.nbytes} bytes on {self._device}: {error}"
                ) from error
            retain_until_complete(chunk, Marker(self._device))
        elif self._arena and not self._arena.contains(kv):
            buffer = self._allocate_in_arena(kv.nbytes, origin, chunk.info.key)
            if buffer is None:
                raise TierFullError(
                    f"cannot allocate {kv.nbytes} bytes in the host tier: its memory is in use"
                )
            kv = buffer.view(kv.dtype).view(kv.shape).copy_(kv)
        return replace(chunk, kv=kv)

    def allocate_on_host(self, shape: Sequence[int], dtype: torch.dtype, origin: Origin) -> Tensor:
        """For a new chunk's KV: in the arena if it fits, and pinned if the device is a GPU."""
        return (
            self._allocate_buffer(math.prod(shape) * dtype.itemsize, origin).view(dtype).view(shape)
        )

    def allocate_payload(self, header: RecordHeader) -> Bytes:
        """For a record that is not verified yet, so its header may be corrupt.

        It evicts or pins memory only up to the size of an earlier valid chunk. Beyond that size, it
        uses the arena's free space, or else pageable memory that is copied after verification.
        """
        num_bytes = header.payload_bytes
        if header.codec == "int8":  # it is decoded into another buffer
            return allocate_buffer(num_bytes)
        if num_bytes <= self._max_verified_bytes:
            return self.allocate_loaded(header.info.key, num_bytes)
        buffer = self._arena.allocate(num_bytes) if self._arena else None
        return allocate_buffer(num_bytes) if buffer is None else buffer.numpy()

    def allocate_loaded(self, key: str, num_bytes: int) -> Bytes:
        """Like `allocate_on_host`, for a chunk from a shared tier."""
        with suppress(RuntimeError):  # if no memory can be pinned, pageable memory still works
            return self._allocate_buffer(num_bytes, "loaded", key).numpy()
        return allocate_buffer(num_bytes)

    def record_verified(self, chunk: Chunk) -> None:
        """Raise the limit of `allocate_payload` to the size of `chunk`."""
        with self.lock:
            self._max_verified_bytes = max(self._max_verified_bytes, chunk.kv.nbytes)

    def pin_memory(self, chunk: Chunk) -> Chunk:
        """For a chunk that no tier caches: an upload from pageable memory would block the step."""
        if self._device.type == "cuda":
            with suppress(RuntimeError):
                return replace(chunk, kv=chunk.kv.pin_memory())
        return chunk

    def put(self, tier: MemoryTier[Chunk], chunk: Chunk, origin: Origin) -> None:
        with self.lock:
            tier.put(chunk, origin)
            if chunk.info.key not in self._infos:
                self._infos[chunk.info.key] = chunk.info
                self._events.append(CacheEvent(chunk.info, "added"))

    def list_infos(self) -> list[ChunkInfo]:
        with self.lock:
            return list(self._infos.values())

    def invalidate(self, keys: Sequence[str]) -> None:
        with self.lock:
            self.block_copies.remove(keys)
            for tier in self.tiers:
                tier.remove(keys)

    def remove_expired(self) -> None:
        with self.lock:
            for tier in self.tiers:
                tier.remove_expired()

    def take_events(self) -> list[CacheEvent]:
        with self.lock:
            self.remove_expired()
            events, self._events = self._events, []
            return events

    def _allocate_buffer(self, num_bytes: int, origin: Origin, key: str | None = None) -> Tensor:
        if (buffer := self._allocate_in_arena(num_bytes, origin, key)) is not None:
            return buffer
        if self._device.type == "cuda":
            return torch.empty(num_bytes, dtype=torch.uint8, pin_memory=True)
        return torch.from_numpy(allocate_buffer(num_bytes))

    def _allocate_in_arena(
        self, num_bytes: int, origin: Origin, key: str | None = None
    ) -> Tensor | None:
        """Evicts the first adjacent chunks, in the host tier's order, that `origin` may evict."""
        if self._arena is None or num_bytes > (host := self.tiers[-1]).capacity_bytes:
            return None
        release_completed()
        with self.lock:
            for _ in range(_MAX_EVICTION_ATTEMPTS):
                if (buffer := self._arena.allocate(num_bytes)) is not None:
                    return buffer
                victims = host.iterate_victims(origin, key)
                keys = self._arena.select_buffers(
                    num_bytes, ((chunk.info.key, chunk.kv) for chunk in victims)
                )
                if keys is None:
                    break
                host.remove(keys)
            return self._arena.allocate(num_bytes)

    def _on_removed(self, info: ChunkInfo) -> None:
        if any(info.key in tier for tier in self.tiers):
            return
        if info.key not in self.block_copies:
            self._events.append(CacheEvent(self._infos.pop(info.key), "evicted"))
        elif self._ttl:
            # A block copy has no TTL of its own, so it is removed with the last other copy.
            self.block_copies.remove([info.key])
