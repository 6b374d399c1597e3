"""Counting the tokens that an engine's model computes. The engine core must be in this process.

A hook on the model would miss the replays of CUDA graphs. So vLLM's tokens are counted in its
scheduler, and kvblend's are those that the workers have reported.
"""

from collections import Counter
from typing import Any

from kvblend.clients.offline import TokenCounts
from kvblend_vllm.compat.offline import (
    list_scheduler_connectors,
    observe_scheduled_tokens,
    step_until_idle,
)


class TokenCounter:
    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._scheduled_token_counts: list[int] = []
        observe_scheduled_tokens(llm, self._scheduled_token_counts.append)
        self._previous_totals = self._get_forward_token_totals()

    def take_counts(self) -> TokenCounts:
        """Finish the background work, and return the counts since the last call."""
        step_until_idle(self._llm)
        counts = TokenCounts(request_path=sum(self._scheduled_token_counts))
        self._scheduled_token_counts.clear()
        totals = self._get_forward_token_totals()
        increments, self._previous_totals = totals - self._previous_totals, totals
        return counts + TokenCounts(**increments)

    def _get_forward_token_totals(self) -> Counter[str]:
        """By field of `TokenCounts`. It is empty for an engine without kvblend."""
        totals: Counter[str] = Counter()
        for connector in list_scheduler_connectors(self._llm):
            totals.update(getattr(connector, "forward_token_totals", {}))
        return totals
