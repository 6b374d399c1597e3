"""The workloads by name, with their prompts, metrics and default numbers of cases."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from statistics import median

from kvblend.bench import recall
from kvblend.bench.cases import Case, CountTokens, list_distinct_passages, resize_case
from kvblend.bench.options import Layout, Metric
from kvblend.bench.workloads import code
from kvblend.bench.workloads.prose import ProseGenerator
from kvblend.errors import ConfigError

GENERATED_NAMES = ("summary", "follow-up", "identifiers", "lists", "revisions", "code")
_DEFAULT_TIMING_NAMES = ("timing-1000", "timing-5000")
_TIMING_PATTERN = re.compile(r"timing-(?P<num_tokens>[1-9][0-9]{2,6})(?::(?P<set_name>.+))?")
_DEFAULT_NUM_TOKENS = 1100  # of a generated case's passages
_NUM_FILE_CASES, _NUM_GENERATED_CASES, _NUM_TIMING_CASES = 100, 40, 10
_NUM_ANSWER_TOKENS: dict[Metric, int] = {"f1": 14, "exact": 32, "rouge-l": 64}

type CaseSets = Mapping[str, Sequence[Case]]  # as from `read_case_sets`


@dataclass(frozen=True)
class Workload:
    name: str
    make_case: Callable[[int], Case]  # from its index
    metric: Metric | None  # None if only the time to first token is measured
    default_num_cases: int
    max_num_cases: int | None = None
    layout: Layout = "plain"

    @property
    def max_num_answer_tokens(self) -> int:
        return _NUM_ANSWER_TOKENS[self.metric] if self.metric else 1

    def make_cases(self, num_cases: int | None = None) -> list[Case]:
        num_cases = num_cases or self.default_num_cases
        return list(map(self.make_case, range(min(num_cases, self.max_num_cases or num_cases))))


def parse_workloads(text: str, case_sets: CaseSets) -> dict[str, int | None]:
    """Parse a list such as `quality=4,xquad=10,timing-5000:xquad` into numbers of cases by name.

    None is the default number. A later item overrides an earlier one, and 0 removes a workload.
    """
    groups = {"quality": (*case_sets, *GENERATED_NAMES), "timing": _DEFAULT_TIMING_NAMES}
    groups["all"] = groups["quality"] + groups["timing"]
    for name in case_sets:
        if name in groups or name in GENERATED_NAMES or _TIMING_PATTERN.fullmatch(name):
            raise ConfigError(f"the case file {name!r} has the name of a workload; rename it")
    counts: dict[str, int | None] = {}
    for item in text.split(","):
        name, separator, count = item.strip().partition("=")
        match = _TIMING_PATTERN.fullmatch(name)
        is_timing = match and match["set_name"] in (None, *case_sets)
        if not (name in groups or name in groups["quality"] or is_timing):
            choices = ", ".join([*groups, *groups["quality"], "timing-TOKENS[:FILE]"])
            raise ConfigError(f"--workloads: unknown workload {name!r}; choose from {choices}")
        if separator and not re.fullmatch(r"[0-9]{1,6}", count):
            raise ConfigError(f"--workloads: {name} needs a number of cases, got {count!r}")
        counts |= dict.fromkeys(groups.get(name, [name]), int(count) if separator else None)
    if all(count == 0 for count in counts.values()):
        raise ConfigError(f"--workloads {text!r} selects no case")
    return {name: count for name, count in counts.items() if count != 0}


class WorkloadCatalog:
    def __init__(
        self,
        case_sets: CaseSets,
        count_tokens: CountTokens,
        seed: int = 0,
        num_tokens: int | None = None,
    ) -> None:
        """`num_tokens` sets the length of generated cases, and also resizes those of the files."""
        self._case_sets, self._count_tokens, self._num_tokens = case_sets, count_tokens, num_tokens
        self._seed = seed
        num_tokens = num_tokens or _DEFAULT_NUM_TOKENS
        prose = ProseGenerator(list(case_sets.values()), count_tokens, seed, num_tokens)
        self._generators: dict[str, tuple[Callable[[int], Case], Metric]] = {
            "summary": (prose.make_summary_case, "rouge-l"),
            "follow-up": (prose.make_follow_up_case, "f1"),
            "identifiers": (prose.make_identifier_case, "exact"),
            "lists": (
                lambda index: recall.generate_case(
                    list(recall.TASKS), index, seed, num_tokens, count_tokens
                ),
                "exact",
            ),
            "revisions": (prose.make_revision_case, "exact"),
            "code": (
                lambda index: code.generate_case(index, seed, num_tokens, count_tokens),
                "exact",
            ),
        }

    def get_workload(self, name: str) -> Workload:
        """`name` is a key of the result of `parse_workloads`.

        A timing workload's name always ends with that of its case set.
        """
        if name in self._generators:
            layout: Layout = "summary" if name == "summary" else "plain"
            return Workload(name, *self._generators[name], _NUM_GENERATED_CASES, layout=layout)
        if match := _TIMING_PATTERN.fullmatch(name):
            num_tokens = int(match["num_tokens"])
            set_name = match["set_name"] or self._find_nearest_set(num_tokens)
            cases = self._case_sets[set_name]
            make_case = partial(self._make_timing_case, cases, num_tokens)
            name = f"timing-{num_tokens}:{set_name}"
            return Workload(name, make_case, None, _NUM_TIMING_CASES, len(cases))
        cases = self._case_sets[name]
        return Workload(
            name, partial(self._make_file_case, cases), "f1", _NUM_FILE_CASES, len(cases)
        )

    def _make_file_case(self, cases: Sequence[Case], index: int) -> Case:
        if self._num_tokens is None:
            return cases[index]
        fillers = list_distinct_passages(cases)
        return resize_case(cases[index], self._num_tokens, fillers, self._count_tokens)

    def _make_timing_case(self, cases: Sequence[Case], num_tokens: int, index: int) -> Case:
        """Each short case is padded with a different sample of passages, and then shuffled."""
        random = Random(f"{self._seed} timing {index}")
        # The other timing cases' passages come first, because they are encoded anyway.
        fillers = list_distinct_passages(cases[:_NUM_TIMING_CASES])
        random.shuffle(fillers)
        fillers += list_distinct_passages(cases)[len(fillers) :]
        case = resize_case(cases[index], num_tokens, fillers, self._count_tokens)
        if len(case.passages) <= len(cases[index].passages):
            return case
        return replace(case, passages=tuple(random.sample(case.passages, len(case.passages))))

    def _find_nearest_set(self, num_tokens: int) -> str:
        """The name of the case set that needs the least resizing."""

        def measure_distance(set_name: str) -> float:
            cases = self._case_sets[set_name][:_NUM_TIMING_CASES]
            lengths = (sum(map(self._count_tokens, case.passages)) for case in cases)
            return abs(median(lengths) - num_tokens)

        return min(self._case_sets, key=measure_distance)
