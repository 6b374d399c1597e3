"""Aggregation of a suite's results into one row per workload and method.

The field names of the structs are the keys of `kvblend bench --suite --json`.
"""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median

import msgspec
import numpy as np
from msgspec.structs import replace

from kvblend.bench.intervals import Interval, bootstrap_mean_interval, bootstrap_ratio_interval
from kvblend.bench.methods import STOCK
from kvblend.bench.options import Metric
from kvblend.bench.results import CaseResult, Trial
from kvblend.bench.suite.directory import SuiteDatabase, open_database
from kvblend.bench.suite.fingerprints import compute_source_digest
from kvblend.bench.suite.records import Configuration, PairedTrials
from kvblend.bench.summary import (
    MethodSummary,
    summarize_method,
    summarize_quality,
    summarize_speed,
)

POOLED_NAME = "pooled"  # of the rows that pool all workloads other than timing
BASELINE_METHOD = "cacheblend"

type _Results = Sequence[PairedTrials | None]  # None for each case that has not run
type _ResultsByMethod = dict[str, _Results]


class BlendMetrics(msgspec.Struct):
    recomputed: float  # the fraction of the matched tokens
    kl: float
    kl_interval: Interval | None


class PairedMetrics(msgspec.Struct):
    """Two series of requests, over the cases in which both were blended."""

    cases: int
    reference: BlendMetrics
    compared: BlendMetrics
    kl_ratio: float | None  # `compared.kl` divided by `reference.kl`; None if that is 0
    kl_ratio_interval: Interval | None
    score_change: float | None  # from the reference; None if that has no score
    score_change_interval: Interval | None


class SuiteRow(msgspec.Struct, kw_only=True):
    workload: str
    metric: Metric | None  # None for a timing workload, and for a pooled row
    is_timing: bool
    planned_cases: int
    summary: MethodSummary  # its `quality` is over the blended cases, and `speed` the timed ones
    prompt_tokens: float | None = None  # the median
    kl_with_declined: float | None = None
    kv_mismatches: int = 0  # cases whose KL run did not have the KV of their answer's run
    follow_up: PairedMetrics | None = None  # the reference is the first turn
    baseline: PairedMetrics | None = None  # the reference is `BASELINE_METHOD`
    timed_cases: int = 0  # those in which stock ran just before the method
    stock_seconds: float | None = None  # the median time to first token
    speedup_interval: Interval | None = None


class SuiteReport(msgspec.Struct):
    configuration: Configuration
    is_current: bool  # whether the installed source is the one that was measured
    rows: list[SuiteRow]


def summarize_directory(directory: Path, digest: str | None = None) -> list[SuiteReport]:
    """One report for the configuration `digest`, or for each one of the installed source.

    If a model and engine have no configuration of the installed source, their latest is reported.
    """
    source_digest = compute_source_digest()
    with open_database(directory, create=False) as database:
        configurations = database.list_configurations()
        if digest:
            selected = [each for each in configurations if each.digest == digest]
        else:
            selected = [each for each in configurations if each.source_digest == source_digest]
            latest = {(each.model, each.engine): each for each in configurations}
            current = {(each.model, each.engine) for each in selected}
            selected += [each for key, each in latest.items() if key not in current]
        return [
            SuiteReport(each, each.source_digest == source_digest, _list_rows(database, each))
            for each in selected
        ]


def _list_rows(database: SuiteDatabase, configuration: Configuration) -> list[SuiteRow]:
    rows = []
    quality_results: list[_ResultsByMethod] = []  # one for each workload
    for plan in database.list_plans(configuration.digest):
        results_by_method: _ResultsByMethod = {
            method: [
                database.find_trials(configuration.digest, case_key, options_digest)
                for case_key in plan.case_keys
            ]
            for method, options_digest in plan.options_digests.items()
        }
        for method, results in results_by_method.items():
            row = _build_row(plan.name, method, results, is_timing=plan.metric is None)
            row.metric, row.follow_up = plan.metric, _compare_turns(results)
            row.baseline = _compare_with_baseline([results_by_method], method)
            _add_speed(row, results)
            rows.append(row)
        if plan.metric:
            quality_results.append(results_by_method)
    return rows + (_list_pooled_rows(quality_results) if len(quality_results) > 1 else [])


def _list_pooled_rows(workloads: Sequence[_ResultsByMethod]) -> list[SuiteRow]:
    """They have no speed-up, because their prompts differ in length."""
    rows = []
    for method in dict.fromkeys(method for workload in workloads for method in workload):
        results = [each for workload in workloads for each in workload.get(method, ())]
        row = _build_row(POOLED_NAME, method, results, is_timing=False)
        row.baseline = _compare_with_baseline(workloads, method)
        rows.append(row)
    return rows


def _build_row(workload: str, method: str, results: _Results, *, is_timing: bool) -> SuiteRow:
    pairs = list(filter(None, results))
    cases = _list_case_results(pairs, method)
    summary = replace(summarize_method(cases, method), speed=None)
    row = SuiteRow(
        workload=workload,
        metric=None,
        is_timing=is_timing,
        planned_cases=len(results),
        summary=summary,
        kv_mismatches=sum(not each.has_same_kv for each in pairs),
    )
    if pairs:
        row.prompt_tokens = median(each.trial.usage.prompt_tokens for each in pairs)
    if summary.quality:
        row.kl_with_declined = summary.quality.kl
        blended_cases = [case for case in cases if case.trials[method].usage.matched_tokens]
        summary.quality = summarize_quality(blended_cases, method)
    return row


def _add_speed(row: SuiteRow, results: _Results) -> None:
    if not (pairs := [each for each in results if each and each.is_timed]):
        return
    stock_seconds = [each.stock.first_token_seconds for each in pairs]
    seconds = [each.trial.first_token_seconds for each in pairs]
    method = row.summary.method
    row.summary.speed = summarize_speed(_list_case_results(pairs, method), method)
    row.timed_cases, row.stock_seconds = len(pairs), median(stock_seconds)
    row.speedup_interval = bootstrap_ratio_interval(stock_seconds, seconds, np.median)


def _list_case_results(pairs: Sequence[PairedTrials], method: str) -> list[CaseResult]:
    return [
        CaseResult(each.case_name, [], {STOCK: each.stock, method: _merge_turns(each)})
        for each in pairs
    ]


def _merge_turns(pair: PairedTrials) -> Trial:
    """A follow-up's usage omits the tokens that the first turn recomputed in the same KV."""
    usage = pair.trial.usage
    if not pair.first_turn:
        return pair.trial
    num_tokens = usage.recomputed_tokens + pair.first_turn.usage.recomputed_tokens
    usage = replace(usage, recomputed_tokens=min(num_tokens, usage.matched_tokens))
    return replace(pair.trial, usage=usage)


def _compare_turns(results: _Results) -> PairedMetrics | None:
    return _compare_trials(
        [(each.first_turn, each.trial) for each in results if each and each.first_turn]
    )


def _compare_with_baseline(
    workloads: Sequence[_ResultsByMethod], method: str
) -> PairedMetrics | None:
    return _compare_trials(
        [
            (_merge_turns(reference), _merge_turns(compared))
            for workload in workloads
            if method != BASELINE_METHOD and {BASELINE_METHOD, method} <= workload.keys()
            for reference, compared in zip(workload[BASELINE_METHOD], workload[method], strict=True)
            if reference and compared
        ]
    )


def _compare_trials(pairs: Sequence[tuple[Trial, Trial]]) -> PairedMetrics | None:
    """Each pair is (reference, compared). None if no pair has two blends with a KL."""
    pairs = [
        pair
        for pair in pairs
        if all(trial.usage.matched_tokens and trial.kl is not None for trial in pair)
    ]
    if not pairs:
        return None
    reference_trials, compared_trials = zip(*pairs, strict=True)
    reference, compared = map(_summarize_blends, (reference_trials, compared_trials))
    score_changes = [
        second.score - first.score
        for first, second in pairs
        if first.score is not None and second.score is not None
    ]
    return PairedMetrics(
        cases=len(pairs),
        reference=reference,
        compared=compared,
        kl_ratio=compared.kl / reference.kl if reference.kl else None,
        kl_ratio_interval=bootstrap_ratio_interval(
            _list_kl_values(compared_trials), _list_kl_values(reference_trials), np.mean
        ),
        score_change=fmean(score_changes) if score_changes else None,
        score_change_interval=bootstrap_mean_interval(score_changes),
    )


def _summarize_blends(trials: Sequence[Trial]) -> BlendMetrics:
    num_matched = sum(trial.usage.matched_tokens for trial in trials)
    num_recomputed = sum(trial.usage.recomputed_tokens for trial in trials)
    kl_values = _list_kl_values(trials)
    return BlendMetrics(
        num_recomputed / num_matched, fmean(kl_values), bootstrap_mean_interval(kl_values)
    )


def _list_kl_values(trials: Sequence[Trial]) -> list[float]:
    return [trial.kl for trial in trials if trial.kl is not None]
