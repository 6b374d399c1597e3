"""Tiny models with random weights, one for each architecture and kind of RoPE."""

import json
import random
from functools import cache

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_POSITIONS = 1024

_SLIDING = {
    "sliding_window": 48,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
ARCHITECTURES = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {"sliding_window": 320}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gemma2": ("gemma2", {"head_dim": 32, "attn_logit_softcapping": 0.5, **_SLIDING}),
    "gemma3": ("gemma3_text", {"head_dim": 32, **_SLIDING}),
    "phi3": ("phi3", {}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": None}),
}


def _make_rope_config(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 5000.0, **parameters}}


_SCALED = {"factor": 4.0, "original_max_position_embeddings": MAX_POSITIONS // 4}
ROPE_VARIANTS = {
    "llama3": (
        "llama",
        _make_rope_config("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_SCALED),
    ),
    "yarn": ("qwen3", {"head_dim": 32, **_make_rope_config("yarn", **_SCALED)}),
    "linear": ("mistral", _make_rope_config("linear", factor=4.0)),
    "longrope": (
        "phi3",
        {
            "max_position_embeddings": 4 * MAX_POSITIONS,
            "original_max_position_embeddings": MAX_POSITIONS,
            **_make_rope_config("longrope", short_factor=[1.5] * 16, long_factor=[4.0] * 16),
        },
    ),
    "partial": ("phi3", _make_rope_config("default", partial_rotary_factor=0.5)),
    "interleaved": ("cohere", {}),
    "nope": ("smollm3", {"no_rope_layers": [0]}),
}


@cache
def load_smol_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOL)


def make_tiny_model(model_type, overrides, layers=2, seed=0):
    """With one layer, KV depends on no context, so a blend that recomputes nothing is exact."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "vocab_size": len(load_smol_tokenizer()),
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": MAX_POSITIONS,
        "initializer_range": 0.1,  # large, so that attention is far from uniform
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 2,
        "tie_word_embeddings": True,
    }
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **sizes | overrides)
    ).eval()


def save_tiny_model(directory, model_type="llama", overrides=None, **options):
    return save_model(directory, make_tiny_model(model_type, overrides or {}, **options))


def save_model(directory, model):
    model.save_pretrained(directory)
    load_smol_tokenizer().save_pretrained(directory)
    return str(directory)


def save_int8_model(directory):
    """W8A8 in the compressed-tensors format: scales per weight row and per token."""
    import torch
    from safetensors.torch import load_file, save_file

    save_tiny_model(directory, layers=4)
    weights = load_file(directory / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[f"{name}_scale"] = scale = weights[name].abs().amax(1, keepdim=True) / 127
        weights[name] = (weights[name] / scale).round().to(torch.int8)
    save_file(weights, directory / "model.safetensors")
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel"},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    config = json.loads((directory / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "ignore": ["lm_head"],
        "config_groups": {"all": scheme},
    }
    (directory / "config.json").write_text(json.dumps(config))
    return str(directory)


@cache
def _list_word_token_ids():
    vocabulary = load_smol_tokenizer().get_vocab().items()
    return sorted(
        token
        for text, token in vocabulary
        if text[0] == "Ġ" and text[1:].isascii() and text[1:].isalpha()
    )


def random_token_ids(num_tokens, seed):
    """Token ids of random whole words."""
    return random.Random(seed).choices(_list_word_token_ids(), k=num_tokens)
