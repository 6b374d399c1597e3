"""Start-up checks that refuse, with the reason, what cannot be blended correctly."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from kvblend.errors import UnsupportedError
from kvblend_vllm.compat.connectors import (
    CONNECTOR_NAME,
    has_handshake,
    is_builtin_load_only,
    list_connector_types,
)
from kvblend_vllm.compat.layers import (
    AttentionLayer,
    bypasses_kv_cache_update,
    can_write_kv_cache,
    get_backend_name,
    get_kv_sharing_target,
    has_alibi,
    has_chunk_lookback,
    has_other_value_size,
    is_causal,
    is_latent,
    is_sparse,
    lacks_absorbed_weights,
)
from kvblend_vllm.compat.worker import offloads_weights_in_forward

if TYPE_CHECKING:
    from vllm.config import VllmConfig

FP8_DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


_UNSUPPORTED_SPECULATIVE_METHODS = ("extract_hidden_states", "single_forward", "double_forward")


def check_config(config: VllmConfig) -> None:
    model, parallel = config.model_config, config.parallel_config
    context_parallel_size = (
        parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    )
    method = config.speculative_config and config.speculative_config.method
    _refuse_features(
        {
            "LoRA on an MLA model: the recompute pass would omit the adapter of kv_b_proj": (
                config.lora_config and model.use_mla
            ),
            f"the speculative method {method}: it needs the target's own pass over all positions": (
                method in _UNSUPPORTED_SPECULATIVE_METHODS
            ),
            "context parallelism: the recompute pass needs every position in one process": (
                context_parallel_size > 1
            ),
            "data parallelism on a mixture of experts: every rank must join each forward pass, "
            "and vLLM calls no connector hook on an idle rank; use tensor parallelism, with or "
            "without --enable-expert-parallel": parallel.data_parallel_size > 1 and model.is_moe,
            "live weight updates: stored KV would be stale after an update": (
                config.weight_transfer_config
            ),
            "--kv-sharing-fast-prefill: it runs the last layers on other rows than the first": (
                config.cache_config.kv_sharing_fast_prefill
            ),
            "a model without attention layers: no token could be selected for recomputation": (
                model.is_attention_free
            ),
            "a diffusion model: its attention is not causal": model.is_diffusion,
            "a pooling runner: it reads every position": model.runner_type != "generate",
            "--skip-tokenizer-init: chunking documents needs a tokenizer": (
                model.skip_tokenizer_init
            ),
        }
    )
    if parallel.pipeline_parallel_size > 1:
        backend = parallel.distributed_executor_backend
        _refuse_in_pipeline(
            {
                "LoRA": config.lora_config,
                "speculative decoding": config.speculative_config,
                f"--distributed-executor-backend {backend} (use mp)": backend != "mp",
            }
        )


def check_sibling_connectors(config: VllmConfig | None) -> None:
    """`config` is the engine's own: under `MultiConnector`, ours lists no other connector."""
    if config is None:
        raise UnsupportedError("kvblend cannot read the engine's config in this version of vLLM")
    connector_types = list_connector_types(config)
    siblings = [each for each in connector_types if not _is_kvblend(each)]
    if len(connector_types) - len(siblings) > 1:
        raise UnsupportedError(f"kvblend cannot run with more than one {CONNECTOR_NAME}")
    if config.parallel_config.pipeline_parallel_size > 1:
        _refuse_in_pipeline({"another connector": siblings})
    for sibling in siblings:
        if not _is_load_only(sibling):
            raise UnsupportedError(
                f"kvblend cannot run with {sibling.__name__}: it could save or send blended "
                "blocks, which exact requests would then hit; KV offloading and disaggregated "
                "prefill are unsupported, and another connector must set exports_kv_blocks = False"
            )


def _is_kvblend(connector_type: type) -> bool:
    return any(base.__name__ == CONNECTOR_NAME for base in connector_type.__mro__)


def _is_load_only(connector_type: type) -> bool:
    """A declaration is not inherited, because a subclass can add a save path."""
    is_declared = vars(connector_type).get("exports_kv_blocks") is False
    is_allowed = is_declared or is_builtin_load_only(connector_type)
    return is_allowed and not has_handshake(connector_type)


def check_weight_offloading() -> None:
    """Call in a worker that has loaded the model."""
    if offloads_weights_in_forward():
        raise UnsupportedError(
            "kvblend cannot run with --offload-group-size, or with --cpu-offload-gb without UVA: "
            "a forward pass that stops early would leave layers with the wrong weights"
        )


def check_layer(layer: AttentionLayer, dtype: torch.dtype) -> None:
    dtype_name = str(dtype).removeprefix("torch.")
    fp8_names = () if is_latent(layer) else FP8_DTYPES
    _refuse_features(
        {
            "attention that is not causal": not is_causal(layer),
            "ALiBi": has_alibi(layer),
            "chunked attention that also looks back at earlier chunks": has_chunk_lookback(layer),
            "a model that writes KV in a fused kernel: its attention layers get no keys": (
                bypasses_kv_cache_update(layer)
            ),
            "sparse MLA: its indexer selects each query's keys in a kernel that kvblend cannot "
            "intercept": is_sparse(layer),
            f"the {get_backend_name(layer)} backend, which repacks the weights of MLA: choose "
            "another --attention-backend": lacks_absorbed_weights(layer),
            "keys and values of different sizes": has_other_value_size(layer),
            f"a {layer.kv_cache_dtype} KV cache: use --kv-cache-dtype {dtype_name}": (
                layer.kv_cache_dtype not in ("auto", dtype_name, *fp8_names)
            ),
            f"the {get_backend_name(layer)} backend: choose another --attention-backend": (
                not can_write_kv_cache(layer)
            ),
        }
    )


def check_recurrent_layers(layers: Sequence[object], model: torch.nn.Module) -> None:
    if not set(layers) <= set(model.modules()):
        raise UnsupportedError("kvblend cannot run with a draft model that has recurrent layers")


def check_stage(layers: Sequence[AttentionLayer], recurrent_layers: Sequence[object]) -> None:
    _refuse_in_pipeline(
        {
            "recurrent layers": recurrent_layers,
            "layers that share KV": any(map(get_kv_sharing_target, layers)),
        }
    )


def _refuse_in_pipeline(features: dict[str, object]) -> None:
    _refuse_features(
        {
            f"both pipeline parallelism and {description}": is_present
            for description, is_present in features.items()
        }
    )


def _refuse_features(features: dict[str, object]) -> None:
    """Raise `UnsupportedError` for the first description whose value is truthy."""
    for description, is_present in features.items():
        if is_present:
            raise UnsupportedError(f"kvblend cannot run with {description}")
