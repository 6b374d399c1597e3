"""The commands that start an engine of their own. Here they share one, since a start is slow."""

import gc
import json
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kvblend.bench.answers import AnswerGenerator, build_forced_request
from kvblend.bench.cases import Case
from kvblend.bench.isolation import complete_in_isolation
from kvblend.bench.metrics import compute_truncated_kl
from kvblend.bench.passages import PassageStore
from kvblend.bench.prompts import build_case_prompt
from kvblend.bench.runner import BenchRunner
from kvblend.cli import app
from kvblend.clients.offline import Completion, CompletionRequest, start_vllm
from kvblend.config import Options, Settings
from kvblend.planning.cost_model import CostModel
from kvblend.planning.savings import SavingsLedger
from tests.utils.engines import ENVIRONMENT, IS_NATIVE
from tests.utils.models import SMOL

pytestmark = [pytest.mark.vllm, *[pytest.mark.matrix] * IS_NATIVE]

IN_PROCESS_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # vLLM's defaults. The driver would otherwise set its own, for every later test.
    "VLLM_LOGGING_LEVEL": "INFO",
    "VLLM_LOGGING_STREAM": "ext://sys.stdout",
}
CORPUS_DIRECTORY = Path(__file__).parents[2] / "examples" / "corpus"
PASSAGES = [
    (CORPUS_DIRECTORY / f"{name}.md").read_text("utf-8").split("\n\n")[1]
    for name in ("ferry", "castle")
]
CASE = {"passages": PASSAGES, "question": "What is the ferry called?", "answers": ["Silver Heron"]}


@pytest.fixture(scope="module")
def disk_path(tmp_path_factory):
    return tmp_path_factory.mktemp("chunks")


@pytest.fixture(scope="module")
def driver(disk_path):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (ENVIRONMENT | IN_PROCESS_ENVIRONMENT).items():
            patch.setenv(name, value)
        from vllm.distributed import cleanup_dist_env_and_memory
        from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown

        settings = Settings(learn=False, audit_share=0, disk_path=str(disk_path))
        arguments = {
            "dtype": "float32",
            "enforce_eager": True,
            "max_model_len": 1024,
            "block_size": 32,
            "kv_cache_memory_bytes": 2**27,
        }
        driver = start_vllm(SMOL, settings, arguments, scoring=True)
        close, driver.close = driver.close, lambda: None
        patch.setattr("kvblend.clients.offline.start_vllm", lambda *_, **__: driver)
        yield driver
        close()
        ensure_kv_transfer_shutdown()
        cleanup_dist_env_and_memory()
        gc.collect()


@pytest.fixture
def run_bench(driver, tmp_path):
    """It overrides the fixture of `conftest.py`, which has no engine."""
    cases_path, output_path = tmp_path / "cases.jsonl", tmp_path / "bench.json"

    def invoke_command(arguments, records=(CASE,)):
        cases_path.write_text("\n".join(map(json.dumps, records)))
        files = [str(cases_path)] if records else []
        flags = ["--model", SMOL, "--output", str(output_path), *arguments.split()]
        result = CliRunner().invoke(app, ["bench", *files, *flags], catch_exceptions=False)
        return result, json.loads(output_path.read_text()) if output_path.exists() else None

    return invoke_command


def test_forcing_gives_the_models_distributions_along_the_forced_tokens(driver):
    prompt_token_ids, suffix_token_ids = map(
        driver.tokenizer.encode, ("The capital is", " seven blue")
    )
    stock = Options(enabled=False)
    forced, continued = driver.complete(
        [
            CompletionRequest(
                prompt_token_ids,
                stock,
                return_distributions=True,
                forced_token_ids=[*suffix_token_ids, 0],
            ),
            CompletionRequest(
                prompt_token_ids + suffix_token_ids, stock, return_distributions=True
            ),
        ]
    )
    assert forced.token_ids == [*suffix_token_ids, 0]
    assert compute_truncated_kl(continued.distributions[0], forced.distributions[-1]) < 1e-4
    assert compute_truncated_kl(continued.distributions[0], forced.distributions[0]) > 0.1


def test_full_recompute_matches_stock_and_no_recompute_does_not(run_bench):
    result, results = run_bench(
        "--methods ratio=1,none+preamble=bos --answer-tokens 5 --load-requests 2 --load-tokens 2"
    )
    assert result.exit_code == 0, result.output
    stock, full, none = results["cases"][0]["trials"].values()
    assert (full["answer"], full["score"]) == (stock["answer"], stock["score"])
    assert stock["kl"] == 0
    assert full["kl"] < 1e-4 < 1e-3 < none["kl"]
    # Less would mean that a method hit another method's blocks in the prefix cache.
    for trial in (full, none):
        assert trial["usage"]["matched_tokens"] > 0.7 * trial["usage"]["prompt_tokens"]
    assert full["usage"]["recomputed_tokens"] == full["usage"]["matched_tokens"]
    assert results["loads"]["stock"]["cached_tokens"] == 0
    assert all(usage["matched_tokens"] for usage in results["loads"]["ratio=1"]["usages"])
    assert all(heading in result.stdout for heading in ("TTFT p99", "requests/s", "F1", "KL"))


@pytest.mark.native
def test_a_method_blends_after_the_engine_has_stopped_blending(run_bench, monkeypatch):
    gc.unfreeze()  # vLLM freezes the objects of its start-up, which hides them
    ledgers = [each for each in gc.get_objects() if type(each) is SavingsLedger]
    assert ledgers
    store_passages = PassageStore.store_passages

    def store_and_stop_blending(*arguments):
        store_passages(*arguments)
        for ledger in ledgers:
            ledger._balance = -100  # as after requests whose prefixes recurred

    monkeypatch.setattr(PassageStore, "store_passages", store_and_stop_blending)
    monkeypatch.setattr(BenchRunner, "warm_up", lambda *_, **__: None)
    monkeypatch.setattr(CostModel, "is_faster_than_prefill", lambda *_: True)
    case = CASE | {"passages": [passage[:230] for passage in PASSAGES]}
    arguments = "--methods fast --parts timing,throughput --load-requests 1 --load-tokens 1"
    _, results = run_bench(arguments, [case])
    assert results["cases"][0]["trials"]["fast"]["usage"]["matched_tokens"]
    assert results["loads"]["fast"]["usages"][0]["matched_tokens"]


@pytest.mark.native
@pytest.mark.parametrize("layout", ["question-first", "long-tail", "summary", "multi-turn"])
def test_every_layout_blends(run_bench, layout):
    result, results = run_bench(f"--layout {layout} --methods ratio=0.1 --parts timing")
    assert result.exit_code == 0, result.output
    assert results["cases"][0]["trials"]["ratio=0.1"]["usage"]["matched_tokens"] > 150


@pytest.mark.native
def test_generated_recall_cases(run_bench):
    arguments = "--recall codes --tokens 150 --limit 1 --methods none --parts quality"
    result, results = run_bench(f"{arguments} --answer-tokens 2", records=())
    assert (result.exit_code, results["setup"]["metric"]) == (0, "exact")
    assert results["cases"][0]["references"][0].isdigit()


@pytest.mark.native
def test_a_case_that_is_too_long_stops_the_run_before_any_other_runs(run_bench):
    result, results = run_bench("--parts timing", [CASE, CASE | {"passages": PASSAGES * 9}])
    assert (result.exit_code, results) == (1, None)
    assert "case cases:1 needs" in result.stderr


@pytest.mark.native
def test_passages_too_short_to_store_are_an_error(run_bench):
    result, _ = run_bench("--parts timing --methods fast", [CASE | {"passages": ["Too short."]}])
    assert result.exit_code == 1
    assert "no request was blended for fast (no_match)" in result.stderr


@pytest.fixture
def sent_requests(driver, monkeypatch):
    """Each request that the driver has completed, other than those that store a passage."""
    requests, complete = [], driver.complete

    def record_requests(batch):
        completions = complete(batch)
        requests.extend(request for request in batch if not request.options.store)
        return completions

    monkeypatch.setattr(driver, "complete", record_requests)
    return requests


@pytest.mark.native
@pytest.mark.parametrize(
    ("is_follow_up", "num_uncached_tokens", "expected_num_requests"),
    [
        pytest.param(False, 8, 2, marks=pytest.mark.matrix),
        pytest.param(False, 32, 2, marks=pytest.mark.matrix),
        (True, 8, 3),  # the forced run does not repeat the first turn
    ],
)
def test_the_forced_run_has_the_kv_of_the_free_run(
    driver, sent_requests, is_follow_up, num_uncached_tokens, expected_num_requests
):
    options, passages = Options(recompute_ratio=0.2), [passage[:200] for passage in PASSAGES]
    PassageStore(driver, Settings()).store_passages(passages, [options])
    for num_words in range(driver.block_size):
        case = Case("", ("so " * num_words + "on", *passages), "Who?", (), "Where?")
        first_prompt = build_case_prompt(driver, case, "plain", "")
        prompt = build_case_prompt(driver, case, "plain", "", "a" if is_follow_up else None)
        if (len(prompt.token_ids) - num_uncached_tokens) % driver.block_size == 0:
            break
    previous_turns = [CompletionRequest(first_prompt.token_ids, options)] * is_follow_up
    stock = Completion(driver.tokenizer.encode(" seven blue"), [], 0, 0, None)
    generator = AnswerGenerator(driver, 2, is_single_line=False)
    comparison = generator.compare_answer(prompt, options, stock, previous_turns)
    assert len(sent_requests) == expected_num_requests
    assert comparison.has_same_kv
    assert comparison.forced.usage.matched_tokens > 60
    turns = [*previous_turns, build_forced_request(prompt, options, stock)]
    expected = complete_in_isolation(driver, turns)[-1]
    assert (
        compute_truncated_kl(expected.distributions[1], comparison.forced.distributions[1]) < 1e-5
    )
    exact = driver.complete([build_forced_request(prompt, Options(enabled=False), stock)])[0]
    assert not replace(comparison, forced=exact).has_same_kv


@pytest.mark.native
def test_the_suite_resumes_and_repeats_only_what_is_outdated(sent_requests, tmp_path, monkeypatch):
    passages = [passage[:200] for passage in PASSAGES]
    records = [
        {"passages": passages, "question": "What?", "answer": each[:30]} for each in passages
    ]
    (tmp_path / "qa.json").write_text(json.dumps(records))
    monkeypatch.setattr(BenchRunner, "warm_up", lambda *_, **__: None)

    def run_suite(*extra_flags):
        """The report, and the numbers of requests of stock and of the method."""
        sent_requests.clear()
        flags = "--workloads follow-up=1,timing-100=1 --methods ratio=0.2 --tokens 100 --json"
        arguments = ["--suite", tmp_path, tmp_path / "qa.json", "--model", SMOL, *flags.split()]
        arguments += ["--answer-tokens", "1", *extra_flags]
        result = CliRunner().invoke(app, ["bench", *map(str, arguments)])
        assert result.exit_code == 0, result.output
        is_enabled = [request.options.enabled for request in sent_requests]
        return json.loads(result.stdout), (is_enabled.count(False), is_enabled.count(True))

    (report,), request_counts = run_suite()
    follow_up, timing = report["rows"]
    assert request_counts == (3, 3)
    assert follow_up["follow_up"]["kl_ratio"] > 0
    assert (follow_up["timed_cases"], timing["timed_cases"]) == (1, 1)
    assert timing["workload"] == "timing-100:qa"
    assert follow_up["summary"]["matched"] > 0.3 < timing["summary"]["matched"]
    assert run_suite() == ([report], (0, 0))
    for module in ("fingerprints", "summary"):
        monkeypatch.setattr(f"kvblend.bench.suite.{module}.compute_source_digest", lambda: "edited")
    (repeated,), request_counts = run_suite()
    assert request_counts == (1, 3)  # stock runs only for the timing
    assert repeated["rows"][0]["follow_up"]["kl_ratio"] == pytest.approx(
        follow_up["follow_up"]["kl_ratio"], rel=0.01
    )
    assert repeated["rows"][0]["timed_cases"] == 0
    flags = ("--workloads", "follow-up=1", "--methods", "none", "--timed-cases", "1")
    (extended,), request_counts = run_suite(*flags)
    assert request_counts == (2, 2)
    assert [row["timed_cases"] for row in extended["rows"]] == [0, 1, 1]


def test_offline_warm_fills_a_shared_store(driver, disk_path, tmp_path):
    arguments = ["--offline", "--model", SMOL, "--set", f"disk_path={disk_path}", "--json"]
    runner = CliRunner(env={"XDG_CACHE_HOME": str(tmp_path)})
    warm_result = runner.invoke(
        app, ["warm", "-", "--tenant", "salt", *arguments], input=PASSAGES[0]
    )
    list_flags = ["--disk-path", str(disk_path), "--cache-salt", "salt", "--json"]
    stored_totals = json.loads(runner.invoke(app, ["store", "list", *list_flags]).stdout)
    assert stored_totals["tokens"] == json.loads(warm_result.stdout)["tokens"] > 70
