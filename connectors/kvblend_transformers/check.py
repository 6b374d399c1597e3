"""Loading of a model's config or weights by name, for the checks of `kvblend doctor`."""

import json
import sys
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download
from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from kvblend.errors import ConfigError
from kvblend_transformers.flops import count_flops_per_token
from kvblend_transformers.layers import get_field
from kvblend_transformers.verdict import Verdict, classify_configs

if TYPE_CHECKING:
    from kvblend.blend.runner import ForwardRunner

_CONFIG_NAME = "config.json"
_NESTED_CONFIG_FIELDS = ("thinker_config", "text_config", "llm_config", "language_config")


def check_model(
    name: str, device: torch.device, max_positions: int | None, attention: str | None
) -> ForwardRunner:
    """Run the self-check. Raises `UnsupportedError` if the model cannot be blended."""
    from transformers import (
        AutoConfig,
        AutoModelForCausalLM,
        AutoModelForImageTextToText,
        AutoTokenizer,
    )

    from kvblend_transformers.blender import KVBlend

    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    is_causal_lm = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    auto_class = AutoModelForCausalLM if is_causal_lm else AutoModelForImageTextToText
    model: Any = auto_class.from_pretrained(name, dtype="auto", trust_remote_code=False)
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    with KVBlend(
        model.to(device), tokenizer, max_positions=max_positions, attention=attention
    ) as blend:
        return blend.runtime.runner


def check_config(name: str, max_positions: int | None) -> Verdict:
    """Read only `config.json`. Raises `ConfigError` if it cannot be read."""
    return classify_configs(_load_configs(name), max_positions)


def count_prefill_flops(name: str, num_prompt_tokens: int) -> float:
    """For each token. It reads only `config.json`, and raises `ConfigError`."""
    return count_flops_per_token(_load_configs(name)[-1], num_prompt_tokens)


def load_tokenizer(name: str) -> Any:
    """`name` is as for `check_config`. Raises `ConfigError`."""
    from transformers import AutoTokenizer

    source = Path(name).parent if Path(name).is_file() else name
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # loaders raise many types
        raise ConfigError(f"cannot load the tokenizer of {name}: {error}") from error
    tokenizer.model_max_length = sys.maxsize  # otherwise a long document causes a warning
    return tokenizer


def _load_configs(name: str) -> list[Any]:
    """A model's nested configs: the outermost first, the language model's last."""
    config: Any = _read_config(_find_config(name))
    configs = []
    while config is not None:
        configs.append(_parse_config(config) if isinstance(config, dict) else config)
        config = get_field(configs[-1], *_NESTED_CONFIG_FIELDS)
    return configs


def _find_config(name: str) -> Path:
    path = Path(name)
    if path.is_dir():
        return path / _CONFIG_NAME
    if path.exists():
        return path
    try:
        return Path(hf_hub_download(name, _CONFIG_NAME))
    except hub_errors.HFValidationError:
        message = "is neither an existing path nor a valid repository id"
    except hub_errors.GatedRepoError:
        message = "is a gated repository; request access to it, and set HF_TOKEN"
    except hub_errors.RepositoryNotFoundError:
        message = "is neither an existing path nor a repository; for a private one, set HF_TOKEN"
    except hub_errors.RemoteEntryNotFoundError:
        message = f"is a repository without a {_CONFIG_NAME}"
    except Exception as error:  # the errors of the hub's HTTP client have no common base with these
        cause = error.__cause__ or error
        message = (
            f"is not cached, and its {_CONFIG_NAME} could not be downloaded "
            f"({type(cause).__name__}: {cause})"
        )
    raise ConfigError(f"{name} {message}")


def _read_config(path: Path) -> dict[str, Any]:
    def decode_float(fields: dict[str, Any]) -> Any:
        """Transformers writes an infinite or NaN value as an object."""
        return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields

    if path.suffix != ".json":  # a weights file would be read into memory
        raise ConfigError(f"{path} is not a JSON file; pass a directory with a {_CONFIG_NAME}")
    try:
        fields = json.loads(path.read_bytes(), object_hook=decode_float)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ConfigError(f"{path} is not a JSON object")
    return fields


def _parse_config(fields: dict[str, Any]) -> Any:
    """An instance of Transformers' own config class, which supplies defaults and current names.

    Without a class that accepts `fields`, a namespace of them with the cause in `parse_error`.
    """
    model_type = str(fields.get("model_type") or "")
    # vLLM selects a model by its architecture: Kimi K2 is a DeepseekV3ForCausalLM.
    aliases = [
        alias
        for alias, architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
        if fields.get("architectures") == [architecture]
    ]
    if known_type := next((each for each in (model_type, *aliases) if each in CONFIG_MAPPING), ""):
        try:
            return CONFIG_MAPPING[known_type].from_dict(
                deepcopy(fields) | {"model_type": known_type}
            )
        except Exception as error:  # config classes raise many types
            parse_error = f"Transformers rejects the config ({type(error).__name__}: {error})"
    elif model_type:
        parse_error = f"Transformers has no model_type {model_type!r}"
    else:
        parse_error = "the config has no model_type"
    return SimpleNamespace(fields | {"model_type": model_type, "parse_error": parse_error})
