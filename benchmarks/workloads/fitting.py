"""Tokenising a row's workload, with shorter source files if it exceeds the model's length."""

from dataclasses import dataclass
from random import Random

from benchmarks.workloads.replay import TokenizedRequest, WorkloadModel, tokenize_requests
from benchmarks.workloads.rows import ROWS
from benchmarks.workloads.workload import Texts, Workload
from kvblend.errors import ConfigError

# With less, a file could end before its first function, which an agent's task edits.
_SCALES = (1.0, 0.8, 0.6, 0.5, 0.4)


@dataclass(frozen=True)
class FittedWorkload:
    name: str  # of its row
    workload: Workload
    requests: list[TokenizedRequest]
    stored_token_ids: list[list[int]]  # of each stored file
    scale: float  # the argument of `Texts.scale_source_files`


def fit_workload(
    name: str, texts: Texts, model: WorkloadModel, seed: int, *, has_replies: bool
) -> FittedWorkload:
    """With the largest scale at which every request fits in `model.max_model_len`."""
    for scale in _SCALES:
        workload = ROWS[name].make_workload(texts.scale_source_files(scale), Random(seed))
        requests = tokenize_requests(workload, model, has_replies=has_replies)
        num_tokens = max(len(each.prompt) + (len(each.reply) or 1) for each in requests)
        if num_tokens <= model.max_model_len:
            stored_token_ids = list(map(model.encode_text, workload.stored_files.values()))
            return FittedWorkload(name, workload, requests, stored_token_ids, scale)
    raise ConfigError(
        f"the row {name} needs {num_tokens:,} tokens, which exceeds the model's "
        f"{model.max_model_len:,} positions; select other rows"
    )
