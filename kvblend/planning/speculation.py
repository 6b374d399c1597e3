"""The decode steps that a blend adds if it leaves the drafter without KV.

Almost no draft is accepted then, so each step yields one token.
"""

from collections import deque

# That a draft token is accepted after full prefill, if those before it were. With three tokens in
# a draft, 58% of all are then accepted, which is about what `benchmarks/speculation.py` measures.
_ACCEPTANCE_PROBABILITY = 0.75
_DEFAULT_OUTPUT_TOKENS = 256
_MAX_SAMPLES = 64


class SpeculationLoss:
    def __init__(self, num_speculative_tokens: int) -> None:
        exponents = range(num_speculative_tokens + 1)
        self._mean_acceptance_length = sum(_ACCEPTANCE_PROBABILITY**each for each in exponents)
        self._output_lengths = deque([_DEFAULT_OUTPUT_TOKENS], maxlen=_MAX_SAMPLES)

    def record_output(self, num_output_tokens: int, max_tokens: int) -> None:
        """An output that reached `max_tokens` gives only a lower bound of its length."""
        if num_output_tokens >= max_tokens:
            num_output_tokens = max(num_output_tokens, _DEFAULT_OUTPUT_TOKENS)
        self._output_lengths.append(num_output_tokens)

    def estimate_lost_steps(self, max_tokens: int, *, ignore_eos: bool = False) -> float:
        """For an output that is as long as the recent ones, up to `max_tokens`."""
        lengths = [max_tokens] if ignore_eos else self._output_lengths
        mean_length = sum(min(length, max_tokens) for length in lengths) / len(lengths)
        return (mean_length - 1) * (1 - 1 / self._mean_acceptance_length)
