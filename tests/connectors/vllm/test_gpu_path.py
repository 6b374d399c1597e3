"""What a GPU engine does, in real vLLM on a CPU. None of this is a GPU run.

Blends work in vLLM's own blocks through the uploader, the arena and the device tier. Triton's
kernels run in its interpreter, and a graph's replay is a plain call over the static buffers.
"""

import pytest
import torch

from kvblend.store.arena import Arena
from tests.attention import fakes
from tests.connectors.vllm.helpers import get_blender
from tests.utils.engines import assert_same_output, start_offline_engine
from tests.utils.models import random_token_ids, save_tiny_model

pytestmark = [pytest.mark.vllm, pytest.mark.official]

DOCUMENTS = [random_token_ids(50, seed) for seed in range(2)]


@pytest.fixture(autouse=True)
def enable_device_memory(monkeypatch):
    monkeypatch.setattr("kvblend.blend.engine.Engine.has_device_memory", True)
    monkeypatch.setattr("kvblend.store.local_cache.create_arena", lambda *_: Arena(2**24))


def make_prompt(seed):
    return (
        random_token_ids(8, 100 + seed)
        + DOCUMENTS[seed % 2]
        + DOCUMENTS[1 - seed % 2]
        + random_token_ids(12, seed)
    )


class PlainCapture:
    def __call__(self, forward):
        return forward

    def warm_up(self):
        pass


def test_padded_replays_equal_stock_and_leave_other_requests_blocks_alone(tmp_path, monkeypatch):
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    from kvblend_attention.triton.tiles import Tiles

    fakes.interpret_triton(monkeypatch)
    for name, value in {
        "kvblend_attention.triton.get_unsupported_gpu_reason": lambda *_: None,
        "kvblend_attention.triton.list_tiles": lambda *_: [Tiles(128, 64, 4, 2)],
        "kvblend_attention.triton.batch.get_num_sms": lambda _: 2,
        "kvblend_vllm.worker.engine.VllmEngine.allows_cuda_graphs": True,
        "kvblend_vllm.worker.engine.VllmEngine.capture_graphs": lambda _: torch.inference_mode(),
        "kvblend.blend.modes.CudaGraphCapture": PlainCapture,
        "kvblend.blend.modes.measure_forward": lambda runner, *_: float(
            runner.executor.mode == "eager"
        ),
        "kvblend.blend.profiling.measure_forward": lambda *_: 1.0,
    }.items():
        monkeypatch.setattr(name, value)
    arguments = {"max_num_batched_tokens": 64, "max_num_seqs": 4, "max_model_len": 192}
    with start_offline_engine(
        save_tiny_model(tmp_path), {"attention": "triton"}, **arguments
    ) as engine:
        executor = get_kv_transfer_group()._worker._runtime.runner.executor
        assert executor.mode == "3 CUDA graphs of the eager model"
        engine.store(DOCUMENTS)
        decoding = engine.make_request(random_token_ids(20, 9), max_tokens=30, enabled=False)
        blends = [engine.make_request(make_prompt(seed), recompute_ratio=1) for seed in range(2)]
        blends.append(engine.make_request(make_prompt(2), recompute_ratio=0.2))
        assert engine.llm.reset_prefix_cache()  # so that the first blends upload their chunks
        together = engine.generate_batch([decoding, *blends])
        assert all(reply.usage["matched_tokens"] > 90 for reply in together[1:])
        assert engine.llm.reset_prefix_cache()
        exact = [engine.make_request(make_prompt(seed), enabled=False) for seed in range(2)]
        for actual, expected in zip(
            together, engine.generate_batch([decoding, *exact, blends[2]]), strict=True
        ):
            assert_same_output(actual, expected)


@pytest.fixture
def set_fp8_scales(monkeypatch):
    from vllm.model_executor.layers.attention import Attention

    process_weights = Attention.process_weights_after_loading

    def set_scales(layer):
        process_weights(layer)
        layer._q_scale.fill_(0.25)
        layer._k_scale.fill_(0.5)
        layer._v_scale.fill_(0.002)

    monkeypatch.setattr(Attention, "process_weights_after_loading", set_scales)


@pytest.mark.usefixtures("set_fp8_scales")
def test_a_staged_fp8_cache_with_scales_passes_its_round_trip(tmp_path, monkeypatch):
    monkeypatch.setattr("kvblend.blend.engine.Engine.has_device_memory", False)
    with start_offline_engine(save_tiny_model(tmp_path, layers=1), kv_cache_dtype="fp8") as engine:
        engine.store(DOCUMENTS)
        blended = engine.generate(make_prompt(0), recompute_ratio=1)
        assert blended.usage["matched_tokens"] > 90
        assert_same_output(blended, engine.generate(make_prompt(0), enabled=False))


@pytest.mark.usefixtures("set_fp8_scales")
def test_an_fp8_cache_with_scales_and_a_quantized_query_is_blended_in_place(tmp_path):
    with start_offline_engine(save_tiny_model(tmp_path), kv_cache_dtype="fp8") as engine:
        assert get_blender().context_offset is None
        engine.store(DOCUMENTS)
        recomputed, unrecomputed = (
            engine.generate(make_prompt(0), recompute_ratio=ratio) for ratio in (1, 0)
        )
        assert engine.llm.reset_prefix_cache()
        unrecomputed_from_host = engine.generate(make_prompt(0), recompute_ratio=0)
        exact = engine.generate(make_prompt(0), enabled=False)
    assert recomputed.usage["recomputed_tokens"] > 90
    assert_same_output(recomputed, exact)
    assert_same_output(unrecomputed_from_host, unrecomputed)
    assert unrecomputed.logprobs != pytest.approx(exact.logprobs, abs=0.01)
