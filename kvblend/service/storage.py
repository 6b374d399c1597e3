"""The service's storage: a RAM cache, the disk as primary tier, and optionally Redis and S3."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

from kvblend.service.documents import ServiceDocumentStore
from kvblend.store.base import TierError, TierFullError, TierStats
from kvblend.store.counters import TierCounters
from kvblend.store.documents.tombstones import Tombstones, is_learned
from kvblend.store.entries import (
    POLL_INTERVAL_SECONDS,
    ChunkEntry,
    ChunkFilter,
    DeletionPage,
    JournalPage,
)
from kvblend.store.format.record import Record
from kvblend.store.sync.circuit_breaker import CircuitBreaker
from kvblend.store.sync.deletions import DeletionReplicator
from kvblend.store.sync.journal import MemoryJournal
from kvblend.store.sync.key_tracker import KeyTracker
from kvblend.store.threads import PeriodicTask
from kvblend.store.tiers.disk import DiskTier
from kvblend.store.tiers.eviction import Origin
from kvblend.store.tiers.memory import MemoryTier
from kvblend.store.tiers.shared import SharedTier


class ServiceStorage:
    """A write succeeds if the disk write does. RAM has only copies, and other tiers may be down.

    All methods are thread-safe. One that is named like a method of `SharedTier` has its contract.
    """

    def __init__(self, ram_bytes: int, disk: DiskTier, secondaries: Sequence[SharedTier]) -> None:
        self._ram = MemoryTier[Record]("ram", ram_bytes)
        self._disk = disk
        self._primary = CircuitBreaker(disk)
        self._secondaries = list(map(CircuitBreaker, secondaries))
        self._breakers = [self._primary, *self._secondaries]
        self.documents = ServiceDocumentStore(self._breakers, self._sync_keys)
        self._lock = threading.Lock()  # guards the next four attributes
        self._keys: set[str] = set()  # the union of the key trackers' keys
        self._journal = MemoryJournal()
        self._unrecorded_reads: set[str] = set()  # keys to pass to `DiskTier.mark_read`
        self._counters = TierCounters(self._breakers)
        self._replicator = DeletionReplicator(self._breakers, self._invalidate_deleted)
        self._key_trackers = {breaker: KeyTracker(breaker.tier) for breaker in self._breakers}
        self._key_tracker_locks = {breaker: threading.Lock() for breaker in self._breakers}
        self._pollers = [
            PeriodicTask(
                f"kvblend-keys-{breaker.tier.name}",
                POLL_INTERVAL_SECONDS,
                partial(self._poll_tier, breaker),
            )
            for breaker in self._breakers
        ]

    def read_from_ram(self, key: str, *, is_use: bool = True) -> Record | None:
        """Never blocks on I/O. A use also counts as a read of the chunk on disk."""
        with self._lock:
            record = self._ram.get(key, is_use=is_use) if key in self._keys else None
            if record:
                self._record_hit(key, "ram", record.nbytes, is_use)
        return record

    def peek_ram(self, key: str) -> Record | None:
        """Like `read_from_ram`, but it counts as neither a hit nor a use."""
        with self._lock:
            return self._ram.peek(key) if key in self._keys else None

    def locate_file(self, key: str, *, is_use: bool = True) -> str | None:
        """The path of the chunk's file, for a client that reads it directly. Counts as a hit."""
        for entry in self._disk.lookup([key]):
            with self._lock:
                self._record_hit(key, "disk", entry.nbytes, is_use)
            return str(self._disk.get_path(key))
        return None

    def read(self, key: str, *, is_use: bool = True) -> Record | None:
        """Caches the record in RAM. An error in a tier, including corruption, is a miss there."""
        if record := self.read_from_ram(key, is_use=is_use):
            return record
        for breaker in self._breakers:
            with suppress(TierError), breaker.access_tier() as tier:
                record = tier.get(key, is_use=is_use)
            if record:
                with self._lock:
                    self._counters.record_hit(tier.name, record.nbytes)
                self._cache_in_ram(record, "loaded")
                if is_use:
                    self._ram.record_use(key)
                return record
        return None

    def write(self, record: Record) -> None:
        key = record.info.key
        with self._primary.access_tier() as disk:
            disk.put(record)
            # The disk keeps the first file of a key, whose `document` may differ from this one's.
            if any(entry.document != record.info.document for entry in disk.lookup([key])):
                record = disk.get(key, is_use=False) or record
        self._sync_keys(self._primary)
        self._cache_in_ram(record, "learned" if is_learned(record.info) else "stored")
        self._call_secondary_tiers(lambda tier: tier.put(record))

    def refresh_ttl(self, key: str) -> bool:
        return self._disk.refresh_ttl(key) and all(
            self._call_secondary_tiers(lambda tier: tier.refresh_ttl(key))
        )

    def remove(self, keys: Sequence[str]) -> None:
        self._update_all_tiers(lambda tier: tier.remove(keys))

    def pin(self, keys: Sequence[str], pinned: bool) -> None:
        self._update_all_tiers(lambda tier: tier.pin(keys, pinned))

    def read_deletions(self, cursor: str | None) -> DeletionPage:
        return self._disk.read_deletions(cursor)

    def list_keys(self) -> list[str]:
        self._sync_keys(self._primary)
        with self._lock:
            return list(self._keys)

    def lookup(self, keys: Sequence[str]) -> list[ChunkEntry]:
        entries = self._disk.lookup(keys)
        if missing_keys := list(set(keys) - {entry.key for entry in entries}):
            results = self._call_secondary_tiers(lambda tier: tier.lookup(missing_keys))
            entries += {entry.key: entry for entry in chain(*reversed(results))}.values()
        return entries

    def stream_entries(self) -> Iterator[list[ChunkEntry]]:
        """The entries of all tiers, in batches. It omits those of a secondary tier that fails."""
        yield from self._disk.stream_entries(())
        for breaker in self._secondaries:
            with self._key_tracker_locks[breaker]:
                keys = self._key_trackers[breaker].keys - self._key_trackers[self._primary].keys
            with suppress(TierError), breaker.access_tier() as tier:
                yield from tier.stream_entries(list(keys))

    def select(self, chunk_filter: ChunkFilter) -> Iterator[ChunkEntry]:
        seen_keys = set()
        for breaker in self._breakers:
            with breaker.access_tier() as tier:
                for entry in tier.select(chunk_filter):
                    if entry.key not in seen_keys:
                        seen_keys.add(entry.key)
                        yield entry

    def read_journal(self, cursor: str | None) -> JournalPage:
        self._sync_keys(self._primary)
        with self._lock:
            return self._journal.read_page(cursor, len(self._keys))

    def get_stats(self) -> dict[str, TierStats]:
        usage = {"ram": (len(self._ram), self._ram.used_bytes), "disk": self._disk.get_usage()}
        for breaker in self._secondaries:
            usage[breaker.tier.name] = (len(self._key_trackers[breaker].keys), 0)
        return self._counters.build_stats(usage)

    def get_health(self) -> dict[str, bool]:
        """{tier name: whether its circuit breaker is closed}. Never blocks on I/O."""
        return {breaker.tier.name: not breaker.last_error for breaker in self._breakers}

    def close(self) -> None:
        for poller in self._pollers:
            poller.close()
        self._replicator.close()

    def _call_secondary_tiers[T](self, operation: Callable[[SharedTier], T]) -> list[T]:
        """Returns the results of the calls that did not raise `TierError`."""
        results = []
        for breaker in self._secondaries:
            with suppress(TierError), breaker.access_tier() as tier:
                results.append(operation(tier))
        return results

    def _update_all_tiers[T](self, operation: Callable[[SharedTier], T]) -> list[T]:
        """The disk is first. Errors propagate, so that a partial update is reported."""
        results = []
        for breaker in self._breakers:
            with breaker.access_tier() as tier:
                results.append(operation(tier))
            self._sync_keys(breaker)
        return results

    def _record_hit(self, key: str, tier_name: str, num_bytes: int, is_use: bool) -> None:
        self._counters.record_hit(tier_name, num_bytes)
        if is_use:
            self._unrecorded_reads.add(key)

    def _cache_in_ram(self, record: Record, origin: Origin) -> None:
        if (cached := self._ram.peek(record.info.key)) and cached.info != record.info:
            self._ram.remove([record.info.key])
        with suppress(TierFullError):
            self._ram.put(record, origin)

    def _invalidate_deleted(self, tombstones: Tombstones, tier: SharedTier) -> None:
        self._ram.remove(
            [record.info.key for record in self._ram.items() if tombstones.is_deleted(record.info)]
        )

    def _poll_tier(self, breaker: CircuitBreaker) -> None:
        self._sync_keys(breaker)
        if breaker is self._primary:
            with self._lock:
                read_keys, self._unrecorded_reads = self._unrecorded_reads, set()
                cached_keys = {record.info.key for record in self._ram.items()}
                self._ram.remove(list(cached_keys - self._keys))
            if read_keys:  # otherwise the disk would evict the most-read chunks as unread
                self._disk.mark_read(list(read_keys))

    def _sync_keys(self, breaker: CircuitBreaker) -> None:
        """Apply one tier's changes to `_keys`, and append them to the journal."""
        with self._key_tracker_locks[breaker]:
            key_tracker = self._key_trackers[breaker]
            try:
                changes = key_tracker.poll()
            except TierError:
                if breaker is self._primary:
                    raise
                # Unlist its keys during the outage, so that they are journaled again on recovery.
                changes = dict.fromkeys(key_tracker.keys, False)
                self._key_trackers[breaker] = KeyTracker(breaker.tier)
            with self._lock:
                for key in changes:
                    is_present = any(key in tracker.keys for tracker in self._key_trackers.values())
                    (self._keys.add if is_present else self._keys.discard)(key)
                    self._journal.append_change(key, is_present)
