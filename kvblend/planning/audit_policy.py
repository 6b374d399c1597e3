"""Which blends are compared with full prefill, and how the results change the budget."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from kvblend.config import Options, Quality
from kvblend.planning.plan import BlendSpec

# The mean KL divergence, in nats, above which a preset's budget is raised.
_KL_LIMITS: dict[Quality, float] = {"fast": 0.2, "balanced": 0.04, "high": 0.02}
# A preset's budget is lowered as far as its mean KL divergence stays within this.
_KL_TARGETS: dict[Quality, float] = {"balanced": 0.01, "high": 0.004}
_SMOOTHING_FACTOR = 0.25
_MULTIPLIER_STEP, _BASE_STEP = 1.25, 1.5
_KL_RATIO_PER_BASE_STEP = 2  # about how much one step down raises the KL divergence
_MIN_MULTIPLIER, _MAX_MULTIPLIER = 0.2, 3.0
_MIN_CALIBRATION_AUDITS, _MAX_CALIBRATION_AUDITS = 8, 32  # for each multiplier
_NUM_TARGET_AUDITS = 64  # for each step down; a few prompts have most of the divergence
_NUM_STANDARD_ERRORS = 2


class BudgetController:
    """Scales one preset's recompute budget by its audits' KL divergence.

    The multiplier rises quickly while the divergence exceeds the preset's limit, and then returns
    to a *base*. The base falls slowly while the divergence is well within the preset's target.

    With `needs_calibration`, the preset is not used until audits have confirmed a multiplier, and
    is withdrawn again if the largest multiplier stops being enough.
    """

    def __init__(self, quality: Quality, *, needs_calibration: bool = False) -> None:
        self._kl_limit, self._kl_target = _KL_LIMITS[quality], _KL_TARGETS.get(quality)
        self._needs_calibration = needs_calibration
        self._mean_kl = 0.0  # a moving average
        self._samples: list[float] = []  # of the base, or of the multiplier that is calibrated
        self.budget_multiplier = self._base = self._max_base = 1.0
        self.is_calibrating = needs_calibration
        self.has_failed = False  # calibration has rejected even the largest multiplier

    def update(self, kl_divergence: float, audited_multiplier: float) -> None:
        """A statistical test ignores an audit that ran with another multiplier than it tests."""
        if self.is_calibrating:
            if audited_multiplier == self.budget_multiplier:
                self._calibrate(kl_divergence)
            return
        if self._kl_target and audited_multiplier == self._base:
            self._adjust_base(kl_divergence, self._kl_target)
        # The cap keeps a single outlier from raising the budget of all requests.
        capped = min(kl_divergence, 3 * self._kl_limit)
        self._mean_kl += _SMOOTHING_FACTOR * (capped - self._mean_kl)
        multiplier = self.budget_multiplier
        if self._mean_kl > self._kl_limit:
            if self._needs_calibration and multiplier == _MAX_MULTIPLIER:
                self.is_calibrating = True
                self._samples.clear()
            multiplier = min(_MAX_MULTIPLIER, multiplier * _MULTIPLIER_STEP)
        elif self._mean_kl < self._kl_limit / 2:
            multiplier /= _MULTIPLIER_STEP
        self.budget_multiplier = max(self._base, multiplier)

    def _adjust_base(self, kl_divergence: float, kl_target: float) -> None:
        """Step up as soon as the mean of `_NUM_TARGET_AUDITS` is certain to exceed the target."""
        samples = self._samples
        samples.append(kl_divergence)
        if sum(samples) > kl_target * _NUM_TARGET_AUDITS:
            self._base = min(self._max_base, self._base * _BASE_STEP)
            samples.clear()
        elif len(samples) == _NUM_TARGET_AUDITS:
            mean, margin = _estimate_mean(samples)
            if (mean + margin) * _KL_RATIO_PER_BASE_STEP <= kl_target:
                self._base = max(_MIN_MULTIPLIER, self._base / _BASE_STEP)
            samples.clear()

    def _calibrate(self, kl_divergence: float) -> None:
        """Decide once the limit is outside the confidence interval of the mean."""
        samples = self._samples
        samples.append(kl_divergence)
        if len(samples) < _MIN_CALIBRATION_AUDITS:
            return
        mean, margin = _estimate_mean(samples)
        if mean + margin <= self._kl_limit:
            self.is_calibrating = self.has_failed = False
            self._base = self._max_base = self.budget_multiplier
            self._mean_kl = mean
            samples.clear()
        elif mean - margin > self._kl_limit or len(samples) == _MAX_CALIBRATION_AUDITS:
            self.has_failed = self.budget_multiplier == _MAX_MULTIPLIER
            self.budget_multiplier = min(_MAX_MULTIPLIER, self.budget_multiplier * _BASE_STEP)
            samples.clear()


def _estimate_mean(samples: Sequence[float]) -> tuple[float, float]:
    """The mean, and half the width of its confidence interval."""
    standard_error = math.sqrt(statistics.variance(samples) / len(samples))
    return statistics.fmean(samples), _NUM_STANDARD_ERRORS * standard_error


class AuditPolicy:
    """Samples `audit_ratio` of the blends that use a preset, at even intervals.

    During calibration it samples every blend that was withheld, unless calibration has failed.
    """

    def __init__(self, audit_ratio: float, *, needs_calibration: bool = False) -> None:
        self._audit_ratio = audit_ratio
        self._credit = 0.0
        self.reset(needs_calibration=needs_calibration)

    def reset(self, *, needs_calibration: bool) -> None:
        """Discard the results of all audits."""
        self.needs_calibration = needs_calibration
        self._controllers = {
            quality: BudgetController(quality, needs_calibration=needs_calibration)
            for quality in get_args(Quality)
        }

    def get_budget_multiplier(self, options: Options) -> float:
        return self._controllers[options.quality].budget_multiplier if options.is_preset else 1

    def is_calibrating(self, options: Options) -> bool:
        return options.is_preset and self._controllers[options.quality].is_calibrating

    def sample(self, spec: BlendSpec) -> BlendSpec | None:
        """Count a blend. Returns the blend that its audit must run, if it is sampled."""
        if not (spec.options.is_preset and spec.plan.hits):
            return None
        controller = self._controllers[spec.options.quality]
        if controller.is_calibrating and not controller.has_failed:
            spec = replace(spec, budget_multiplier=controller.budget_multiplier)
        else:
            self._credit += self._audit_ratio
            if self._credit < 1:
                return None
            self._credit -= 1
        # An audit runs in scratch blocks, so it also computes the prefix that the engine had.
        plan = replace(spec.plan, start=0, inherited_staleness=None)
        return replace(spec, plan=plan, num_overlap_tokens=0, is_exclusive=False)

    def record(self, spec: BlendSpec, kl_divergence: float) -> None:
        """`spec` is a result of `sample`."""
        self._controllers[spec.options.quality].update(kl_divergence, spec.budget_multiplier)
