"""Runs the CUDA code of Qwen's gated delta net layer, with PyTorch in place of its kernels.

vLLM's own CPU path bypasses `_forward_core`, where a connector intercepts the layer on a GPU.
"""

from functools import cache
from itertools import pairwise

import torch
from torch.nn.functional import softplus
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointExporter
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as layer_module
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from .scan import scan_sequence


@cache
def install_gated_delta_net():
    for kernel in (
        fla_chunk_gated_delta_rule,
        fused_post_conv_prep,
        fused_recurrent_gated_delta_rule_packed_decode,
        fused_sigmoid_gating_delta_rule_update,
        gather_initial_states,
        scatter_states,
    ):
        setattr(layer_module, kernel.__name__, kernel)
    layer_class = layer_module.QwenGatedDeltaNetAttention
    initialize_for_cpu = layer_class.__init__

    def initialize(layer, *args, **kwargs):
        initialize_for_cpu(layer, *args, **kwargs)
        layer._forward_method = layer.forward_cuda
        if layer.cache_config.enable_prefix_caching:
            layer._checkpoint_alignment = layer_module.FLA_CHUNK_SIZE
            layer._checkpoint_exporter = MambaPrefillCheckpointExporter(layer.conv_kernel_size - 1)

    layer_class.__init__ = initialize


def _l2_normalize(tensor):
    return (tensor * (tensor.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(
        tensor.dtype
    )


def _compute_gates(a, b, A_log, dt_bias, beta_scale):
    return -A_log.float().exp() * softplus(a.float() + dt_bias), beta_scale * b.float().sigmoid()


def _split_qkv(mixed_qkv, num_v_heads, head_v_dim, head_k_dim):
    query_and_key, value = mixed_qkv.tensor_split([-num_v_heads * head_v_dim], -1)
    query, key = query_and_key.unflatten(-1, (2, -1, head_k_dim)).unbind(-3)
    return query, key, value.unflatten(-1, (num_v_heads, head_v_dim))


def gather_initial_states(state, indices, has_initial_state):
    return torch.where(has_initial_state[:, None, None, None], state[indices], 0)


def scatter_states(state, src, indices):
    is_active = indices != NULL_BLOCK_ID
    state[indices[is_active]] = src[is_active].to(state.dtype)


def fused_post_conv_prep(
    conv_output,
    a,
    b,
    A_log,
    dt_bias,
    num_k_heads,
    head_k_dim,
    head_v_dim,
    apply_l2norm=True,
    output_g_exp=False,
    beta_scale=1.0,
):
    query, key, value = _split_qkv(conv_output, len(A_log), head_v_dim, head_k_dim)
    if apply_l2norm:
        query, key = _l2_normalize(query), _l2_normalize(key)
    log_decay, beta = _compute_gates(a, b, A_log, dt_bias, beta_scale)
    return query, key, value, log_decay.exp() if output_g_exp else log_decay, beta


def fla_chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    output_final_state=False,
    cu_seqlens=None,
    chunk_indices=None,
    chunk_offsets=None,
    use_qk_l2norm_in_kernel=False,
    core_attn_out=None,
    checkpoint_state=None,
    checkpoint_offsets=None,
):
    assert core_attn_out is None, "no preallocated output"
    if use_qk_l2norm_in_kernel:
        q, k = _l2_normalize(q), _l2_normalize(k)
    if cu_seqlens is None:
        cu_seqlens = torch.arange(len(v) + 1) * v.shape[1]
    states = torch.zeros(len(cu_seqlens) - 1, *v.shape[2:], k.shape[-1], dtype=torch.float32)
    if initial_state is not None:
        states.copy_(initial_state)
    query = q.float() * (scale or k.shape[-1] ** -0.5)
    inputs = [tensor.flatten(0, 1) for tensor in (query, k, v, g, beta)]
    out = v.new_empty(inputs[2].shape)

    def advance_state(row, start, end):
        out[start:end], states[row] = scan_sequence(
            states[row], *(tensor[start:end] for tensor in inputs)
        )

    for row, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        offset = 0 if checkpoint_offsets is None else int(checkpoint_offsets[row])
        if offset:
            advance_state(row, start, start + offset)
            checkpoint_state[row] = states[row]
        advance_state(row, start + offset, end)
    return out.view(v.shape), states if output_final_state else None


def fused_sigmoid_gating_delta_rule_update(
    A_log,
    a,
    b,
    dt_bias,
    q,
    k,
    v,
    initial_state,
    inplace_final_state,
    cu_seqlens,
    ssm_state_indices,
    use_qk_l2norm_in_kernel,
    beta_scale=1.0,
    scale=None,
):
    assert inplace_final_state, "only states in the KV cache"
    block_ids = ssm_state_indices[: len(cu_seqlens) - 1]
    out, states = fla_chunk_gated_delta_rule(
        q,
        k,
        v,
        *_compute_gates(a[None], b[None], A_log, dt_bias, beta_scale),
        scale=scale,
        initial_state=initial_state[block_ids],
        output_final_state=True,
        cu_seqlens=cu_seqlens,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
    )
    scatter_states(initial_state, states, block_ids)
    return out, initial_state


def fused_recurrent_gated_delta_rule_packed_decode(mixed_qkv, initial_state, out, **arguments):
    q, k, v = _split_qkv(mixed_qkv[None], *initial_state.shape[1:])
    result, _ = fused_sigmoid_gating_delta_rule_update(
        q=q,
        k=k,
        v=v,
        initial_state=initial_state,
        inplace_final_state=True,
        cu_seqlens=torch.arange(len(mixed_qkv) + 1),
        **arguments,
    )
    out.copy_(result.transpose(0, 1))
