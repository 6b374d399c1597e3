"""The arithmetic of a model's prefill, counted from its config alone."""

from typing import Any

import torch

from kvblend.errors import ConfigError
from kvblend_transformers.layers import get_field, parse_layers


def count_flops_per_token(config: Any, num_prompt_tokens: int) -> float:
    """Of the weights that a token uses, and of attention. `config` is the language model's."""
    flops = 2 * _count_active_parameters(config)
    for spec in filter(None, (layer.attention for layer in parse_layers(config))):
        positions = range(num_prompt_tokens)
        num_keys = sum(position + 1 - spec.get_first_key(position) for position in positions)
        head_size = get_field(config, "v_head_dim") if spec.is_latent else None
        flops += 4 * spec.heads * (head_size or spec.head_size) * num_keys / num_prompt_tokens
    return flops


def _count_active_parameters(config: Any) -> float:
    """Without the embeddings and the LM head, and with only the experts that a token visits."""
    from transformers import AutoModel

    try:
        with torch.device("meta"):
            model = AutoModel.from_config(config, trust_remote_code=False)
    except Exception as error:  # model classes raise many types
        raise ConfigError(
            f"cannot count the model's FLOPs ({type(error).__name__}); pass --url or --prefill-rate"
        ) from error
    num_experts = get_field(config, "num_experts", "num_local_experts", "n_routed_experts")
    num_active_experts = get_field(config, "num_experts_per_tok", "top_k_experts")
    expert_ratio = num_active_experts / num_experts if num_experts and num_active_experts else 1
    return sum(
        parameter.numel() * (expert_ratio if "experts" in name.split(".") else 1)
        for name, module in model.named_modules()
        if not isinstance(module, torch.nn.Embedding)
        for parameter in module.parameters(recurse=False)
    )
