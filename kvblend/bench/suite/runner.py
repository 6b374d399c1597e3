"""Running the cases of one workload, except the measurements that the database already has."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from kvblend.bench.answers import build_forced_request, compute_mean_kl
from kvblend.bench.cases import Case
from kvblend.bench.methods import STOCK
from kvblend.bench.options import BenchOptions
from kvblend.bench.passages import PassageStore
from kvblend.bench.prompts import CasePrompt
from kvblend.bench.results import Setup, Trial
from kvblend.bench.runner import BenchRunner
from kvblend.bench.suite.directory import SuiteDatabase
from kvblend.bench.suite.records import PairedTrials, WorkloadPlan
from kvblend.bench.workloads.catalog import Workload
from kvblend.chunk import compute_digest
from kvblend.clients.offline import NUM_TOP_LOGPROBS, Completion, Driver
from kvblend.config import Options


@dataclass(frozen=True)
class SuiteCase:
    case: Case
    index: int  # in its workload
    key: str  # of its results in the database
    workload: Workload
    runner: BenchRunner  # with the workload's prompt and metric


class SuiteRunner:
    def __init__(
        self,
        driver: Driver,
        passage_store: PassageStore,
        database: SuiteDatabase,
        methods: dict[str, Options],
        *,
        stock_digest: str,
        configuration_digest: str,
        num_timed_cases: int,
    ) -> None:
        self._driver, self._passage_store, self._database = driver, passage_store, database
        self._stock_options = methods[STOCK]
        self._methods = {method: options for method, options in methods.items() if method != STOCK}
        self._stock_digest, self._configuration_digest = stock_digest, configuration_digest
        self._num_timed_cases = num_timed_cases
        self._is_warmed_up = False

    def add_workload(
        self, workload: Workload, cases: list[Case], options: BenchOptions
    ) -> list[SuiteCase]:
        """Save the workload's plan. Raises a `ConfigError` if a case is too long."""
        num_answer_tokens = options.max_num_answer_tokens or workload.max_num_answer_tokens
        setup = Setup(
            layout=workload.layout,
            instruction=options.instruction,
            metric=workload.metric or "f1",
            answer_tokens=num_answer_tokens if workload.metric else 1,
            seed=options.seed,
        )
        runner = BenchRunner(
            self._driver, self._passage_store, setup, is_single_line=workload.layout != "summary"
        )
        case_keys = [
            compute_digest(
                runner.build_prompt(case, "" if case.first_question else None).token_ids,
                (case.passages, case.answers, workload.metric, setup.answer_tokens),
            )
            for case in cases
        ]
        digests = {method: compute_digest(each) for method, each in self._methods.items()}
        plan = WorkloadPlan(workload.name, workload.metric, case_keys, digests)
        self._database.extend_plan(self._configuration_digest, plan)
        return [
            SuiteCase(case, index, case_keys[index], workload, runner)
            for index, case in enumerate(cases)
        ]

    def find_missing_methods(self, case_key: str) -> dict[str, Options]:
        return {
            method: options
            for method, options in self._methods.items()
            if not self._database.find_trials(
                self._configuration_digest, case_key, compute_digest(options)
            )
        }

    def run_case(self, suite_case: SuiteCase) -> None:
        # Another process, or a workload with the same case, may have run it by now.
        if not (methods := self.find_missing_methods(suite_case.key)):
            return
        if not self._is_warmed_up:
            all_methods = {STOCK: self._stock_options} | self._methods
            suite_case.runner.warm_up(suite_case.case, all_methods, measure_quality=True)
            self._is_warmed_up = True
        measure = self._measure_quality if suite_case.workload.metric else self._measure_latency
        for options, trials in measure(suite_case, methods):
            digest = compute_digest(options)
            self._database.save_trials(self._configuration_digest, suite_case.key, digest, trials)

    def _measure_latency(
        self, suite_case: SuiteCase, methods: dict[str, Options]
    ) -> Iterator[tuple[Options, PairedTrials]]:
        runner, case = suite_case.runner, suite_case.case
        trials = runner.measure_latency(case, {STOCK: self._stock_options} | methods).trials
        for method, options in methods.items():
            yield options, PairedTrials(case.name, trials[STOCK], trials[method], is_timed=True)

    def _measure_quality(
        self, suite_case: SuiteCase, methods: dict[str, Options]
    ) -> Iterator[tuple[Options, PairedTrials]]:
        runner, case = suite_case.runner, suite_case.case
        self._driver.reset_prefix_cache()
        prompt = first_prompt = runner.build_prompt(case)
        first_stock, is_timed = self._get_stock_output(suite_case, prompt)
        stock = first_stock
        if case.first_question:
            prompt = runner.build_prompt(case, runner.answers.decode_answer(first_stock))
            stock, is_follow_up_timed = self._get_stock_output(suite_case, prompt)
            is_timed &= is_follow_up_timed
        references = case.answers or [runner.answers.decode_answer(stock)]
        stock_trial = runner.build_trial(stock, references, kl=0.0)
        self._passage_store.store_passages(case.passages, methods.values())
        for options in methods.values():
            first_request = build_forced_request(first_prompt, options, first_stock)
            previous_turns = [first_request] if case.first_question else []
            comparison = runner.answers.compare_answer(prompt, options, stock, previous_turns)
            forced = comparison.forced
            kl = compute_mean_kl(stock, forced)
            trial = runner.build_trial(comparison.completion, references, kl)
            if not forced.usage.matched_tokens:  # so its KL is not that of a blend
                trial = replace(trial, usage=forced.usage)
            trials = PairedTrials(
                case.name, stock_trial, trial, has_same_kv=comparison.has_same_kv, is_timed=is_timed
            )
            for turn in comparison.previous_turns:
                kl = compute_mean_kl(first_stock, turn)
                trials.first_turn = Trial(turn.first_token_seconds, turn.usage, kl=kl)
            yield options, trials

    def _get_stock_output(
        self, suite_case: SuiteCase, prompt: CasePrompt
    ) -> tuple[Completion, bool]:
        """The output, and whether it was computed in this call and not read from the database.

        The prefix cache is not reset, so a follow-up does not prefill its first turn again.
        """
        answers = suite_case.runner.answers
        request = answers.build_request(prompt, self._stock_options)
        limits = (request.max_tokens, request.stop_token_ids, NUM_TOP_LOGPROBS)
        key = compute_digest(self._stock_digest, request.prompt_token_ids, limits)
        if suite_case.index >= self._num_timed_cases and (
            saved_completion := self._database.find_stock_output(key)
        ):
            return answers.truncate_answer(saved_completion), False
        (completion,) = self._driver.complete([request])
        self._database.save_stock_output(key, completion)
        return answers.truncate_answer(completion), True
