"""Whether blending computes fewer tokens than prefix caching alone, on the current traffic.

A blended prefix that recurs is computed a second time, exactly. If most prefixes recur, as when
each set of documents gets several questions, that costs more than the blends save. Blending then
stops. The ledger goes on recording what blends would have saved and cost, until they would pay.
"""

from collections.abc import Sequence

from kvblend.planning.planner import Decision, count_saved_tokens

# A blend saves at once, and costs until its blocks are evicted. Most costs of the first blends are
# still due, so a lost token starts with this weight, which falls to 1 over one cache turnover.
_INITIAL_LOST_TOKEN_WEIGHT = 3
_DECAY = 0.95  # of the sums that compare blends' actual savings with their estimates
# With the lower limit, blending resumes on traffic that differs from that of the last blends.
_MIN_SAVINGS_RATIO, _MAX_SAVINGS_RATIO = 0.25, 2


class SavingsLedger:
    def __init__(self, hash_block_size: int, num_cache_tokens: int) -> None:
        self._block_size = hash_block_size
        # With this bound, the balance follows a change of traffic within one cache turnover.
        self._max_balance = num_cache_tokens
        self._balance = 0  # in tokens
        self._unblended_hashes: set[bytes] = set()  # blocks that vetoed blends would have salted
        self._actual_sum = self._estimated_sum = 0.0  # of recent first turns' saved tokens
        self._num_matched_tokens = 0  # of all blends, vetoed or not

    @property
    def is_saving_tokens(self) -> bool:
        return self._balance >= 0

    def record_decision(
        self, decision: Decision, block_hashes: Sequence[bytes], num_lost_tokens: int
    ) -> None:
        """`num_lost_tokens` is the part of the request's prefix-cache hit that blends have cost."""
        plan, size = decision.plan, self._block_size
        if self._unblended_hashes:
            recurring = self._unblended_hashes.intersection(block_hashes[: plan.start // size])
            self._unblended_hashes -= recurring
            num_lost_tokens += len(recurring) * size
        num_saved_tokens = decision.num_saved_tokens or 0
        if decision.skip_reason and decision.num_saved_tokens is not None:
            num_saved_tokens = round(num_saved_tokens * self._get_savings_ratio())
            if len(self._unblended_hashes) * size > 2 * self._max_balance:
                self._unblended_hashes.clear()
            self._unblended_hashes.update(
                block_hashes[plan.hits[0].start // size : plan.end // size]
            )
        if decision.num_saved_tokens is not None:
            self._num_matched_tokens += plan.num_matched_tokens
        turnover = min(1, self._num_matched_tokens / self._max_balance)
        weight = turnover + (1 - turnover) * _INITIAL_LOST_TOKEN_WEIGHT
        self._add(num_saved_tokens - round(weight * num_lost_tokens))

    def record_result(self, decision: Decision, num_reused_tokens: int) -> None:
        """Replace a blend's estimated saving with the actual one."""
        if decision.num_saved_tokens is not None:
            num_saved_tokens = count_saved_tokens(decision.plan, num_reused_tokens)
            self._add(num_saved_tokens - decision.num_saved_tokens)
            if not decision.plan.is_later_turn:
                self._actual_sum = _DECAY * self._actual_sum + num_saved_tokens
                self._estimated_sum = _DECAY * self._estimated_sum + decision.num_saved_tokens

    def _get_savings_ratio(self) -> float:
        """Actual over estimated savings. An optimistic estimate would resume blends that lose."""
        ratio = self._actual_sum / self._estimated_sum if self._estimated_sum > 0 else 1
        return max(_MIN_SAVINGS_RATIO, min(ratio, _MAX_SAVINGS_RATIO))

    def _add(self, num_tokens: int) -> None:
        self._balance = max(-self._max_balance, min(self._balance + num_tokens, self._max_balance))
