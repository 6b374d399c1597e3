from dataclasses import replace

import pytest
import torch

from kvblend.blend.rope import compute_single_token_kv, measure_ropes
from kvblend.blend.self_check import check_key_rotation
from kvblend.errors import UnsupportedError
from kvblend_transformers.engine import TransformersEngine
from tests.utils.models import ARCHITECTURES, MAX_POSITIONS, ROPE_VARIANTS, make_tiny_model

TOKEN_IDS = [300, 4000]
MODELS = ROPE_VARIANTS | {"two thetas": ARCHITECTURES["gemma3"], "partial interleaved": ("glm", {})}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("name", MODELS)
def test_rotated_keys_equal_keys_computed_at_the_target_position(name, dtype, tolerance):
    model_type, overrides = MODELS[name]
    overrides = overrides | ({"no_rope_layers": [1, 0]} if name == "nope" else {})
    engine = TransformersEngine(make_tiny_model(model_type, overrides).to(dtype), MAX_POSITIONS)
    (rope,) = measure_ropes(engine, TOKEN_IDS)
    for source_position, target_position in ((40, 1001), (777, 5)):
        stored_keys, expected_keys = compute_single_token_kv(
            engine, [77, 9000], [source_position, target_position]
        )[0][:, 0].unbind(1)
        rotated_keys = stored_keys @ rope.get_rotation(
            target_position - source_position, engine.device
        )
        assert (rotated_keys - expected_keys).norm() < tolerance * expected_keys.norm()


def test_a_wrong_theta_fails_the_self_check():
    def make_engine(theta):
        rope = {"rope_parameters": {"rope_type": "default", "rope_theta": theta}}
        return TransformersEngine(make_tiny_model("llama", rope))

    check_key_rotation(
        make_engine(10_000.0), measure_ropes(make_engine(10_000.0), TOKEN_IDS), TOKEN_IDS
    )
    with pytest.raises(UnsupportedError, match="not a fixed rotation"):
        check_key_rotation(
            make_engine(10_000.0), measure_ropes(make_engine(10_100.0), TOKEN_IDS), TOKEN_IDS
        )


def test_a_wrong_pairing_fails_the_self_check():
    engine = TransformersEngine(make_tiny_model("llama", {}))
    rope = replace(measure_ropes(engine, TOKEN_IDS)[0], pair_indices=torch.arange(32) ^ 1)
    with pytest.raises(UnsupportedError, match="not a fixed rotation"):
        check_key_rotation(engine, [rope], TOKEN_IDS)


def test_frequencies_that_change_with_the_length_are_rejected():
    engine = TransformersEngine(make_tiny_model(*ROPE_VARIANTS["longrope"]), 4 * MAX_POSITIONS)
    with pytest.raises(UnsupportedError, match="lower the maximum length"):
        check_key_rotation(engine, measure_ropes(engine, TOKEN_IDS), TOKEN_IDS)
