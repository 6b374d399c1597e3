"""The fingerprints of a Hugging Face model: digests of all that determines its KV."""

from typing import Any

import torch
from blake3 import blake3

from kvblend.chunk import compute_digest
from kvblend.matching.namespace import serialize_config

# These record how the model was loaded or is called, and do not affect its KV.
_IGNORED_KEYS = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}


def compute_model_fingerprints(model: Any) -> list[str]:
    """The fingerprint of new chunks, then the one that version 0.1.0 gives this model.

    Hashes the tensors in memory, because training or merging may have changed them.
    """
    hasher = blake3(max_threads=blake3.AUTO)
    for name, tensor in model.state_dict().items():
        hasher.update(name.encode())
        hasher.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy())
    weight_digest, dtype_name = hasher.digest(), str(model.dtype)
    # `model.to(dtype)` rounds the RoPE frequencies, and `from_pretrained(dtype=...)` does not.
    buffer_dtypes = {str(buffer.dtype) for buffer in model.buffers() if buffer.is_floating_point()}
    config_json = serialize_config(_get_non_default_values(model.config))
    return [
        compute_digest(
            "transformers", weight_digest, config_json, dtype_name, sorted(buffer_dtypes)
        ),
        compute_digest(weight_digest, serialize_config(model.config.to_dict()), dtype_name),
    ]


def _get_non_default_values(config: Any) -> dict[str, object]:
    """Without defaults, so that a key which a new Transformers version adds changes nothing."""
    try:
        defaults = type(config)().to_dict()
    except Exception:  # the class has required arguments
        defaults = {}
    values: dict[str, object] = {"model_type": config.model_type}
    for key, value in config.to_dict().items():
        if key in config.sub_configs and value is not None:
            # A parent's default for a sub-config can differ from that class's own default.
            values[key] = _get_non_default_values(getattr(config, key))
        elif key not in _IGNORED_KEYS and (key not in defaults or value != defaults[key]):
            values[key] = value
    return values
