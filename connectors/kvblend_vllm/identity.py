"""The fingerprints of a vLLM engine's model: digests of all that determines its KV."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import snapshot_download

from kvblend.chunk import compute_digest
from kvblend.errors import UnsupportedError
from kvblend.matching.namespace import compute_files_digest, hash_file, serialize_config
from kvblend_vllm.compat.checkpoint import (
    has_custom_online_quantization,
    list_loaded_weight_files,
    read_config_files,
    reload_hf_config,
)
from kvblend_vllm.compat.common import get_device_type
from kvblend_vllm.compat.pipeline import list_layer_partition
from kvblend_vllm.compat.speculation import stores_draft_kv
from kvblend_vllm.validation import FP8_DTYPES

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

_WEIGHT_SUFFIXES = ((".safetensors",), (".bin", ".pt", ".gguf"))  # vLLM's order of preference


def compute_model_fingerprints(config: VllmConfig) -> list[str]:
    """The fingerprint of new chunks, then those that version 0.1.0 could have given this engine."""
    loaded_files = list_loaded_weight_files(config)
    directory_files = _list_directory_weight_files(config)
    if not (loaded_files or directory_files):
        raise UnsupportedError(
            "kvblend identifies stored chunks by a hash of the model's weight files, and finds "
            "none on this machine; load the model from a directory, or unset disk_path, redis_url, "
            "store_url and s3_url"
        )
    # Files identify the weights, because each kernel repacks loaded parameters differently.
    hash_once = cache(hash_file)
    file_lists = filter(None, (loaded_files, directory_files))
    weight_digests = [compute_files_digest(files, hash_once) for files in file_lists]
    reloaded_config = reload_hf_config(config.model_config)
    fingerprints = [_compute_fingerprint(config, weight_digests[0], reloaded_config)]
    if stores_draft_kv(config):
        return [compute_digest(fingerprints[0], _describe_drafter(config, hash_once))]
    # Version 0.1.0 had no pipelines, and gave all online quantization schemes one fingerprint.
    is_pipeline = config.parallel_config.pipeline_parallel_size > 1
    if not (is_pipeline or has_custom_online_quantization(config.model_config)):
        fingerprints += [
            _compute_legacy_fingerprint(config, weight_digest, hf_config)
            for weight_digest in weight_digests
            for hf_config in _list_legacy_hf_configs(config, reloaded_config)
        ]
    return list(dict.fromkeys(fingerprints))


def _compute_fingerprint(
    config: VllmConfig, weight_digest: str, reloaded_config: dict[str, Any]
) -> str:
    """It does not read `hf_config`, which the scheduler shares with the model in some executors."""
    model, cache_config = config.model_config, config.cache_config
    # Only its result shows what a function overrides, and that depends on Transformers' version.
    config_files = None if callable(model.hf_overrides) else read_config_files(model)
    fp8_dtypes = [
        str(FP8_DTYPES.get(name or ""))
        for name in (
            cache_config.cache_dtype,
            getattr(cache_config, "sliding_window_cache_dtype", None),
        )
    ]
    factors = {
        "weights": weight_digest,
        "config": serialize_config(config_files or reloaded_config),
        "hf_overrides": model.hf_overrides if config_files else None,
        "model_class_overrides": model.model_class_overrides,
        "code_revision": model.code_revision,
        "dtype": str(model.dtype),
        "quantization": model.quantization,
        "quantization_config": model.quantization_config,
        "disable_sliding_window": model.disable_sliding_window,
        "tensor_parallel_size": config.parallel_config.tensor_parallel_size,
        # vLLM chooses longrope's factors by `max_model_len`.
        "max_model_len": "longrope" in serialize_config(reloaded_config) and model.max_model_len,
        # On a GPU, a chunk is encoded in the cache itself, so an fp8 cache rounds its KV.
        "cache_dtypes": None if get_device_type() == "cpu" else fp8_dtypes,
    }
    if config.parallel_config.pipeline_parallel_size > 1:
        factors["layer_partition"] = list_layer_partition(config)
    return compute_digest("vllm", json.dumps(factors, sort_keys=True, default=_to_json))


def _describe_drafter(config: Any, hash_once: Callable[[Path], Any]) -> str:
    """What determines the drafter's tensors of a chunk, besides the target."""
    speculative = config.speculative_config
    draft = speculative.draft_model_config
    files = _list_directory_weight_files(config, draft)
    config_files = read_config_files(draft)
    factors = {
        "method": speculative.method,
        "weights": compute_files_digest(files, hash_once),
        "config": serialize_config(config_files or {}),
        "name": None if files and config_files else [draft.model, draft.revision],
        "subfolder": getattr(speculative, "subfolder", None),
        "quantization": draft.quantization,
    }
    return json.dumps(factors, sort_keys=True)


def _to_json(value: object) -> object:
    if is_dataclass(value):  # without None, so that a new optional field changes nothing
        items = ((field.name, getattr(value, field.name)) for field in fields(value))
        return {name: item for name, item in items if item is not None}
    return str(value)


def _list_legacy_hf_configs(
    config: VllmConfig, reloaded_config: dict[str, Any]
) -> list[dict[str, Any]]:
    """`hf_config` as a scheduler sees it in its own process, and in the process of the model.

    Loading through the Transformers backend sets `dtype` to the engine's.
    """
    current = config.model_config.hf_config.to_dict()
    dtype_name = str(config.model_config.dtype).removeprefix("torch.")
    loaded = _replace_dtypes(current, lambda _: dtype_name)
    unloaded = _replace_dtypes(
        current,
        lambda key: (reloaded_config.get(key) or {} if key else reloaded_config).get("dtype"),
    )
    return [current, reloaded_config, unloaded, loaded, current | {"dtype": dtype_name}]


def _replace_dtypes(
    hf_config: dict[str, Any], get_dtype: Callable[[str | None], object]
) -> dict[str, Any]:
    """`get_dtype` gets the key of a sub-config, or None for the top level."""
    sub_configs = {
        key: value | {"dtype": get_dtype(key)}
        for key, value in hf_config.items()
        if isinstance(value, dict) and "dtype" in value and "model_type" in value
    }
    return hf_config | sub_configs | {"dtype": get_dtype(None)}


def _compute_legacy_fingerprint(
    config: VllmConfig, weight_digest: str, hf_config: dict[str, Any]
) -> str:
    """The formula of version 0.1.0, which must not change."""
    model, cache_dtype = config.model_config, config.cache_config.cache_dtype
    hf_config_json = serialize_config(hf_config)
    return compute_digest(
        weight_digest,
        hf_config_json,
        str(model.dtype),
        model.quantization,
        model.disable_sliding_window,
        config.parallel_config.tensor_parallel_size,
        model.max_model_len if "longrope" in hf_config_json else None,
        *([cache_dtype] if cache_dtype in FP8_DTYPES and get_device_type() != "cpu" else []),
    )


def _list_directory_weight_files(
    config: VllmConfig, draft: ModelConfig | None = None
) -> list[Path]:
    """All weight files of the preferred type in the directory of `draft`, or else of the target."""
    model, load = draft or config.model_config, config.load_config
    name = str(model.model_weights or model.model)
    if load.load_format == "dummy" or "://" in name:
        return []
    source = Path(name)
    if not source.exists():
        with suppress(OSError, ValueError):  # not in the Hugging Face cache
            source = Path(
                snapshot_download(
                    model.model,
                    revision=model.revision,
                    cache_dir=load.download_dir,
                    allow_patterns=[],
                    local_files_only=True,
                )
            )
    files = [source] if source.is_file() else list(source.glob("*"))
    for suffixes in _WEIGHT_SUFFIXES if load.load_format != "pt" else _WEIGHT_SUFFIXES[1:]:
        if weights := [file for file in files if file.suffix in suffixes]:
            return weights
    return []
