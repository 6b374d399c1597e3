"""Every query of docs/grafana.json, in a real Prometheus that scrapes an engine and the service."""

import json
import math
import re
from itertools import cycle, permutations
from pathlib import Path

import openai
import pytest

from tests.utils.engines import start_server
from tests.utils.models import SMOL
from tests.utils.servers import Prometheus, Service, require_program
from tests.utils.texts import PASSAGES, make_user_message
from tests.utils.wait import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.prometheus]

DASHBOARD = json.loads((Path(__file__).parents[1] / "docs/grafana.json").read_text())
TARGETS = {
    f"{panel['title']}: {target['refId']}": target
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
}
TOKEN = "token"


def run_query(prometheus, target_name, model=SMOL):
    """{legend: value}, with the variables replaced as Grafana does."""
    target = TARGETS[target_name]
    query = target["expr"].replace("$__rate_interval", "10m").replace("$model", model)
    values = {}
    for series in prometheus.call_api("query", query=query)["result"]:
        legend = re.sub(r"{{(\w+)}}", r"{\1}", target["legendFormat"]).format(**series["metric"])
        assert legend not in values
        values[legend] = float(series["value"][1])
    return values


def list_models(prometheus):
    (variable,) = (each for each in DASHBOARD["templating"]["list"] if each["name"] == "model")
    metric, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
    return prometheus.call_api(f"label/{label}/values", **{"match[]": metric})


def send_traffic(server, prometheus):
    """Two rounds with a scrape between them, because a rate needs two samples. One audit runs."""
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    orders = cycle(permutations(range(3)))

    def make_arguments(salt, **options):
        body = {"cache_salt": salt, "kv_transfer_params": {"kvblend": options}}
        return {"model": server.model, "max_tokens": 4, "extra_body": body}

    for salt in ("first", "second"):
        for passage in PASSAGES[:3]:
            client.completions.create(prompt=passage, **make_arguments(salt, store=True))
        blend_arguments = make_arguments(salt, recompute_ratio=0.2)
        client.chat.completions.create(messages=make_user_message(next(orders)), **blend_arguments)
        # Too little of this prompt is stored, so its stored tokens are skipped.
        prompt = " ".join(map(str, range(300))) + "\n\n" + PASSAGES[0]
        client.completions.create(prompt=prompt, **make_arguments(salt))
        prometheus.wait_for_scrape()

    def send_preset_request():
        """The cost model decides, and on a busy machine it can refuse the first blends."""
        messages = make_user_message(next(orders) * 3)
        reply = client.chat.completions.create(messages=messages, **make_arguments("first"))
        return reply.kv_transfer_params["kvblend"]["matched_tokens"]

    wait_until(send_preset_request, timeout=120)
    wait_until(
        lambda: re.search(r"kvblend_audits_total{.*} [1-9]", server.get_text("/metrics")),
        timeout=180,
    )
    prometheus.wait_for_scrape()


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """Prometheus, and the values of the variable `model` before the first request."""
    require_program("prometheus", "test-dashboard")
    directory = tmp_path_factory.mktemp("dashboard")
    flags = ("--enforce-eager", "--no-enable-prefix-caching")
    with Service(directory / "service", token=TOKEN) as service:
        # Each chunk fits in host memory, but not all of them do, so the service is read too.
        settings = {"store_url": service.url, "store_token": TOKEN, "host_gib": 0.004}
        with (
            start_server(SMOL, directory, *flags, audit_share=1, **settings) as server,
            Prometheus(directory, [server.url, service.url], TOKEN) as prometheus,
        ):
            prometheus.wait_for_scrape()
            idle_models = list_models(prometheus)
            send_traffic(server, prometheus)
            yield prometheus, idle_models


@pytest.fixture
def prometheus(deployment):
    return deployment[0]


def test_an_idle_engines_model_can_be_selected(deployment):
    assert deployment[1] == [SMOL]


@pytest.mark.parametrize("target_name", TARGETS)
def test_a_query_has_values(prometheus, target_name):
    values = run_query(prometheus, target_name)
    assert values
    assert all(map(math.isfinite, values.values())), values
    assert any(values.values()) or re.search("errors_total|transit", TARGETS[target_name]["expr"])
    assert run_query(prometheus, target_name, model=".*").keys() == values.keys()
    if "vllm:" in TARGETS[target_name]["expr"]:
        assert not run_query(prometheus, target_name, model="another model")


def test_the_values_describe_the_traffic(prometheus):
    matched = run_query(prometheus, "Share of prompt tokens: A")["matched"]
    recomputed = run_query(prometheus, "Share of prompt tokens: B")["recomputed"]
    assert 0 < recomputed < matched < 1
    assert run_query(prometheus, "Requests by outcome: A")["blended"] > 0
    assert run_query(prometheus, "Bytes loaded by tier: A")["service"] > 0
    assert run_query(prometheus, "Bytes held: A").keys() == {"host"}
    assert run_query(prometheus, "Chunks that can match: A")["chunks"] >= 6
    assert 0 < run_query(prometheus, "Audited KL from full prefill: A")["balanced"] < 10
