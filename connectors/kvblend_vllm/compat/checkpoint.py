"""The files from which vLLM loads a model: its config and its weights."""

from pathlib import Path
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.config.quantization import resolve_quantization_config
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader
from vllm.transformers_utils.config import get_config
from vllm.transformers_utils.repo_utils import (
    file_or_path_exists,
    get_hf_file_to_dict,
    is_mistral_model_repo,
)

_CONFIG_FILE_NAMES = {"hf": "config.json", "mistral": "params.json"}


def list_loaded_weight_files(config: VllmConfig) -> list[Path]:
    """The files that vLLM's default loader selects; empty for other loaders."""
    loader, model = get_model_loader(config.load_config), config.model_config
    if type(loader) is not DefaultModelLoader:
        return []
    try:
        files = loader._prepare_weights(
            model.model, None, model.revision, fall_back_to_pt=True, allow_patterns_overrides=None
        )[1]
    except RuntimeError:  # no file matches: the model class has patterns of its own
        return []
    return [Path(file) for file in files]


def read_config_files(model: ModelConfig) -> dict[str, Any] | None:
    """The checkpoint's config as written, before Transformers adds defaults and renames keys.

    None if vLLM parses another source, such as a GGUF file or a custom format.
    """
    source, revision = _get_config_source(model)
    if Path(source).is_file():
        return None
    config_format = model.config_format
    if config_format == "auto":
        is_mistral = is_mistral_model_repo(source, revision) and file_or_path_exists(
            source, _CONFIG_FILE_NAMES["mistral"], revision
        )
        config_format = "mistral" if is_mistral else "hf"
    file_name = _CONFIG_FILE_NAMES.get(config_format)
    contents = get_hf_file_to_dict(file_name, source, revision) if file_name else None
    if not contents or "configuration_files" in contents:  # that key redirects by version
        return None
    if file_or_path_exists(source, "hf_quant_config.json", revision):
        contents = contents | {
            "hf_quant_config": get_hf_file_to_dict("hf_quant_config.json", source, revision)
        }
    return contents


def reload_hf_config(model: ModelConfig) -> dict[str, Any]:
    """`model.hf_config.to_dict()` without the changes that loading the model makes in place."""
    source, revision = _get_config_source(model)
    is_function = callable(model.hf_overrides)
    overrides = {} if is_function else model.hf_overrides
    nested = {key: value for key, value in overrides.items() if isinstance(value, dict)}
    hf_config = get_config(
        source,
        model.trust_remote_code,
        revision,
        model.code_revision,
        model.config_format,
        hf_overrides_kw={key: value for key, value in overrides.items() if key not in nested},
        hf_overrides_fn=model.hf_overrides if is_function else None,
        token=model.hf_token,
    )
    model._apply_dict_overrides(hf_config, nested)
    return hf_config.to_dict()


def _get_config_source(model: ModelConfig) -> tuple[str, str | None]:
    return model.hf_config_path or model.model, model._hf_config_revision or model.revision


def has_custom_online_quantization(model: ModelConfig) -> bool:
    """Whether `quantization_config` holds more than the name in `quantization` implies."""
    if model.quantization_config is None:
        return False
    return model.quantization_config != resolve_quantization_config(model.quantization, None)
