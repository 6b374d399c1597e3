"""The scheduler's list of the chunks in the shared tiers."""

import sys
import threading
import time
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, islice
from typing import Literal

import msgspec

from kvblend.chunk import ChunkInfo
from kvblend.config import Settings
from kvblend.store.base import TierError
from kvblend.store.documents.tombstones import Tombstones
from kvblend.store.entries import MAX_BATCH_SIZE, POLL_INTERVAL_SECONDS, ChunkEntry, Deletion
from kvblend.store.spill import ListedChunk, SpillFile, hash_compactly
from kvblend.store.sync.deletions import DeletionFeed
from kvblend.store.sync.key_tracker import KeyTracker
from kvblend.store.threads import (
    LOCK_HANDOVER_SECONDS,
    DaemonThreadPool,
    PeriodicTask,
    create_future,
    logger,
)
from kvblend.store.tiers.factory import open_tiers

MAX_EVENTS_PER_CALL = 128  # the index applies this many in a few milliseconds
# A poll that finds this many saved keys, and at least half of the tier's, streams its entries.
MIN_STREAMED_CHANGES = 2 * MAX_BATCH_SIZE
_STREAM_SECONDS_PER_POLL = 0.05


class CatalogEvent(msgspec.Struct, gc=False):
    chunk: ListedChunk
    kind: Literal["added", "evicted", "deleted"]
    token_bytes: bytes = b""  # of an added chunk, so that indexing it reads no file

    @property
    def info(self) -> ChunkInfo:
        return self.chunk.info


@dataclass
class _TierState:
    key_tracker: KeyTracker
    tier_bit: int
    models: frozenset[str]  # `Catalog._models`, as of the tier's last poll
    # The chunks of TP rank 0 whose model is not in `models`.
    untracked_models_by_key: dict[str, str] = field(default_factory=dict)
    # Changes from `key_tracker` that are not applied yet. They are retried if a lookup fails.
    pending_changes: dict[str, bool] = field(default_factory=dict)
    # Older changes, all of saved chunks, and the entries that will resolve them in bulk.
    streamed_changes: dict[str, bool] = field(default_factory=dict)
    stream: Iterator[list[ChunkEntry]] | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)  # held during a poll


class Catalog:
    """Tracks the TP rank 0 chunks of `models` in the shared tiers, with one thread per tier."""

    def __init__(
        self,
        settings: Settings,
        models: Collection[str],
        on_deleted: Callable[[Tombstones, Container[str]], None] = lambda *_: None,
        on_events: Callable[[], None] = lambda: None,
    ) -> None:
        """A poll calls `on_deleted` with a tier's new deletions and the keys that remain there.

        It calls `on_events` after each batch that it queues. Events hold token ids until taken.
        """
        self.tiers = open_tiers(settings)
        self._models, self._on_deleted = frozenset(models), on_deleted
        self._on_events = on_events
        self._deletion_feed = DeletionFeed()
        self._tombstones_lock = threading.Lock()  # orders the replacements of the next attribute
        self._tombstones = Tombstones([])
        self._lock = threading.Lock()  # guards the next three attributes
        self._spill_file = SpillFile()
        self._present: dict[str, ListedChunk] = {}
        # By kind, in the order in which they are taken, and then by key.
        self._events: dict[str, dict[str, CatalogEvent]] = {
            kind: {} for kind in ("deleted", "evicted", "added")
        }
        self._is_closed = False
        self._states = {
            tier.name: _TierState(KeyTracker(tier), 1 << index, self._models)
            for index, tier in enumerate(self.tiers)
        }
        self._pools: dict[str, DaemonThreadPool] = {}  # by tier name; started by `set_models`
        self._pollers = [
            PeriodicTask(
                f"kvblend-catalog-{tier.name}",
                POLL_INTERVAL_SECONDS,
                partial(self._poll_until_current, tier.name),
                on_stop=partial(self._close_tier, tier.name),
            )
            for tier in self.tiers
        ]

    @property
    def has_events(self) -> bool:
        return any(self._events.values())

    def set_models(self, models: Collection[str]) -> list[Future[None]]:
        """Track these models. A chunk of any other is reported as evicted. Never blocks.

        Each tier's future is done once its events are queued, or its poll has failed.
        """
        self._models = frozenset(models)
        futures: dict[str, Future[None]] = {name: create_future() for name in self._states}
        for name, future in futures.items():
            if name not in self._pools:
                self._pools[name] = DaemonThreadPool(f"kvblend-models-{name}", 1)
            self._pools[name].submit(partial(self._poll_and_notify, name, future))
        return list(futures.values())

    def take_events(self) -> list[CatalogEvent]:
        """Remove and return at most `MAX_EVENTS_PER_CALL` queued events, deletions first.

        It waits for no poller: while one holds the lock, the events stay queued for the next call.
        """
        events: list[CatalogEvent] = []
        if not self._lock.acquire(blocking=False):
            return events
        try:
            for kind, queue in self._events.items():
                for key in list(islice(queue, MAX_EVENTS_PER_CALL - len(events))):
                    events.append(event := queue.pop(key))
                    if kind != "added":
                        self._spill_file.release_chunk(event.chunk)
        finally:
            self._lock.release()
        return events

    def poll_tier(self, tier_name: str) -> bool:
        """Apply a tier's deletions and a batch of its latest changes. Returns whether more remain.

        It blocks on the tier, and raises `TierError`.
        """
        state = self._states[tier_name]
        with state.lock:
            deletions = self._deletion_feed.poll(state.key_tracker.tier)
            remaining_keys: Container[str] = ()
            try:
                self._queue_changes(state, state.key_tracker.poll())
                remaining_keys = state.key_tracker.keys
            finally:
                if deletions:  # the feed returns them only once
                    self._apply_deletions(deletions, remaining_keys)
            self._update_models(state)
            self._apply_pending_changes(state)
            deadline = time.monotonic() + _STREAM_SECONDS_PER_POLL
            while state.stream and time.monotonic() < deadline:
                self._apply_streamed_batch(state, state.stream)
            with self._lock:
                self._spill_file.erase_released_slots()
            return bool(state.pending_changes or state.stream)

    def close(self) -> None:
        self._is_closed = True
        for poller in self._pollers:
            poller.close()
        for pool in self._pools.values():
            pool.close()
        self._spill_file.close()

    def _close_tier(self, tier_name: str) -> None:
        state = self._states[tier_name]
        state.stream = None  # closes it, as soon as no other thread is reading it
        state.key_tracker.tier.close()

    def _poll_until_current(self, tier_name: str) -> None:
        while not self._is_closed and self.poll_tier(tier_name):
            time.sleep(LOCK_HANDOVER_SECONDS)

    def _poll_and_notify(self, tier_name: str, future: Future[None]) -> None:
        try:
            with suppress(TierError):  # the tier's poller logs the error, and retries
                self._poll_until_current(tier_name)
        finally:
            future.set_result(None)

    def _queue_changes(self, state: _TierState, changes: dict[str, bool]) -> None:
        tracker = state.key_tracker
        min_saves = max(MIN_STREAMED_CHANGES, len(tracker.keys) // 2)
        if not state.stream and sum(changes.values()) >= min_saves:
            state.streamed_changes = changes
            state.stream = tracker.tier.stream_entries(list(changes))
            # The stream resolves no removal, and no key that has an older change.
            changes = {
                key: is_present
                for key, is_present in changes.items()
                if not is_present or key in state.pending_changes
            }
        for key, is_present in changes.items():
            state.streamed_changes.pop(key, None)
            state.pending_changes[key] = is_present

    def _update_models(self, state: _TierState) -> None:
        """Look up again the chunks of the models that were added or removed."""
        if (models := self._models) is state.models:
            return
        removed_models, state.models = state.models - models, models
        keys = [key for key, model in state.untracked_models_by_key.items() if model in models]
        if removed_models:
            keys += [
                chunk.key
                for chunk in self._list_chunks()
                if chunk.model in removed_models and chunk.tier_mask & state.tier_bit
            ]
        for key in keys:
            state.pending_changes.setdefault(key, True)

    def _apply_pending_changes(self, state: _TierState) -> None:
        pending = state.pending_changes
        changes = dict(pending.popitem() for _ in range(min(len(pending), MAX_BATCH_SIZE)))
        saved_keys = [key for key, is_present in changes.items() if is_present]
        try:
            entries = state.key_tracker.tier.lookup(saved_keys) if saved_keys else []
        except Exception:
            pending |= changes
            raise
        for key in changes:
            state.untracked_models_by_key.pop(key, None)
        self._apply_entries(state, entries, changes.keys() - {entry.key for entry in entries})

    def _apply_streamed_batch(self, state: _TierState, stream: Iterator[list[ChunkEntry]]) -> None:
        """If the stream ends or fails, the remaining changes are looked up by key."""
        changes, entries = state.streamed_changes, None
        try:
            entries = next(stream, None)
        except TierError as error:  # an older service has no such route
            logger.warning("kvblend: the bulk listing failed, so it continues by key: %s", error)
        finally:
            if entries is None:
                state.stream, state.streamed_changes = None, {}
                state.pending_changes = changes | state.pending_changes
        if entries:
            self._apply_entries(state, [each for each in entries if changes.pop(each.key, None)])

    def _apply_entries(
        self, state: _TierState, entries: Sequence[ChunkEntry], absent_keys: Collection[str] = ()
    ) -> None:
        tracked_entries, absent_keys = [], list(absent_keys)
        for entry in entries:
            if not entry.shard and entry.model in state.models:
                tracked_entries.append(entry)
                continue
            absent_keys.append(entry.key)
            if not entry.shard:
                state.untracked_models_by_key[sys.intern(entry.key)] = sys.intern(entry.model)
        with self._lock:
            for key in absent_keys:
                self._mark_absent(key, state.tier_bit)
            self._mark_present(tracked_entries, state.tier_bit)
        self._on_events()

    def _mark_present(self, entries: Sequence[ChunkEntry], tier_bit: int) -> None:
        if self._deletion_feed.deletions:  # they may not have been replicated to this tier yet
            is_deleted = self._tombstones.is_deleted
            entries = [entry for entry in entries if not is_deleted(entry, entry.stored)]
        new_entries = []
        for entry in entries:
            if chunk := self._present.get(entry.key):
                chunk.stored_at = max(chunk.stored_at, entry.stored)
                chunk.tier_mask |= tier_bit
            else:
                new_entries.append(entry)
        additions = self._events["added"]
        for chunk, entry in zip(self._spill_file.add_chunks(new_entries), new_entries, strict=True):
            chunk.tier_mask = tier_bit
            self._present[chunk.key] = chunk
            additions[chunk.key] = CatalogEvent(chunk, "added", entry.token_bytes)

    def _mark_absent(self, key: str, tier_bit: int) -> None:
        if chunk := self._present.get(key):
            chunk.tier_mask &= ~tier_bit
            if not chunk.tier_mask:
                self._remove_chunk(CatalogEvent(chunk, "evicted"))

    def _apply_deletions(self, deletions: list[Deletion], remaining_keys: Container[str]) -> None:
        tombstones = Tombstones(deletions)
        self._on_deleted(tombstones, remaining_keys)
        with self._tombstones_lock:
            self._tombstones = Tombstones(self._deletion_feed.deletions)
        # A chunk's document label may be in the spill file, so its hash is tested first.
        selectors, keys = {deletion.selector for deletion in deletions}, tombstones.keys
        document_hashes = {hash_compactly(each.document) for each in selectors if each.document}
        tenants = {each.tenant for each in selectors if not each.document}
        candidates = (
            chunk
            for chunk in self._list_chunks()
            if chunk.document_hash in document_hashes
            or chunk.key in keys
            or (tenants and (None in tenants or chunk.tenant in tenants))
        )
        for chunk_batch in batched(candidates, MAX_EVENTS_PER_CALL, strict=False):
            with self._lock:
                for chunk in chunk_batch:
                    if (
                        chunk.key not in remaining_keys
                        and self._present.get(chunk.key) is chunk
                        and tombstones.is_selected(chunk.info, chunk.stored_at)
                    ):
                        self._remove_chunk(CatalogEvent(chunk, "deleted"))
            self._on_events()

    def _list_chunks(self) -> list[ListedChunk]:
        with self._lock:
            return list(self._present.values())

    def _remove_chunk(self, event: CatalogEvent) -> None:
        """A removal cancels a queued addition, which would otherwise be taken after it."""
        key, queue = event.chunk.key, self._events[event.kind]
        del self._present[key]
        if self._events["added"].pop(key, None) and (event.kind == "evicted" or key in queue):
            self._spill_file.release_chunk(event.chunk)
        else:
            queue[key] = event
