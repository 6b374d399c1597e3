"""Seeded exact-recall cases: many passages with one template, and a question about one entry."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, product
from random import Random

from kvblend.bench.cases import Case, CountTokens
from kvblend.errors import ConfigError

DEFAULT_NUM_TOKENS = 800
MAX_NUM_TOKENS = 200_000  # limited by the number of distinct five-digit values
_NUM_PASSAGE_TOKENS = 100
_MAX_NUM_PASSAGES = 16  # longer cases get longer passages
_COLORS = "amber black blue brown coral golden green grey ivory olive pink purple red silver white"
_NOUNS = (
    "anchor badger candle dolphin eagle falcon garden hammer island jacket kettle lantern meadow "
    "needle orchid pebble quarry rabbit saddle tiger umbrella violin walnut yacht zebra"
)
_CITIES = "Berlin Cairo Dublin Lima Madrid Nairobi Oslo Paris Quito Rome Seoul Tokyo"


@dataclass(frozen=True)
class _RecallEntry:
    lines: tuple[str, ...]  # each is written to a different passage
    question: str
    values: tuple[str, ...]


class _UniqueSampler:
    """No name and no value is drawn twice, so each question has one answer."""

    def __init__(self, random: Random) -> None:
        self.random = random
        self.names = self._generate_names()
        self._used_values: set[int] = set()

    def sample_value(self) -> str:
        while (value := self.random.randrange(10_000, 100_000)) in self._used_values:
            pass
        self._used_values.add(value)
        return str(value)

    def _generate_names(self) -> Iterator[str]:
        for num_colors in count(1):
            names = list(product(*[_COLORS.split()] * num_colors, _NOUNS.split()))
            self.random.shuffle(names)
            yield from map(" ".join, names)


def _make_code_entry(sampler: _UniqueSampler) -> _RecallEntry:
    name, value = next(sampler.names), sampler.sample_value()
    line = f"The code of the {name} locker is {value}."
    return _RecallEntry((line,), f"What is the code of the {name} locker?", (value,))


def _make_values_entry(sampler: _UniqueSampler) -> _RecallEntry:
    name, values = next(sampler.names), (sampler.sample_value(), sampler.sample_value())
    lines = tuple(f"The {name} team holds ticket {value}." for value in values)
    return _RecallEntry(lines, f"Which two tickets does the {name} team hold?", values)


def _make_chain_entry(sampler: _UniqueSampler) -> _RecallEntry:
    first, second = (next(sampler.names).replace(" ", "_") for _ in range(2))
    value = sampler.sample_value()
    lines = (f"{first} = {value}", f"{second} = {first}")
    return _RecallEntry(lines, f"Which five-digit number is {second} equal to?", (value,))


def _make_row_entry(sampler: _UniqueSampler) -> _RecallEntry:
    name, value = next(sampler.names), sampler.sample_value()
    city = sampler.random.choice(_CITIES.split())
    line = f"| item: {name} | city: {city} | serial number: {value} |"
    return _RecallEntry((line,), f"What is the serial number of the {name}?", (value,))


TASKS: dict[str, tuple[str, Callable[[_UniqueSampler], _RecallEntry]]] = {
    "codes": ("Locker codes", _make_code_entry),
    "values": ("Raffle tickets", _make_values_entry),
    "chains": ("Variable assignments", _make_chain_entry),
    "rows": ("Inventory table", _make_row_entry),
}


def parse_tasks(text: str) -> list[str]:
    tasks = list(TASKS) if text == "all" else [task.strip() for task in text.split(",")]
    for task in tasks:
        if task not in TASKS:
            raise ConfigError(f"--recall: unknown task {task!r}; pass all, or {', '.join(TASKS)}")
    return tasks


def check_num_tokens(num_tokens: int) -> None:
    if num_tokens > MAX_NUM_TOKENS:
        raise ConfigError(
            f"--tokens must be at most {MAX_NUM_TOKENS:,} with --recall, got {num_tokens:,}"
        )


def generate_case(
    tasks: Sequence[str], index: int, seed: int, num_tokens: int, count_tokens: CountTokens
) -> Case:
    """`index` selects the task round-robin. A case does not depend on earlier cases."""
    check_num_tokens(num_tokens)
    index_in_task, task_index = divmod(index, len(tasks))
    task = tasks[task_index]
    title, make_entry = TASKS[task]
    random = Random(f"{seed} {task} {index_in_task}")
    sampler = _UniqueSampler(random)
    num_pages = min(max(num_tokens // _NUM_PASSAGE_TOKENS, 2), _MAX_NUM_PASSAGES)
    headings = [f"{title}, page {page + 1}:" for page in range(num_pages)]
    page_lines: list[list[str]] = [[] for _ in headings]
    entries: list[_RecallEntry] = []
    num_remaining_tokens = num_tokens - sum(map(count_tokens, headings))
    while num_remaining_tokens > 0 or not all(page_lines):
        entries.append(entry := make_entry(sampler))
        pages = sorted(range(num_pages), key=lambda page: (len(page_lines[page]), random.random()))
        # The shortest pages, in reading order, so that a variable is set before it is used.
        for page, line in zip(sorted(pages[: len(entry.lines)]), entry.lines, strict=True):
            page_lines[page].append(line)
            num_remaining_tokens -= count_tokens(line + "\n")
    queried_entry = random.choice(entries)
    passages = tuple(
        "\n".join([heading, *lines]) for heading, lines in zip(headings, page_lines, strict=True)
    )
    return Case(f"{task}:{index_in_task}", passages, queried_entry.question, queried_entry.values)
