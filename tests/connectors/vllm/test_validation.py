"""What is refused at start-up, and that each refusal names its reason."""

import copy
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from kvblend.errors import UnsupportedError
from tests.utils.engines import (
    configure_in_process_vllm,
    start_offline_engine,
)
from tests.utils.models import save_tiny_model

pytestmark = pytest.mark.vllm


def replace_attribute(root, path, value):
    """A copy of `root` with `path` set. It fails if vLLM has no such attribute."""
    name, _, rest = path.partition(".")
    current, result = getattr(root, name), copy.copy(root)
    vars(result)[name] = replace_attribute(current, rest, value) if rest else value
    return result


def create_config(model, **arguments):
    from vllm import EngineArgs

    with configure_in_process_vllm():
        return EngineArgs(str(model), enforce_eager=True, **arguments).create_engine_config()


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        ("speculative_config", SimpleNamespace(method="extract_hidden_states"), "all positions"),
        ("cache_config.kv_sharing_fast_prefill", True, "kv-sharing-fast-prefill"),
        ("weight_transfer_config", object(), "live weight updates"),
        ("parallel_config.decode_context_parallel_size", 2, "context parallelism"),
        ("parallel_config.prefill_context_parallel_size", 2, "context parallelism"),
        ("model_config.runner_type", "pooling", "pooling runner"),
    ],
)
def test_engine_features_are_refused(tiny_model, path, value, reason):
    from kvblend_vllm.validation import check_config

    config = create_config(tiny_model)
    check_config(config)
    with pytest.raises(UnsupportedError, match=reason):
        check_config(replace_attribute(config, path, value))


@pytest.mark.parametrize(
    ("model_type", "architecture", "overrides", "reason"),
    [
        ("llama", "LlamaForCausalLM", {"canvas_length": 32}, "diffusion"),
        ("mamba2", "Mamba2ForCausalLM", {}, "without attention layers"),
    ],
)
def test_architectures_are_refused(
    model_type, architecture, overrides, reason, tiny_model, tmp_path
):
    from vllm.config import ModelConfig

    from kvblend_vllm.validation import check_config

    AutoConfig.for_model(model_type, architectures=[architecture], **overrides).save_pretrained(
        tmp_path
    )
    with configure_in_process_vllm():
        model_config = ModelConfig(str(tmp_path), tokenizer=tiny_model)
    with pytest.raises(UnsupportedError, match=reason):
        check_config(replace_attribute(create_config(tiny_model), "model_config", model_config))


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        ("lora_config", object(), "LoRA"),
        ("speculative_config", SimpleNamespace(method="ngram"), "speculative decoding"),
        ("parallel_config.distributed_executor_backend", "ray", "--distributed-executor-backend"),
    ],
)
def test_engine_features_are_refused_in_a_pipeline(tiny_model, path, value, reason):
    from kvblend_vllm.validation import check_config

    config = create_config(tiny_model, pipeline_parallel_size=2, distributed_executor_backend="mp")
    check_config(config)
    with pytest.raises(UnsupportedError, match=f"pipeline parallelism and {reason}"):
        check_config(replace_attribute(config, path, value))


def test_data_parallelism_is_refused_only_for_a_mixture_of_experts(tiny_model, tmp_path):
    from kvblend_vllm.validation import check_config

    dense, experts = (
        replace_attribute(create_config(model), "parallel_config.data_parallel_size", 2)
        for model in (tiny_model, save_tiny_model(tmp_path, "mixtral"))
    )
    check_config(dense)
    with pytest.raises(UnsupportedError, match="data parallelism"):
        check_config(experts)


def test_attention_layer_features_are_refused(tiny_model, subtests):
    from kvblend_vllm.compat.layers import list_attention_layers
    from kvblend_vllm.validation import check_layer

    with start_offline_engine(tiny_model) as engine:
        config = engine.llm.llm_engine.vllm_config
        (model,) = engine.llm.apply_model(lambda model: model)
        layer = list_attention_layers(config, model)[0][0]
        fused_backend = type("Fused", (layer.attn_backend,), {})
        fused_backend.forward_includes_kv_cache_update = True
        alibi_impl = copy.copy(layer.impl)
        alibi_impl.alibi_slopes = [1.0]
        chunked_impl = copy.copy(layer.impl)
        chunked_impl.chunk_lookback = 0
        for path, value, reason in [
            ("impl", chunked_impl, "looks back"),
            ("attn_type", "encoder_only", "not causal"),
            ("impl", alibi_impl, "ALiBi"),
            ("head_size_v", 64, "different sizes"),
            ("kv_cache_dtype", "nvfp4", "--kv-cache-dtype float32"),
            ("attn_backend", fused_backend, "--attention-backend"),
        ]:
            with subtests.test(path), pytest.raises(UnsupportedError, match=reason):
                check_layer(replace_attribute(layer, path, value), torch.float32)

        fused = copy.copy(layer)
        fused.kv_cache_update_bypass = True
        with pytest.raises(UnsupportedError, match="fused kernel"):
            check_layer(fused, torch.float32)

        subclassed = copy.copy(layer)
        subclassed.__class__ = type("ChunkedAttention", (type(layer),), {})
        path = "compilation_config.static_forward_context"
        with pytest.raises(UnsupportedError, match="ChunkedAttention layers"):
            list_attention_layers(replace_attribute(config, path, {"layer": subclassed}), model)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"skip_tokenizer_init": True}, "skip-tokenizer-init"),
    ],
)
def test_a_refusal_stops_start_up(arguments, reason, tiny_model):
    with (
        pytest.raises(UnsupportedError, match=reason),
        start_offline_engine(tiny_model, **arguments),
    ):
        pass


def test_weight_offloading_that_an_early_stop_would_damage_is_refused(tiny_model, monkeypatch):
    from vllm.model_executor.offloader import PrefetchOffloader

    offloader = PrefetchOffloader.__new__(PrefetchOffloader)  # its constructor needs CUDA
    monkeypatch.setattr("kvblend_vllm.compat.worker.get_offloader", lambda: offloader)
    with (
        pytest.raises(UnsupportedError, match="--offload-group-size"),
        start_offline_engine(tiny_model),
    ):
        pass


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"hots_gib": 1}, "hots_gib"),
        ({"quality": "best"}, "quality"),
        ({"attention": "x"}, "attention"),
    ],
)
def test_a_bad_setting_stops_start_up_and_is_named(settings, key, tiny_model):
    with (
        pytest.raises(Exception, match=f"kvblend.*{key}"),
        start_offline_engine(tiny_model, settings),
    ):
        pass
