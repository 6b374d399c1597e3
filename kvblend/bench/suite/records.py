"""What a suite's directory holds, other than chunks."""

import msgspec

from kvblend.bench.options import Metric
from kvblend.bench.results import Trial


class Configuration(msgspec.Struct, kw_only=True):
    """A model, engine arguments, settings and source code. Results are comparable within one."""

    digest: str
    source_digest: str
    model: str
    engine: str
    command: str  # of the latest run


class WorkloadPlan(msgspec.Struct):
    """The cases and methods that were requested for a workload, whether or not they have run."""

    name: str
    metric: Metric | None  # None for a timing workload
    case_keys: list[str]
    options_digests: dict[str, str]  # by method


class PairedTrials(msgspec.Struct, omit_defaults=True):
    """A method and stock on one case."""

    case_name: str
    stock: Trial
    trial: Trial
    first_turn: Trial | None = None  # of a follow-up; it has no answer or score
    has_same_kv: bool = True  # in the run that gave the answer and the one that gave the KL
    is_timed: bool = False  # stock ran just before the method, so their times are comparable
