"""The values of `Family.text_config`."""

from functools import partial

from tests.utils.engines import IS_NATIVE
from tests.utils.families.family import PerLayer


def _make_yarn_parameters(config, **parameters):
    return {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 4.0,
        "original_max_position_embeddings": config["max_position_embeddings"] // 4,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        **parameters,
    }


def _make_mrope_parameters(config, partial_rotary_factor=1.0, is_interleaved=True):
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    num_frequencies = int(head_dim * partial_rotary_factor) // 2
    num_spatial_frequencies = num_frequencies // 3
    return {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": partial_rotary_factor,
        "mrope_section": [num_frequencies - 2 * num_spatial_frequencies]
        + [num_spatial_frequencies] * 2,
        **({"mrope_interleaved": True} if is_interleaved else {}),
    }


def _count_mamba_heads(config):
    return 2 * config["hidden_size"] // (config.get("mamba_head_dim") or config["mamba_d_head"])


_UNTIED = {"tie_word_embeddings": False}
_SLIDING_AND_FULL = {
    "head_dim": 32,
    "sliding_window": 64,
    "layer_types": PerLayer(["sliding_attention", "full_attention"]),
}
GEMMA3 = _SLIDING_AND_FULL | {"query_pre_attn_scalar": 16}
GEMMA4 = {
    **_SLIDING_AND_FULL,
    **_UNTIED,  # tied and scaled embeddings only ever predict the input token
    "num_hidden_layers": 6,
    "pad_token_id": 0,  # vLLM looks up per-layer embeddings of image tokens under id 0
    "global_head_dim": 64,
    "attention_k_eq_v": True,  # without it, `num_global_key_value_heads` is ignored
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": lambda config: config["vocab_size"],
    "final_logit_softcapping": 30.0,
}
GPT_OSS = {
    **_SLIDING_AND_FULL,
    **_UNTIED,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "rope_parameters": partial(_make_yarn_parameters, truncate=False),
}
LLAMA4 = {
    "head_dim": 32,
    "attention_chunk_size": 128,  # a multiple of each environment's block size
    "no_rope_layers": PerLayer([1, 0]),  # 1 is a chunked layer with RoPE
    "floor_scale": 64,  # the period of the NoPE layers' temperature steps
    "intermediate_size_mlp": lambda config: config["intermediate_size"],
    "num_local_experts": 4,
    "interleave_moe_layer_step": 2,
}
QWEN2_5_VL = {"rope_parameters": partial(_make_mrope_parameters, is_interleaved=False)}
QWEN3_VL = {"head_dim": 32, "rope_parameters": _make_mrope_parameters}

_GATED_DELTA_NET = {
    "head_dim": 64,
    "layer_types": PerLayer(["linear_attention", "full_attention"]),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    # The native build's kernels reject 32, but a small state keeps the block size small.
    "linear_key_head_dim": 64 if IS_NATIVE else 32,
    "linear_value_head_dim": 64 if IS_NATIVE else 32,
}
_QWEN_EXPERTS = {
    **_UNTIED,  # vLLM's Qwen3-Next class leaves a tied `lm_head` uninitialized
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
QWEN3_NEXT = _GATED_DELTA_NET | _QWEN_EXPERTS
QWEN3_5 = {
    **_GATED_DELTA_NET,
    "rope_parameters": partial(_make_mrope_parameters, partial_rotary_factor=0.25),
}
QWEN3_5_MOE = QWEN3_5 | _QWEN_EXPERTS

NEMOTRON_H = {
    **_UNTIED,
    "num_hidden_layers": 6,
    "layers_block_type": PerLayer(
        ["linear_attention", "full_attention", "mlp", "full_attention", "linear_attention", "mlp"]
    ),
    "head_dim": 32,
    "mamba_num_heads": _count_mamba_heads,
    "mamba_head_dim": 32,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 64,
    "rescale_prenorm_residual": False,
}
_MAMBA2 = {
    "mamba_n_heads": _count_mamba_heads,
    "mamba_d_head": 32,
    "mamba_d_state": 16,
    "mamba_chunk_size": 64,
}
GRANITE_HYBRID = {
    **_MAMBA2,
    "layer_types": PerLayer(["linear_attention", "full_attention"]),
    "position_embedding_type": "nope",
    "num_local_experts": 4,
    "shared_intermediate_size": 64,
    "attention_multiplier": 0.25,
    "embedding_multiplier": 2.0,
    "residual_multiplier": 0.8,
}
FALCON_H1 = {
    **_MAMBA2,
    **_UNTIED,
    "head_dim": 32,
    "mamba_d_ssm": lambda config: 2 * config["hidden_size"],
    "mamba_rms_norm": True,
    "mamba_norm_before_gate": False,
    "key_multiplier": 1.2,
    "ssm_in_multiplier": 0.9,
    "ssm_multipliers": [0.8, 1.2, 0.9, 1.1, 0.7],
    "ssm_out_multiplier": 0.5,
}

_MLA = {
    **_UNTIED,
    "num_key_value_heads": lambda config: config["num_attention_heads"],
    "rms_norm_eps": 1e-6,  # Transformers' latent norms always use this value
    "q_lora_rank": 64,
    # The native build's decode kernel accepts only these two sizes.
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "moe_intermediate_size": 64,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "num_nextn_predict_layers": 0,
}
DEEPSEEK_V3 = {
    **_MLA,
    "rope_parameters": partial(_make_yarn_parameters, mscale=1.0, mscale_all_dim=1.0),
}
GLM4_MOE_LITE = _MLA | {"v_head_dim": 64, "n_group": 1}
