"""Interception of a model's attention function, and the layers that a traced pass reveals."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from kvblend.blend.attention import AttentionSpec
from kvblend.errors import UnsupportedError
from kvblend_transformers.latent import is_latent_layer
from kvblend_transformers.layers import get_field, list_declared_layer_types

_IMPLEMENTATION = "kvblend"
_TRACE_IMPLEMENTATION = "kvblend_trace"  # also receives the masks, which a blend does not need
_MAX_CHECKED_POSITIONS = 2**20


@dataclass(frozen=True)
class AttentionCall:
    """The tensors are [num_tokens, num_heads or num_kv_heads, head_size]."""

    module: Any
    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: Any
    kwargs: dict[str, Any]


# It returns [num_tokens, num_heads, value_size]. A model takes it as the keyword `kvblend_attend`.
type AttentionFunction = Callable[[AttentionCall], Tensor]


def _forward_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    kvblend_attend: AttentionFunction | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """query, key, value: [1, num_heads, num_tokens, head_size].

    Returns [1, num_tokens, num_heads, value_size].
    """
    if kvblend_attend is None:
        raise UnsupportedError(
            f"the model does not pass its keyword arguments on to {type(module).__name__}'s "
            "attention function"
        )
    queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    call = AttentionCall(module, queries, keys, values, attention_mask, kwargs)
    return kvblend_attend(call)[None], None


def _create_traced_mask(*, mask_function: Callable[..., Tensor], **kwargs: Any) -> Tensor:
    """The mask of one token. It carries the function that defines the mask at any length."""
    mask: Any = torch.zeros(1, 1, 1, 1, device=kwargs.get("device"))
    mask.mask_function = mask_function
    return mask


AttentionInterface.register(_IMPLEMENTATION, _forward_attention)
AttentionInterface.register(_TRACE_IMPLEMENTATION, _forward_attention)
AttentionMaskInterface.register(_TRACE_IMPLEMENTATION, _create_traced_mask)


@contextmanager
def intercept_attention(config: Any, *, needs_masks: bool) -> Iterator[None]:
    original = config._attn_implementation
    config._attn_implementation = _TRACE_IMPLEMENTATION if needs_masks else _IMPLEMENTATION
    try:
        yield
    finally:
        config._attn_implementation = original


@dataclass(frozen=True)
class _PositionCache:
    """A cache that stores nothing. Its length differs by row, and gives each row its position."""

    positions: Tensor  # [num_tokens]

    def get_seq_length(self, layer_idx: int) -> Tensor:
        return self.positions - torch.arange(len(self.positions), device=self.positions.device)

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> object:
        return keys, values


def takes_positions_from_cache(module: object) -> bool:
    """Llama 4's temperature tuning adds the cache's length to each row's index."""
    return bool(getattr(module, "attn_temperature_tuning", False))


def supply_positions(module: torch.nn.Module, positions: Tensor) -> Any:
    """A context manager for a module that `takes_positions_from_cache`."""
    return module.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"cache": _PositionCache(positions)}),
        with_kwargs=True,
    )


@dataclass(frozen=True)
class AttentionLayer:
    spec: AttentionSpec
    cache_index: int  # in the layers of a Transformers cache
    kv_sharing_target: int | None  # an index of the attention layers


def parse_attention_calls(
    calls: list[AttentionCall], config: Any, max_model_len: int
) -> list[AttentionLayer]:
    """`calls` are those of a pass with masks. A config may omit some of their arguments."""
    layers, layer_types = [], list_declared_layer_types(config)
    key_addresses = [call.keys.data_ptr() for call in calls]
    for index, call in enumerate(calls):
        if call.keys.shape != call.values.shape:
            raise UnsupportedError(
                f"the model's keys and values differ in size ({call.keys.shape[-1]} and "
                f"{call.values.shape[-1]}), and {type(call.module).__name__} exposes no MLA latent"
            )
        cache_index = getattr(call.module, "layer_idx", None)
        cache_index = index if cache_index is None else cache_index
        is_chunked = layer_types[cache_index : cache_index + 1] == ["chunked_attention"]
        sinks = call.kwargs.get("s_aux")
        spec = AttentionSpec(
            heads=call.queries.shape[1],
            kv_heads=call.keys.shape[1],
            head_size=call.keys.shape[2],
            scale=call.kwargs.get("scaling") or call.queries.shape[2] ** -0.5,
            window=call.kwargs.get("sliding_window"),
            soft_cap=call.kwargs.get("softcap"),
            attention_chunk_size=get_field(config, "attention_chunk_size") if is_chunked else None,
            sinks=None if sinks is None else sinks.detach(),
            is_latent=is_latent_layer(call.module),
        )
        _check_mask(call.mask, spec, max_model_len)
        owner = key_addresses.index(key_addresses[index])
        layers.append(AttentionLayer(spec, cache_index, None if owner == index else owner))
    return layers


def _check_mask(mask: Any, spec: AttentionSpec, max_model_len: int) -> None:
    """Transformers' own attention follows the mask, and ignores the layer's `sliding_window`."""
    if mask is None:  # the model builds masks only for implementations that it knows
        return
    num_positions = min(max_model_len, _MAX_CHECKED_POSITIONS)
    keys = torch.arange(num_positions, device=mask.device)
    queries = keys[[0, num_positions // 3, -2, -1]]
    try:
        is_visible = mask.mask_function(keys[0], keys[0], queries[:, None], keys[None])
    except (AttributeError, IndexError) as error:
        raise UnsupportedError(
            "self-check failed: the model's attention mask depends on its input"
        ) from error
    if (is_visible == spec.make_mask(queries, keys)).any():
        raise UnsupportedError(
            "self-check failed: the model's attention mask is not a causal mask with the layer's "
            f"sliding_window={spec.window} and attention_chunk_size={spec.attention_chunk_size}"
        )
