"""Transformers' MLA layers, run in absorbed form."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from kvblend.blend.latent import attend_absorbed
from kvblend_transformers.overrides import override_attribute


def is_latent_layer(module: object) -> bool:
    return hasattr(module, "expand_kv")


class LatentLayer:
    """An attention module whose `expand_kv` maps its cached latents to keys and values."""

    def __init__(self, module: Any, dtype: torch.dtype, device: torch.device) -> None:
        """Measures the up-projections, so it also supports quantized and adapted weights."""
        self.module = module
        self.latent_size, self.rotary_size = module.kv_lora_rank, module.qk_rope_head_dim
        basis = torch.eye(self.latent_size, dtype=dtype, device=device)[None, None]
        rotary_keys = basis.new_zeros(1, 1, self.latent_size, self.rotary_size)
        keys, values = module.expand_kv(basis, rotary_keys)
        # [num_heads, qk_nope_head_dim, latent_size] and [num_heads, latent_size, v_head_dim]
        self._key_projection = keys[0, :, :, : -self.rotary_size].mT.contiguous()
        self._value_projection = values[0].contiguous()

    def expand_kv(self, latents: Tensor, rotary_keys: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values that `attend` implies.

        Arguments: [1, 1, num_tokens, size]. Results: [1, num_heads, num_tokens, size].
        """
        content = latents @ self._key_projection.mT
        keys = torch.cat([content, rotary_keys.expand(*content.shape[:3], -1)], -1)
        return keys, latents @ self._value_projection

    def skip_expansion(self) -> AbstractContextManager[None]:
        """Within it, the attention function gets the latent and rotary key as its only KV head."""

        def join_keys(latents: Tensor, rotary_keys: Tensor) -> tuple[Tensor, Tensor]:
            keys = torch.cat([latents, rotary_keys], -1)
            return keys, keys

        return override_attribute(self.module, "expand_kv", join_keys)

    def attend(self, queries: Tensor, attend_to_latents: Callable[[Tensor], Tensor]) -> Tensor:
        """As `attend_absorbed`."""
        return attend_absorbed(
            queries, self._key_projection, self._value_projection, attend_to_latents
        )
