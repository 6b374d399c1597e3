"""95% confidence intervals, from a seeded bootstrap over cases."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

type Interval = tuple[float, float]

_NUM_RESAMPLES = 2000
_NUM_T_SAMPLES = 100_000
_MIN_DENOMINATOR = 1e-9  # a KL divergence can be 0


def bootstrap_mean_interval(values: Sequence[float]) -> Interval | None:
    """None for fewer than two values. Pass differences for a paired interval."""
    sample = np.array(values)
    return _bootstrap_interval(lambda indices: sample[indices].mean(), len(sample))


def bootstrap_ratio_interval(
    numerators: Sequence[float],
    denominators: Sequence[float],
    statistic: Callable[[NDArray[np.float64]], np.floating],
) -> Interval | None:
    """The paired interval of `statistic(numerators) / statistic(denominators)`."""
    first, second = np.array(numerators), np.maximum(denominators, _MIN_DENOMINATOR)
    return _bootstrap_interval(
        lambda indices: statistic(first[indices]) / statistic(second[indices]), len(first)
    )


def _bootstrap_interval(
    compute_estimate: Callable[[NDArray[np.int64]], np.floating], num_values: int
) -> Interval | None:
    if num_values < 2:
        return None
    estimates = list(map(compute_estimate, _resample_indices(num_values)))
    tail_probability = _compute_tail_probability(num_values)
    low, high = np.quantile(estimates, [tail_probability, 1 - tail_probability])
    return float(low), float(high)


def _resample_indices(num_values: int) -> Iterator[NDArray[np.int64]]:
    random = np.random.default_rng(0)
    return (random.integers(num_values, size=num_values) for _ in range(_NUM_RESAMPLES))


@cache
def _compute_tail_probability(num_values: int) -> float:
    """The expanded percentile, which gives a normal sample the width of Student's t interval.

    With a fixed 2.5%, the interval of five normal values contains their mean in 85% of samples.
    """
    # NumPy can sample the t distribution, but has no quantile function for it.
    t_values = np.random.default_rng(0).standard_t(num_values - 1, _NUM_T_SAMPLES)
    t_quantile = float(np.quantile(np.abs(t_values), 0.95))
    return NormalDist().cdf(-t_quantile * math.sqrt(num_values / (num_values - 1)))
