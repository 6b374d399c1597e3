"""Unfused attention, with which the self-checks compare adapters and engines."""

import torch
from torch import Tensor

from kvblend.blend.attention import AttentionSpec


def compute_attention(
    spec: AttentionSpec,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    num_scored_queries: int = 0,
) -> tuple[Tensor, Tensor]:
    """What `spec` describes, in float32, for queries at the last positions of `keys`.

    queries: [num_queries, num_heads, head_size]. keys, values: [seq_len, num_kv_heads, head_size].
    Returns the output, shaped as `queries`, and the last queries' weights on each key: [seq_len].
    """
    positions = torch.arange(len(keys), device=keys.device)
    is_masked = spec.make_mask(positions[-len(queries) :], positions)
    outputs, scores = [], torch.zeros(len(keys), device=keys.device)
    for head in range(spec.heads):  # one at a time, which bounds the memory for the weights
        kv_head = head * spec.kv_heads // spec.heads
        logits = (queries[:, head].float() @ keys[:, kv_head].float().T).mul_(spec.scale)
        if spec.soft_cap:
            logits.div_(spec.soft_cap).tanh_().mul_(spec.soft_cap)
        weights = logits.masked_fill_(is_masked, -torch.inf).softmax(-1)
        if spec.sinks is not None:
            weights *= (logits.logsumexp(-1, keepdim=True) - spec.sinks[head]).sigmoid()
        scores += weights[len(weights) - num_scored_queries :].sum(0)
        outputs.append(weights @ values[:, kv_head].float())
    return torch.stack(outputs, dim=1), scores


def attend_to_self(values: Tensor, out: Tensor) -> None:
    """Write the output of tokens that each attend only to themselves."""
    out.copy_(values.repeat_interleave(out.shape[1] // values.shape[1], dim=1))
