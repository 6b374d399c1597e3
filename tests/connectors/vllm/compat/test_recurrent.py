"""What `kvblend_vllm.compat.recurrent` assumes of vLLM, checked against a stock prefill."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import Tensor
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.utils.torch_utils import _encode_layer_name

from kvblend.blend.engine import StopForward
from kvblend.blend.recurrent.batch import RecurrentBatch
from kvblend.blend.recurrent.state import RecurrentState
from kvblend.errors import UnsupportedError
from kvblend_vllm.compat import recurrent
from tests.utils.engines import start_offline_engine
from tests.utils.families import FAMILIES

pytestmark = pytest.mark.vllm

TOKEN_IDS = list(range(100, 190))


@dataclass
class LayerCall:
    inputs: Tensor
    outputs: Tensor
    block_id: int


def record_prefill(engine, layers):
    """One `LayerCall` for each layer, in the order in which stock vLLM ran them."""
    scheduler, calls = engine.scheduler, {}

    def record_call(layer, args, kwargs, outputs):
        groups = scheduler.kv_cache_config.kv_cache_groups
        tables = scheduler.kv_cache_manager.get_block_ids(scheduler.running[0].request_id)
        (block_id,) = (
            table[0]
            for group, table in zip(groups, tables, strict=True)
            if layer.prefix in group.layer_names
        )
        inputs = args[0] if args else kwargs["hidden_states"]
        calls[layer] = LayerCall(inputs.clone(), outputs.clone(), block_id)

    handles = [layer.register_forward_hook(record_call, with_kwargs=True) for layer in layers]
    engine.generate(TOKEN_IDS, max_tokens=1)
    for handle in handles:
        handle.remove()
    return calls


@pytest.fixture(scope="module", params=["qwen3_next", "nemotron_h"])
def stock(request, tmp_path_factory):
    family = FAMILIES[request.param]
    model = family.save(tmp_path_factory.mktemp("model"))
    arguments = {"kv_transfer_config": None, "enable_prefix_caching": False}
    with start_offline_engine(model, **family.engine_arguments | arguments) as engine:
        config = engine.llm.llm_engine.vllm_config
        layers = recurrent.list_recurrent_layers(config)
        calls = record_prefill(engine, layers)
        yield SimpleNamespace(engine=engine, config=config, layers=layers, calls=calls)


def call_layers(stock, on_recurrent):
    """Run each layer through its proxy, on the inputs that it had in the stock prefill."""
    context = create_forward_context(None, stock.config)
    with (
        torch.inference_mode(),
        recurrent.intercept_recurrent_layers(stock.layers, on_recurrent) as proxies,
        override_forward_context(replace(context, no_compile_layers=proxies)),
    ):
        return [layer(stock.calls[layer].inputs) for layer in stock.layers]


def assert_close(stock, actual, expected):
    tolerance = 1e-4 if stock.config.model_config.dtype == torch.float32 else 2e-2
    assert actual.shape == expected.shape
    assert (actual.float() - expected.float()).norm() < tolerance * expected.float().norm()


def check_prefill(stock):
    specs = list(map(recurrent.get_recurrent_spec, stock.layers))
    state = RecurrentState(specs, stock.config.model_config.dtype, torch.device("cpu"))
    batch = RecurrentBatch(specs)
    batch.prepare([(state, np.arange(len(TOKEN_IDS)))])
    outputs = call_layers(stock, batch.forward)
    batch.finish()
    for index, (layer, call) in enumerate(stock.calls.items()):
        conv, ssm = recurrent.read_state(layer, call.block_id)
        assert_close(stock, outputs[index], call.outputs)
        assert_close(stock, state.conv[index], conv)
        assert_close(stock, state.ssm[index], ssm)


def test_layers_are_listed_in_execution_order(stock):
    assert len(stock.layers) == 2
    assert stock.layers == list(stock.calls)


def test_the_size_of_a_state_is_known_without_a_cache(stock):
    states = [tensor for layer in stock.layers for tensor in recurrent.read_state(layer, 1)]
    assert recurrent.count_state_elements(stock.config) == sum(map(torch.numel, states))


def test_the_proxies_compute_the_outputs_and_the_states_of_stock(stock):
    check_prefill(stock)


@pytest.mark.parametrize("stock", ["qwen3_next"], indirect=True)
def test_the_fused_entry_point_includes_the_norm(stock):
    """Only CUDA layers call this op. It takes the projections in Qwen3.5's layout."""

    def forward_fused(layer, inputs):
        parts = layer.fix_query_key_value_ordering(
            layer.in_proj_qkvz(inputs)[0], layer.in_proj_ba(inputs)[0]
        )
        qkvz, ba = (
            torch.cat([part.flatten(1) for part in group], 1) for group in (parts[:4], parts[4:])
        )
        out = inputs.new_empty(len(inputs), layer.num_v_heads, layer.head_v_dim)
        torch.ops.vllm.qwen_gdn_attention_core_fused_norm_packed(
            qkvz, ba, out, _encode_layer_name(layer.prefix)
        )
        return layer.out_proj(out.flatten(1))[0]

    with patch.object(type(stock.layers[0]), "forward", forward_fused):
        check_prefill(stock)


def test_a_written_state_is_read_back_and_changes_no_other_block(stock):
    for layer, call in stock.calls.items():
        original = recurrent.read_state(layer, call.block_id)
        expected = tuple(map(torch.randn_like, original))
        unused_block_id = len(layer.kv_cache[0]) - 1
        with torch.inference_mode():
            recurrent.write_state(layer, unused_block_id, *expected)
        torch.testing.assert_close(recurrent.read_state(layer, unused_block_id), expected)
        torch.testing.assert_close(recurrent.read_state(layer, call.block_id), original)


def test_an_exception_leaves_the_model_unchanged(stock):
    def stop_forward(*_):
        raise StopForward

    with pytest.raises(StopForward):
        call_layers(stock, stop_forward)
    for layer, call in record_prefill(stock.engine, stock.layers).items():
        assert torch.equal(call.outputs, stock.calls[layer].outputs)


def test_other_recurrences_and_state_formats_are_refused(stock):
    from vllm.model_executor.layers.mamba.short_conv import ShortConv

    config, layer = stock.config, stock.layers[0]
    modules = config.compilation_config.static_forward_context
    for change, message in (
        (patch.dict(modules, other=object.__new__(ShortConv)), "ShortConv layers"),
        (patch.object(config.cache_config, "use_replayssm", True), "--use-replayssm"),
        (patch.object(layer, "ssm_state_quantized", True, create=True), "quantizes"),
        (patch.object(layer, "activation", "gelu"), "'gelu'"),
    ):
        with change, pytest.raises(UnsupportedError, match=message):
            recurrent.list_recurrent_layers(config)
