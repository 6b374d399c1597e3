"""The circuit breaker of a shared tier."""

from collections.abc import Iterator
from contextlib import contextmanager

from kvblend.store.base import TierUnavailableError
from kvblend.store.tiers.shared import SharedTier


class CircuitBreaker:
    """One `TierUnavailableError` opens it. Only a poll by `DeletionReplicator` closes it."""

    def __init__(self, tier: SharedTier) -> None:
        self.tier = tier
        self.last_error: str | None = None  # None while the breaker is closed
        self.num_errors = 0

    @contextmanager
    def access_tier(self) -> Iterator[SharedTier]:
        """Raises `TierUnavailableError` if the breaker is open. Counts every exception."""
        try:
            if self.last_error:
                raise TierUnavailableError(self.last_error)
            try:
                yield self.tier
            except TierUnavailableError as error:
                self.last_error = str(error)
                raise
        except Exception:
            self.num_errors += 1
            raise
