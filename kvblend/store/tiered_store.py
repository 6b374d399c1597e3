"""All tiers of one worker, behind an API that never blocks on disk or network I/O."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from kvblend.chunk import Chunk, ChunkInfo
from kvblend.config import Settings
from kvblend.store.base import GIB, CacheEvent, LoadResult, TierError, TierFullError, TierStats
from kvblend.store.counters import TierCounters
from kvblend.store.documents.tombstones import Tombstones
from kvblend.store.entries import MAX_BATCH_SIZE
from kvblend.store.format import codec
from kvblend.store.format.receiver import Receiver
from kvblend.store.local_cache import LocalCache
from kvblend.store.sync.circuit_breaker import CircuitBreaker
from kvblend.store.sync.deletions import DeletionReplicator
from kvblend.store.sync.learned import LearnedChunkWriter
from kvblend.store.threads import (
    DaemonThreadPool,
    PeriodicTask,
    TimeoutMonitor,
    create_future,
    logger,
    try_set_result,
)
from kvblend.store.tiers.eviction import Origin
from kvblend.store.tiers.factory import open_tiers
from kvblend.store.tiers.shared import SharedTier

LOAD_TIMEOUT_SECONDS = 10.0
SAVE_TIMEOUT_SECONDS = 30.0
CLOSE_TIMEOUT_SECONDS = 5.0
MAX_PENDING_WRITE_BYTES = 4 * GIB  # for each shared tier
_EXPIRY_INTERVAL_SECONDS = 0.2
_NUM_READ_THREADS = 8
_NUM_WRITE_THREADS = 4
_MIN_READ_CONNECTIONS = 4  # with fewer pending loads, each large chunk is read over several


@dataclass
class _TierExecutor:
    """The threads of one shared tier. They are not shared, so a hung tier delays no other."""

    breaker: CircuitBreaker
    read_pool: DaemonThreadPool
    write_pool: DaemonThreadPool
    pending_write_bytes: int = 0

    @property
    def name(self) -> str:
        return self.breaker.tier.name


@dataclass(eq=False)
class _PendingLoad:
    info: ChunkInfo
    future: Future[LoadResult | None]
    is_use: bool


@dataclass(eq=False)
class _PendingSave:
    future: Future[dict[str, str]]
    pending_tiers: set[str]
    errors: dict[str, str]  # by tier name
    is_learned: bool


class TieredStore:
    """A load tries the tiers in the order device, host, disk, Redis, service, S3."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        breakers = [CircuitBreaker(tier) for tier in open_tiers(settings)]
        self.codec = settings.codec  # of new chunks
        self._is_read_only, self._is_sharing = settings.read_only, settings.is_sharing_learned
        self._local_cache = LocalCache(settings, device)
        self._lock = self._local_cache.lock
        # By key. A load that is removed from here still completes, but does not cache its chunk.
        self._pending_loads: dict[str, _PendingLoad] = {}
        self._save_futures: set[Future[dict[str, str]]] = set()
        self._counters = TierCounters(breakers)
        self._timeout_monitor = TimeoutMonitor()
        self._learned_writer = LearnedChunkWriter(lambda: self._replicator.deletions)
        self._replicator = DeletionReplicator(breakers, self._invalidate_deleted)
        self._executors = [
            _TierExecutor(
                breaker,
                DaemonThreadPool("kvblend-read", _NUM_READ_THREADS),
                DaemonThreadPool("kvblend-write", _NUM_WRITE_THREADS),
            )
            for breaker in breakers
        ]
        self._expiry_task = (
            PeriodicTask("kvblend-expiry", _EXPIRY_INTERVAL_SECONDS, self._check_deadlines)
            if breakers or settings.ttl_seconds
            else None
        )

    def load(
        self, infos: Sequence[ChunkInfo], *, is_use: bool = True
    ) -> list[Future[LoadResult | None]]:
        """Start loading chunks. Never raises: a miss or a failure resolves to None.

        A memory hit is done on return, and any other load within `LOAD_TIMEOUT_SECONDS`. A hit
        copies its chunk to a faster tier, which may evict other chunks. Without `is_use`, it
        does not delay the chunk's eviction.
        """
        new_loads: list[_PendingLoad] = []
        futures = [self._add_load(info, is_use, new_loads) for info in infos]
        for load in new_loads:  # only now, because a read depends on the number of pending loads
            self._timeout_monitor.add_future(load.future, LOAD_TIMEOUT_SECONDS, lambda: None)
            self._submit_read(load, self._executors)
        return futures

    def can_keep_learned(self, num_bytes: int) -> bool:
        """Whether any tier would accept a learned chunk of this size."""
        return self._is_sharing or self._local_cache.can_admit(num_bytes, "learned")

    def save(self, chunk: Chunk, *, is_learned: bool = False) -> Future[dict[str, str]]:
        """Put `chunk`, whose KV is on the host, in the memory tiers, and queue the other writes.

        Resolves within `SAVE_TIMEOUT_SECONDS` to {tier name: error message} for the failed tiers.
        A full memory tier counts as failed only if no other tier could store the chunk. A learned
        chunk stays in memory, unless `share_learned` is set.
        """
        self._local_cache.record_verified(chunk)
        memory_errors = {}
        origin: Origin = "learned" if is_learned else "stored"
        for tier in self._local_cache.tiers:
            try:
                copy = tier.peek(chunk.info.key)
                copy = copy or self._local_cache.copy_for_tier(
                    tier, chunk, origin, non_blocking=True
                )
                self._local_cache.put(tier, copy, origin)
            except TierFullError as error:
                memory_errors[tier.name] = str(error)
                if not is_learned:
                    self._counters.record_error(tier.name)
        tier_names = {executor.name for executor in self._executors}
        save = _PendingSave(create_future(), tier_names, {}, is_learned)
        if self._executors and (self._is_sharing if is_learned else not self._is_read_only):
            self._submit_writes(save, chunk)
        elif len(memory_errors) < len(self._local_cache.tiers):
            try_set_result(save.future, {})
        else:
            message = "no tier is enabled: host_gib is 0 and no shared tier is configured"
            try_set_result(save.future, memory_errors or {"host": message})
        return save.future

    def allocate_on_host(
        self, shape: Sequence[int], dtype: torch.dtype, *, is_learned: bool = False
    ) -> Tensor:
        """Memory for a new chunk's KV, which `save` keeps without a copy. It may evict chunks."""
        return self._local_cache.allocate_on_host(
            shape, dtype, "learned" if is_learned else "stored"
        )

    def find_block_copy(self, info: ChunkInfo, lease_id: int, is_use: bool = True) -> Any:
        """The `pages` of `add_block_copy` if that lease still has the chunk, or else None.

        A result other than None counts as a hit in the device tier.
        """
        with self._lock:
            if (copy := self._local_cache.find_block_copy(info, lease_id, is_use)) is None:
                return None
            self._counters.record_hit("device", copy.nbytes)
            return copy.pages

    def add_block_copy(self, info: ChunkInfo, lease_id: int, pages: Any) -> None:
        """Record that leased blocks of the engine's cache hold a chunk that is in memory."""
        self._local_cache.add_block_copy(info, lease_id, pages)

    def remove_block_copy(self, info: ChunkInfo, lease_id: int) -> None:
        self._local_cache.remove_block_copy(info, lease_id)

    def invalidate(self, infos: Sequence[ChunkInfo]) -> None:
        """Remove chunks from memory. A pending load returns its chunk, but does not cache it."""
        keys = [info.key for info in infos]
        with self._lock:
            for key in keys:
                self._pending_loads.pop(key, None)
            self._local_cache.invalidate(keys)

    def clear(self) -> None:
        """Invalidate all chunks. The shared tiers are not changed."""
        with self._lock:
            self.invalidate(self._list_cached_and_loading())

    def take_events(self) -> list[CacheEvent]:
        """Remove and return the queued events, in order.

        A chunk is "added" when it enters the first memory tier, and "evicted" when it is in none.
        """
        return self._local_cache.take_events()

    def get_stats(self) -> dict[str, TierStats]:
        with self._lock:
            usage = {tier.name: (len(tier), tier.used_bytes) for tier in self._local_cache.tiers}
            if (copies := self._local_cache.block_copies) or self._counters.has_hits(copies.name):
                usage.setdefault(copies.name, (len(copies), copies.used_bytes))
            usage |= {executor.name: (0, 0) for executor in self._executors}
            return self._counters.build_stats(usage)

    def close(self) -> None:
        """Wait up to `CLOSE_TIMEOUT_SECONDS` for pending writes, then resolve every future."""
        wait(self._save_futures.copy(), CLOSE_TIMEOUT_SECONDS)
        executors, self._executors = self._executors, []
        self._timeout_monitor.expire_futures(force=True)
        for executor in executors:
            executor.read_pool.close()
            executor.write_pool.close()
        if self._expiry_task:
            self._expiry_task.close()
        self._replicator.close()
        self.clear()

    def _add_load(
        self, info: ChunkInfo, is_use: bool, new_loads: list[_PendingLoad]
    ) -> Future[LoadResult | None]:
        """Appends to `new_loads` unless the chunk is in memory or is being loaded."""
        load = _PendingLoad(info, create_future(), is_use)
        if result := self._local_cache.get(info, is_use=is_use):
            self._complete_load(load, result)
            return load.future
        with self._lock:
            previous_load = self._pending_loads.get(info.key)
            if previous_load and not previous_load.future.done():
                previous_load.is_use |= is_use
                return previous_load.future
            self._pending_loads[info.key] = load
        new_loads.append(load)
        return load.future

    def _submit_read(self, load: _PendingLoad, executors: Sequence[_TierExecutor]) -> None:
        """Submit to the first available tier. A miss there continues with the tiers after it."""
        for index, executor in enumerate(executors):
            breaker, pool = executor.breaker, executor.read_pool
            if not breaker.last_error and not pool.is_stalled(LOAD_TIMEOUT_SECONDS):
                pool.submit(partial(self._read_chunk, load, executor, executors[index + 1 :]))
                return
            breaker.num_errors += 1
        self._complete_load(load, None)

    def _read_chunk(
        self, load: _PendingLoad, executor: _TierExecutor, fallbacks: Sequence[_TierExecutor]
    ) -> None:
        if load.future.done():
            self._complete_load(load, None)
            return
        num_connections = max(1, _MIN_READ_CONNECTIONS // max(1, len(self._pending_loads)))
        receiver = Receiver(self._local_cache.allocate_payload, num_connections)
        try:
            with executor.breaker.access_tier() as tier:
                record = tier.get(load.info.key, is_use=load.is_use, receiver=receiver)
                allocate = partial(self._local_cache.allocate_loaded, load.info.key)
                chunk = codec.decode(record, load.info, allocate) if record else None
        except Exception as error:
            logger.debug("kvblend: a load from the %s tier failed: %r", executor.name, error)
            chunk = None
        if chunk is None:
            self._submit_read(load, fallbacks)
            return
        self._complete_load(load, LoadResult(self._cache_chunk(load, chunk), executor.name))

    def _cache_chunk(self, load: _PendingLoad, chunk: Chunk) -> Chunk:
        """In the slowest memory tier that it fits. The next hit promotes it to the device."""
        cache = self._local_cache
        cache.record_verified(chunk)
        tier = next(
            (each for each in cache.tiers[::-1] if chunk.nbytes <= each.capacity_bytes), None
        )
        if tier is None:
            return cache.pin_memory(chunk)
        try:
            chunk = cache.copy_for_tier(tier, chunk, "loaded")
        except TierFullError:
            chunk = cache.pin_memory(chunk)
        else:
            with self._lock, suppress(TierFullError):
                if self._pending_loads.get(load.info.key) is load:
                    cache.put(tier, chunk, "loaded")
        if load.is_use:
            with self._lock:
                tier.record_use(load.info.key)
        return chunk

    def _complete_load(self, load: _PendingLoad, result: LoadResult | None) -> None:
        with self._lock:
            if self._pending_loads.get(load.info.key) is load:
                del self._pending_loads[load.info.key]
            if result and not load.future.done():
                self._counters.record_hit(result.tier, result.chunk.nbytes)
        try_set_result(load.future, result)

    def _submit_writes(self, save: _PendingSave, chunk: Chunk) -> None:
        key = chunk.info.key

        def get_timeout_errors() -> dict[str, str]:
            message = (
                f"write of chunk {key} timed out after {SAVE_TIMEOUT_SECONDS:g} s"
                if self._executors
                else f"write of chunk {key} was pending when the store closed"
            )
            with self._lock:
                return save.errors | dict.fromkeys(save.pending_tiers, message)

        self._save_futures.add(save.future)
        save.future.add_done_callback(self._save_futures.discard)
        self._timeout_monitor.add_future(save.future, SAVE_TIMEOUT_SECONDS, get_timeout_errors)
        for executor in self._executors:
            with self._lock:
                pending_bytes = executor.pending_write_bytes
                error_message = executor.breaker.last_error
                if pending_bytes and pending_bytes + chunk.nbytes > MAX_PENDING_WRITE_BYTES:
                    error_message = f"the write queue is full ({MAX_PENDING_WRITE_BYTES} bytes)"
                if not error_message:
                    executor.pending_write_bytes += chunk.nbytes
            if error_message:
                executor.breaker.num_errors += 1
                self._complete_write(save, executor.name, error_message)
            else:
                executor.write_pool.submit(partial(self._write_chunk, save, executor, chunk))

    def _write_chunk(self, save: _PendingSave, executor: _TierExecutor, chunk: Chunk) -> None:
        error_message = None
        try:
            with executor.breaker.access_tier() as tier:
                if not save.future.done() and not tier.refresh_ttl(chunk.info.key):
                    record = codec.encode(chunk, quantise=self.codec == "int8")
                    if save.is_learned:
                        self._learned_writer.write_record(tier, record)
                    else:
                        tier.write(record)
        except Exception as error:
            error_message = str(error) if isinstance(error, TierError) else repr(error)
        with self._lock:
            executor.pending_write_bytes -= chunk.nbytes
        self._complete_write(save, executor.name, error_message)

    def _complete_write(
        self, save: _PendingSave, tier_name: str, error_message: str | None
    ) -> None:
        with self._lock:
            if error_message:
                save.errors[tier_name] = error_message
            save.pending_tiers.discard(tier_name)
            if save.pending_tiers:
                return
        try_set_result(save.future, save.errors)

    def _list_cached_and_loading(self) -> list[ChunkInfo]:
        return self._local_cache.list_infos() + [load.info for load in self._pending_loads.values()]

    def _invalidate_deleted(self, tombstones: Tombstones, tier: SharedTier) -> None:
        """A worker polls for deletions itself, because an idle engine never calls `invalidate`."""
        self._learned_writer.remove_deleted(tier, tombstones)
        with self._lock:
            infos = self._list_cached_and_loading()
        affected = {info.key: info for info in infos if tombstones.is_affected(info)}
        with suppress(TierError):  # a chunk that the tier still has belongs to another document
            for key_batch in batched(list(affected), MAX_BATCH_SIZE, strict=False):
                for entry in tier.lookup(key_batch):
                    del affected[entry.key]
        self.invalidate(list(affected.values()))

    def _check_deadlines(self) -> None:
        self._timeout_monitor.expire_futures()
        self._local_cache.remove_expired()
