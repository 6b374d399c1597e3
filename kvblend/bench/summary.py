"""Aggregation of the measurements into one row per method.

The field names of the structs are the keys of `kvblend bench --json`.
"""

from collections import Counter
from statistics import fmean

import msgspec
import numpy as np

from kvblend.bench.intervals import Interval, bootstrap_mean_interval
from kvblend.bench.methods import STOCK
from kvblend.bench.results import CaseResult, Results, ThroughputResult
from kvblend.errors import KVBlendError
from kvblend.usage import SkipReason


class SpeedMetrics(msgspec.Struct):
    """Time to first token."""

    median_seconds: float
    p99_seconds: float
    speedup: float  # stock's median divided by `median_seconds`


class QualityMetrics(msgspec.Struct):
    score: float
    change: float  # from stock's score
    change_interval: Interval | None
    same_answer: float  # the fraction of answers that equal stock's
    kl: float
    kl_interval: Interval | None
    score_by_set: dict[str, float]


class ThroughputMetrics(msgspec.Struct):
    requests_per_second: float
    speedup: float


class MethodSummary(msgspec.Struct, kw_only=True, omit_defaults=True):
    method: str
    speed: SpeedMetrics | None
    quality: QualityMetrics | None
    throughput: ThroughputMetrics | None
    requests: int
    matched: float  # the fraction of the prompt tokens
    recomputed: float | None  # the fraction of the matched tokens
    declined: dict[str, int]  # the number of requests that reused nothing, by skip reason
    skipped_tokens: dict[str, int] = {}  # stored tokens that the other requests did not reuse


def summarize_results(results: Results) -> list[MethodSummary]:
    return [summarize_method(results.cases, method, results.loads) for method in results.methods]


def check_methods_blended(summaries: list[MethodSummary]) -> None:
    """Raise if a method never blended, since its measurements are then those of stock vLLM.

    `look_alike` is the expected result for prompts that need full prefill to be answered correctly.
    """
    unblended_methods = [
        f"{summary.method} ({', '.join(summary.declined)})"
        for summary in summaries
        if summary.declined
        and not summary.matched
        and SkipReason.LOOK_ALIKE not in summary.declined
    ]
    if unblended_methods:
        raise KVBlendError(f"no request was blended for {', '.join(unblended_methods)}")


def summarize_method(
    cases: list[CaseResult], method: str, loads: dict[str, ThroughputResult] | None = None
) -> MethodSummary:
    usages = [case.trials[method].usage for case in cases]
    throughput = None
    if loads and (load := loads.get(method)):
        speedup = loads[STOCK].seconds / load.seconds
        throughput = ThroughputMetrics(len(load.usages) / load.seconds, speedup)
        usages += load.usages
    num_matched = sum(usage.matched_tokens for usage in usages)
    num_recomputed = sum(usage.recomputed_tokens for usage in usages)
    skip_reasons = (
        usage.reason for usage in usages if usage.reason and usage.reason != SkipReason.DISABLED
    )
    skipped_tokens: Counter[str] = Counter()
    for usage in usages:
        if usage.matched_tokens:
            skipped_tokens.update(usage.skipped_tokens)
    return MethodSummary(
        method=method,
        speed=summarize_speed(cases, method),
        quality=summarize_quality(cases, method),
        throughput=throughput,
        requests=len(usages),
        matched=num_matched and num_matched / sum(usage.prompt_tokens for usage in usages),
        recomputed=num_recomputed / num_matched if num_matched else None,
        declined=dict(Counter(skip_reasons)),
        skipped_tokens=dict(skipped_tokens),
    )


def summarize_speed(cases: list[CaseResult], method: str) -> SpeedMetrics | None:
    if not cases:
        return None
    seconds = [case.trials[method].first_token_seconds for case in cases]
    median, p99 = np.percentile(seconds, [50, 99])
    stock_median = np.median([case.trials[STOCK].first_token_seconds for case in cases])
    return SpeedMetrics(float(median), float(p99), float(stock_median / median))


def summarize_quality(cases: list[CaseResult], method: str) -> QualityMetrics | None:
    scores_by_set: dict[str, list[float]] = {}
    score_changes, is_same_answer, kl_values = [], [], []
    for case in cases:
        trial, stock = case.trials[method], case.trials[STOCK]
        if trial.score is not None and stock.score is not None and trial.kl is not None:
            scores_by_set.setdefault(case.name.rpartition(":")[0], []).append(trial.score)
            score_changes.append(trial.score - stock.score)
            is_same_answer.append(trial.answer == stock.answer)
            kl_values.append(trial.kl)
    if not score_changes:
        return None
    return QualityMetrics(
        score=fmean(score for scores in scores_by_set.values() for score in scores),
        change=fmean(score_changes),
        change_interval=bootstrap_mean_interval(score_changes),
        same_answer=fmean(is_same_answer),
        kl=fmean(kl_values),
        kl_interval=bootstrap_mean_interval(kl_values),
        score_by_set={name: fmean(scores) for name, scores in scores_by_set.items()},
    )
