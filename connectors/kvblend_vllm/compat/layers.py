"""The internals of vLLM's attention layers, and of their KV cache."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention.chunked_local_attention import ChunkedLocalAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.models.utils import extract_layer_index

from kvblend.blend.attention import AttentionSpec
from kvblend.blend.latent import attend_absorbed
from kvblend.errors import UnsupportedError
from kvblend_vllm.compat.recurrent import is_recurrent_layer

_ATTENTION_TYPES = (Attention, ChunkedLocalAttention, MLAAttention)


class AttentionLayer(Protocol):
    """The public attributes of vLLM's attention layers that kvblend reads."""

    layer_name: str
    kv_cache_dtype: str
    kv_cache: Tensor


def list_attention_layers(
    config: VllmConfig, model: torch.nn.Module
) -> tuple[list[AttentionLayer], list[AttentionLayer]]:
    """The layers of `model` in execution order, and those of a speculative drafter.

    Raises `UnsupportedError` for a layer that has a cache and an unknown class.
    """
    modules = config.compilation_config.static_forward_context.values()
    layers = [module for module in modules if isinstance(module, AttentionLayerBase)]
    layers = [layer for layer in layers if not is_recurrent_layer(layer)]
    for layer in layers:
        if type(layer) not in _ATTENTION_TYPES:
            raise UnsupportedError(f"kvblend cannot run with {type(layer).__name__} layers")
    # Not by `is_draft_layer`, which the V1 model runner does not set.
    target_modules = set(model.modules() if config.speculative_config else layers)
    target_layers = [layer for layer in layers if layer in target_modules]
    target_layers.sort(key=lambda each: extract_layer_index(each.layer_name))
    return target_layers, [layer for layer in layers if layer not in target_modules]


def is_latent(layer: Any) -> bool:
    return isinstance(layer, MLAAttention)


def get_attention_spec(layer: Any, config: VllmConfig) -> AttentionSpec:
    # A backend that wraps other backends has no `logits_soft_cap`.
    soft_cap = getattr(config.model_config.hf_text_config, "attn_logit_softcapping", None)
    return AttentionSpec(
        heads=layer.num_heads,
        kv_heads=layer.num_kv_heads,
        head_size=layer.head_size,
        scale=layer.impl.scale,
        window=getattr(layer, "sliding_window", None),
        soft_cap=getattr(layer.impl, "logits_soft_cap", soft_cap) or None,
        attention_chunk_size=getattr(layer, "attention_chunk_size", None),
        sinks=getattr(layer.impl, "sinks", None),
        is_latent=is_latent(layer),
    )


def get_kv_sharing_target(layer: Any) -> str | None:
    """The name of the layer whose KV this one reads, in place of any of its own."""
    return getattr(layer, "kv_sharing_target_layer_name", None)


def get_cache_tensor(layer: Any) -> Tensor:
    """[num_blocks, num_kv_heads, kernel_block_size, head_size if latent else 2 * head_size]."""
    return layer.kv_cache[:, None] if is_latent(layer) else layer.kv_cache


def is_causal(layer: Any) -> bool:
    return getattr(layer, "attn_type", "decoder") == "decoder"


def has_other_value_size(layer: Any) -> bool:
    return not is_latent(layer) and layer.head_size != layer.head_size_v


def is_sparse(layer: Any) -> bool:
    """Whether an indexer selects the keys of each query."""
    return is_latent(layer) and bool(layer.use_sparse or layer.indexer)


def lacks_absorbed_weights(layer: Any) -> bool:
    """Whether an MLA backend has replaced the up-projections by a packed format of its own."""
    return is_latent(layer) and not (hasattr(layer, "W_UK_T") and hasattr(layer, "W_UV"))


def has_alibi(layer: Any) -> bool:
    return getattr(layer.impl, "alibi_slopes", None) is not None


def has_chunk_lookback(layer: Any) -> bool:
    """Whether the kernel masks by chunk. The layer's `sliding_window` then gives the chunk size."""
    return getattr(layer.impl, "chunk_lookback", -1) > -1


def bypasses_kv_cache_update(layer: Any) -> bool:
    """Whether the model writes KV in a kernel of its own, and passes the layer no keys."""
    return getattr(layer, "kv_cache_update_bypass", False)


def get_backend_name(layer: Any) -> str:
    return layer.attn_backend.get_name()


def can_write_kv_cache(layer: Any) -> bool:
    """Whether the backend writes the cache in a call of its own, as `write_kv_cache` requires."""
    return is_latent(layer) or not layer.attn_backend.forward_includes_kv_cache_update


def write_kv_cache(layer: Any, keys: Tensor, values: Tensor, slot_mapping: Tensor) -> None:
    """keys, values: [num_tokens, num_kv_heads, head_size]. slot_mapping: [num_tokens]."""
    if not is_latent(layer):
        layer.impl.do_kv_cache_update(layer, keys, values, layer.kv_cache, slot_mapping)
        return
    latents, rotary_keys = keys.split([layer.kv_lora_rank, layer.qk_rope_head_dim], -1)
    arguments = (layer.kv_cache, slot_mapping, None, layer.kv_cache_dtype, layer._k_scale)
    layer.update_kv_cache(latents[:, 0].contiguous(), rotary_keys.contiguous(), *arguments)


def get_kv_scales(layer: Any) -> tuple[Tensor, Tensor]:
    """An fp8 cache holds keys and values divided by these. Each is a scalar or [num_kv_heads]."""
    return layer._k_scale, layer._v_scale


def get_query_scale(layer: Any) -> Tensor:
    """With an fp8 cache, vLLM may quantize queries by this: a scalar or [num_kv_heads]."""
    return layer._q_scale


def create_layer_proxy(layer: Any, on_attention: Callable[..., None]) -> object:
    """What replaces `layer` in a forward context, to call `on_attention` in place of its kernel."""
    return (_LatentProxy if is_latent(layer) else _AttentionProxy)(layer, on_attention)


class _AttentionProxy:
    """It is also its own `impl`. A layer that shares KV may pass None as keys and values."""

    def __init__(self, layer: Any, on_attention: Callable[..., None]) -> None:
        self.impl = self
        self.kv_cache = None
        self._layer, self._on_attention = layer, on_attention

    def forward(
        self, _: object, query: Tensor, key: Tensor, value: Tensor, *__: object, **kwargs: Any
    ) -> None:
        output = kwargs["output"]
        if query.dtype != output.dtype:  # vLLM has quantized it for an fp8 cache
            scale = get_query_scale(self._layer).view(-1, 1)  # [1 or num_kv_heads, 1]
            query = query.to(output.dtype)
            query.view(len(query), len(scale), -1).mul_(scale)
        self._on_attention(query, key, value, output)


class _LatentProxy:
    """It runs MLA in absorbed form, whichever form vLLM would choose."""

    kv_cache = hisparse_cache = None
    writes_kv_cache = True

    def __init__(self, layer: Any, on_attention: Callable[..., None]) -> None:
        self._layer, self._on_attention = layer, on_attention

    def prepare_kv_cache_update(self, attn_metadata: object) -> None:
        pass

    def forward_impl(
        self, query: Tensor, latents: Tensor, rotary_keys: Tensor, *_: object, **kwargs: Any
    ) -> None:
        """query: [num_tokens, num_heads, qk_head_dim]. latents: [num_tokens, kv_lora_rank]."""
        layer, num_tokens = self._layer, len(query)
        keys = torch.cat([latents, rotary_keys.view(num_tokens, -1)], -1)[:, None]

        def attend_to_latents(queries: Tensor) -> Tensor:
            out = torch.empty_like(queries)
            self._on_attention(queries, keys, keys, out)
            return out

        values = attend_absorbed(query, layer.W_UK_T, layer.W_UV, attend_to_latents)
        kwargs["output"].view(values.shape).copy_(values)
