"""Whether vLLM can blend a model, decided from its config alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import transformers
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto

from kvblend.blend.attention import AttentionSpec
from kvblend.blend.layout import ModelLayout
from kvblend.blend.recurrent.spec import get_segment_shapes
from kvblend.codecs import Shapes
from kvblend_transformers.layers import (
    Layer,
    UninterpretableConfigError,
    get_field,
    has_mrope,
    list_declared_layer_types,
    list_rope_parameters,
    parse_layers,
)

_ALIBI = "it uses ALiBi"
_COMPRESSED_KV = "it compresses KV over groups of tokens"
_CROSS_ATTENTION = "it has cross-attention layers"
_DIFFUSION = "it is a diffusion model"
_FUSED_KV_WRITE = "vLLM writes its KV in a fused kernel"
_INDEXER = "it has sparse attention with an indexer"
_KDA = "it has KDA layers"
_LIGHTNING_ATTENTION = "it has lightning attention layers"
_NON_CAUSAL = "its attention is not causal"
_OWN_ATTENTION_CLASS = "vLLM runs it with an attention class of its own"
_REFERENCE_WINDOW = "it has reference sliding window attention"
_SHORT_CONVOLUTION = "it has short convolution layers"

# A truthy field rules a model out. The first match is reported.
_REFUSED_FIELDS = {
    "is_encoder_decoder": "it is an encoder-decoder model",
    "canvas_length": _DIFFUSION,
    "add_cross_attention": _CROSS_ATTENTION,
    "cross_attention_layers": _CROSS_ATTENTION,
    "cross_layer_interval": _CROSS_ATTENTION,
    "prefix_lm": _NON_CAUSAL,
    "alibi": _ALIBI,
    "compress_rates": _COMPRESSED_KV,
    "compress_ratios": _COMPRESSED_KV,
    "index_topk": _INDEXER,
    "linear_attn_config": _KDA,
    "linear_head_dim": _KDA,
    "linear_attn_alpha_factor": _LIGHTNING_ATTENTION,
    "mamba_dt_rank": "it has Mamba1 layers",
    "conv1d_width": "it has RG-LRU layers",
    "conv_L_cache": _SHORT_CONVOLUTION,
    "cca_time0": _SHORT_CONVOLUTION,
    "rswa_window": _REFERENCE_WINDOW,
    "param_sink_number": _OWN_ATTENTION_CLASS,
}
_REFUSED_LAYER_TYPES = {
    "indexed_attention": _INDEXER,
    "reference_sliding_attention": _REFERENCE_WINDOW,
}
# Only for what no field shows. A key also matches the model types that extend it after a "_".
_REFUSED_MODEL_TYPES = {
    "bloom": _ALIBI,
    "step1": _ALIBI,
    "evolla": _CROSS_ATTENTION,
    "nemotron_labs_diffusion": _DIFFUSION,
    "ergo": _FUSED_KV_WRITE,
    "flint": _FUSED_KV_WRITE,
    "muse_spark": _FUSED_KV_WRITE,
    "inkling": _OWN_ATTENTION_CLASS,
    "inkling2": _OWN_ATTENTION_CLASS,
    "minimax_m3": _OWN_ATTENTION_CLASS,
    "olmo_hybrid": _OWN_ATTENTION_CLASS,
    "step5": _OWN_ATTENTION_CLASS,
}
# Their configs look supported, but their code departs from what the fields imply.
_UNDECIDED_MODEL_TYPES = {
    "beam": "vLLM writes its KV in a fused kernel under some attention backends",
    "diffllama": "it has differential attention",
    "doge": "its attention mask depends on the input",
    "dory": "it runs some layers more than once",
    "minicpm3": "vLLM expands its MLA latent to keys and padded values",
    "zamba2": "its layers share attention blocks",
}
_GENERATIVE_MODEL_TYPES = {
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
_POOLING_SUFFIXES = ("Classification", "RewardModel", "Retrieval")


type Status = Literal["can blend", "unsupported", "unknown"]


@dataclass(frozen=True)
class Verdict:
    """`layers` is empty, and the fields after it unset, unless every layer is supported."""

    status: Status
    reason: str = ""
    layers: Sequence[Layer] = ()
    dtype: torch.dtype = torch.bfloat16
    max_model_len: int | None = None
    calibration_causes: Sequence[str] = ()

    @property
    def attention_specs(self) -> list[AttentionSpec]:
        return [layer.attention for layer in self.layers if layer.attention]

    def get_chunk_shapes(self, num_tokens: int, tp_size: int = 1) -> Shapes:
        """Of one TP rank's chunk. Raises `ConfigError` if `tp_size` does not divide the heads."""
        layers = [layer.get_shard(tp_size) for layer in self.layers]
        layout = ModelLayout(
            [each.attention for each in layers if each.attention and each.has_own_kv]
        )
        recurrent_specs = [layer.recurrent for layer in layers if layer.recurrent]
        return layout.get_kv_shapes(num_tokens) | get_segment_shapes(recurrent_specs, num_tokens)


def classify_configs(configs: Sequence[Any], max_positions: int | None) -> Verdict:
    """`configs` are a model's nested configs: the outermost first, the language model's last."""
    try:
        if reason := next(_find_refusals(configs), None):
            return Verdict("unsupported", reason)
        if not _is_parsed(configs[-1]):
            return Verdict("unknown", configs[-1].parse_error)
        if reason := _UNDECIDED_MODEL_TYPES.get(configs[-1].model_type):
            return Verdict("unknown", reason)
        return _classify_layers(configs, max_positions)
    except UninterpretableConfigError as error:
        return Verdict("unknown", str(error))
    except (TypeError, ValueError, AttributeError, LookupError) as error:
        # Transformers validates only the fields that a config class declares.
        return Verdict("unknown", f"a field has an unexpected value ({error!r})")


def _classify_layers(configs: Sequence[Any], max_positions: int | None) -> Verdict:
    config = configs[-1]
    layers = parse_layers(config)
    if not any(layer.has_own_kv for layer in layers):
        return Verdict("unsupported", "it has no attention layer with KV of its own")
    # A hybrid's attention needs no positions, because its recurrent layers encode the order.
    if not list_rope_parameters(config) and not any(layer.recurrent for layer in layers):
        return Verdict("unsupported", "it has learned or sinusoidal positions, not RoPE")
    max_model_len = max_positions or _derive_max_model_len(config)
    status: Status = "can blend"
    if reason := _find_dynamic_rope_refusal(config, max_model_len):
        status = "unsupported"
    elif reason := next(_find_unknown_model_classes(configs), ""):
        status = "unknown"
    # vLLM's `--dtype auto` serves a float32 checkpoint in 16 bits.
    is_float16 = any(get_field(each, "dtype") == torch.float16 for each in configs)
    dtype = torch.float16 if is_float16 else torch.bfloat16
    calibration_causes = _list_calibration_causes(layers, config)
    return Verdict(status, reason, layers, dtype, max_model_len, calibration_causes)


def _is_parsed(config: Any) -> bool:
    """Whether a Transformers class has supplied the defaults, so that absent fields are unset."""
    return isinstance(config, PreTrainedConfig)


def _is_generative(configs: Sequence[Any]) -> bool:
    return any(config.model_type in _GENERATIVE_MODEL_TYPES for config in configs)


def _find_unknown_model_classes(configs: Sequence[Any]) -> Iterator[str]:
    """Reasons why the code that runs the language model may differ from Transformers'."""

    def normalize_name(name: str) -> str:
        return name.replace("_", "").lower()

    yield from (config.parse_error for config in configs if not _is_parsed(config))
    if not _is_generative(configs):
        yield f"Transformers has no causal LM for model_type {configs[-1].model_type!r}"
    class_names = set(map(normalize_name, transformers.__all__))
    for architecture in get_field(configs[0], "architectures") or ():
        if normalize_name(architecture) not in class_names:
            yield f"Transformers has no architecture {architecture!r}"


def _find_refusals(configs: Sequence[Any]) -> Iterator[str]:
    for config in configs:
        yield from (reason for name, reason in _REFUSED_FIELDS.items() if get_field(config, name))
        for model_type, reason in _REFUSED_MODEL_TYPES.items():
            if f"{config.model_type}_".startswith(f"{model_type}_"):
                yield reason
    config = configs[-1]
    yield from _find_task_refusals(configs)
    layer_types = list_declared_layer_types(config)
    yield from (reason for name, reason in _REFUSED_LAYER_TYPES.items() if name in layer_types)
    if "chunked_attention" in layer_types and not get_field(config, "attention_chunk_size"):
        yield "its chunked attention also attends to the previous chunk"
    if 0 in (get_field(config, "attn_type_list") or ()):
        yield _LIGHTNING_ATTENTION
    attn_config = get_field(config, "attn_config")
    if isinstance(attn_config, Mapping):
        has_alibi = attn_config.get("alibi")
    else:
        has_alibi = get_field(attn_config, "alibi")
    if has_alibi or get_field(config, "position_encoding_type") == "alibi":
        yield _ALIBI
    key_size, value_size = get_field(config, "head_dim"), get_field(config, "v_head_dim")
    if key_size and value_size not in (None, key_size) and not get_field(config, "kv_lora_rank"):
        yield f"its values (v_head_dim={value_size}) and keys (head_dim={key_size}) differ in size"


def _find_task_refusals(configs: Sequence[Any]) -> Iterator[str]:
    """Reasons why the model is not a causal language model with attention."""
    config = configs[-1]
    is_masked_lm = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if is_masked_lm and not get_field(config, "is_decoder"):
        yield "it is an encoder model"
    is_bidirectional = get_field(config, "use_bidirectional_attention") in (True, "all")
    if is_bidirectional or get_field(config, "is_causal") is False:
        yield _NON_CAUSAL
    if not _is_parsed(config):
        return
    if not _is_generative(configs) and not list_rope_parameters(config):
        yield "it is not a causal language model"
    base_model_name = modeling_auto.MODEL_MAPPING_NAMES.get(config.model_type)  # has no LM head
    for architecture in get_field(configs[0], "architectures") or ():
        if architecture == base_model_name or architecture.endswith(_POOLING_SUFFIXES):
            yield f"{architecture} is a pooling model"
    if get_field(config, "num_hidden_layers") and not get_field(config, "num_attention_heads"):
        yield "it has no attention layers"


def _find_rope_parameters(config: Any, rope_type: str) -> Mapping[str, Any] | None:
    candidates = list_rope_parameters(config)
    return next((each for each in candidates if each.get("rope_type") == rope_type), None)


def _derive_max_model_len(config: Any) -> int | None:
    """vLLM's default `--max-model-len`."""
    length = get_field(config, "max_position_embeddings")
    if _find_rope_parameters(config, "longrope"):
        return get_field(config, "original_max_position_embeddings") or length
    factor = (_find_rope_parameters(config, "dynamic") or {}).get("factor") or 1
    return length and int(length * factor)


def _find_dynamic_rope_refusal(config: Any, max_model_len: int | None) -> str:
    """vLLM's Transformers backend rescales dynamic NTK by each batch's last position.

    longrope needs no limit, because vLLM selects its factors once, by `--max-model-len`.
    """
    limit = get_field(config, "max_position_embeddings")
    if limit and (max_model_len or 0) > limit and _find_rope_parameters(config, "dynamic"):
        return (
            f"its RoPE (rope_type=dynamic) changes above {limit:,} positions; serve it "
            f"with --max-model-len {limit}, and check it with --max-positions {limit}"
        )
    return ""


def _list_calibration_causes(layers: Sequence[Layer], config: Any) -> list[str]:
    specs = [layer.attention for layer in layers if layer.attention]
    features = {
        "sinks": any(spec.has_sinks for spec in specs),
        "chunked attention": any(spec.attention_chunk_size for spec in specs),
        "M-RoPE": has_mrope(config),
        "different head sizes": len({spec.head_size for spec in specs}) > 1,
        "shared KV": any(layer.shares_kv for layer in layers),
        "recurrent layers": any(layer.recurrent for layer in layers),
        "MLA": any(spec.is_latent for spec in specs),
    }
    return [name for name, is_present in features.items() if is_present]
