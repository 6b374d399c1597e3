"""The results of a blend and of an encoding, and the timer of a blend's phases."""

from dataclasses import dataclass
from itertools import pairwise

import torch

from kvblend.device import Marker
from kvblend.planning.staleness import Staleness
from kvblend.usage import Explanation


@dataclass
class BlendResult:
    num_matched_tokens: int = 0
    num_recomputed_tokens: int = 0  # it includes the stale tokens of earlier turns
    num_forward_tokens: int = 0  # gap tokens and recomputed tokens
    num_repeated_gap_tokens: int = 0  # selected, so computed again; not in the other counts
    explanation: Explanation | None = None
    staleness: Staleness | None = None  # [plan.end], after a blend with the `question` selector
    has_failed: bool = False  # the blend raised, so no stored KV was used


@dataclass(frozen=True)
class EncodeResult:
    nbytes: int  # over all workers
    error: str | None = None


class PhaseTimer:
    """Times consecutive phases on the device's clock, waiting included."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._starts: list[tuple[str | None, Marker]] = []

    def start(self, phase: str | None) -> None:
        """End the current phase and start `phase`, or none."""
        self._starts.append((phase, Marker(self._device)))

    def is_complete(self) -> bool:
        return not self._starts or self._starts[-1][1].is_complete()

    def get_seconds(self) -> dict[str, float]:
        """By phase. The timer must be complete."""
        seconds: dict[str, float] = {}
        for (phase, start), (_, end) in pairwise(self._starts):
            if phase:
                seconds[phase] = seconds.get(phase, 0) + end.get_seconds_since(start)
        return seconds
