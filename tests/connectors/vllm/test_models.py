"""Each kind of RoPE and of quantization against the engine's own dense pass."""

import pytest
import torch

from kvblend.errors import UnsupportedError
from tests.utils.engines import IS_NATIVE, assert_same_output, start_offline_engine
from tests.utils.models import (
    ROPE_VARIANTS,
    random_token_ids,
    save_int8_model,
    save_tiny_model,
)

pytestmark = pytest.mark.vllm


@pytest.fixture(autouse=True)
def require_comparison_with_vllm(monkeypatch):
    """A tested version would start with a warning if its attention could not be called."""
    monkeypatch.setattr("kvblend_vllm.worker.self_check.is_tested_version", lambda: False)


def store_and_shuffle(engine):
    documents = [random_token_ids(150, seed) for seed in range(3)]
    engine.store(documents)
    return (
        random_token_ids(9, 7)
        + documents[2]
        + random_token_ids(3, 8)
        + documents[0]
        + documents[1]
        + random_token_ids(12, 9)
    )


@pytest.mark.parametrize("name", ROPE_VARIANTS)
def test_moved_keys_equal_fresh_ones(name, tmp_path):
    with start_offline_engine(save_tiny_model(tmp_path, *ROPE_VARIANTS[name], layers=1)) as engine:
        prompt = store_and_shuffle(engine)
        unrecomputed = engine.generate(prompt, recompute_ratio=0)
        assert unrecomputed.usage["matched_tokens"] > 400
        assert_same_output(unrecomputed, engine.generate(prompt, enabled=False))


@pytest.mark.skipif(
    IS_NATIVE and not torch.cpu.get_capabilities().get("avx512_f"),
    reason="the native fp8 cache needs AVX-512",
)
@pytest.mark.parametrize("dtype", ["fp8_e4m3", pytest.param("fp8_e5m2", marks=pytest.mark.native)])
def test_an_fp8_cache_is_read_and_written(dtype, tmp_path):
    with start_offline_engine(save_tiny_model(tmp_path, layers=1), kv_cache_dtype=dtype) as engine:
        prompt = store_and_shuffle(engine)
        engine.generate(prompt[:140], enabled=False)  # so that the blend starts after a prefix hit
        blended = engine.generate(prompt, recompute_ratio=1)
        assert 300 < blended.usage["matched_tokens"] < 350
        assert_same_output(blended, engine.generate(prompt, enabled=False))


@pytest.mark.native
def test_int8_weights(tmp_path):
    with start_offline_engine(save_int8_model(tmp_path), dtype="bfloat16") as engine:
        prompt = store_and_shuffle(engine)
        recomputed, unrecomputed = (
            engine.generate(prompt, recompute_ratio=ratio) for ratio in (1, 0)
        )
        exact = engine.generate(prompt, enabled=False)
    assert recomputed.usage["recomputed_tokens"] > 400
    assert recomputed.token_ids == exact.token_ids
    assert recomputed.logprobs == pytest.approx(exact.logprobs, abs=0.1)
    assert unrecomputed.logprobs != pytest.approx(exact.logprobs, abs=0.1)


def test_learned_positions_are_refused(tmp_path):
    model = save_tiny_model(tmp_path, "gpt2", {"activation_function": "relu"})
    with pytest.raises(UnsupportedError, match="not a fixed rotation"), start_offline_engine(model):
        pass
