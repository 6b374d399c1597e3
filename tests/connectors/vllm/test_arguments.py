"""`--kv-offloading-size` is refused however the engine gets its arguments."""

import json

import pytest

from kvblend.errors import UnsupportedError
from tests.utils.engines import make_transfer_config, start_offline_engine

pytestmark = pytest.mark.vllm

CONNECTOR_FLAGS = ["--kv-transfer-config", json.dumps(make_transfer_config())]


def load_plugins_for_command_line(monkeypatch, arguments):
    from vllm import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    monkeypatch.setattr("sys.argv", ["vllm", "serve", *arguments])
    monkeypatch.setattr("vllm.plugins.plugins_loaded", False)
    AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(), async_args_only=True)


@pytest.mark.parametrize(
    "arguments",
    [
        [*CONNECTOR_FLAGS, "--kv-offloading-size", "4"],
        ["--kv_offloading_size=4", "--kv-transfer-config.kv_connector", "KVBlendConnector"],
    ],
)
def test_the_flag_is_refused(monkeypatch, arguments):
    with pytest.raises(UnsupportedError, match="--kv-offloading-size"):
        load_plugins_for_command_line(monkeypatch, arguments)


def test_the_flag_is_refused_in_a_config_file(monkeypatch, tmp_path):
    (path := tmp_path / "config.yaml").write_text("kv-offloading-size: 4")
    with pytest.raises(UnsupportedError, match="--kv-offloading-size"):
        load_plugins_for_command_line(monkeypatch, [*CONNECTOR_FLAGS, "--config", str(path)])


@pytest.mark.parametrize("arguments", [CONNECTOR_FLAGS, ["--kv-offloading-size", "4"]])
def test_either_flag_alone_is_allowed(monkeypatch, arguments):
    load_plugins_for_command_line(monkeypatch, arguments)


def test_the_first_engine_of_a_process_is_refused(monkeypatch):
    from vllm import EngineArgs

    monkeypatch.setattr("vllm.plugins.plugins_loaded", False)
    with pytest.raises(UnsupportedError, match="--kv-offloading-size"):
        EngineArgs(kv_offloading_size=4, kv_transfer_config=make_transfer_config())


def test_a_later_engine_is_refused(tiny_model):
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    with (
        pytest.raises(UnsupportedError, match="--kv-offloading-size"),
        start_offline_engine(tiny_model, {"store_token": "secret"}, kv_offloading_size=0.01),
    ):
        pass
