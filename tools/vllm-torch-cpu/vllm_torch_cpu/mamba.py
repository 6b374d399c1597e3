"""PyTorch implementations of the Mamba2, causal convolution and state checkpoint kernels."""

from itertools import pairwise

import torch
from torch.nn.functional import silu, softplus

from .ops import register_op
from .scan import scan_sequence


@register_op
def causal_conv1d_update_cpu_vec(
    x, conv_state, weight, bias, activation, state_indices, query_start_loc, null_block_id
):
    """One token for each sequence. `conv_state` is [num_blocks, dim, width - 1]."""
    assert query_start_loc is None, "no speculative decoding"
    block_ids = state_indices.flatten()
    window = torch.cat([conv_state[block_ids], x[..., None].to(conv_state.dtype)], -1)
    is_active = block_ids != null_block_id
    conv_state[block_ids[is_active]] = window[is_active, :, 1:]
    out = (window.float() * weight).sum(-1) + (0 if bias is None else bias)
    return (silu(out) if activation else out).to(x.dtype)


def _scan_ssm(state, x, dt, A, B, C, D):
    out, state = scan_sequence(state, C, B, x * dt[..., None], dt * A)
    return out + D[:, None] * x, state


@register_op
def mamba_chunk_scan_fwd_cpu(
    out, states, x, dt, A, B, C, D, z, cu_seqlens, chunk_states, cu_chunk_seqlens
):
    """`states` holds the initial states on entry, and the final states on return."""
    assert z is None, "no gate in the kernel"
    boundaries = cu_seqlens if chunk_states is None else cu_chunk_seqlens
    for chunk_index, (start, end) in enumerate(pairwise(boundaries.tolist())):
        if start == end:
            continue
        row, tokens = int((cu_seqlens <= start).sum()) - 1, slice(start, end)
        out[tokens], states[row] = _scan_ssm(
            states[row], x[tokens], dt[tokens], A, B[tokens], C[tokens], D
        )
        if chunk_states is not None:
            chunk_states[chunk_index] = states[row]


@register_op
def selective_state_update_cpu(
    states,
    x,
    dt,
    A,
    B,
    C,
    D,
    z,
    dt_bias,
    dt_softplus,
    state_indices,
    dst_state_indices,
    null_block_id,
    out,
    num_accepted_tokens,
    cu_seqlens,
):
    """One token for each sequence. `dt`, `A`, `D` and `dt_bias` are constant within a head."""
    assert z is None and dt_softplus and num_accepted_tokens is None, "only Mamba2's plain decode"
    dt = softplus(dt[..., 0].float() + dt_bias[:, 0])
    block_ids = zip(
        state_indices.flatten().tolist(), dst_state_indices.flatten().tolist(), strict=True
    )
    for row, (source, destination) in enumerate(block_ids):
        if source != null_block_id:
            token = slice(row, row + 1)
            out[token], states[destination] = _scan_ssm(
                states[source], x[token], dt[token], A[:, 0, 0], B[token], C[token], D[:, 0]
            )


def export_checkpoints(
    exporter,
    checkpoint,
    *,
    raw_qkv,
    conv_state,
    cu_seqlens,
    recurrent_checkpoint,
    recurrent_state,
    recurrent_rows=None,
):
    """`MambaPrefillCheckpointExporter.export`: copy mid-prefill states to their cache blocks."""
    state_len = exporter.state_len or conv_state.shape[-1]
    for row in checkpoint.checkpoint_offsets.nonzero()[:, 0].tolist():
        block_id = checkpoint.state_indices[row]
        end = cu_seqlens[row] + checkpoint.checkpoint_offsets[row]
        conv_state[block_id, :, :state_len] = raw_qkv[end - state_len : end].T
        recurrent_state[block_id] = recurrent_checkpoint[
            row if recurrent_rows is None else recurrent_rows[row]
        ]
