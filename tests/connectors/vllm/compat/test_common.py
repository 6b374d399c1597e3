"""What `kvblend_vllm.compat` assumes of vLLM, checked on real vLLM."""

import inspect
from unittest.mock import patch

import pytest
import torch

from kvblend.errors import ConfigError
from kvblend_vllm.compat import common, offline
from tests.connectors.vllm.helpers import (
    make_block_pool,
)
from tests.utils.engines import (
    IS_NATIVE,
    start_offline_engine,
)

pytestmark = pytest.mark.vllm


def test_this_version_is_listed_as_tested_and_another_is_warned_about():
    with patch.object(common.logger, "warning") as warning:
        common.warn_if_untested()
        assert not warning.called
        with patch.object(common, "__version__", "0.99.0"):
            common.warn_if_untested()
        assert warning.called


def test_the_plugin_can_be_registered_twice():
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    import kvblend_vllm

    kvblend_vllm.register()
    kvblend_vllm.register()
    connector_type = KVConnectorFactory.get_connector_class_by_name("KVBlendConnector")
    assert connector_type.__module__ == "kvblend_vllm.connector"


def test_the_platform_is_described():
    is_cuda = torch.cuda.is_available() and not IS_NATIVE
    assert common.get_device_type() == ("cuda" if is_cuda else "cpu")
    assert (common.get_device_name() == "CPU") != is_cuda


def test_an_unpinned_block_is_free_until_touched_and_its_reuse_is_reported():
    block_pool, reused = make_block_pool(4), []
    blocks = block_pool.get_new_blocks(1)
    block_pool.unpin_blocks(blocks, reused.append)
    assert block_pool.get_num_free_blocks() == 4
    block_pool.touch(blocks)
    assert block_pool.get_num_free_blocks() == 3
    block_pool.unpin_blocks(blocks, reused.append)
    block_pool.get_new_blocks(3)
    assert not reused
    assert block_pool.get_new_blocks(1) == blocks == reused


@pytest.mark.official
def test_every_public_method_of_the_connector_is_a_hook():
    from kvblend_vllm.connector import KVBlendConnector

    names = [
        name for name, value in vars(KVBlendConnector).items() if not isinstance(value, property)
    ]
    names = [name for name in names if not name.startswith("_")]
    hooks = {name for base in KVBlendConnector.__bases__ for name in dir(base)}
    assert [name for name in names if name not in hooks] == []


def test_the_hook_that_validates_settings_is_called_by_vllms_config():
    """vLLM calls it only with full CUDA graphs, so only the call site can be checked here."""
    from vllm.config import VllmConfig

    from kvblend_vllm.connector import KVBlendConnector

    assert ".requires_piecewise_for_cudagraph(" in inspect.getsource(VllmConfig)
    with pytest.raises(ConfigError, match="hots_gib"):
        KVBlendConnector.requires_piecewise_for_cudagraph({"hots_gib": 1})


def test_shutdown_reaches_the_connector(tiny_model):
    from kvblend_vllm.connector import KVBlendConnector

    with (
        start_offline_engine(tiny_model) as engine,
        patch.object(
            KVBlendConnector, "shutdown", autospec=True, side_effect=KVBlendConnector.shutdown
        ) as shutdown,
    ):
        offline.shutdown_engine(engine.llm)
    assert len({call.args[0].role for call in shutdown.call_args_list}) == 2
