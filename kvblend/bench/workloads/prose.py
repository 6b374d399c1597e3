"""Seeded cases that are built from the passages of case files."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import cycle, islice
from random import Random

from kvblend.bench.cases import Case, CountTokens, list_distinct_passages
from kvblend.errors import ConfigError

# A small pool keeps the number of passages to encode small.
_POOL_SIZE = 128
_MIN_PASSAGE_TOKENS, _MAX_PASSAGE_TOKENS = 60, 220
_NUM_IDENTIFIERS = 8
_NUM_REVISIONS = 4
_SENTENCE_BOUNDARY = re.compile(r"(?<=[a-z0-9)\"][.!?]) (?=\S)")
_WORD_BOUNDARY = re.compile(r" (?=\S)")
_SUBJECTS = (
    "archive bridge catalogue clinic factory ferry harbour hospital library museum observatory "
    "orchestra quarry railway theatre vineyard"
)
_IDENTIFIER_KINDS = ("account", "contract", "invoice", "licence", "order", "permit", "policy")
_REVISED_QUANTITIES = (
    ("approved budget", "euros"),
    ("storage limit", "gigabytes"),
    ("print run", "copies"),
    ("retention period", "days"),
)


@dataclass(frozen=True)
class _LocatedQuestion:
    case: Case
    passage: str  # the only one of the case that contains an answer


class ProseGenerator:
    """Each method returns a case that depends only on its index and the constructor's arguments."""

    def __init__(
        self,
        case_sets: Sequence[Sequence[Case]],
        count_tokens: CountTokens,
        seed: int,
        num_tokens: int,
    ) -> None:
        """A case has about `num_tokens` tokens of passages."""
        self._case_sets, self._count_tokens = case_sets, cache(count_tokens)
        self._seed, self._num_tokens = seed, num_tokens

    def make_summary_case(self, index: int) -> Case:
        """The reference is the first sentence of each passage."""
        random = self._create_random("summary", index)
        passages = self._sample_passages(random, self._num_tokens) or self._pool[:1]
        reference = " ".join(_SENTENCE_BOUNDARY.split(passage)[0] for passage in passages)
        return Case(f"summary:{index}", tuple(passages), "", (reference,))

    def make_follow_up_case(self, index: int) -> Case:
        """Two questions about different passages.

        The second question is usually the first one of the next case, so that both turns are
        measured on nearly the same questions.
        """
        start = index % len(self._questions)
        first, *others = self._questions[start:] + self._questions[:start]
        second = next(other for other in others if other.passage != first.passage)
        random, passages = self._create_random("follow-up", index), [first.passage, second.passage]
        passages += self._sample_passages(
            random,
            self._num_tokens - sum(map(self._count_tokens, passages)),
            lambda passage: not any(passage in selected for selected in passages),
        )
        random.shuffle(passages)
        question, answers = second.case.question, second.case.answers
        return Case(f"follow-up:{index}", tuple(passages), question, answers, first.case.question)

    def make_identifier_case(self, index: int) -> Case:
        """Each of eight passages gets one sentence with a six-digit identifier."""
        random = self._create_random("identifiers", index)
        labels = [
            f"{random.choice(_IDENTIFIER_KINDS)} number of the {subject}"
            for subject in random.sample(_SUBJECTS.split(), _NUM_IDENTIFIERS)
        ]
        values = random.sample(range(100_000, 1_000_000), _NUM_IDENTIFIERS)
        texts, num_remaining_tokens = cycle(self._shuffle_pool(random)), self._num_tokens
        passages: list[str] = []
        for label, value in zip(labels, values, strict=True):
            sentence = f"The {label} is {value}."
            num_tokens = num_remaining_tokens // (_NUM_IDENTIFIERS - len(passages))
            text = self._read_text(texts, num_tokens - self._count_tokens(sentence))
            head, tail = _split_at_random_boundary(text, random)
            passages.append(f"{head} {sentence}{tail}")
            num_remaining_tokens -= self._count_tokens(passages[-1])
        queried = random.randrange(_NUM_IDENTIFIERS)
        question = f"What is the {labels[queried]}?"
        return Case(f"identifiers:{index}", tuple(passages), question, (str(values[queried]),))

    def make_revision_case(self, index: int) -> Case:
        """Revisions of one text, which differ only in their heading's number and in one value."""
        random = self._create_random("revisions", index)
        quantity, unit = random.choice(_REVISED_QUANTITIES)
        numbers = random.sample(range(1, _NUM_REVISIONS + 1), _NUM_REVISIONS)
        values = random.sample(range(1000, 10_000), _NUM_REVISIONS)

        def format_revision(number: int, value: int, head: str = "", tail: str = "") -> str:
            return f"Revision {number}\n{head} The {quantity} is {value} {unit}.{tail}"

        num_tokens = self._num_tokens // _NUM_REVISIONS - self._count_tokens(format_revision(1, 1))
        text = self._read_text(cycle(self._shuffle_pool(random)), num_tokens)
        head, tail = _split_at_random_boundary(text, random)
        passages = tuple(
            format_revision(number, value, head, tail)
            for number, value in zip(numbers, values, strict=True)
        )
        queried = random.randrange(_NUM_REVISIONS)
        question = f"What is the {quantity} in revision {numbers[queried]}?"
        return Case(f"revisions:{index}", passages, question, (str(values[queried]),))

    @cached_property
    def _pool(self) -> list[str]:
        """The first passages of a typical length. Without enough, others are added, truncated."""
        passages = list_distinct_passages([case for cases in self._case_sets for case in cases])
        typical = (
            passage
            for passage in passages
            if _MIN_PASSAGE_TOKENS <= self._count_tokens(passage) <= _MAX_PASSAGE_TOKENS
        )
        pool = list(islice(typical, _POOL_SIZE))
        others = islice((p for p in passages if p not in pool), _POOL_SIZE - len(pool))
        return pool + [self._truncate_text(passage, _MAX_PASSAGE_TOKENS) for passage in others]

    @cached_property
    def _questions(self) -> list[_LocatedQuestion]:
        """From the first set whose questions can be located in two passages or more, shuffled."""
        for cases in self._case_sets:
            questions = list(filter(None, map(_locate_question, cases)))
            if len({question.passage for question in questions}) > 1:
                self._create_random("questions", 0).shuffle(questions)
                return questions
        raise ConfigError(
            "the workload follow-up needs a file with two cases whose answers are in different "
            "passages, each in exactly one; add such a file, or omit follow-up from --workloads"
        )

    def _create_random(self, workload_name: str, index: int) -> Random:
        return Random(f"{self._seed} {workload_name} {index}")

    def _shuffle_pool(self, random: Random) -> list[str]:
        return random.sample(self._pool, len(self._pool))

    def _sample_passages(
        self, random: Random, num_tokens: int, is_allowed: Callable[[str], bool] = lambda _: True
    ) -> list[str]:
        """Whole passages, whose stored chunks other cases share. None is repeated."""
        passages = []
        for passage in filter(is_allowed, self._shuffle_pool(random)):
            num_passage_tokens = self._count_tokens(passage)
            if num_passage_tokens <= 2 * num_tokens:
                passages.append(passage)
                num_tokens -= num_passage_tokens
        return passages

    def _read_text(self, passages: Iterable[str], num_tokens: int) -> str:
        """About `num_tokens` tokens from the next passages."""
        text = ""
        for passage in passages:
            text = f"{text} {passage}".strip()
            if self._count_tokens(text) >= num_tokens:
                break
        return self._truncate_text(text, num_tokens)

    def _truncate_text(self, text: str, num_tokens: int) -> str:
        """Truncate to about `num_tokens` tokens, at the end of a sentence if one is near."""
        num_characters = max(1, len(text) * num_tokens // max(1, self._count_tokens(text)))
        for pattern in (_SENTENCE_BOUNDARY, _WORD_BOUNDARY):
            ends = [*(match.start() for match in pattern.finditer(text)), len(text)]
            end = min(ends, key=lambda end: abs(end - num_characters))
            if abs(end - num_characters) <= num_characters / 16:
                return text[:end]
        return text[:num_characters]


def _locate_question(case: Case) -> _LocatedQuestion | None:
    passages = [passage for passage in case.passages if case.has_answer_in(passage)]
    return _LocatedQuestion(case, passages[0]) if len(passages) == 1 else None


def _split_at_random_boundary(text: str, random: Random) -> tuple[str, str]:
    """Split between two sentences. A single sentence is all in the first part."""
    positions = [match.start() for match in _SENTENCE_BOUNDARY.finditer(text)]
    position = random.choice(positions or [len(text)])
    return text[:position], text[position:]
