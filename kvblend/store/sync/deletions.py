"""Reading the shared tiers' deletion logs, and replicating deletions between the tiers."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from kvblend.store.base import TierError
from kvblend.store.documents.tombstones import Tombstones
from kvblend.store.entries import (
    DELETION_RETENTION_SECONDS,
    DOCUMENT_TIMEOUT_SECONDS,
    MAX_DELETION_LOG_LENGTH,
    MIN_DELETION_LOG_LENGTH,
    POLL_INTERVAL_SECONDS,
    Deletion,
)
from kvblend.store.sync.circuit_breaker import CircuitBreaker
from kvblend.store.threads import PeriodicTask
from kvblend.store.tiers.shared import SharedTier


def trim_deletions(deletions: set[Deletion]) -> set[Deletion]:
    """Those of `deletions` that a log would keep."""
    if len(deletions) <= MIN_DELETION_LOG_LENGTH:
        return deletions
    cutoff = time.time() - DELETION_RETENTION_SECONDS
    num_recent = sum(deletion.time > cutoff for deletion in deletions)
    length = min(max(num_recent, MIN_DELETION_LOG_LENGTH), MAX_DELETION_LOG_LENGTH)
    if length == len(deletions):
        return deletions
    # The hash breaks ties, so that a record that was dropped cannot displace another later.
    return set(sorted(deletions, key=lambda deletion: (deletion.time, hash(deletion)))[-length:])


class DeletionFeed:
    """Reads the deletion logs of several tiers incrementally, and keeps their union.

    Different tiers may be polled concurrently, each by one thread.
    """

    def __init__(self) -> None:
        self.deletions: set[Deletion] = set()  # replaced, never mutated, so reads need no lock
        self._lock = threading.Lock()
        self._cursors: dict[SharedTier, str] = {}

    def poll(self, tier: SharedTier) -> list[Deletion]:
        """Return the deletions logged in `tier` since its last poll; add them to `deletions`."""
        page = tier.read_deletions(self._cursors.get(tier))
        self._cursors[tier] = page.cursor
        if page.deletions:
            with self._lock:
                self.deletions = trim_deletions(self.deletions | set(page.deletions))
        return page.deletions


class DeletionReplicator:
    """Applies each tier's deletions to the other tiers, with one thread per tier.

    The threads call `on_deleted` with a tier that has applied the deletions, so that the owner
    invalidates its copies. Their polls also open and close the circuit breakers, and `close`
    closes the tiers. A read-only tier is not changed.
    """

    def __init__(
        self,
        breakers: Sequence[CircuitBreaker],
        on_deleted: Callable[[Tombstones, SharedTier], None],
    ) -> None:
        self._on_deleted = on_deleted
        self._feed = DeletionFeed()
        self._applied_deletions = {breaker.tier: set[Deletion]() for breaker in breakers}
        self._pollers = [
            PeriodicTask(
                f"kvblend-deletions-{breaker.tier.name}",
                POLL_INTERVAL_SECONDS,
                partial(self._poll_tier, breaker),
                on_stop=breaker.tier.close,
            )
            for breaker in breakers
        ]

    @property
    def deletions(self) -> set[Deletion]:
        """The union of the tiers' logs. The set is replaced when it changes."""
        return self._feed.deletions

    def close(self) -> None:
        for poller in self._pollers:
            poller.close()

    def _poll_tier(self, breaker: CircuitBreaker) -> None:
        tier = breaker.tier
        try:
            if new_deletions := self._feed.poll(tier):
                self._mark_applied(tier, new_deletions)
                self._on_deleted(Tombstones(new_deletions), tier)
            missing = set(filter(_is_due, self._feed.deletions - self._applied_deletions[tier]))
            if missing and not tier.is_read_only:
                tier.documents.apply_deletions(missing)
                self._mark_applied(tier, missing)
                # The chunks may have been loaded from this tier since they were invalidated.
                self._on_deleted(Tombstones(missing), tier)
        except TierError as error:  # a tier that may still have deleted chunks must not be used
            breaker.last_error = str(error)
            raise
        breaker.last_error = None

    def _mark_applied(self, tier: SharedTier, deletions: Iterable[Deletion]) -> None:
        applied = self._applied_deletions[tier].union(deletions)
        self._applied_deletions[tier] = applied & self._feed.deletions


def _is_due(deletion: Deletion) -> bool:
    """A replacement waits for its writer, which must find the old version to keep its pin."""
    is_replacement = deletion.detail and deletion.detail.replaced
    return not is_replacement or time.time() > deletion.time + DOCUMENT_TIMEOUT_SECONDS
