"""How many of a prompt's matched tokens to recompute."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvblend.config import Options, Quality
from kvblend.planning.plan import Plan

_MAX_MINIMUM_RATIO = 0.35  # of the matched tokens; it caps `Preset.min_num_tokens`
# The same residual causes a larger error in a longer prompt, so it falls in inverse proportion to
# the matched tokens within this range. No longer prompt has been measured.
_MIN_SCALED_TOKENS, _MAX_SCALED_TOKENS = 1600, 4800
_REUSED_RATIO_EXPONENT = 0.75  # the ratio of reused tokens grows with this power of the residual


@dataclass(frozen=True)
class Preset:
    """Recompute the highest-scoring tokens until the others' scores sum to `max_residual`.

    A token's score is its share of the attention on matched tokens times its staleness. Long,
    distinct documents need few tokens, and short or similar ones many. Ratios are of the matched
    tokens, those of earlier turns included.
    """

    max_residual: float
    min_ratio: float
    default_ratio: float  # for estimates, and for selectors whose scores have another unit
    num_extra_tokens: int  # negligible beside the fixed cost of a forward pass
    min_num_tokens: int = 0

    @property
    def is_adaptive(self) -> bool:
        """Whether the budget depends on the scores."""
        return self.max_residual < math.inf

    def get_num_tokens(self, ratio: float, num_matched_tokens: int) -> float:
        minimum = min(self.min_num_tokens, _MAX_MINIMUM_RATIO * num_matched_tokens)
        return max(ratio * num_matched_tokens + self.num_extra_tokens, minimum)

    def get_default_ratio(self, num_matched_tokens: int) -> float:
        if not self.is_adaptive:
            return self.default_ratio
        scale = _get_residual_scale(num_matched_tokens) ** _REUSED_RATIO_EXPONENT
        return 1 - (1 - self.default_ratio) * scale

    def scale_budget(self, num_tokens: float, multiplier: float, num_matched_tokens: int) -> int:
        """No `multiplier` takes the budget below that of `min_ratio`."""
        minimum = self.get_num_tokens(self.min_ratio, num_matched_tokens)
        return min(num_matched_tokens, round(max(minimum, multiplier * max(num_tokens, minimum))))


PRESETS: dict[Quality, Preset] = {
    "fast": Preset(math.inf, 0.02, 0.02, 32, min_num_tokens=96),
    "balanced": Preset(0.06, 0.03, 0.45, 48, min_num_tokens=256),
    "high": Preset(0.04, 0.25, 0.60, 64),
}


def estimate_num_recompute_tokens(
    num_matched_tokens: int, options: Options, budget_multiplier: float = 1
) -> int:
    """The budget before any token is scored. It is final unless `options.is_preset`."""
    if options.selector == "none":
        return 0
    if options.recompute_ratio is not None:
        return round(num_matched_tokens * options.recompute_ratio)
    preset = PRESETS[options.quality or "balanced"]
    ratio = preset.get_default_ratio(num_matched_tokens)
    num_tokens = preset.get_num_tokens(ratio, num_matched_tokens)
    return preset.scale_budget(num_tokens, budget_multiplier, num_matched_tokens)


def get_min_num_recompute_tokens(plan: Plan, options: Options) -> int:
    """A later turn computes its question twice, and recomputes at least as many stale tokens.

    The tokens that a whole conversation computes twice are then at most its matched tokens.
    """
    return plan.num_repeated_tokens if plan.is_later_turn and options.is_preset else 0


def is_selection_wasteful(plan: Plan, num_stale_tokens: int, options: Options) -> bool:
    """Whether a later turn should recompute all stale tokens, so that no further turn selects.

    Each turn that selects computes its question twice.
    """
    if not (plan.is_later_turn and options.is_preset):
        return False
    min_num_tokens = PRESETS[options.quality or "balanced"].min_num_tokens
    return num_stale_tokens <= min_num_tokens + 2 * plan.num_repeated_tokens


def get_num_recompute_tokens(
    scores: NDArray[np.float32], options: Options, budget_multiplier: float
) -> int:
    """A preset's final budget. scores: [num_matched_tokens], non-negative."""
    preset = PRESETS[options.quality or "balanced"]
    num_needed = 0
    if preset.is_adaptive:
        residuals = np.sort(scores).cumsum(dtype=np.float64)
        max_residual = preset.max_residual * _get_residual_scale(len(scores))
        num_needed = len(scores) - int(residuals.searchsorted(max_residual, "right"))
    return preset.scale_budget(num_needed, budget_multiplier, len(scores))


def _get_residual_scale(num_matched_tokens: int) -> float:
    return _MIN_SCALED_TOKENS / min(max(num_matched_tokens, _MIN_SCALED_TOKENS), _MAX_SCALED_TOKENS)
