"""The fingerprint depends on all that determines KV, and on nothing else."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest

from kvblend.chunk import compute_digest
from kvblend.errors import UnsupportedError
from kvblend.matching.namespace import compute_files_digest, serialize_config
from kvblend_vllm import identity
from tests.compatibility.format_v1 import CHECKPOINT
from tests.utils.engines import configure_in_process_vllm, start_offline_engine
from tests.utils.models import SMOL

pytestmark = pytest.mark.vllm


def create_config(model, **arguments):
    from vllm import EngineArgs

    with configure_in_process_vllm():
        arguments = {"dtype": "float32", "enforce_eager": True} | arguments
        return EngineArgs(str(model), **arguments).create_engine_config()


def compute_fingerprint(model, **arguments):
    return identity.compute_model_fingerprints(create_config(model, **arguments))[0]


def compute_released_fingerprint(config):
    """What version 0.1.0 computes for a local directory."""
    model = config.model_config
    files_digest = compute_files_digest(Path(model.model).glob("*.safetensors"))
    hf_config_json = serialize_config(model.hf_config.to_dict())
    return compute_digest(files_digest, hf_config_json, str(model.dtype), None, False, 1, None)


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(CHECKPOINT, tmp_path / "checkpoint")


def test_the_fingerprint_is_the_same_in_all_versions_of_vllm_and_transformers():
    """A change of this value invalidates every store, unless the old value stays in the list."""
    expected = "ca4f846b6501ddba8de9cf8388f9249f7f3597a08f795a51422c49f0f253ae24"
    assert compute_fingerprint(CHECKPOINT) == expected


def test_loading_changes_no_fingerprint_and_both_released_ones_are_listed(tiny_model):
    """Under the `mp` executor the scheduler has the config as it was before loading."""
    arguments = {"dtype": "bfloat16", "max_model_len": 1024}
    with start_offline_engine(tiny_model, **arguments) as engine:
        configs = [create_config(tiny_model, **arguments), engine.llm.llm_engine.vllm_config]
        before, after = map(identity.compute_model_fingerprints, configs)
        released = set(map(compute_released_fingerprint, configs))
        is_transformers_backend = configs[0].model_config.using_transformers_backend()
    assert len(released) == 1 + is_transformers_backend
    assert before[0] == after[0]
    assert released <= set(before) & set(after)


def test_all_that_determines_kv_changes_the_fingerprint(checkpoint):
    def set_epsilon(value):
        return lambda config: config.update({"rms_norm_eps": value}) or config

    fingerprints = [
        compute_fingerprint(checkpoint, **arguments)
        for arguments in [
            {},
            {"dtype": "bfloat16"},
            {"hf_overrides": {"rms_norm_eps": 0.1}},
            {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}},
            {"hf_overrides": set_epsilon(0.2)},
            {"hf_overrides": set_epsilon(0.3)},
        ]
    ]
    config_path, weights_path = checkpoint / "config.json", checkpoint / "model.safetensors"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"hidden_act": "gelu"}))
    fingerprints.append(compute_fingerprint(CHECKPOINT, hf_config_path=str(checkpoint)))
    weights_path.write_bytes(weights_path.read_bytes()[:-2] + b"\x01\x02")
    fingerprints.append(compute_fingerprint(checkpoint))
    assert len(set(fingerprints)) == len(fingerprints)


def test_overrides_change_the_fingerprints_for_reading_too():
    plain = identity.compute_model_fingerprints(create_config(CHECKPOINT))
    for overrides in (
        {"rms_norm_eps": 0.1},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}},
    ):
        config = create_config(CHECKPOINT, hf_overrides=overrides)
        assert set(identity.compute_model_fingerprints(config)).isdisjoint(plain)


def test_online_quantization_schemes_share_no_fingerprint():
    from vllm.config.quantization import resolve_quantization_config

    config, fingerprints = create_config(CHECKPOINT), []
    model = config.model_config
    model.quantization = "fp8_per_tensor"
    for settings in (None, {"ignore": ["a"]}, {"ignore": ["b"]}):
        model.quantization_config = resolve_quantization_config(model.quantization, settings)
        fingerprints.append(identity.compute_model_fingerprints(config))
    assert [len(each) > 1 for each in fingerprints] == [True, False, False]
    assert len(set().union(*fingerprints)) == sum(map(len, fingerprints))


def test_files_that_vllm_does_not_load_do_not_count_and_each_is_hashed_once(checkpoint):
    expected = compute_fingerprint(checkpoint)
    shard = checkpoint / "model.safetensors"
    index_path = checkpoint / "model.safetensors.index.json"
    index_path.write_text(json.dumps({"weight_map": {"weight": shard.name}}))
    (checkpoint / "other.safetensors").write_bytes(b"unused")
    config = create_config(checkpoint)
    with patch.object(identity, "hash_file", wraps=identity.hash_file) as hash_file:
        fingerprints = identity.compute_model_fingerprints(config)
    assert (fingerprints[0], hash_file.call_count) == (expected, 2)
    assert compute_released_fingerprint(config) in fingerprints


@pytest.mark.official
def test_shards_in_a_subdirectory_are_found(checkpoint):
    (checkpoint / "tensors").mkdir()
    (checkpoint / "model.safetensors").move_into(checkpoint / "tensors")
    index = {"weight_map": {"weight": "tensors/model.safetensors"}}
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps(index))
    assert compute_fingerprint(checkpoint) == compute_fingerprint(CHECKPOINT)


def test_a_hub_model_has_the_fingerprints_of_its_local_copy():
    from huggingface_hub import snapshot_download

    directory = snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors"])
    hub_config, local_config = create_config(SMOL), create_config(directory)
    assert identity._list_directory_weight_files(hub_config)
    fingerprints = identity.compute_model_fingerprints(hub_config)
    assert fingerprints == identity.compute_model_fingerprints(local_config)


def test_weights_without_files_are_refused():
    with pytest.raises(UnsupportedError, match="weight files"):
        compute_fingerprint(CHECKPOINT, load_format="dummy")
