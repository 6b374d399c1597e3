"""Conversion of a sequence's state to the cache that a model's `generate()` takes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin

from kvblend.blend.recurrent.state import RecurrentState
from kvblend.blend.sequence import SequenceCache
from kvblend.errors import UnsupportedError
from kvblend_transformers.attention import AttentionLayer
from kvblend_transformers.layers import get_size
from kvblend_transformers.recurrent import RecurrentLayer


class CacheBuilder:
    """Its caches are not inference tensors, because `generate()` updates some in place."""

    def __init__(
        self,
        config: Any,
        attention_layers: Sequence[AttentionLayer],
        recurrent_layers: Sequence[RecurrentLayer],
    ) -> None:
        """Raises `UnsupportedError` unless the layers fill exactly the model's own cache."""
        self._config, self._recurrent_layers = config, recurrent_layers
        self._kv_owners = {
            index: layer
            for index, layer in enumerate(attention_layers)
            if layer.kv_sharing_target is None
        }
        cache_layers = self.create_empty().layers
        for kind, cache_class, layers in (
            ("gated delta net or Mamba2", LinearAttentionCacheLayerMixin, recurrent_layers),
            ("attention", CacheLayerMixin, list(self._kv_owners.values())),
        ):
            expected = [i for i, each in enumerate(cache_layers) if isinstance(each, cache_class)]
            if (actual := [layer.cache_index for layer in layers]) != expected:
                raise UnsupportedError(
                    f"the model's cache has {cache_class.__name__} layers at the indices "
                    f"{expected}, but the {kind} layers that kvblend can intercept are {actual}"
                )

    @torch.inference_mode(False)
    def create_empty(self) -> Any:
        return DynamicCache(config=self._config)

    @torch.inference_mode(False)
    def build(self, sequence: SequenceCache, num_tokens: int) -> Any:
        """The result shares the KV of `sequence`, whose recurrent state must be at `num_tokens`."""
        cache = self.create_empty()
        for index, layer in self._kv_owners.items():
            keys = sequence.read_keys(index, num_tokens).transpose(0, 1)[None]
            if layer.spec.is_latent:
                keys, values = keys.tensor_split([get_size(self._config, "kv_lora_rank")], -1)
            else:
                values = sequence.read_values(index, num_tokens).transpose(0, 1)[None]
            _set_kv(cache.layers[layer.cache_index], keys, values)
        if sequence.recurrent:
            self._set_recurrent_state(cache, sequence.recurrent, num_tokens)
        return cache

    def _set_recurrent_state(self, cache: Any, state: RecurrentState, num_tokens: int) -> None:
        position, conv_states, ssm_states = state.snapshot()
        if position != num_tokens:
            raise ValueError(f"the recurrent state is at position {position}, not {num_tokens}")
        for layer, conv, ssm in zip(self._recurrent_layers, conv_states, ssm_states, strict=True):
            cache_layer = cache.layers[layer.cache_index]
            # Transformers keeps one more input than the convolution reads, and pads it with 0.
            cache_layer.update_conv_state(conv.T[None], conv_kernel_size=len(conv) + 1)
            cache_layer.cumulative_length_linear.fill_(num_tokens)
            ssm = ssm if layer.spec.is_delta_rule else ssm.mT.contiguous()
            cache_layer.update_recurrent_state(ssm[None])


def _set_kv(cache_layer: Any, keys: Tensor, values: Tensor) -> None:
    """keys, values: [1, num_kv_heads, num_tokens, size]. `update` would copy them."""
    cache_layer.update(keys[:, :, :0], values[:, :, :0])
    start = 0
    if cache_layer.is_sliding:
        cache_layer.cumulative_length = keys.shape[2]
        start = max(0, keys.shape[2] + 1 - cache_layer.sliding_window)
    cache_layer.keys, cache_layer.values = keys[:, :, start:], values[:, :, start:]
