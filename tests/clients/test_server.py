"""`Client` against a loopback HTTP server."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import pytest

from kvblend.clients import transport
from kvblend.clients.server import ChatPrompt, Client
from kvblend.clients.transport import ServerError
from kvblend.config import Options
from tests.clients.fakes import MODELS_RESPONSE, NO_RESPONSE, start_fake_server

SECRET = "s3cret"
USAGE = {"prompt_tokens": 2, "matched_tokens": 0, "recomputed_tokens": 0}
MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture(autouse=True)
def clear_proxy_variables(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def fake_server():
    with start_fake_server() as server:
        yield server


def get_model_error(url, **arguments):
    with pytest.raises(ServerError) as raised:
        Client(url, SECRET, **arguments).get_model()
    assert SECRET not in str(raised.value)
    return raised.value


@pytest.mark.parametrize("status_code", [301, 302, 307, 308])
def test_redirect_is_not_followed(fake_server, status_code):
    fake_server.responses = [(status_code, b""), MODELS_RESPONSE]
    assert get_model_error(fake_server.url).status_code == status_code
    assert [request.path for request in fake_server.requests] == ["/v1/models"]


def test_response_size_limit(fake_server, monkeypatch):
    monkeypatch.setattr(transport, "MAX_RESPONSE_BYTES", 2**20)
    body = json.dumps(MODELS_RESPONSE[1]).encode().ljust(2**20)
    fake_server.responses = [(200, body), (200, body + b" "), (200, repeat(body))]
    assert Client(fake_server.url).get_model().id == "m"
    assert "exceeds 1 MiB" in str(get_model_error(fake_server.url))
    assert "exceeds 1 MiB" in str(get_model_error(fake_server.url))


def test_endless_error_body_falls_back_to_the_reason_phrase(fake_server):
    fake_server.responses = [(500, repeat(b" " * 2**16))]
    assert str(get_model_error(fake_server.url)).endswith("HTTP 500: Internal Server Error")


def test_timeout(fake_server):
    fake_server.responses = [NO_RESPONSE]
    assert "timed out after 0.05 s" in str(get_model_error(fake_server.url, timeout=0.05))


def test_unauthorized_response_is_not_quoted(fake_server):
    fake_server.responses = [(401, {"error": {"message": f"invalid key {SECRET}"}})]
    error = get_model_error(fake_server.url)
    assert error.status_code == 401
    assert "VLLM_API_KEY" in str(error)
    assert fake_server.requests[0].headers["Authorization"] == f"Bearer {SECRET}"


@pytest.mark.parametrize("body", [b"<html>", b"", b'{"data": [{"id": "\xff"}]}', b'{"data": 1}'])
def test_malformed_response(fake_server, body):
    fake_server.responses = [(200, body)]
    assert "did not return a vLLM response" in str(get_model_error(fake_server.url))


def test_connection_refused():
    with socket.socket() as bound_socket:  # holds the port, but does not listen
        bound_socket.bind(("127.0.0.1", 0))
        error = get_model_error(f"http://127.0.0.1:{bound_socket.getsockname()[1]}")
    assert "cannot reach" in str(error)
    assert error.status_code is None


def test_url_with_a_password_is_rejected(fake_server):
    assert "no password" in str(get_model_error(fake_server.url.replace("//", f"//a:{SECRET}@")))
    assert fake_server.requests == []


def test_api_key_with_a_trailing_space_is_accepted(fake_server):
    fake_server.responses = [MODELS_RESPONSE]
    assert Client(fake_server.url, f"{SECRET} ").get_model().id == "m"


@pytest.mark.parametrize(
    ("variable", "no_proxy", "is_proxied"),
    [("http_proxy", "", True), ("http_proxy", "127.0.0.1", False), ("all_proxy", "", False)],
)
def test_proxy_variables(fake_server, monkeypatch, variable, no_proxy, is_proxied):
    with start_fake_server() as proxy:
        fake_server.responses, proxy.responses = [MODELS_RESPONSE], [MODELS_RESPONSE]
        monkeypatch.setenv(variable, proxy.url)
        monkeypatch.setenv("no_proxy", no_proxy)
        Client(fake_server.url).get_model()
    expected_paths = [f"{fake_server.url}/v1/models"] if is_proxied else []
    assert [request.path for request in proxy.requests] == expected_paths


@pytest.mark.parametrize("prefix", [f"socks5://a:{SECRET}@", f"http://a:{SECRET}/@"])
def test_invalid_proxy_url_is_not_quoted(fake_server, monkeypatch, prefix):
    monkeypatch.setenv("http_proxy", fake_server.url.replace("http://", prefix))
    assert "http_proxy" in str(get_model_error(fake_server.url))


def test_concurrent_requests(fake_server):
    fake_server.responses = [(200, {"tokens": [index]}) for index in range(16)]
    client = Client(fake_server.url)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(client.tokenize, repeat("m"), "a" * 16))
    assert sorted(results) == [[index] for index in range(16)]


@pytest.mark.parametrize(
    ("prompt", "expected_path", "expected_fields"),
    [
        ("caf\udce9", "/v1/completions", {"prompt": "caf\udce9"}),
        ([1, 2], "/v1/completions", {"prompt": [1, 2]}),
        (ChatPrompt(MESSAGES), "/v1/chat/completions", {"messages": MESSAGES}),
    ],
)
def test_completion_request_body(fake_server, prompt, expected_path, expected_fields):
    fake_server.responses = [(200, {"kv_transfer_params": {"kvblend": USAGE}})]
    completion = Client(fake_server.url).complete("m", prompt, Options(store=True), "salt", seed=1)
    assert completion.usage.prompt_tokens == 2
    (request,) = fake_server.requests
    body = json.loads(request.body)
    assert request.path == expected_path
    assert body.pop("kv_transfer_params")["kvblend"]["store"]
    assert (
        body == {"model": "m", "max_tokens": 1, "cache_salt": "salt", "seed": 1} | expected_fields
    )
