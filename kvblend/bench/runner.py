"""Running cases in one engine, with every method."""

import time
from collections.abc import Iterator, Sequence
from random import Random

from kvblend.bench.answers import AnswerGenerator, compute_mean_kl
from kvblend.bench.cases import Case, list_distinct_passages
from kvblend.bench.isolation import NUM_RESUME_REQUESTS, complete_in_isolation, resume_blending
from kvblend.bench.methods import STOCK
from kvblend.bench.metrics import score
from kvblend.bench.passages import PassageStore
from kvblend.bench.prompts import CasePrompt, build_case_prompt
from kvblend.bench.results import CaseResult, Setup, ThroughputResult, Trial
from kvblend.clients.offline import Completion, CompletionRequest, Driver
from kvblend.config import Options
from kvblend.errors import ConfigError
from kvblend.planning.planner import is_forced

_NUM_WARM_UP_PASSAGES = 3
_NUM_WARM_UP_WORDS = 50


class BenchRunner:
    def __init__(
        self, driver: Driver, passage_store: PassageStore, setup: Setup, *, is_single_line: bool
    ) -> None:
        """With `is_single_line`, an answer ends at its first newline."""
        self._driver, self._passage_store, self._setup = driver, passage_store, setup
        self.answers = AnswerGenerator(driver, setup.answer_tokens, is_single_line=is_single_line)

    def build_prompt(self, case: Case, first_answer: str | None = None) -> CasePrompt:
        """Raises a `ConfigError` if the prompt and its answer exceed `max_model_len`."""
        setup = self._setup
        prompt = build_case_prompt(
            self._driver, case, setup.layout, setup.instruction, first_answer
        )
        num_tokens = len(prompt.token_ids) + setup.answer_tokens
        if num_tokens > self._driver.max_model_len:
            raise ConfigError(
                f"case {case.name} needs {num_tokens:,} tokens, which exceeds max_model_len "
                f"({self._driver.max_model_len:,}); truncate it with --tokens, "
                "or increase max_model_len"
            )
        return prompt

    def warm_up(self, case: Case, methods: dict[str, Options], *, measure_quality: bool) -> None:
        """Run each method on random words of `case`, so that no real passage is cached."""
        random, words = Random(self._setup.seed), " ".join(case.passages).split()
        max_num_characters = sum(map(len, case.passages)) // _NUM_WARM_UP_PASSAGES

        def generate_passage() -> str:
            sample = random.choices(words, k=_NUM_WARM_UP_WORDS)
            return " ".join(word[:12] for word in sample)[:max_num_characters]

        passages = [generate_passage() for _ in range(_NUM_WARM_UP_PASSAGES)]
        self._passage_store.store_passages(passages, methods.values())
        text = "\n\n".join([*passages, case.question])
        token_ids = self._driver.tokenizer.encode(text, add_special_tokens=False)
        for options in methods.values():
            self._driver.reset_prefix_cache()
            request = CompletionRequest(
                token_ids[: self._driver.max_model_len - 2],
                options,
                max_tokens=2,
                return_distributions=measure_quality,
            )
            self._driver.complete([request])

    def measure_latency(self, case: Case, methods: dict[str, Options]) -> CaseResult:
        prompt, trials = self.build_prompt(case), {}
        self._passage_store.store_passages(case.passages, methods.values())
        for method, options in methods.items():
            request = CompletionRequest(prompt.token_ids, options)
            turns = [*_list_previous_turns(prompt, options), request]
            completion = complete_in_isolation(self._driver, turns)[-1]
            trials[method] = Trial(completion.first_token_seconds, completion.usage)
        return CaseResult(case.name, [], trials)

    def measure_quality(self, case: Case, methods: dict[str, Options]) -> CaseResult:
        """The trials also have the time to first token."""
        prompt, stock_options = self.build_prompt(case), methods[STOCK]
        self._passage_store.store_passages(case.passages, methods.values())
        request = self.answers.build_request(prompt, stock_options)
        turns = [*_list_previous_turns(prompt, stock_options), request]
        stock = self.answers.truncate_answer(complete_in_isolation(self._driver, turns)[-1])
        has_references = case.answers and self._setup.layout != "summary"
        references = list(case.answers) if has_references else [self.answers.decode_answer(stock)]
        trials = {STOCK: self.build_trial(stock, references, kl=0.0)}
        for method, options in methods.items():
            if method != STOCK:
                previous_turns = _list_previous_turns(prompt, options)
                comparison = self.answers.compare_answer(prompt, options, stock, previous_turns)
                kl = compute_mean_kl(stock, comparison.forced)
                trials[method] = self.build_trial(comparison.completion, references, kl)
        return CaseResult(case.name, references, trials)

    def build_trial(self, completion: Completion, references: Sequence[str], kl: float) -> Trial:
        answer = self.answers.decode_answer(completion)
        answer_score = score(self._setup.metric, answer, references)
        return Trial(completion.first_token_seconds, completion.usage, answer, answer_score, kl)

    def measure_throughput(
        self, cases: Sequence[Case], methods: dict[str, Options], num_output_tokens: int
    ) -> Iterator[tuple[str, ThroughputResult]]:
        """Yield each method's result. The output length is fixed, so decoding costs the same."""
        prompts = [self.build_prompt(case) for case in cases]
        self._passage_store.store_passages(list_distinct_passages(cases), methods.values())
        for method, options in methods.items():
            requests = [
                CompletionRequest(prompt.token_ids, options, num_output_tokens, stop_token_ids=None)
                for prompt in prompts
            ]
            if options.enabled and not is_forced(options):
                resume_blending(self._driver, requests[0], NUM_RESUME_REQUESTS + len(prompts))
            self._driver.reset_prefix_cache()
            start = time.perf_counter()
            completions = self._driver.complete(requests)
            seconds = time.perf_counter() - start
            num_cached_tokens = sum(completion.num_cached_tokens for completion in completions)
            usages = [completion.usage for completion in completions]
            yield method, ThroughputResult(seconds, num_output_tokens, num_cached_tokens, usages)


def _list_previous_turns(prompt: CasePrompt, options: Options) -> list[CompletionRequest]:
    token_ids = prompt.previous_turn_token_ids
    return [CompletionRequest(token_ids, options)] if token_ids else []
