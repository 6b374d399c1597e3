"""The README's commands: plain OpenAI requests to `vllm serve` with the one flag."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.utils.texts import PASSAGES, make_user_message
from tests.utils.wait import wait_until

pytestmark = pytest.mark.vllm

TENANT = "test_server"


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        body = {"cache_salt": TENANT, "kv_transfer_params": {"kvblend": {"store": True}}}
        for passage in PASSAGES:
            reply = client.completions.create(
                model=server.model, prompt=passage, max_tokens=1, extra_body=body
            )
            stored = reply.kv_transfer_params["kvblend"]["stored_tokens"]
            assert stored > 0.95 * reply.usage.prompt_tokens
        yield client


@pytest.fixture
def send_chat(server, client):
    def send_chat(order, options=None, **arguments):
        body = {"cache_salt": TENANT}
        if options is not None:
            body["kv_transfer_params"] = {"kvblend": options}
        arguments = {"max_tokens": 12, "temperature": 0} | arguments
        return client.chat.completions.create(
            model=server.model, messages=make_user_message(order), extra_body=body, **arguments
        )

    return send_chat


def test_shuffled_passages_are_reused_by_a_plain_request(send_chat):
    reply = send_chat((3, 1, 4, 0, 2))
    usage = reply.kv_transfer_params["kvblend"]
    assert usage["prompt_tokens"] == reply.usage.prompt_tokens
    assert usage["matched_tokens"] >= 0.85 * usage["prompt_tokens"]
    assert 0 < usage["recomputed_tokens"] < 0.6 * usage["matched_tokens"]
    assert re.search("forty|40", reply.choices[0].message.content, re.IGNORECASE)


@pytest.mark.native
def test_the_compiled_model_equals_the_eager_one_and_the_log_names_the_mode(server):
    log = server.log_path.read_text()
    (verdict,) = re.findall(r"kvblend (uses|does not use) the compiled model: [\d.]+ ms", log)
    assert f"Execution mode: {'compiled' if verdict == 'uses' else 'eager'}." in log


def test_a_longer_shuffle_matches_nine_tenths(send_chat):
    usage = send_chat((4, 2, 0, 3, 1, 2, 4, 1, 0, 3), max_tokens=1).kv_transfer_params["kvblend"]
    assert usage["matched_tokens"] >= 0.9 * usage["prompt_tokens"]


def test_full_recompute_equals_the_engine_with_its_defaults_on(send_chat):
    recomputed = send_chat((1, 0, 2), {"recompute_ratio": 1})
    assert recomputed.kv_transfer_params["kvblend"]["recomputed_tokens"] > 300
    exact = send_chat((1, 0, 2), {"enabled": False})
    assert recomputed.choices[0].message.content == exact.choices[0].message.content


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"recompute_ratio": 7}, "recompute_ratio"),
        ({"selector": ["x"]}, "selector"),
        ({"x" * 10_000: 1}, "unknown field"),
        ("yes", "object"),
    ],
)
def test_a_malformed_option_is_reported_in_its_response(send_chat, options, expected_message):
    reply = send_chat((), options, max_tokens=1)
    usage = reply.kv_transfer_params["kvblend"]
    assert expected_message in usage["error"]
    assert len(usage["error"]) < 400
    assert reply.usage.completion_tokens == 1


def test_streams_and_several_choices_at_once(send_chat):
    def read_stream():
        return [part for part in send_chat((2, 3, 0), stream=True) if part.choices]

    # With a ratio, the cost model does not decide whether later choices are blended.
    with ThreadPoolExecutor() as pool:
        parts = pool.submit(read_stream)
        several = pool.submit(send_chat, (4, 0, 1), {"recompute_ratio": 0.2}, n=3, temperature=0.01)
    assert "".join(part.choices[0].delta.content or "" for part in parts.result())
    assert len(several.result().choices) == 3
    usage = several.result().kv_transfer_params["kvblend"]
    assert usage["matched_tokens"] > 0.7 * usage["prompt_tokens"]


def test_metrics_are_on_the_servers_own_page(server, send_chat):
    def sum_samples(series):
        found = re.findall(rf"^vllm:kvblend_{series}\S* (\S+)$", server.get_text("/metrics"), re.M)
        return sum(map(float, found))

    before = sum_samples("matched_tokens_total")
    matched = send_chat((0, 4, 3), {"recompute_ratio": 0.1}).kv_transfer_params["kvblend"][
        "matched_tokens"
    ]
    wait_until(lambda: sum_samples("matched_tokens_total") == before + matched > before)
    assert sum_samples(r'tier_hits_total\S*tier="host"') >= 3
    assert sum_samples(r'phase_seconds_total\S*phase="repair"') > 0
    assert sum_samples(r'forward_tokens_total\S*queue="request_path"') > 0


def test_the_server_records_only_label_values_that_started_at_zero(server, send_chat):
    from kvblend_vllm.metrics import METRICS

    send_chat((2, 4, 3), {"recompute_ratio": 0.1}, max_tokens=1)
    text = server.get_text("/metrics")
    for name, metric in METRICS.items():
        if metric.label and not metric.is_gauge:
            values = re.findall(rf'^vllm:kvblend_{name}_total\S*{metric.label}="(\w+)"', text, re.M)
            assert set(values) == set(metric.label_values)


def test_the_dashboard_shows_every_metric_and_no_other():
    from kvblend_vllm.metrics import METRICS

    dashboard = json.loads((Path(__file__).parents[3] / "docs/grafana.json").read_text())
    queries = " ".join(
        target["expr"] for panel in dashboard["panels"] for target in panel["targets"]
    )
    names = {name if metric.is_gauge else f"{name}_total" for name, metric in METRICS.items()}
    assert set(re.findall(r"vllm:kvblend_(\w+)", queries)) == names
