"""The inputs of a run. `kvblend --help` imports this module, so it has no slow import."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from kvblend.errors import ConfigError

Layout = Literal["plain", "question-first", "long-tail", "summary", "multi-turn"]
Metric = Literal["f1", "rouge-l", "exact"]
PARTS = ("timing", "quality", "throughput")
DEFAULT_INSTRUCTION = "Answer with a few words only."


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    """The flags of `kvblend bench`. None selects a default that depends on other fields."""

    model: str
    case_paths: list[Path]
    recall_tasks: str | None  # for `parse_tasks`; if set, the cases are generated
    methods: str  # for `parse_methods`
    parts: set[str]
    max_num_cases: int | None  # per file, or of generated cases
    case_offset: int
    num_case_tokens: int | None
    layout: Layout
    instruction: str
    metric: Metric | None
    max_num_answer_tokens: int | None
    num_load_requests: int
    load_pool_size: int
    num_load_output_tokens: int
    seed: int
    raw_settings: dict[str, object] = field(repr=False)  # may contain secrets
    engine_arguments: dict[str, object] = field(repr=False)
    output_path: Path
    command_line: str  # saved with the results

    @property
    def is_quality_measured(self) -> bool:
        return "quality" in self.parts


def parse_parts(text: str) -> set[str]:
    parts = {part.strip() for part in text.split(",")}
    if not parts <= set(PARTS):
        raise ConfigError(f"--parts must be a subset of {','.join(PARTS)}, got {text!r}")
    return parts
