"""Reading benchmark cases, resizing them, and deriving throughput cases from them."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import chain, cycle
from pathlib import Path
from random import Random
from statistics import median

import msgspec

from kvblend.errors import ConfigError
from kvblend.json_records import InvalidRecord, JsonRecord, read_json_records
from kvblend.utils import cdiv

type CountTokens = Callable[[str], int]
_Answer = str | int | float | None

# The keys under which other data sets hold their reference answers.
_ANSWER_KEY_PATTERN = re.compile(
    r"answer(?!able)|truth|gold|expected"
    r"|^(reference|target|label|output|response|solution|summary|completion)s?$"
)


@dataclass(frozen=True)
class Case:
    name: str  # SET:INDEX
    passages: tuple[str, ...]
    question: str
    answers: tuple[str, ...]
    first_question: str | None = None  # if set, `question` follows it in a second turn

    def has_answer_in(self, passage: str) -> bool:
        return any(answer.casefold() in passage.casefold() for answer in self.answers)


class _TitledPassage(msgspec.Struct):
    text: str
    title: str | None = None

    def __str__(self) -> str:
        return f"{self.title}\n\n{self.text}" if self.title else self.text


class _CaseRecord(msgspec.Struct):
    question: str
    passages: str | list[str | _TitledPassage] | None = None
    ctxs: list[str | _TitledPassage] | None = None  # the CacheBlend repository's `passages`
    answers: _Answer | list[_Answer | list[_Answer]] = None


def read_cases(path: Path, set_name: str | None = None) -> list[Case]:
    """Read a JSON or JSON Lines file. `set_name` defaults to the file's name without its suffix."""
    cases: list[Case] = []
    try:
        with path.open("rb") as file:
            for record in read_json_records(file):
                try:
                    cases.append(_parse_case(f"{set_name or path.stem}:{len(cases)}", record))
                except (ValueError, msgspec.ValidationError) as error:
                    raise ConfigError(f"{path}, {record.location}: {error}") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if not cases:
        raise ConfigError(f"{path} has no cases")
    return cases


def read_case_sets(paths: Sequence[Path]) -> dict[str, list[Case]]:
    """The cases of each file, by its stem, or by its path if two files have the same stem."""
    stem_counts = Counter(path.stem for path in paths)
    names = {path: str(path) if stem_counts[path.stem] > 1 else path.stem for path in paths}
    return {name: read_cases(path, name) for path, name in names.items()}


def _parse_case(name: str, json_record: JsonRecord | InvalidRecord) -> Case:
    if isinstance(json_record, InvalidRecord):
        raise ValueError(json_record.error_message)
    fields = _normalize_keys(msgspec.convert(json_record.value, dict[str, object]))
    if "question" not in fields:
        raise ValueError(f"the case has no `question` (available keys: {_format_keys(fields)})")
    if fields.get("answers") is None and "answer" in fields:
        fields["answers"] = fields["answer"]
    if "answers" not in fields:
        _check_no_misnamed_answers(fields)
    for key in ("passages", "ctxs"):
        if isinstance(items := fields.get(key), list):
            fields[key] = [_normalize_keys(i) if isinstance(i, dict) else i for i in items]
    record = msgspec.convert(fields, _CaseRecord)
    texts = map(str, _as_list(record.passages or record.ctxs or []))
    passages = tuple(passage for passage in texts if passage.strip())
    if not passages:
        raise ValueError(
            f"the case has no `passages` and no `ctxs` (available keys: {_format_keys(fields)})"
        )
    answers = tuple(
        str(answer)
        for group in _as_list(record.answers)
        for answer in _as_list(group)
        if answer is not None and str(answer).strip()
    )
    "".join([record.question, *passages, *answers]).encode()  # raises for a lone surrogate
    return Case(name, passages, record.question, answers)


def _check_no_misnamed_answers(fields: dict[str, object]) -> None:
    """A case without `answers` is valid, so a misnamed key would silently change the scores."""
    for key in fields:
        if _ANSWER_KEY_PATTERN.search(key) or get_close_matches(key, ["answers"], cutoff=0.75):
            raise ValueError(
                f"the case has `{key}` but no `answers`; rename the key, or add "
                '`"answers": []` to score against stock\'s answer'
            )


def _normalize_keys(fields: dict[str, object]) -> dict[str, object]:
    return {key.strip().casefold(): value for key, value in fields.items()}


def _format_keys(fields: dict[str, object]) -> str:
    return ", ".join(fields)[:200] or "none"


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def list_distinct_passages(cases: Sequence[Case]) -> list[str]:
    return list(dict.fromkeys(passage for case in cases for passage in case.passages))


def resize_case(
    case: Case, num_tokens: int, filler_passages: Sequence[str], count_tokens: CountTokens
) -> Case:
    """A copy of `case` with about `num_tokens` tokens of passages.

    Passages that contain an answer are removed last. A short case is padded with
    `filler_passages`, and passages are repeated only after those are exhausted.
    """
    index_by_passage = {passage: index for index, passage in enumerate(case.passages)}
    originals = sorted(index_by_passage, key=lambda passage: not case.has_answer_in(passage))
    fillers = (passage for passage in filler_passages if passage not in index_by_passage)
    selected: list[tuple[int, str]] = []
    num_remaining_tokens = num_tokens
    for passage in cycle(chain(originals, fillers)):
        is_original = len(selected) < len(originals)
        index = index_by_passage[passage] if is_original else len(case.passages) + len(selected)
        num_passage_tokens = max(count_tokens(passage), 1)
        max_num_characters = cdiv(len(passage) * num_remaining_tokens, num_passage_tokens)
        selected.append((index, passage[:max_num_characters]))
        num_remaining_tokens -= num_passage_tokens
        if num_remaining_tokens <= 0:
            break
    return replace(case, passages=tuple(passage for _, passage in sorted(selected)))


def make_throughput_cases(
    cases: Sequence[Case], num_requests: int, pool_size: int, seed: int
) -> list[Case]:
    """Different shuffles of one pool of passages, each about as long as the median case.

    The first passage is chosen round-robin, so a prefix cache has no hit until there are more
    requests than passages.
    """
    random = Random(seed)
    median_num_characters = median(sum(map(len, case.passages)) for case in cases)
    pool = list_distinct_passages(cases)[: max(pool_size, len(cases[0].passages))]
    throughput_cases = []
    for index in range(num_requests):
        first = index % len(pool)
        others = random.sample(pool[:first] + pool[first + 1 :], len(pool) - 1)
        passages = [pool[first]]
        num_remaining_characters = median_num_characters - len(pool[first])
        for passage in cycle([*others, pool[first]]):
            if len(passage) > 2 * num_remaining_characters:
                break
            passages.append(passage)
            num_remaining_characters -= len(passage)
        question = cases[index % len(cases)].question
        throughput_cases.append(Case(f"load:{index}", tuple(passages), question, ()))
    return throughput_cases
