"""Generating a method's answer, and comparing it with stock's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from kvblend.bench.isolation import complete_in_isolation
from kvblend.bench.metrics import compute_truncated_kl
from kvblend.bench.prompts import CasePrompt
from kvblend.clients.offline import Completion, CompletionRequest, Driver
from kvblend.config import Options
from kvblend.errors import KVBlendError

_LINE_TERMINATORS = ("\n", "\n\n", ".\n", ".\n\n")
_LOGPROB_TOLERANCE = 2e-3  # float32 rounding differs with the shape of a batch


@dataclass(frozen=True)
class Comparison:
    completion: Completion  # decoded freely
    forced: Completion  # along stock's answer; it is `completion` if that has the same tokens
    previous_turns: list[Completion]  # those that preceded `completion`

    @property
    def has_same_kv(self) -> bool:
        """Whether both runs have the same distributions, up to the first token that differs."""
        free, forced = self.completion, self.forced
        steps = zip(free.distributions, forced.distributions, strict=False)
        for index, (first, second) in enumerate(steps):
            token_ids = first.keys() & second.keys()
            if any(abs(first[each] - second[each]) > _LOGPROB_TOLERANCE for each in token_ids):
                return False
            if free.token_ids[index] != forced.token_ids[index]:
                break
        return True


class AnswerGenerator:
    def __init__(self, driver: Driver, max_num_tokens: int, *, is_single_line: bool) -> None:
        """With `is_single_line`, an answer ends at its first newline."""
        self._driver, self._max_num_tokens = driver, max_num_tokens
        self._is_single_line = is_single_line
        terminators = (
            driver.tokenizer.encode(text, add_special_tokens=False)
            for text in (_LINE_TERMINATORS if is_single_line else ())
        )
        self._stop_token_ids = [token_ids[0] for token_ids in terminators if len(token_ids) == 1]
        self._options_without_reuse: set[Options] = set()  # a retry gave them other KV

    def build_request(self, prompt: CasePrompt, options: Options) -> CompletionRequest:
        return CompletionRequest(
            prompt.token_ids,
            options,
            max_tokens=self._max_num_tokens,
            stop_token_ids=self._stop_token_ids,
            return_distributions=True,
        )

    def truncate_answer(self, completion: Completion) -> Completion:
        """Remove the tokens after a newline that is not one of the stop tokens."""
        for index, token_id in enumerate(completion.token_ids if self._is_single_line else ()):
            if "\n" in self._driver.tokenizer.decode([token_id]):
                return replace(
                    completion,
                    token_ids=completion.token_ids[: index + 1],
                    distributions=completion.distributions[: index + 1],
                )
        return completion

    def decode_answer(self, completion: Completion) -> str:
        special_token_ids = set(self._driver.tokenizer.all_special_ids)
        text: str = self._driver.tokenizer.decode(
            [token_id for token_id in completion.token_ids if token_id not in special_token_ids]
        )
        return (text.partition("\n")[0] if self._is_single_line else text).strip()

    def compare_answer(
        self,
        prompt: CasePrompt,
        options: Options,
        stock: Completion,
        previous_turns: Sequence[CompletionRequest] = (),
    ) -> Comparison:
        """Generate an answer. If it differs from `stock`'s, also run with that one forced."""
        turns = [*previous_turns, self.build_request(prompt, options)]
        *history, completion = complete_in_isolation(self._driver, turns)
        completion = self.truncate_answer(completion)
        comparison = Comparison(completion, completion, history)
        num_steps, token_ids = len(stock.token_ids), completion.token_ids
        if len(token_ids) >= num_steps and token_ids[: num_steps - 1] == stock.token_ids[:-1]:
            return comparison
        request = build_forced_request(prompt, options, stock)
        if self._can_reuse_blend(prompt, options):
            retry = replace(comparison, forced=self._driver.complete([request])[0])
            if retry.has_same_kv:
                return retry
            self._options_without_reuse.add(options)
        forced = complete_in_isolation(self._driver, [*previous_turns, request])[-1]
        return replace(comparison, forced=forced)

    def _can_reuse_blend(self, prompt: CasePrompt, options: Options) -> bool:
        """Whether a retry is expected to take the blend's KV from the prefix cache."""
        # With `high`, a retry is a full prefill.
        if options.quality == "high" or options in self._options_without_reuse:
            return False
        # A retry computes the prompt's last block again, which must have no blended token.
        num_uncached_tokens = (len(prompt.token_ids) - 1) % self._driver.block_size + 1
        return num_uncached_tokens <= prompt.num_trailing_tokens


def build_forced_request(
    prompt: CasePrompt, options: Options, stock: Completion
) -> CompletionRequest:
    return CompletionRequest(
        prompt.token_ids,
        options,
        max_tokens=len(stock.token_ids),
        stop_token_ids=None,
        return_distributions=True,
        forced_token_ids=stock.token_ids,
    )


def compute_mean_kl(stock: Completion, forced: Completion) -> float:
    """The mean KL divergence from `stock`, over the tokens of its answer."""
    num_steps = len(stock.token_ids)
    if forced.token_ids[: num_steps - 1] != stock.token_ids[:-1]:
        raise KVBlendError(
            f"cannot measure KL: the engine generated {forced.token_ids} "
            f"for forced_token_ids {stock.token_ids}"
        )
    pairs = zip(stock.distributions, forced.distributions[:num_steps], strict=True)
    return fmean(compute_truncated_kl(*pair) for pair in pairs)
