"""Commands, flags, `--json` fields and saved files of version 0.1.0."""

import json

import httpx2
import pytest
from typer.main import get_command
from typer.testing import CliRunner

from kvblend.bench.methods import parse_methods
from kvblend.bench.recall import parse_tasks
from kvblend.bench.results import load_results
from kvblend.cli import app
from tests.compatibility.format_v1 import DATA_DIRECTORY, ENTRIES, IDENTIFIERS, read_json

TIER_FLAGS = "--disk-path --redis-url --store-url"
FILTER_FLAGS = f"{TIER_FLAGS} --document --tenant --cache-salt --model"
FLAGS = {
    "warm": "--field --tenant --cache-salt --url --api-key --model --offline --set -s --engine -e "
    "--line-ends --batch-size --restart --timeout --json",
    "explain": "--file --messages --html --url --api-key --model --cache-salt --quality "
    "--recompute-ratio --selector --timeout",
    "doctor": f"--model --max-positions --attention {TIER_FLAGS}",
    "bench": "--model --recall --methods --parts --limit --offset --tokens --layout --instruction "
    "--metric --answer-tokens --load-requests --load-pool --load-tokens --seed --engine -e --set "
    "-s --output --plot --redraw --json",
    "serve": "--host --port --disk-path --disk-gib --ram-gib --tenant-gib --max-chunk-gib "
    "--ttl-seconds --redis-url --tls-cert --tls-key",
    "store list": f"{FILTER_FLAGS} --json",
    "store stats": f"{TIER_FLAGS} --json",
    "store pin": f"{FILTER_FLAGS} --all --undo",
    "store delete": f"{FILTER_FLAGS} --all",
}


def get_parameters(command_name):
    command = get_command(app)
    for word in command_name.split():
        command = command.commands[word]
    return {flag: parameter for parameter in command.params for flag in parameter.opts}


def run_json_command(*arguments, expected_exit_code=0, stdin=None):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], input=stdin)
    assert result.exit_code == expected_exit_code, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("command_name", FLAGS)
def test_flags(command_name):
    assert get_parameters(command_name).keys() >= set(FLAGS[command_name].split())


def test_flag_values_and_environment_variables():
    for command_name, flag, values in [
        ("warm", "--line-ends", "both lf keep"),
        ("bench", "--layout", "plain question-first long-tail summary multi-turn"),
        ("bench", "--metric", "f1 rouge-l exact"),
    ]:
        command = get_command(app).commands[command_name]
        for value in values.split():
            assert value in command.make_context(command_name, [flag, value, "a"]).params.values()
    assert get_parameters("bench")["--parts"].default == "timing,quality,throughput"
    assert set(parse_tasks("all")) >= {"codes", "values", "chains", "rows"}
    methods = "stock,fast,balanced,high,cacheblend,cacheblend-gradual,heads,none,"
    methods += "ratio=0.1+selector=question+preamble=bos"
    assert list(parse_methods(methods)) == methods.split(",")
    for command_name, flag, expected in [
        ("warm", "--api-key", "VLLM_API_KEY"),
        ("explain", "--api-key", "VLLM_API_KEY"),
        ("serve", "--redis-url", "KVBLEND_REDIS_URL"),
        ("store list", "--redis-url", "KVBLEND_REDIS_URL"),
    ]:
        assert get_parameters(command_name)[flag].envvar == expected


def test_store_json_fields(disk_path):
    entry = ENTRIES["second_tenant"]
    totals = {"tier": "disk", "chunks": 1, "tokens": 16, "bytes": entry["nbytes"], "pinned": 0}
    labels = {name: entry[name] for name in ("model", "tenant", "document")}
    row = run_json_command("store", "list", "--disk-path", disk_path, "--cache-salt", "tenant-b")
    counts = {"missing_chunks": 0, "excerpt_chunks": 0, "missing_excerpt_chunks": 0}
    assert row == totals | labels | counts | {"name": None}
    stats = run_json_command("store", "stats", "--disk-path", disk_path)
    assert stats == {"tier": "disk", "chunks": 7, "tokens": 139, "bytes": 18672, "pinned": 1}


def test_tenant_takes_the_salt_and_the_id(disk_path):
    entry = ENTRIES["second_tenant"]
    for value in ("tenant-b", entry["tenant"]):
        row = run_json_command("store", "list", "--disk-path", disk_path, "--tenant", value)
        assert row["document"] == entry["document"]


def test_saved_benchmark_results(tmp_path):
    path = DATA_DIRECTORY / "bench.json"
    assert run_json_command("bench", "--redraw", path) == read_json("bench_rows.json")
    # The reader ignores unknown fields, so only a round trip detects a renamed optional field.
    load_results([path]).save(tmp_path / "bench.json")
    assert json.loads((tmp_path / "bench.json").read_text()) == read_json("bench.json")


def test_warm_json_fields_and_progress_file(tmp_path, monkeypatch):
    counts = {"prompt_tokens": 20, "matched_tokens": 0, "recomputed_tokens": 0}
    # The second document fails, so that the progress file is kept.
    usages = [{"document": "d", "stored_tokens": 18, "stored_bytes": 64}, {"error": "disk full"}]

    def handle_request(_transport, request):
        if request.url.path == "/v1/models":
            response = {"data": [{"id": "tiny"}]}
        elif request.url.path == "/tokenize":
            response = {"tokens": list(range(20)), "max_model_len": 1024}
        else:
            options = json.loads(request.content)["kv_transfer_params"]["kvblend"]
            status = {"document": "d", "tiers": ["disk"], "missing_tiers": []}
            statuses = [status for _ in options.get("check", ())]
            usage = usages.pop(0) if options["store"] else {"documents": statuses}
            response = {"kv_transfer_params": {"kvblend": counts | usage}}
        return httpx2.Response(200, stream=httpx2.ByteStream(json.dumps(response).encode()))

    # No connection is made.
    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", handle_request)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir("/")  # the file name depends on the sources' absolute paths
    text = "A document."
    rows = [{"text": text}, {"text": text}, {"text": ""}, {"title": "a"}, {"text": "b"}]
    summary = run_json_command(
        *("warm", "-", "--url", "http://127.0.0.1:8000", "--tenant", "tenant-b", "--batch-size", 1),
        expected_exit_code=1,
        stdin="\n".join(map(json.dumps, rows)),
    )
    assert summary == {
        "documents": 1,
        "tokens": 18,
        "bytes": 64,
        "resumed": 0,
        "evicted_excerpts": 0,
        **dict.fromkeys(["unchanged", "replaced", "evicted", "removed", "kept"], 0),
        "skipped": {"duplicate": 1, "empty": 1, "no such field": 1, "not stored": 1},
        "faults": 2,
    }
    progress = (tmp_path / IDENTIFIERS["warm_progress_file"]).read_text()
    assert progress.split() == [IDENTIFIERS["warm_progress_line"], "d"]
