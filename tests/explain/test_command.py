import json

import pytest
from typer.testing import CliRunner

from kvblend.cli import app
from kvblend.clients.server import Client
from kvblend.config import Options
from tests.clients.fakes import MODELS_RESPONSE, NO_RESPONSE, start_fake_server
from tests.utils.texts import PASSAGES, make_user_message


def run_explain(*arguments, stdin=None):
    return CliRunner().invoke(app, ["explain", *map(str, arguments)], input=stdin)


def get_error_line(*arguments, stdin=None):
    result = run_explain(*arguments, stdin=stdin)
    assert (result.exit_code, type(result.exception)) == (1, SystemExit)
    assert result.output.count("\n") == 1
    return result.output


@pytest.mark.vllm
def test_a_real_server_explains_a_chat(server, tmp_path):
    common_flags = ("--url", server.url, "--cache-salt", "explained")
    client = Client(server.url)
    for passage in PASSAGES[:3]:
        completion = client.complete(server.model, passage, Options(store=True), "explained")
        assert completion.usage.document

    question = "<i>How tall</i> is the 灯塔 🗼?"
    chat, html_path = json.dumps(make_user_message([2, 0, 1], question)), tmp_path / "page.html"
    result = run_explain(
        *common_flags, "--messages", "-", "--recompute-ratio", 0.1, "--html", html_path, stdin=chat
    )
    assert result.exit_code == 0, result.output
    prompt = result.output.replace("[[", "").replace("]]", "")
    assert "\n\n".join([PASSAGES[2], PASSAGES[0], PASSAGES[1], question]) in prompt
    assert result.output.count(" host ") == 3
    assert "Most attention: " in result.output
    assert "were recomputed (10%)" in result.output
    assert 'class="recomputed" title=' in html_path.read_text()

    assert "(no_match)" in run_explain(*common_flags, "Nothing stored here.").output
    assert "not 'other'" in get_error_line(*common_flags, "Hello", "--model", "other")
    assert "HTTP 400" in get_error_line(*common_flags, " word" * 9000)


@pytest.fixture
def fake_server():
    """A server that is not vLLM with kvblend."""
    with start_fake_server() as server:
        yield server


USAGE = {"prompt_tokens": 2, "matched_tokens": 0, "recomputed_tokens": 0}


@pytest.mark.parametrize(
    ("responses", "expected_message"),
    [
        ([(401, {})], "API key"),
        ([(302, {})], "HTTP 302"),
        ([(200, b"<html>")], "did not return a vLLM response"),
        ([(200, {"data": []})], "serves no model"),
        (
            [MODELS_RESPONSE, (400, {"error": {"message": "too\nlong\x1b[2J"}})],
            r"400: too long\x1b[2J",
        ),
        ([MODELS_RESPONSE, (200, {"choices": []})], "does not run kvblend"),
        ([MODELS_RESPONSE, (200, {"kv_transfer_params": {"kvblend": USAGE}})], "does not match"),
    ],
)
def test_an_unexpected_response_is_reported_in_one_line(fake_server, responses, expected_message):
    fake_server.responses = list(responses)
    assert expected_message in get_error_line(
        "Hello", "--url", fake_server.url + "/v1/", "--api-key", "key"
    )
    authorizations = [request.headers["Authorization"] for request in fake_server.requests]
    assert authorizations == ["Bearer key"] * len(responses)


def test_an_unresponsive_server_times_out(fake_server):
    fake_server.responses = [NO_RESPONSE]
    assert "timed out after 0.05 s" in get_error_line(
        "Hello", "--url", fake_server.url, "--timeout", 0.05
    )


@pytest.mark.parametrize(
    ("arguments", "stdin", "expected_message"),
    [
        ([], None, "exactly one of"),
        (["Hello", "--file", "-"], b"", "exactly one of"),
        (["--file", "-"], b"\xef\xbb\xbf", "empty"),
        (["--file", "-"], b"caf\xe9", "not UTF-8"),
        (["--file", "missing.txt"], None, "cannot read missing.txt"),
        (["--messages", "-"], b'{"prompt": 1}', "messages"),
        (["--messages", "-"], b'[{"a":' * 10**5, "not a JSON list"),
        (["Hello", "--quality", "best"], None, "quality"),
        (["Hello", "--recompute-ratio", "2"], None, "recompute_ratio"),
        (["Hello", "--api-key", "a\nb"], None, "one line"),
        (["Hello", "--timeout", "nan"], None, "timeout"),
        (["Hello", "--url", "no-scheme"], None, "--url must have the form"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_input_is_rejected_before_any_request(
    fake_server, arguments, stdin, expected_message
):
    assert expected_message in get_error_line("--url", fake_server.url, *arguments, stdin=stdin)
    assert fake_server.requests == []


def test_a_stopped_server_is_reported(fake_server):
    fake_server.shutdown()
    fake_server.server_close()
    assert "cannot reach" in get_error_line("Hello", "--url", fake_server.url)
