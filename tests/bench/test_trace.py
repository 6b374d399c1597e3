"""`kvblend bench --trace`: reading logs, and replaying one with a tiny model."""

import json
import re
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest
from typer.testing import CliRunner

from kvblend.bench.trace.log import read_log
from kvblend.bench.trace.report import TraceReport, format_report
from kvblend.cli import app
from kvblend.clients import offline
from kvblend.clients.offline import Chat, TokenCounts
from kvblend.config import Settings
from kvblend.errors import ConfigError
from tests.utils.engines import LINEAR_COST, configure_in_process_vllm, record_batch_sizes
from tests.utils.models import load_smol_tokenizer, random_token_ids, save_tiny_model

DOCUMENT_PATH = Path(__file__).parents[2] / "examples" / "corpus" / "ferry.md"
MESSAGES = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "read_file"}}]
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


def write_log(directory, records):
    lines = (each if isinstance(each, str) else json.dumps(each) for each in records)
    (path := directory / "log.jsonl").write_text("\n".join(lines))
    return path


def test_chats_completions_and_batch_records_are_read(tmp_path):
    parts = [{"role": "user", "content": ["a", {"type": "text", "text": "b", "uuid": "c"}]}]
    records = [
        {"custom_id": "1", "body": {"messages": MESSAGES, "tools": TOOLS, "cache_salt": "salt"}},
        {"messages": parts, "prompt": None, "add_generation_prompt": None},
        {"prompt": "text", "kv_transfer_params": {"kvblend": {"quality": "fast"}}},
        {"prompt": "x", "kv_transfer_params": {"kvblend": {"delete": ["name"]}}},
        {"prompt": [1, 2]},
        {"prompt": [[3], [4]]},
        {"prompt": ["c", "d"]},
    ]
    requests = read_log(path := write_log(tmp_path, records))
    text_parts = [{"type": "text", "text": text} for text in "ab"]
    assert [request.prompt for request in requests] == [
        Chat(MESSAGES, TOOLS),
        Chat([{"role": "user", "content": text_parts}]),
        *("text", [1, 2], [3], [4], "c", "d"),
    ]
    assert (requests[0].cache_salt, requests[2].options.quality) == ("salt", "fast")
    assert read_log(path, 5) == requests[:5]


@pytest.mark.parametrize(
    ("record", "expected_message"),
    [
        ('{"prompt": "a"', "not JSON"),
        ({"body": {"input": "a"}}, "either `messages` or `prompt`.*available keys: input"),
        ({"messages": MESSAGES, "prompt": "a"}, "either `messages` or `prompt`"),
        ({"body": "{}"}, "`body` must be an object"),
        ({"messages": [{"content": "a"}]}, "missing required field `role`"),
        ({"messages": [{"role": "user", "content": [IMAGE_PART]}]}, "only text.*'image_url'"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "string under `text`"),
        ({"prompt": [1, "a"]}, "only strings"),
        ({"prompt": [-1]}, ">= 0"),
        ({"prompt": "\ud800"}, "surrogate"),
        ({"prompt": "a", "kv_transfer_params": {"kvblend": {"qualty": "fast"}}}, "qualty"),
    ],
)
def test_an_invalid_record_is_reported_with_its_line(tmp_path, record, expected_message):
    with pytest.raises(ConfigError, match=f"log.jsonl, line 2: .*{expected_message}"):
        read_log(write_log(tmp_path, [{"prompt": "a"}, record, {"prompt": "b"}]))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--trace log.jsonl", "--model is required"),
        ("--trace log.jsonl --model model", "line 10: a request needs.*\nand 2 more invalid"),
        ("--trace missing --model model", "cannot read missing"),
        ("--trace log.jsonl --model model --corpus missing", "--corpus: cannot read missing"),
        ("--trace log.jsonl --model model --methods fast", "--methods cannot be used with --trace"),
        ("log.jsonl --model model --corpus .", "--corpus needs --trace"),
    ],
)
def test_invalid_input_is_rejected_before_an_engine_starts(
    tmp_path, monkeypatch, arguments, expected_message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(offline, "start_vllm", lambda *_, **__: pytest.fail("an engine started"))
    write_log(tmp_path, [{}] * 12)
    result = CliRunner().invoke(app, ["bench", *arguments.split()])
    assert result.exit_code == 1
    assert re.search(expected_message, result.stderr)


def test_background_tokens_count_against_kvblend():
    report = TraceReport(model="", engine="", requests=2, prompt_tokens=1000, matched_tokens=600)
    report.stock, report.kvblend = TokenCounts(800), TokenCounts(300, 100)
    report.declined["no_match"] = 1
    text = " ".join(format_report(report).split())
    assert "prefix cache served 20%" in text
    assert "| kvblend | 300 | 100 | 400 | 0.50 | 60% |" in text
    assert "| no_match | 1 | 0 | no stored chunk" in text


@pytest.fixture(scope="module")
def tiny_engine(tmp_path_factory):
    """The driver that the command gets, and the size of each input that its model has had."""
    with ExitStack() as stack:
        stack.enter_context(configure_in_process_vllm())
        from vllm.distributed import cleanup_dist_env_and_memory
        from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown

        stack.enter_context(patch("gc.collect"))
        stack.enter_context(patch("kvblend.blend.startup.BlendRuntime.cost_profile", LINEAR_COST))
        stack.enter_context(
            patch("kvblend_vllm.worker.timings.TimingQueue.take_complete", lambda _: [])
        )
        stack.callback(cleanup_dist_env_and_memory)
        stack.callback(ensure_kv_transfer_shutdown)
        arguments = {
            "dtype": "float32",
            "enforce_eager": True,
            "max_model_len": 1024,
            "block_size": 32,
            "kv_cache_memory_bytes": 2**24,
            "gpu_memory_utilization": 0.05,
            "distributed_executor_backend": "uni",
        }
        model = save_tiny_model(tmp_path_factory.mktemp("model"), layers=1)
        driver = offline.start_vllm(model, Settings(audit_share=0), arguments, counting=True)
        stack.callback(driver.close)
        stack.enter_context(patch.object(driver, "close"))
        stack.enter_context(patch.object(offline, "start_vllm", lambda *_, **__: driver))
        yield driver, stack.enter_context(record_batch_sizes(driver._llm))


def run_trace(tmp_path, records, *flags):
    arguments = ["bench", "--trace", write_log(tmp_path, records), "--model", "tiny", *flags]
    runner = CliRunner(env={"XDG_CACHE_HOME": str(tmp_path)})
    return runner.invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)


@pytest.mark.vllm
def test_a_replay_learns_and_counts_every_token_that_the_model_computes(tiny_engine, tmp_path):
    _, input_sizes = tiny_engine
    input_sizes.clear()
    recurring = random_token_ids(512, "recurring")
    prompts = [
        random_token_ids(32, seed) + recurring + random_token_ids(32, -seed) for seed in range(1, 6)
    ]
    records = [{"prompt": prompt} for prompt in (prompts[0], *prompts)]
    report = json.loads(run_trace(tmp_path, records).stdout)
    assert report["stock"] == {"request_path": 5 * 576 + 32, "background": 0}
    assert 512 * 2 < report["matched_tokens"] <= 512 * 4
    assert report["kvblend"]["request_path"] < report["stock"]["request_path"]
    assert report["declined"]["no_match"] >= 2
    assert sum(report["kvblend"].values()) + report["stock"]["request_path"] == sum(input_sizes)


@pytest.mark.vllm
def test_a_corpus_is_stored_for_each_tenant_of_the_chats(tiny_engine, tmp_path):
    driver, _ = tiny_engine
    text = DOCUMENT_PATH.read_text("utf-8")
    messages = [{"role": "user", "content": f"{text}\nWhat is the ferry called?"}]
    records = [{"messages": messages, "tools": TOOLS, "cache_salt": salt} for salt in "ab"]
    report = json.loads(run_trace(tmp_path, records, "--corpus", DOCUMENT_PATH).stdout)
    expected_token_ids = load_smol_tokenizer().apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    assert driver.render_chat(Chat(messages)) == expected_token_ids
    assert report["prompt_tokens"] == report["stock"]["request_path"] == 2 * len(expected_token_ids)
    assert report["storing_tokens"] > report["matched_tokens"] > 0.7 * report["prompt_tokens"]
    assert report["are_tools_ignored"]


@pytest.mark.vllm
def test_prompts_that_the_model_cannot_run_are_reported_before_any_runs(tiny_engine, tmp_path):
    _, input_sizes = tiny_engine
    input_sizes.clear()
    chat = {"messages": MESSAGES, "tools": [{"function": 1}]}
    records = [{"prompt": "a"}, {"prompt": [1] * 1024}, {"prompt": [10**30]}, chat]
    result = run_trace(tmp_path, records)
    assert (result.exit_code, input_sizes) == (1, [])
    assert "line 2: the prompt has 1,024 tokens" in result.stderr
    assert "line 3: token id" in result.stderr
    assert "line 4: cannot apply the model's chat template" in result.stderr
