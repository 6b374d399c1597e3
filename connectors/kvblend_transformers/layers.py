"""The layers that a model's config describes, and the size of what each one stores."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from kvblend.blend.attention import AttentionSpec
from kvblend.blend.recurrent.spec import RecurrentSpec
from kvblend.errors import ConfigError

_LEGACY_LAYER_TYPES = {"attention": "full_attention", "mamba": "linear_attention"}
_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "hybrid"}
_RECURRENT_LAYER_TYPES = {"linear_attention", "hybrid"}
SUPPORTED_LAYER_TYPES = _ATTENTION_LAYER_TYPES | _RECURRENT_LAYER_TYPES | {"mlp", "moe"}
_RECURRENT_KIND_NAMES = {"gated_delta": "gated delta net", "mamba2": "Mamba2"}
# These models have sinks without a field that declares them.
_SINK_MODEL_TYPES = {"gpt_oss", "granite_swa", "granitemoe_swa"}


class UninterpretableConfigError(Exception):
    """The config lacks a field that the layers depend on, or has a value of unknown meaning."""


@dataclass(frozen=True)
class Layer:
    """A feed-forward layer has neither spec, and a Falcon-H1 layer has both."""

    attention: AttentionSpec | None
    recurrent: RecurrentSpec | None
    shares_kv: bool

    @property
    def has_own_kv(self) -> bool:
        return self.attention is not None and not self.shares_kv

    def get_shard(self, tp_size: int) -> Layer:
        """One TP rank's part. As in vLLM, ranks that outnumber the KV heads hold copies of them."""

        def divide(num_heads: int) -> int:
            if num_heads % tp_size and tp_size % num_heads:
                raise ConfigError(
                    f"a tensor-parallel size of {tp_size} cannot divide {num_heads} heads"
                )
            return max(1, num_heads // tp_size)

        attention, recurrent = self.attention, self.recurrent
        if attention:
            heads, kv_heads = divide(attention.heads), divide(attention.kv_heads)
            attention = replace(attention, heads=heads, kv_heads=kv_heads)
        if recurrent:
            recurrent = _build_recurrent(
                recurrent.is_delta_rule,
                (divide(recurrent.num_key_heads), recurrent.key_size),
                (divide(recurrent.num_value_heads), recurrent.value_size),
                conv_kernel=recurrent.conv_weight.shape[1],
            )
        return Layer(attention, recurrent, self.shares_kv)

    @property
    def kind(self) -> str:
        parts = [_RECURRENT_KIND_NAMES[self.recurrent.kind]] if self.recurrent else []
        if spec := self.attention:
            mask = "chunked" if spec.attention_chunk_size else "sliding" if spec.window else "full"
            parts.append(
                ("MLA" if spec.is_latent else f"{mask} attention")
                + spec.has_sinks * " with sinks"
                + self.shares_kv * " with shared KV"
            )
        return " + ".join(parts) or "feed-forward"


def get_field(config: Any, *names: str) -> Any:
    """The first of `names` that `config` sets to a value other than None."""
    if getattr(config, "is_heterogeneous", False):  # reading a per-layer field globally raises
        config = config.per_layer_config[0]
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if value is not None), None)


def get_size(config: Any, *names: str) -> int:
    value = get_field(config, *names)
    if not isinstance(value, int) or value <= 0:
        raise UninterpretableConfigError(f"{names[0]} is {value!r}, not a positive integer")
    return value


def list_declared_layer_types(config: Any) -> list[str]:
    """Empty if the config does not list its layers."""
    layer_types = get_field(config, "layer_types", "layers_block_type") or []
    return [_LEGACY_LAYER_TYPES.get(layer_type, layer_type) for layer_type in layer_types]


def list_rope_parameters(config: Any) -> list[Mapping[str, Any]]:
    """One mapping for each layer type that has its own. Empty if the model has no RoPE."""
    parameters = get_field(config, "rope_parameters")
    if parameters is None:
        return [{}] if get_field(config, "rotary_dim") else []
    return [value for value in parameters.values() if isinstance(value, Mapping)] or [parameters]


def has_mrope(config: Any) -> bool:
    names = {"mrope_section", "xdrope_section"}
    return any(names & set(parameters) for parameters in list_rope_parameters(config))


def parse_layers(config: Any) -> list[Layer]:
    """`config` is the language model's. Raises `UninterpretableConfigError`."""
    layer_types = list_declared_layer_types(config)
    if not layer_types:
        has_window = get_field(config, "sliding_window") and (
            get_field(config, "use_sliding_window") is not False
        )
        layer_type = "sliding_attention" if has_window else "full_attention"
        layer_types = [layer_type] * get_size(config, "num_hidden_layers")
    if unknown_types := set(layer_types) - SUPPORTED_LAYER_TYPES:
        raise UninterpretableConfigError(f"it has {', '.join(sorted(unknown_types))} layers")
    # Some configs also list the layers of a multi-token prediction module.
    layer_types = layer_types[: get_field(config, "num_hidden_layers")]
    first_shared_index = len(layer_types) - (get_field(config, "num_kv_shared_layers") or 0)
    is_heterogeneous = getattr(config, "is_heterogeneous", False)
    layers = []
    for index, layer_type in enumerate(layer_types):
        layer_config = config.per_layer_config[index] if is_heterogeneous else config
        has_attention = layer_type in _ATTENTION_LAYER_TYPES
        layers.append(
            Layer(
                _parse_attention(layer_config, layer_type) if has_attention else None,
                _parse_recurrent(layer_config) if layer_type in _RECURRENT_LAYER_TYPES else None,
                shares_kv=index >= first_shared_index,
            )
        )
    return layers


def _parse_attention(config: Any, layer_type: str) -> AttentionSpec:
    num_heads = get_size(config, "num_attention_heads")
    if get_field(config, "kv_lora_rank"):
        latent_size = get_size(config, "kv_lora_rank") + get_size(config, "qk_rope_head_dim")
        return AttentionSpec(num_heads, 1, latent_size, latent_size**-0.5, is_latent=True)
    head_size = get_field(config, "head_dim") or get_size(config, "hidden_size") // num_heads
    if get_field(config, "multi_query") and not get_field(config, "new_decoder_architecture"):
        num_kv_heads = 1  # Falcon-7B, whose num_kv_heads is not used
    else:
        num_kv_heads = get_field(config, "num_key_value_heads", "num_kv_heads") or num_heads
    is_sliding, is_chunked = layer_type == "sliding_attention", layer_type == "chunked_attention"
    has_sinks = get_field(config, "attention_sinks")
    if has_sinks is None:
        has_sinks = config.model_type in _SINK_MODEL_TYPES or (
            is_sliding and get_field(config, "swa_attention_sink_enabled")
        )
    return AttentionSpec(
        num_heads,
        num_kv_heads,
        head_size,
        head_size**-0.5,
        window=get_field(config, "sliding_window") if is_sliding else None,
        soft_cap=get_field(config, "attn_logit_softcapping"),
        attention_chunk_size=get_size(config, "attention_chunk_size") if is_chunked else None,
        sinks=torch.zeros(num_heads) if has_sinks else None,
    )


def _parse_recurrent(config: Any) -> RecurrentSpec:
    is_delta_rule = get_field(config, "linear_key_head_dim")
    if is_delta_rule:
        num_key_heads = get_size(config, "linear_num_key_heads")
        num_heads = get_size(config, "linear_num_value_heads")
        key_size = get_size(config, "linear_key_head_dim")
        value_size = get_size(config, "linear_value_head_dim")
        conv_kernel = get_size(config, "linear_conv_kernel_dim")
    else:
        # Mamba2's B and C correspond to keys and queries, and a group to a key head.
        num_key_heads = get_size(config, "mamba_n_groups", "n_groups")
        num_heads = get_size(config, "mamba_n_heads", "mamba_num_heads")
        key_size = get_size(config, "mamba_d_state", "ssm_state_size")
        value_size = get_size(config, "mamba_d_head", "mamba_head_dim")
        conv_kernel = get_size(config, "mamba_d_conv", "conv_kernel")
    return _build_recurrent(
        bool(is_delta_rule), (num_key_heads, key_size), (num_heads, value_size), conv_kernel
    )


def _build_recurrent(
    is_delta_rule: bool, key_shape: tuple[int, int], value_shape: tuple[int, int], conv_kernel: int
) -> RecurrentSpec:
    """Both shapes are (num_heads, head_size)."""
    (num_key_heads, key_size), (num_heads, value_size) = key_shape, value_shape
    conv_dim = 2 * num_key_heads * key_size + num_heads * value_size
    per_head = torch.empty(num_heads, device="meta")
    return RecurrentSpec(
        kind="gated_delta" if is_delta_rule else "mamba2",
        num_key_heads=num_key_heads,
        num_value_heads=num_heads,
        key_size=key_size,
        value_size=value_size,
        conv_weight=torch.empty(conv_dim, conv_kernel, device="meta"),
        A=per_head,
        dt_bias=per_head,
    )
