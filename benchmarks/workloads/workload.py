"""A workload, and the texts that workloads are built from."""

import json
import re
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from pydoc_data.topics import topics
from random import Random
from typing import Any

from kvblend.bench.cases import list_distinct_passages, read_cases
from kvblend.errors import ConfigError

type Message = dict[str, str]
type Files = dict[str, str]  # text by file name

_EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
_NUM_LONG_FILES, _MIN_LONG_FILE_CHARACTERS = 16, 10_000
_NGRAM_SIZE, _MAX_OVERLAP_RATIO = 12, 0.05
_MODULES = ("bisect", "colorsys", "fnmatch", "genericpath", "getpass", "netrc", "quopri", "sched")


@dataclass(frozen=True)
class Request:
    messages: list[Message]
    is_measured: bool = True  # in the matched shares; computed tokens count for every request
    reply: str | None = None  # the assistant's message in the conversation's next request


@dataclass(frozen=True)
class Workload:
    requests: list[Request]
    stored_files: Files = field(default_factory=dict)  # passed to `kvblend warm`


@dataclass(frozen=True)
class Texts:
    corpus: Files  # of about 1,200 characters each
    long_files: Files
    source_files: Files
    tools: list[dict[str, Any]]
    max_history_characters: int = 24_000  # an agent compacts a longer history before its next task

    def scale_source_files(self, scale: float) -> Texts:
        """Keep the first `scale` of each source file's lines, and compact that much sooner."""

        def truncate_file(text: str) -> str:
            lines = text.splitlines(keepends=True)
            return "".join(lines[: round(scale * len(lines))])

        return replace(
            self,
            source_files={name: truncate_file(text) for name, text in self.source_files.items()},
            max_history_characters=round(scale * self.max_history_characters),
        )


def load_texts(case_path: Path | None) -> Texts:
    """Long files join the passages of `case_path`, or by default Python's language reference."""
    passages = list_distinct_passages(read_cases(case_path)) if case_path else _list_paragraphs()
    library_directory = Path(sysconfig.get_path("stdlib"))
    return Texts(
        corpus=_read_files(sorted((_EXAMPLES_DIRECTORY / "corpus").glob("*.md"))),
        long_files=_join_passages(_remove_overlapping_passages(passages)),
        source_files=_read_files([library_directory / f"{name}.py" for name in _MODULES]),
        tools=json.loads((_EXAMPLES_DIRECTORY / "inputs" / "tools.json").read_bytes()),
    )


def _read_files(paths: list[Path]) -> Files:
    return {path.name: path.read_text("utf-8") for path in paths}


def _list_paragraphs() -> list[str]:
    return list(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))


def _remove_overlapping_passages(passages: list[str]) -> Iterator[str]:
    """Some data sets' passages are overlapping windows, which would inflate the matched share."""
    seen_ngrams: set[tuple[str, ...]] = set()
    for passage in passages:
        words = passage.split()
        ngrams = set(zip(*(words[offset:] for offset in range(_NGRAM_SIZE)), strict=False))
        if len(ngrams & seen_ngrams) <= _MAX_OVERLAP_RATIO * len(ngrams):
            seen_ngrams |= ngrams
            yield passage


def _join_passages(passages: Iterable[str]) -> Files:
    files: Files = {}
    text = ""
    for passage in passages:
        text += f"{passage}\n\n"
        if len(text) >= _MIN_LONG_FILE_CHARACTERS:
            files[f"article_{len(files)}.md"], text = text, ""
        if len(files) == _NUM_LONG_FILES:
            return files
    raise ConfigError(
        f"the passages fill {len(files)} files of {_MIN_LONG_FILE_CHARACTERS:,} characters, "
        f"and the workloads need {_NUM_LONG_FILES}"
    )


def make_message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def make_question(text: str, rng: Random) -> str:
    first, second = rng.choices(re.findall(r"[^\W\d]{4,}", text) or ["this"], k=2)
    return f"What does the text say about {first}, and how does it relate to {second}?"


def add_line_numbers(text: str) -> str:
    """As `cat -n` does."""
    lines = enumerate(text.splitlines(keepends=True), start=1)
    return "".join(f"{number:6}\t{line}" for number, line in lines)
