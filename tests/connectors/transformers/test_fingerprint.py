"""The fingerprint depends on all that determines KV, and on nothing else."""

from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

from kvblend_transformers.identity import compute_model_fingerprints
from tests.compatibility.format_v1 import CHECKPOINT


def load_model(dtype="float32", **overrides):
    return AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=dtype, **overrides)


def test_a_key_that_a_new_transformers_version_adds_changes_only_the_released_fingerprint():
    model = load_model()
    before, to_dict = compute_model_fingerprints(model), type(model.config).to_dict
    with patch.object(type(model.config), "to_dict", lambda config: to_dict(config) | {"new": 1}):
        after = compute_model_fingerprints(model)
    assert (before[0] == after[0], before[1] == after[1]) == (True, False)


def test_how_the_model_is_called_does_not_change_the_fingerprint():
    model = load_model(use_cache=False, attn_implementation="eager")
    assert compute_model_fingerprints(model)[0] == compute_model_fingerprints(load_model())[0]


def test_all_that_determines_kv_changes_the_fingerprint():
    trained = load_model()
    next(trained.parameters()).data[0, 0] += 1
    models = [
        load_model(),
        trained,
        load_model(rms_norm_eps=0.1),
        load_model(rope_parameters={"rope_type": "default", "rope_theta": 5.0}),
        load_model("bfloat16"),
        load_model().to(torch.bfloat16),
    ]
    assert len({compute_model_fingerprints(model)[0] for model in models}) == len(models)
