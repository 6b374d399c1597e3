"""No credential in kvblend's settings reaches a log."""

import json
import logging
import sys

import pytest

from kvblend_vllm import redaction
from tests.utils.engines import make_transfer_config

pytestmark = pytest.mark.vllm

SECRETS = ["aXb", "aX@bX", "aX'bX", "aX\"bX'cX", "aX bX", "aX/bX#cX?dX", "aX\\", "aX%sbX,}cX"]


def list_settings(secret):
    return [
        {"store_token": secret},
        {"redis_url": f"rediss://:{secret}@127.0.0.1:6379/0"},
        {"redis_url": f"unix:///redis.sock?db=0&password={secret}"},
        {"store_url": f"https://user:{secret}@127.0.0.1"},
    ]


@pytest.mark.parametrize("secret", SECRETS)
@pytest.mark.parametrize("serialize", [repr, json.dumps, lambda value: repr(json.dumps(value))])
def test_a_secret_is_masked_and_other_settings_are_not(secret, serialize):
    for settings in list_settings(secret):
        redacted = redaction.redact_secrets(serialize(settings | {"host_gib": 3}))
        assert "X" not in redacted
        assert "host_gib" in redacted


@pytest.mark.parametrize(
    "text",
    [
        "--kv-transfer-config.kv_connector_extra_config.store_token aXb --port 1",
        "['--kv-transfer-config.kv_connector_extra_config.store_token', 'aXb']",
        "Settings(store_token='aXb')",
        '{"store_token": "aXb',
        "{'redis_uri': 'redis://:aXb@127.0.0.1'}",
    ],
)
def test_other_notations_are_masked(text):
    assert "X" not in redaction.redact_secrets(text)


def test_text_without_a_secret_is_unchanged():
    text = "{'redis_url': 'redis://127.0.0.1:1/0', 'store_token': None, 'eos_token': 'a@b'}"
    assert redaction.redact_secrets(text) == text


def test_vllms_log_of_its_arguments_and_tracebacks_are_masked(caplog, monkeypatch):
    from vllm import EngineArgs
    from vllm.entrypoints.llm import log_non_default_args

    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [caplog.handler])
    config = make_transfer_config(store_token="aXb", redis_url="redis://:aXb@127.0.0.1")
    log_non_default_args(EngineArgs(kv_transfer_config=config))
    logging.getLogger("library").error("failed", exc_info=ValueError(config))
    assert caplog.text.count("redis://***@127.0.0.1") == 2
    assert "aXb" not in caplog.text


@pytest.mark.parametrize(
    "value",
    [
        '{"kv_connector": "KVBlendConnector", "kv_connector_extra_config": {"store_token": "aXb"}}',
        '{"kv_connector_extra_config": {"redis_url": "redis://:aXb@host/0"}, "kv_role": }',
    ],
)
def test_a_usage_error_is_masked(value, capsys, monkeypatch):
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    with monkeypatch.context() as patcher:
        patcher.setattr(sys, "argv", ["vllm", "--kv-transfer-config", value])
        patcher.setattr(sys, "stderr", sys.stderr)
        patcher.setattr(logging, "setLogRecordFactory", lambda _: None)
        redaction.install_redaction.__wrapped__()
        with pytest.raises(SystemExit):
            parser.parse_args(sys.argv[1:])
    error = capsys.readouterr().err
    assert "argument --kv-transfer-config" in error
    assert "aXb" not in error
