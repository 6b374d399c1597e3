"""The measurements of a run. Field names are the keys of the saved JSON file."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from kvblend.bench.options import Layout, Metric
from kvblend.errors import ConfigError
from kvblend.usage import Usage


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    layout: Layout
    instruction: str
    metric: Metric
    answer_tokens: int
    seed: int


class Trial(msgspec.Struct, omit_defaults=True):
    """One method on one case."""

    first_token_seconds: float
    usage: Usage
    answer: str | None = None
    score: float | None = None
    kl: float | None = None  # the mean over the tokens of stock's answer


class CaseResult(msgspec.Struct):
    name: str
    references: list[str]
    trials: dict[str, Trial]  # by method


class ThroughputResult(msgspec.Struct):
    """One method on requests that were submitted together."""

    seconds: float
    answer_tokens: int
    cached_tokens: int  # from the prefix cache or from a blend
    usages: list[Usage]


class Results(msgspec.Struct, kw_only=True):
    command: str
    model: str
    engine: str
    setup: Setup
    methods: list[str]
    cases: list[CaseResult] = []
    loads: dict[str, ThroughputResult] = {}  # by method

    def save(self, path: Path) -> None:
        """Write atomically, so that an interruption leaves the previous file intact."""
        temporary_path = path.with_name(f"{path.name}.partial")
        try:
            temporary_path.write_bytes(msgspec.json.encode(self))
            temporary_path.replace(path)
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error}") from None


def load_results(paths: Sequence[Path]) -> Results:
    """Merge runs of one model and metric, keeping the methods that are common to all."""
    runs = []
    for path in paths:
        try:
            runs.append(msgspec.json.decode(path.read_bytes(), type=Results))
        except (OSError, msgspec.DecodeError, RecursionError) as error:
            raise ConfigError(f"{path} is not a saved benchmark: {error}") from None
    merged, *other_runs = runs
    for path, run in zip(paths[1:], other_runs, strict=True):
        if (run.model, run.setup.metric) != (merged.model, merged.setup.metric):
            raise ConfigError(
                f"{path} has model {run.model!r} and metric {run.setup.metric!r}, but "
                f"{paths[0]} has model {merged.model!r} and metric {merged.setup.metric!r}"
            )
        merged.methods = [method for method in merged.methods if method in run.methods]
        merged.cases += run.cases
        # Throughput is comparable only within one run.
        merged.loads = run.loads or merged.loads
    return merged
