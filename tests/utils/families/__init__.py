"""Tiny checkpoints with random weights, one for each model family, that stock vLLM serves.

vLLM imports torchvision for most families that have a `vision` part, even with images disabled.
Pass `language_model_only=False` to enable images.
"""

from tests.utils.engines import IS_NATIVE
from tests.utils.families import text_configs, vision
from tests.utils.families.family import Family

__all__ = ["FAMILIES", "Family"]

_TEXT_ONLY = {"language_model_only": True}
# vLLM ignores the config's value, and by default tunes only above 32,768 positions.
_LLAMA4 = {"override_generation_config": {"attn_temperature_tuning": True}}
# The native build's gated delta net kernels accept only bfloat16.
_GATED_DELTA_NET = {"dtype": "bfloat16"} if IS_NATIVE else {}
# The native build's scan returns no intermediate states, so a prefill checkpoint raises IndexError.
_MAMBA2 = {"enable_prefix_caching": False} if IS_NATIVE else {}
_MLA = {"kv_cache_memory_bytes": 2**27}  # about 14,000 tokens
# In MLA layers, the native build's kernel for unscaled RoPE gives wrong results.
_PYTORCH_ROPE = {"compilation_config": {"custom_ops": ["all", "-rotary_embedding"]}}
_GLM4_MOE_LITE = _MLA | _PYTORCH_ROPE if IS_NATIVE else _MLA

FAMILIES: dict[str, Family] = {
    "gemma3_vl": Family("gemma3", text_configs.GEMMA3, vision.GEMMA3, _TEXT_ONLY),
    "gemma4": Family("gemma4_text", text_configs.GEMMA4),
    "gemma4_vl": Family("gemma4", text_configs.GEMMA4, vision.GEMMA4, _TEXT_ONLY),
    "gpt_oss": Family("gpt_oss", text_configs.GPT_OSS),
    "llama4": Family("llama4_text", text_configs.LLAMA4, engine_arguments=_LLAMA4),
    "llama4_vl": Family("llama4", text_configs.LLAMA4, vision.LLAMA4, _TEXT_ONLY | _LLAMA4),
    "qwen2_5_vl": Family("qwen2_5_vl", text_configs.QWEN2_5_VL, vision.QWEN2_5_VL, _TEXT_ONLY),
    "qwen3_vl": Family("qwen3_vl", text_configs.QWEN3_VL, vision.QWEN3_VL, _TEXT_ONLY),
    "qwen3_next": Family("qwen3_next", text_configs.QWEN3_NEXT, engine_arguments=_GATED_DELTA_NET),
    "qwen3_5": Family(
        "qwen3_5", text_configs.QWEN3_5, vision.QWEN3_5, _TEXT_ONLY | _GATED_DELTA_NET
    ),
    "qwen3_5_moe": Family(
        "qwen3_5_moe", text_configs.QWEN3_5_MOE, vision.QWEN3_5, _TEXT_ONLY | _GATED_DELTA_NET
    ),
    "nemotron_h": Family("nemotron_h", text_configs.NEMOTRON_H, engine_arguments=_MAMBA2),
    "granite_hybrid": Family(
        "granitemoehybrid", text_configs.GRANITE_HYBRID, engine_arguments=_MAMBA2
    ),
    "falcon_h1": Family("falcon_h1", text_configs.FALCON_H1, engine_arguments=_MAMBA2),
    # vLLM serves Kimi K2 with the same config and model classes.
    "deepseek_v3": Family("deepseek_v3", text_configs.DEEPSEEK_V3, engine_arguments=_MLA),
    "glm4_moe_lite": Family(
        "glm4_moe_lite", text_configs.GLM4_MOE_LITE, engine_arguments=_GLM4_MOE_LITE
    ),
}
