"""Matched and computed tokens on realistic RAG and agent traffic.

From the repository's root: python -m benchmarks.workloads [ROW ...] [--cases FILE] [--model NAME]
`make frameworks` installs the text splitters.

The engine is real vLLM, and the table says nothing about quality or time. The default model has
SmolLM2's tokenizer and one layer of random weights. Its uniform attention gives larger recompute
budgets than a trained --model's. A row that exceeds that model's positions gets shorter source
files and earlier compactions, which the output states.

Replies are scripted, and each request generates one token, so a reply is new text in the next
prompt. With --decode the engine generates it, as a server would. That adds minutes, and changes
only the rows of conversations.

Shares of the prompt tokens of the measured requests:
  Matched      `matched_tokens`
  Minimum      the same, in the request with the lowest share
  Not encoded  `matched_tokens` less `encoded_tokens`
  With prefix  matched, or served by vLLM's prefix cache
  Found        the same, or stored and skipped for a reason
  Repeated     in a run of 16 tokens that a stored file or an earlier request contains, which
               estimates the most that any cache could serve

Tokens that went through the model in all requests, except in decode steps, relative to stock vLLM
with prefix caching:
  Request path, Background, Warming, and their Total
  Lower bound  of Request path plus Background: the prompt tokens that are not Repeated
"""

import argparse
import math
import os
import tempfile
from pathlib import Path
from typing import get_args

from benchmarks.workloads import replay, table
from benchmarks.workloads.fitting import FittedWorkload, fit_workload
from benchmarks.workloads.rows import ROWS
from benchmarks.workloads.workload import load_texts
from kvblend.config import Quality, Settings
from kvblend.errors import ConfigError


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", help=f"prefixes of: {', '.join(ROWS)}")
    parser.add_argument(
        "--cases",
        type=Path,
        help="a case file of `kvblend bench`, whose passages are joined into the long files; "
        "by default, they hold Python's language reference",
    )
    parser.add_argument("--model", help="a trained chat model's name or directory")
    parser.add_argument(
        "--kv-cache-gib",
        type=float,
        default=4,
        help="vLLM's KV cache for --model, in float32; the default is %(default)s",
    )
    parser.add_argument("--quality", choices=get_args(Quality), default=Settings().quality)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--busy", action="store_true", help="no idle time between requests")
    parser.add_argument("--decode", action="store_true", help="generate the scripted replies")
    parser.add_argument("--verbose", action="store_true", help="also print each request's usage")
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = _build_parser()
    arguments = parser.parse_args(argv)
    for prefix in arguments.rows:
        if not any(name.startswith(prefix) for name in ROWS):
            parser.error(f"no row starts with {prefix!r}; the rows are {', '.join(ROWS)}")
    try:
        texts = load_texts(arguments.cases)
    except ConfigError as error:
        parser.error(f"--cases: {error}")
    if not 0 < arguments.kv_cache_gib < math.inf:
        parser.error(f"--kv-cache-gib must be positive, got {arguments.kv_cache_gib}")
    with tempfile.TemporaryDirectory() as directory:
        try:
            model = _load_model(arguments, directory)
            workloads = [
                fit_workload(name, texts, model, arguments.seed, has_replies=arguments.decode)
                for name in ROWS
                if name.startswith(tuple(arguments.rows or [""]))
            ]
        except ConfigError as error:
            parser.error(f"--model: {error}")
        if arguments.model:
            print(table.format_notes(model, texts, workloads), end="\n\n")
        _print_table(model, workloads, arguments)


def _load_model(arguments: argparse.Namespace, directory: str) -> replay.WorkloadModel:
    if not arguments.model:
        return replay.save_workload_model(directory)
    try:
        return replay.load_workload_model(arguments.model, round(arguments.kv_cache_gib * 2**30))
    except (OSError, ValueError) as error:
        raise ConfigError(str(error)) from None


def _print_table(
    model: replay.WorkloadModel, workloads: list[FittedWorkload], arguments: argparse.Namespace
) -> None:
    with replay.start_workload_engine(model, None) as engine:
        stock_replays = [replay.replay_requests(engine, each.requests, {}) for each in workloads]
    print(table.format_header())
    for fitted, stock in zip(workloads, stock_replays, strict=True):
        # A new engine, so that a row does not depend on which others are selected.
        with replay.start_workload_engine(model, arguments.quality) as engine:
            blended = replay.replay_requests(
                engine, fitted.requests, fitted.workload.stored_files, is_busy=arguments.busy
            )
        print(table.format_row(fitted, stock, blended), flush=True)
        if arguments.verbose:
            print(table.format_requests(fitted.workload, stock, blended))


if __name__ == "__main__":
    # Standard output is reserved for the table.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    main()
