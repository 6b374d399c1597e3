"""Whether a blend would be faster than prefill.

A profile measured at start-up gives a first estimate of both. The running engine then reports the
actual times, and the ratio of actual to estimated time corrects estimates of a similar size.
"""

import math
import statistics
import time
from collections import deque
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from kvblend.planning.plan import Plan

_MIN_MATCHED_TOKENS = 32
_MIN_OVERLAP_TOKENS = 64
_BLEND_OVERHEAD_SECONDS = 0.002  # the engine steps between a blend's passes and its first token
# A blend must be this many times faster. The threshold is higher until vLLM's own prefill has been
# measured, so close cases are prefilled, which measures it.
_MIN_SPEEDUP, _MIN_UNMEASURED_SPEEDUP = 1.05, 1.25
_MIN_SAMPLES, _MAX_SAMPLES = 3, 7  # their median ignores an outlier, such as a first run
_SAMPLE_TTL_SECONDS = 600  # without expiry, a bucket that was once slow is never measured again
# A bucket without samples uses the ratio of a bucket at one of these offsets, the nearest first.
_NEIGHBOUR_OFFSETS = sorted(
    product(range(-2, 3), repeat=2), key=lambda offset: abs(offset[0]) + abs(offset[1])
)


@dataclass(frozen=True)
class CostProfile:
    """The measured times of kvblend's forward passes and copies."""

    forward_sizes: tuple[int, ...] = (1,)  # numbers of tokens, ascending
    forward_seconds: tuple[float, ...] = (0,)  # a forward pass of each size, from position 0
    query_key_pair_seconds: float = 0  # one query attending to one key, in all layers
    copy_seconds: float = 0  # writing one token's KV from device memory
    upload_seconds: float = 0  # writing one token's KV from host memory to a GPU
    load_seconds: float = 0  # loading one token's KV from the shared tiers

    @property
    def token_seconds(self) -> float:
        """The marginal time of one token in a large forward pass."""
        (size, last_size), (seconds, last_seconds) = (
            (0, *values)[-2:] for values in (self.forward_sizes, self.forward_seconds)
        )
        return (last_seconds - seconds) / (last_size - size)

    def estimate_forward(self, num_tokens: int, mean_position: float) -> float:
        """Seconds for `num_tokens` queries, which attend to `mean_position` keys on average."""
        if not num_tokens:
            return 0
        measured_size = min(num_tokens, self.forward_sizes[-1])
        seconds = float(np.interp(measured_size, self.forward_sizes, self.forward_seconds))
        seconds += (num_tokens - measured_size) * self.token_seconds
        # The measured pass included attention among its own tokens.
        num_extra_keys = max(0, mean_position - measured_size / 2)
        return seconds + num_tokens * num_extra_keys * self.query_key_pair_seconds


class CostBucket(NamedTuple):
    """Work of one kind and a similar size, which shares one correction ratio."""

    kind: str
    size_index: int  # 2 * log2(num_tokens), rounded
    seq_len_index: int  # log2(seq_len), rounded

    @classmethod
    def create(cls, kind: str, num_tokens: int, seq_len: int) -> CostBucket:
        return cls(kind, round(2 * math.log2(num_tokens)), round(math.log2(seq_len)))


@dataclass(frozen=True)
class Estimate:
    """An uncorrected time from the profile. A worker returns it with the actual time."""

    bucket: CostBucket
    seconds: float


class CostModel:
    """Only `record` and assignment to `profile` change its state."""

    def __init__(self, max_num_batched_tokens: int, profile: CostProfile | None = None) -> None:
        self.profile = profile or CostProfile()
        self._max_num_batched_tokens = max_num_batched_tokens
        self._samples: dict[CostBucket, deque[tuple[float, float]]] = {}  # (timestamp, ratio)

    def estimate_step(self, num_tokens: int, seq_len: int) -> Estimate:
        """For one step of vLLM that prefills the last `num_tokens` of `seq_len` tokens."""
        seconds = self.profile.estimate_forward(num_tokens, seq_len - num_tokens / 2)
        return Estimate(CostBucket.create("prefill", num_tokens, seq_len), seconds)

    def estimate_decode_step(self) -> Estimate:
        """For a step in which every request decodes. Batches of all sizes share one ratio."""
        return Estimate(CostBucket("decode", 0, 0), self.profile.forward_seconds[0])

    def estimate_blend(
        self, plan: Plan, kind: str, num_recomputed_tokens: int, num_uploaded_tokens: int
    ) -> Estimate:
        """Excludes loads from shared tiers. Blends of one `kind` share a correction ratio."""
        profile, num_matched = self.profile, plan.num_matched_tokens
        num_unmatched = plan.end - plan.start - num_matched
        if 0 < num_recomputed_tokens < num_matched:
            forward_sizes = (num_unmatched, num_recomputed_tokens + plan.num_repeated_tokens)
        else:
            forward_sizes = (0, num_recomputed_tokens + num_unmatched)
        mean_position = (plan.start + plan.end) / 2
        seconds = sum(profile.estimate_forward(size, mean_position) for size in forward_sizes)
        seconds += num_matched * profile.copy_seconds + num_uploaded_tokens * profile.upload_seconds
        kind += " from the host" if 2 * num_uploaded_tokens > num_matched else ""
        return Estimate(CostBucket.create(kind, max(1, num_matched), plan.end), seconds)

    def record(self, estimate: Estimate, seconds: float) -> None:
        """Add a sample: the work of `estimate` took `seconds`."""
        if estimate.seconds > 0:
            samples = self._samples.setdefault(estimate.bucket, deque(maxlen=_MAX_SAMPLES))
            samples.append((time.monotonic(), seconds / estimate.seconds))

    def is_faster_than_prefill(
        self,
        plan: Plan,
        num_tokens: int,
        estimate: Estimate,
        num_loaded_tokens: int,
        num_waited_steps: int = 0,
        num_lost_steps: float = 0,
    ) -> bool:
        """Compare the latencies of a sequence that starts with `num_tokens` tokens.

        Besides the work of `estimate`, the blend loads `num_loaded_tokens` tokens from shared
        tiers, waits for `num_waited_steps` steps of other requests, and adds `num_lost_steps`
        decode steps.
        """
        if plan.num_matched_tokens < _MIN_MATCHED_TOKENS:
            return False
        prefill_seconds, is_measured = self.predict_prefill(plan.start, num_tokens)
        # vLLM computes at least the last token.
        seconds, _ = self.predict_prefill(min(plan.end, num_tokens - 1), num_tokens)
        seconds += self.correct_estimate(estimate)
        seconds += _BLEND_OVERHEAD_SECONDS + num_loaded_tokens * self.profile.load_seconds
        seconds += num_waited_steps * self.profile.forward_seconds[0]
        if num_lost_steps:
            seconds += num_lost_steps * self.correct_estimate(self.estimate_decode_step())
        min_speedup = _MIN_SPEEDUP if is_measured else _MIN_UNMEASURED_SPEEDUP
        return seconds * min_speedup <= prefill_seconds

    def get_num_overlap_tokens(self, num_loaded_tokens: int) -> int:
        """How many tokens can be prefilled during a load; 0 if under `_MIN_OVERLAP_TOKENS`."""
        profile = self.profile
        seconds = num_loaded_tokens * profile.load_seconds - profile.forward_seconds[0]
        num_tokens = int(seconds / profile.token_seconds) if profile.token_seconds else 0
        return num_tokens if num_tokens >= _MIN_OVERLAP_TOKENS else 0

    def correct_estimate(self, estimate: Estimate) -> float:
        return estimate.seconds * (self._find_ratio(estimate.bucket) or 1)

    def predict_prefill(self, start: int, end: int) -> tuple[float, bool]:
        """Seconds for positions [start, end), and whether their first step has been measured."""
        seconds, ratios = 0.0, []
        for step_start in range(start, end, self._max_num_batched_tokens):
            step_end = min(step_start + self._max_num_batched_tokens, end)
            estimate = self.estimate_step(step_end - step_start, step_end)
            ratios.append(self._find_ratio(estimate.bucket))
            seconds += estimate.seconds * (ratios[-1] or ratios[0] or 1)
        return seconds, ratios[0] is not None

    def _find_ratio(self, bucket: CostBucket) -> float | None:
        """Actual over estimated time in the nearest bucket that has enough recent samples."""
        cutoff = time.monotonic() - _SAMPLE_TTL_SECONDS
        kind, size_index, seq_len_index = bucket
        for size_offset, seq_len_offset in _NEIGHBOUR_OFFSETS:
            neighbour = CostBucket(kind, size_index + size_offset, seq_len_index + seq_len_offset)
            samples = self._samples.get(neighbour)
            if samples and len(samples) >= _MIN_SAMPLES and samples[-_MIN_SAMPLES][0] >= cutoff:
                return statistics.median(
                    ratio for timestamp, ratio in samples if timestamp >= cutoff
                )
        return None
