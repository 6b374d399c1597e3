"""One run of the suite: validate the options, start an engine, and measure what is missing."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from msgspec.structs import replace
from rich.progress import Progress

from kvblend.bench.cases import read_case_sets
from kvblend.bench.methods import parse_methods
from kvblend.bench.options import BenchOptions
from kvblend.bench.passages import PassageStore
from kvblend.bench.run import DEFAULT_SETTINGS, create_token_counter
from kvblend.bench.suite import fingerprints
from kvblend.bench.suite.directory import open_chunk_directory, open_database
from kvblend.bench.suite.records import Configuration
from kvblend.bench.suite.runner import SuiteCase, SuiteRunner
from kvblend.bench.workloads.catalog import WorkloadCatalog, parse_workloads
from kvblend.clients import offline
from kvblend.config import Settings, parse_config
from kvblend.errors import ConfigError

_DEFAULT_DISK_GIB = 20


def run_suite(
    directory: Path,
    raw_workloads: str,
    num_timed_cases: int,
    options: BenchOptions,
    create_progress_bar: Callable[[], Progress],
) -> str:
    """Returns the digest of the configuration, under which `directory` has the results.

    The first `num_timed_cases` cases of each workload do not use stock's saved outputs.
    """
    # The inputs are parsed first, so that an error does not wait for the engine's slow start.
    methods = parse_methods(options.methods)
    if len(methods) == 1:
        raise ConfigError(f"--methods needs a method other than stock, got {options.methods!r}")
    case_sets = read_case_sets(options.case_paths)
    counts = parse_workloads(raw_workloads, case_sets)
    # With the cost model, the machine's load would decide which cases have a saved KL.
    defaults = DEFAULT_SETTINGS | {"disk_gib": _DEFAULT_DISK_GIB, "cost_model": False}
    settings = parse_config(Settings, defaults | options.raw_settings)
    model, arguments = options.model, options.engine_arguments
    source_digest = fingerprints.compute_source_digest()

    with ExitStack() as stack:
        database = stack.enter_context(open_database(directory, create=True))
        if "disk_path" not in options.raw_settings:
            chunking_digest = fingerprints.compute_chunking_digest()
            disk_path = stack.enter_context(open_chunk_directory(directory, chunking_digest))
            settings = replace(settings, disk_path=str(disk_path))
        driver = offline.start_vllm(model, settings, arguments, scoring=True)
        stack.enter_context(closing(driver))
        stock_digest = fingerprints.compute_stock_digest(model, driver.description, arguments)
        configuration = Configuration(
            digest=fingerprints.compute_configuration_digest(
                stock_digest, arguments, settings, source_digest
            ),
            source_digest=source_digest,
            model=model,
            engine=driver.description,
            command=options.command_line,
        )
        database.save_configuration(configuration)
        runner = SuiteRunner(
            driver,
            PassageStore(driver, settings),
            database,
            methods,
            stock_digest=stock_digest,
            configuration_digest=configuration.digest,
            num_timed_cases=num_timed_cases,
        )
        catalog = WorkloadCatalog(
            case_sets, create_token_counter(driver), options.seed, options.num_case_tokens
        )
        # Each case has its relative position in its workload, which interleaves the workloads.
        schedule: list[tuple[float, SuiteCase]] = []
        for name, num_cases in counts.items():
            workload = catalog.get_workload(name)
            cases = workload.make_cases(num_cases or options.max_num_cases)
            schedule += (
                (suite_case.index / len(cases), suite_case)
                for suite_case in runner.add_workload(workload, cases, options)
                if runner.find_missing_methods(suite_case.key)
            )
        schedule.sort(key=lambda item: item[0])
        with create_progress_bar() as progress_bar:
            for _, suite_case in progress_bar.track(schedule, description="cases"):
                runner.run_case(suite_case)
    return configuration.digest
