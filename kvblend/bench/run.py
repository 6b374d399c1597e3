"""One benchmark run: validate the options, start an engine, prepare the cases and measure them."""

from collections.abc import Callable
from contextlib import closing

from rich.progress import Progress

from kvblend.bench import recall
from kvblend.bench.cases import (
    Case,
    CountTokens,
    list_distinct_passages,
    make_throughput_cases,
    read_case_sets,
    resize_case,
)
from kvblend.bench.methods import parse_methods
from kvblend.bench.options import BenchOptions, Metric
from kvblend.bench.passages import PassageStore
from kvblend.bench.results import Results, Setup
from kvblend.bench.runner import BenchRunner
from kvblend.clients import offline
from kvblend.config import Options, Settings, parse_config
from kvblend.errors import ConfigError

_DEFAULT_NUM_ANSWER_TOKENS: dict[Metric, int] = {"f1": 14, "exact": 40, "rouge-l": 64}
_DEFAULT_NUM_RECALL_CASES = 40
# Learning and audits would run in the background of the timed requests.
DEFAULT_SETTINGS = {"learn": False, "audit_share": 0, "calibrate": False}


def run_benchmark(options: BenchOptions, create_progress_bar: Callable[[], Progress]) -> Results:
    """The results are also saved to `options.output_path` after each measurement."""
    # The inputs are parsed first, so that an error does not wait for the engine's slow start.
    methods = parse_methods(options.methods)
    tasks = recall.parse_tasks(options.recall_tasks) if options.recall_tasks else []
    if tasks and options.num_case_tokens:
        recall.check_num_tokens(options.num_case_tokens)
    cases, all_cases = _read_case_files(options)
    setup = _build_setup(options)
    settings = parse_config(Settings, DEFAULT_SETTINGS | options.raw_settings)
    _check_case_length(options, setup)

    driver = offline.start_vllm(
        options.model, settings, options.engine_arguments, scoring=options.is_quality_measured
    )
    with closing(driver):
        passage_store, count_tokens = PassageStore(driver, settings), create_token_counter(driver)
        runner = BenchRunner(driver, passage_store, setup, is_single_line=setup.metric == "f1")
        if tasks:
            cases = _generate_recall_cases(options, tasks, count_tokens)
        elif num_tokens := options.num_case_tokens:
            fillers = list_distinct_passages(all_cases)
            cases = [resize_case(case, num_tokens, fillers, count_tokens) for case in cases]
        results = Results(
            command=options.command_line,
            model=options.model,
            engine=driver.description,
            setup=setup,
            methods=list(methods),
        )
        _measure_cases(options, cases, methods, runner, results, create_progress_bar())
    return results


def create_token_counter(driver: offline.Driver) -> CountTokens:
    return lambda text: len(driver.tokenizer.encode(text, add_special_tokens=False))


def _read_case_files(options: BenchOptions) -> tuple[list[Case], list[Case]]:
    """The cases that `--offset` and `--limit` select, and all cases of the files."""
    selected_cases: list[Case] = []
    all_cases: list[Case] = []
    for cases in read_case_sets(options.case_paths).values():
        selected_cases += cases[options.case_offset :][: options.max_num_cases]
        all_cases += cases
    if all_cases and not selected_cases:
        raise ConfigError(f"--offset {options.case_offset} skips every case")
    return selected_cases, all_cases


def _build_setup(options: BenchOptions) -> Setup:
    metric = options.metric or _get_default_metric(options)
    return Setup(
        layout=options.layout,
        instruction=options.instruction,
        metric=metric,
        answer_tokens=options.max_num_answer_tokens or _DEFAULT_NUM_ANSWER_TOKENS[metric],
        seed=options.seed,
    )


def _check_case_length(options: BenchOptions, setup: Setup) -> None:
    """Without `-e max_model_len`, the limit is unknown until the engine has started."""
    max_model_len = options.engine_arguments.get("max_model_len")
    if not (options.num_case_tokens and isinstance(max_model_len, int)):
        return
    if 0 < max_model_len < options.num_case_tokens + setup.answer_tokens:
        raise ConfigError(
            f"--tokens ({options.num_case_tokens:,}) and --answer-tokens "
            f"({setup.answer_tokens:,}) exceed max_model_len ({max_model_len:,})"
        )


def _get_default_metric(options: BenchOptions) -> Metric:
    if options.layout == "summary":
        return "rouge-l"
    return "exact" if options.recall_tasks else "f1"


def _generate_recall_cases(
    options: BenchOptions, tasks: list[str], count_tokens: CountTokens
) -> list[Case]:
    num_tokens = options.num_case_tokens or recall.DEFAULT_NUM_TOKENS
    num_cases = options.max_num_cases or _DEFAULT_NUM_RECALL_CASES
    return [
        recall.generate_case(tasks, index, options.seed, num_tokens, count_tokens)
        for index in range(options.case_offset, options.case_offset + num_cases)
    ]


def _measure_cases(
    options: BenchOptions,
    cases: list[Case],
    methods: dict[str, Options],
    runner: BenchRunner,
    results: Results,
    progress_bar: Progress,
) -> None:
    """Add each measurement to `results`, and save them."""
    sequential_cases = cases if options.parts - {"throughput"} else []
    throughput_cases = []
    if "throughput" in options.parts:
        throughput_cases = make_throughput_cases(
            cases, options.num_load_requests, options.load_pool_size, options.seed
        )
    # A prompt that exceeds `max_model_len` fails here, not hours into the run.
    for case in sequential_cases + throughput_cases:
        runner.build_prompt(case)
    with progress_bar:
        runner.warm_up(cases[0], methods, measure_quality=options.is_quality_measured)
        if sequential_cases:
            measure = (
                runner.measure_quality if options.is_quality_measured else runner.measure_latency
            )
            for case in progress_bar.track(sequential_cases, description="cases"):
                results.cases.append(measure(case, methods))
                results.save(options.output_path)
        if throughput_cases:
            measurements = runner.measure_throughput(
                throughput_cases, methods, options.num_load_output_tokens
            )
            for method, throughput_result in progress_bar.track(
                measurements, len(results.methods), description="throughput"
            ):
                results.loads[method] = throughput_result
                results.save(options.output_path)
