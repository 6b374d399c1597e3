"""The LangChain and LlamaIndex snippets of docs/migrating.md, against `vllm serve`."""

import re
from pathlib import Path

import openai
import pytest

from tests.utils.texts import PASSAGES, make_user_message
from tests.utils.wait import wait_until

# They need the dependency group `frameworks`, which is installed in the official environment.
pytestmark = [pytest.mark.vllm, pytest.mark.official, pytest.mark.matrix]

PAGE_PATH = Path(__file__).parents[2] / "docs" / "migrating.md"
SNIPPETS = {
    snippet.split()[1].split(".")[0]: snippet
    for snippet in re.findall(r"```python\n(.*?)```", PAGE_PATH.read_text("utf-8"), re.DOTALL)
}
PASSAGE_ORDERS = {"langchain_openai": (1, 0, 2), "llama_index": (3, 0, 4)}


@pytest.fixture(scope="module", autouse=True)
def store_passages(server):
    body = {"cache_salt": "acme", "kv_transfer_params": {"kvblend": {"store": True}}}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as client:
        for passage in PASSAGES:
            client.completions.create(
                model=server.model, prompt=passage, max_tokens=1, extra_body=body
            )


def run_snippet(server, snippet, prompt):
    """Returns the snippet's variables."""
    default_url = "http://127.0.0.1:8000"
    assert default_url in snippet
    variables = {"MODEL": server.model, "prompt": prompt}
    exec(snippet.replace(default_url, server.url), variables)
    return variables


def sum_samples(server, pattern):
    values = re.findall(rf"^vllm:kvblend_{pattern}\S* (\S+)$", server.get_text("/metrics"), re.M)
    return sum(map(float, values))


@pytest.mark.parametrize("package", SNIPPETS)
def test_snippet_finds_the_passages_of_its_tenant(server, package):
    # On a busy machine, the cost model may prefer prefill.
    found_tokens = "(?:matched|skipped)_tokens_total"
    num_earlier_tokens = sum_samples(server, found_tokens)
    (message,) = make_user_message(PASSAGE_ORDERS[package])
    variables = run_snippet(server, SNIPPETS[package], message["content"])
    assert re.search("forty|40", variables["answer"], re.IGNORECASE)
    wait_until(lambda: sum_samples(server, found_tokens) > num_earlier_tokens + 300)
    if package == "llama_index":
        assert variables["usage"]["prompt_tokens"] > 300


@pytest.mark.parametrize("package", SNIPPETS)
def test_snippet_sends_its_options(server, package):
    bad_options = r'requests_total\S*outcome="bad_option"'
    num_earlier_requests = sum_samples(server, bad_options)
    run_snippet(server, SNIPPETS[package].replace('"high"', '"highest"'), "Say hello.")
    wait_until(lambda: sum_samples(server, bad_options) == num_earlier_requests + 1)
