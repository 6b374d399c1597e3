"""`kvblend bench`."""

import os
import shlex
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from kvblend.bench.options import (
    DEFAULT_INSTRUCTION,
    PARTS,
    BenchOptions,
    Layout,
    Metric,
    parse_parts,
)
from kvblend.cli.bench_trace import report_trace
from kvblend.cli.common import (
    EngineArgumentsOption,
    SettingsOption,
    create_progress_bar,
    exit_on_error,
    parse_key_values,
)
from kvblend.errors import ConfigError

if TYPE_CHECKING:
    from kvblend.bench.results import Results

_COMMON_FLAGS = {"--model", "--engine", "--set", "--json", "--limit"}
_FLAGS_BY_MODE = {
    "--suite": {
        *("files", "--suite", "--workloads", "--timed-cases", "--methods", "--seed"),
        *("--tokens", "--answer-tokens", "--instruction"),
    },
    "--trace": {"--trace", "--corpus"},
}
_MODE_BY_EXCLUSIVE_FLAG = {
    "--workloads": "--suite",
    "--timed-cases": "--suite",
    "--corpus": "--trace",
}


def benchmark_methods(
    context: typer.Context,
    files: Annotated[
        list[Path] | None, Argument(help="Cases: JSONL, or the CacheBlend repository's JSON.")
    ] = None,
    model: Annotated[str | None, Option(help="A model name or directory, as for vLLM.")] = None,
    recall_tasks: Annotated[
        str | None,
        Option("--recall", help="Generate the cases: all, or some of codes,values,chains,rows."),
    ] = None,
    methods: Annotated[
        str, Option(help="Also cacheblend-gradual, heads, none and ratio=R. Stock always runs.")
    ] = "fast,balanced,high,cacheblend",
    raw_parts: Annotated[str, Option("--parts", help="What to measure.")] = ",".join(PARTS),
    limit: Annotated[int | None, Option(min=1, help="Cases to run from each file.")] = None,
    offset: Annotated[int, Option(min=0, help="Cases to skip in each file.")] = 0,
    num_case_tokens: Annotated[
        int | None,
        Option("--tokens", min=100, max=10**7, help="Resize each case to about this many tokens."),
    ] = None,
    layout: Annotated[Layout, Option(help="The layout of the prompt.")] = "plain",
    instruction: Annotated[str, Option(help="The prompt's instruction.")] = DEFAULT_INSTRUCTION,
    metric: Annotated[
        Metric | None, Option(help="The answer metric; the default depends on the task.")
    ] = None,
    max_num_answer_tokens: Annotated[
        int | None, Option("--answer-tokens", min=1, help="The maximum tokens per answer.")
    ] = None,
    num_load_requests: Annotated[
        int, Option("--load-requests", min=1, max=10**5, help="Throughput: number of requests.")
    ] = 16,
    load_pool_size: Annotated[
        int, Option("--load-pool", min=1, help="Throughput: number of passages to shuffle.")
    ] = 16,
    num_load_output_tokens: Annotated[
        int, Option("--load-tokens", min=1, help="Throughput: output tokens per request.")
    ] = 5,
    seed: int = 0,
    engine_arguments: EngineArgumentsOption = None,
    raw_settings: SettingsOption = None,
    output_path: Annotated[
        Path, Option("--output", help="The JSON results file, written after each case.")
    ] = Path("bench.json"),
    plot_path: Annotated[
        Path | None, Option("--plot", help="Plot quality against speed: .png, .svg.")
    ] = None,
    redraw: Annotated[
        bool, Option("--redraw", help="Run nothing: FILES are saved results, to be merged.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print the summary as JSON.")] = False,
    suite_directory: Annotated[
        Path | None,
        Option("--suite", help="Run or resume the suite in this directory; alone, print it."),
    ] = None,
    raw_workloads: Annotated[
        str, Option("--workloads", help="Suite: NAME or NAME=CASES, comma-separated.")
    ] = "all",
    num_timed_cases: Annotated[
        int,
        Option(
            "--timed-cases",
            min=0,
            help="Suite: time stock on this many cases of each workload, even if it is saved.",
        ),
    ] = 0,
    log_path: Annotated[
        Path | None, Option("--trace", help="Replay this log of OpenAI request bodies.")
    ] = None,
    corpus_paths: Annotated[
        list[Path] | None,
        Option("--corpus", help="Trace: store this first, as `kvblend warm` does. Repeatable."),
    ] = None,
) -> None:
    """Measure speed and quality against stock vLLM, on your own cases and model."""
    from kvblend.bench.results import load_results
    from kvblend.bench.run import run_benchmark
    from kvblend.bench.suite.run import run_suite

    input_paths = files or []
    with exit_on_error():
        # These checks precede the engine's slow start.
        _check_flags(context, "--trace" if log_path else "--suite" if suite_directory else None)
        if log_path:
            if not model:
                raise ConfigError("--model is required")
            settings, arguments = map(parse_key_values, (raw_settings, engine_arguments))
            report_trace(log_path, corpus_paths or [], model, settings, arguments, limit, as_json)
            return
        if suite_directory and not (input_paths or model):
            _report_suite(suite_directory, None, as_json)
            return
        if suite_directory and not input_paths:
            raise ConfigError("--suite with --model needs case files")
        if bool(input_paths) == bool(recall_tasks):
            raise ConfigError("pass either case files or --recall")
        if plot_path:
            _import_plot_module().check_plot_format(plot_path)
            _check_writable("--plot", plot_path, input_paths)
        if redraw and input_paths:
            _report_results(load_results(input_paths), plot_path, as_json)
            return
        if not model:
            raise ConfigError("--model is required")
        parts = parse_parts(raw_parts)
        if plot_path and "quality" not in parts:
            raise ConfigError(f"--plot needs quality in --parts, got {raw_parts!r}")
        options = BenchOptions(
            model=model,
            case_paths=input_paths,
            recall_tasks=recall_tasks,
            methods=methods,
            parts=parts,
            max_num_cases=limit,
            case_offset=offset,
            num_case_tokens=num_case_tokens,
            layout=layout,
            instruction=instruction,
            metric=metric,
            max_num_answer_tokens=max_num_answer_tokens,
            num_load_requests=num_load_requests,
            load_pool_size=load_pool_size,
            num_load_output_tokens=num_load_output_tokens,
            seed=seed,
            raw_settings=parse_key_values(raw_settings),
            engine_arguments=parse_key_values(engine_arguments),
            output_path=output_path,
            command_line=shlex.join(["kvblend", *map(_redact_secret, sys.argv[1:])]),
        )
        if suite_directory:
            digest = run_suite(
                suite_directory, raw_workloads, num_timed_cases, options, create_progress_bar
            )
            _report_suite(suite_directory, digest, as_json)
            return
        _check_writable("--output", output_path, input_paths)
        _report_results(run_benchmark(options, create_progress_bar), plot_path, as_json)


def _check_flags(context: typer.Context, mode_flag: str | None) -> None:
    """Reject the flags that the mode would ignore."""
    for parameter in context.command.params:
        flag, source = parameter.opts[0], context.get_parameter_source(parameter.name or "")
        if not source or source.name == "DEFAULT" or flag in _COMMON_FLAGS:
            continue
        if mode_flag and flag not in _FLAGS_BY_MODE[mode_flag]:
            raise ConfigError(f"{flag} cannot be used with {mode_flag}")
        if not mode_flag and flag in _MODE_BY_EXCLUSIVE_FLAG:
            raise ConfigError(f"{flag} needs {_MODE_BY_EXCLUSIVE_FLAG[flag]}")


def _report_suite(directory: Path, digest: str | None, as_json: bool) -> None:
    import msgspec

    from kvblend.bench.suite.summary import summarize_directory
    from kvblend.bench.suite.table import format_report

    reports = summarize_directory(directory, digest)
    if not reports:
        raise ConfigError(f"{directory} has no results yet")
    typer.echo(
        msgspec.json.encode(reports) if as_json else "\n\n".join(map(format_report, reports))
    )


def _report_results(results: Results, plot_path: Path | None, as_json: bool) -> None:
    import msgspec

    from kvblend.bench.summary import check_methods_blended, summarize_results
    from kvblend.bench.table import format_results

    summaries = summarize_results(results)
    typer.echo(msgspec.json.encode(summaries) if as_json else format_results(results, summaries))
    check_methods_blended(summaries)
    if plot_path:
        _import_plot_module().save_plot(results, summaries, plot_path)


def _import_plot_module() -> ModuleType:
    try:
        from kvblend.bench import plot
    except ImportError as error:
        raise ConfigError(f"{error}: pip install 'kvblend[bench]'") from None
    return plot


def _check_writable(flag: str, path: Path, input_paths: list[Path]) -> None:
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ConfigError(f"{flag}: cannot write a file at {path}")
    if path.resolve() in (input_path.resolve() for input_path in input_paths):
        raise ConfigError(f"{flag}: {path} is an input file, and would be overwritten")


def _redact_secret(argument: str) -> str:
    """Saved results get shared, so they must not contain a token or a URL's password."""
    for key_suffix in ("token=", "_url="):
        if key_suffix in argument:
            return f"{argument.partition(key_suffix)[0]}{key_suffix}..."
    return argument
