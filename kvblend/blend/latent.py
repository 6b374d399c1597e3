"""MLA in absorbed form: the up-projections apply to queries and outputs, not to the cache."""

from collections.abc import Callable

import torch
from torch import Tensor


def attend_absorbed(
    queries: Tensor,
    key_projection: Tensor,
    value_projection: Tensor,
    attend_to_latents: Callable[[Tensor], Tensor],
) -> Tensor:
    """[num_tokens, num_heads, qk_head_dim] -> [num_tokens, num_heads, v_head_dim].

    key_projection: [num_heads, qk_nope_head_dim, latent_size]
    value_projection: [num_heads, latent_size, v_head_dim]
    `attend_to_latents` takes and returns [num_tokens, num_heads, latent_size + rotary_size].
    """
    _, content_size, latent_size = key_projection.shape
    content, rotary = queries.tensor_split([content_size], -1)
    absorbed = torch.bmm(content.transpose(0, 1), key_projection).transpose(0, 1)
    latents = attend_to_latents(torch.cat([absorbed, rotary], -1))[..., :latent_size]
    return torch.bmm(latents.transpose(0, 1), value_projection).transpose(0, 1)
