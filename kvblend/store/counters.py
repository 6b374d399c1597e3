"""Hit and error counters for each tier."""

from collections import Counter
from collections.abc import Mapping, Sequence

from kvblend.store.base import TierStats
from kvblend.store.sync.circuit_breaker import CircuitBreaker


class TierCounters:
    """Counters by tier name. It has no lock: the owner serialises calls of `record_hit`."""

    def __init__(self, breakers: Sequence[CircuitBreaker]) -> None:
        self._breakers = breakers  # they count the errors of the shared tiers
        self._num_hits: Counter[str] = Counter()
        self._hit_bytes: Counter[str] = Counter()
        self._num_errors: Counter[str] = Counter()

    def record_hit(self, tier_name: str, num_bytes: int) -> None:
        self._num_hits[tier_name] += 1
        self._hit_bytes[tier_name] += num_bytes

    def record_error(self, tier_name: str) -> None:
        self._num_errors[tier_name] += 1

    def has_hits(self, tier_name: str) -> bool:
        return self._num_hits[tier_name] > 0

    def build_stats(self, usage: Mapping[str, tuple[int, int]]) -> dict[str, TierStats]:
        """`usage` maps the name of each tier to report to its (num_chunks, used_bytes)."""
        num_errors = self._num_errors + Counter(
            {breaker.tier.name: breaker.num_errors for breaker in self._breakers}
        )
        return {
            name: TierStats(*sizes, self._num_hits[name], self._hit_bytes[name], num_errors[name])
            for name, sizes in usage.items()
        }
