"""Tiny drafters with random weights. Each function of a target returns a `speculative_config`."""

import json
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file

from tests.utils.models import save_tiny_model

_NUM_SPECULATIVE_TOKENS = {"num_speculative_tokens": 2}


def get_ngram_config(target, directory):
    from llvmlite.binding import ffi

    # The proposer imports llvmlite. Each later engine in the process reads `vars()` of every module
    # global, and fails on this object, whose `__getattr__` returns a function for `__dict__`.
    ffi.lib._fntab["__dict__"] = {}
    lookup = {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    return {"method": "ngram", **lookup, **_NUM_SPECULATIVE_TOKENS}


def get_suffix_config(target, directory):
    """It needs Arctic Inference, which `make test-matrix` builds."""
    return {"method": "suffix", **_NUM_SPECULATIVE_TOKENS}


def save_draft_model(target, directory):
    save_tiny_model(directory, layers=2, seed=1)
    return {"method": "draft_model", "model": str(directory), **_NUM_SPECULATIVE_TOKENS}


def save_short_draft_model(target, directory):
    """Its context is shorter than the target's, so chunks cannot include its KV."""
    return save_draft_model(target, directory) | {"max_model_len": 900}


def save_eagle(target, directory):
    """For a Llama `target`."""
    config, weights = _read_checkpoint(target)
    size = config["hidden_size"]
    weights = _copy_layer(weights, "model.layers.0.", "layers.0.")
    del weights["layers.0.input_layernorm.weight"]
    weights["fc.weight"] = _create_matrix(size, 2 * size)
    _write_checkpoint(directory, config | {"num_hidden_layers": 1}, weights)
    return {"method": "eagle", "model": str(directory), **_NUM_SPECULATIVE_TOKENS}


def save_eagle3(target, directory):
    """For a Llama `target` that has at least three layers."""
    config, target_weights = _read_checkpoint(target)
    size = config["hidden_size"]
    weights = _copy_layer(target_weights, "model.layers.0.", "midlayer.")
    for name in (f"midlayer.self_attn.{part}_proj.weight" for part in "qkv"):
        weights[name] = _create_matrix(len(weights[name]), 2 * size)
    weights |= {
        "midlayer.hidden_norm.weight": torch.ones(size),
        "norm.weight": torch.ones(size),
        "fc.weight": _create_matrix(size, 3 * size),
        "lm_head.weight": target_weights["model.embed_tokens.weight"],
    }
    config |= {"num_hidden_layers": 1, "eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    _write_checkpoint(directory, config | {"tie_word_embeddings": False}, weights)
    return {"method": "eagle3", "model": str(directory), **_NUM_SPECULATIVE_TOKENS}


def save_qwen_mtp(target, directory):
    """Adds a module to the checkpoint of a Qwen3-Next or Qwen3.5 `target`."""
    config, weights = _read_checkpoint(target)
    text_config = config.get("text_config", config)
    size = text_config["hidden_size"]
    attention_name = next(name for name in weights if name.endswith(".1.self_attn.q_proj.weight"))
    weights |= _copy_layer(weights, attention_name.partition("self_attn")[0], "mtp.layers.0.")
    weights["mtp.fc.weight"] = _create_matrix(size, 2 * size)
    for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        weights[f"mtp.{name}.weight"] = torch.zeros(size)
    text_config |= {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}
    _write_checkpoint(target, config, weights)
    return {"method": "mtp", **_NUM_SPECULATIVE_TOKENS}


def save_deepseek_mtp(target, directory):
    """Adds a module to the checkpoint of a DeepSeek V3 or GLM MoE `target`."""
    config, weights = _read_checkpoint(target)
    size, prefix = config["hidden_size"], f"model.layers.{config['num_hidden_layers']}."
    module = {
        "eh_proj": _create_matrix(size, 2 * size),
        "embed_tokens": weights["model.embed_tokens.weight"],
        "shared_head.head": weights["lm_head.weight"],
    } | dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), torch.ones(size))
    weights |= _copy_layer(weights, "model.layers.1.", prefix)
    weights |= {f"{prefix}{name}.weight": tensor for name, tensor in module.items()}
    _write_checkpoint(target, config | {"num_nextn_predict_layers": 1}, weights)
    return {"method": "mtp", **_NUM_SPECULATIVE_TOKENS}


@contextmanager
def record_drafts(engine):
    """Yields a counter of the draft tokens that vLLM's scheduler verifies and accepts."""
    counts, make_stats = Counter(), engine.scheduler.make_spec_decoding_stats

    def record(*args, **kwargs):
        counts["drafts"] += 1
        counts["draft_tokens"] += kwargs["num_draft_tokens"]
        counts["accepted_tokens"] += kwargs["num_accepted_tokens"]
        return make_stats(*args, **kwargs)

    with patch.object(engine.scheduler, "make_spec_decoding_stats", record):
        yield counts


def _create_matrix(num_rows, num_columns):
    generator = torch.Generator().manual_seed(num_rows + num_columns)
    return torch.randn(num_rows, num_columns, generator=generator) / num_columns**0.5


def _copy_layer(weights, prefix, new_prefix):
    return {
        new_prefix + name.removeprefix(prefix): tensor.clone()
        for name, tensor in weights.items()
        if name.startswith(prefix)
    }


def _read_checkpoint(directory):
    config = json.loads(Path(directory, "config.json").read_text())
    return config, load_file(Path(directory, "model.safetensors"))


def _write_checkpoint(directory, config, weights):
    Path(directory).mkdir(exist_ok=True)
    Path(directory, "config.json").write_text(json.dumps(config))
    # A copy, because `weights` may be a memory map of the file that is replaced.
    save_file(
        {name: each.clone() for name, each in weights.items()}, Path(directory, "model.safetensors")
    )
