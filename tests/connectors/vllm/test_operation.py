"""Pauses, cache resets and KV events behave as without kvblend."""

from unittest.mock import patch

import pytest

from tests.connectors.vllm.helpers import RATIO, A, B, finish_requests, get_blender, make_prompt
from tests.utils.engines import IS_NATIVE, LINEAR_COST, assert_same_output, start_offline_engine
from tests.utils.models import random_token_ids

pytestmark = [pytest.mark.vllm, *[pytest.mark.matrix] * IS_NATIVE]


def scale_weights(model):
    for parameter in model.parameters():
        parameter.data.mul_(1.2)


def flip_one_weight(model):
    """In a row of the embedding that no probe token selects."""
    max(model.parameters(), key=lambda parameter: parameter.numel()).data[-1, -1] += 1e-3


@pytest.mark.parametrize("mode", ["keep", "wait", "abort"])
def test_a_pause_during_blends_completes_and_chunks_hit_afterwards(tiny_model, tmp_path, mode):
    settings = {"disk_path": str(tmp_path)}
    with start_offline_engine(
        tiny_model, settings, max_num_batched_tokens=64, max_num_seqs=4
    ) as engine:
        (stored, _) = engine.store([A, B])
        expected = engine.generate(make_prompt(A, B), salt="exact", enabled=False)
        for seed in range(2):
            request = engine.make_request(make_prompt(A, B, seed=seed), recompute_ratio=1)
            engine.llm.llm_engine.add_request(str(seed), *request)
        engine.llm.llm_engine.step()
        outputs = engine.pause(mode)
        assert engine.num_used_blocks == 0
        engine.resume()
        outputs |= finish_requests(engine)
        if mode != "abort":
            assert list(outputs["0"].outputs[0].token_ids) == expected.token_ids
            reason = outputs["0"].kv_transfer_params["kvblend"].get("reason")
            assert reason == ("paused" if mode == "keep" else None)
        assert engine.generate(make_prompt(B, A, seed=3), **RATIO).usage["matched_tokens"] > 380
        engine.store([A])
    assert len(list(tmp_path.rglob("*.safetensors"))) == 2, stored


def test_a_pause_after_a_failed_load_completes(tiny_model):
    with start_offline_engine(tiny_model) as engine:
        engine.store([A, B])
        expected = engine.generate(make_prompt(A, B), salt="exact", enabled=False)
        engine.llm.llm_engine.add_request("0", *engine.make_request(make_prompt(A, B), **RATIO))
        with patch("kvblend.blend.blender.Blender.blend", side_effect=RuntimeError):
            engine.llm.llm_engine.step()
        engine.pause("keep")
        engine.resume()
        assert list(finish_requests(engine)["0"].outputs[0].token_ids) == expected.token_ids


def test_requests_run_after_a_pause_that_aborted_a_store_without_blocks(tiny_model):
    with start_offline_engine(tiny_model, num_gpu_blocks_override=33, block_size=32) as engine:
        llm_engine = engine.llm.llm_engine
        llm_engine.add_request("0", *engine.make_request(random_token_ids(900, 21), max_tokens=99))
        llm_engine.add_request("1", *engine.make_request(A, store=True))
        for _ in range(4):
            llm_engine.step()
        engine.pause("abort")
        engine.resume()
        llm_engine.add_request("2", *engine.make_request(B, max_tokens=1))
        assert [output.request_id for _ in range(20) for output in llm_engine.step()] == ["2"]


def test_a_blend_is_reported_although_a_preemption_has_replaced_its_kv(tiny_model):
    with start_offline_engine(tiny_model, cost_profile=LINEAR_COST) as engine:
        engine.store([A, B])
        engine.llm.llm_engine.add_request(
            "0", *engine.make_request(make_prompt(A, B), max_tokens=9)
        )
        for _ in range(5):
            engine.llm.llm_engine.step()
        engine.pause("keep")
        engine.llm.apply_model(scale_weights)  # so that no chunk hits again
        engine.resume()
        usage = finish_requests(engine)["0"].kv_transfer_params["kvblend"]
    assert usage["matched_tokens"] > 380
    assert "reason" not in usage


def test_background_jobs_delay_neither_a_pause_nor_a_prefix_cache_reset(tiny_model):
    with start_offline_engine(tiny_model, {"audit_share": 1}, LINEAR_COST) as engine:
        engine.store([A, B])
        engine.generate(make_prompt(A, B))
        engine.llm.llm_engine.step()
        assert engine.scheduler.has_requests()  # the audit
        assert engine.llm.reset_prefix_cache()
        engine.drain_background_jobs()
        engine.generate(make_prompt(B, A, seed=1))
        with patch("kvblend.blend.runner.ForwardRunner.step", side_effect=AssertionError):
            engine.pause("abort")


@pytest.mark.parametrize("update_weights", [scale_weights, flip_one_weight])
def test_no_chunk_hits_after_the_weights_have_changed(tiny_model, tmp_path, update_weights):
    with start_offline_engine(tiny_model, {"disk_path": str(tmp_path)}) as engine:
        engine.store([A, B])
        assert engine.generate(make_prompt(A, B), **RATIO).usage["matched_tokens"] > 380
        assert get_blender().context_offset
        engine.pause("abort")
        engine.llm.apply_model(update_weights)
        engine.resume()
        assert engine.generate(make_prompt(A, B, seed=1), **RATIO).usage["reason"] == "no_match"
        assert get_blender().context_offset is None
        engine.store([A, B])
        actual = engine.generate(make_prompt(A, B, seed=2), recompute_ratio=0)
        assert actual.usage["matched_tokens"] > 380
    with start_offline_engine(tiny_model) as engine:
        engine.llm.apply_model(update_weights)
        assert engine.llm.reset_prefix_cache(reset_connector=True)
        engine.store([A, B])
        assert_same_output(actual, engine.generate(make_prompt(A, B, seed=2), recompute_ratio=0))


def test_kv_events_describe_exact_blocks_only(tiny_model):
    from vllm.config import KVEventsConfig
    from vllm.distributed.kv_events import BlockRemoved, BlockStored

    events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    arguments = {"kv_events_config": events_config, "block_size": 32, "num_gpu_blocks_override": 33}
    with start_offline_engine(tiny_model, **arguments) as engine:
        engine.store([A, B])
        assert engine.llm.reset_prefix_cache()
        prompt, other_prompt = (
            random_token_ids(70, 21) + make_prompt(A, B),
            random_token_ids(1000, 22),
        )
        with patch.object(engine.scheduler.kv_event_publisher, "publish") as publish:
            reply = engine.generate(prompt, max_tokens=80, **RATIO)
            engine.generate(prompt + reply.token_ids + A[:70], **RATIO)
            engine.generate(other_prompt)  # it evicts nearly all of those blocks
    events = [event for call in publish.call_args_list for event in call.args[0].events]
    stored = [event for event in events if isinstance(event, BlockStored)]
    assert [token for event in stored for token in event.token_ids] == prompt[:64] + other_prompt[
        :992
    ]
    removed = {key for e in events if isinstance(e, BlockRemoved) for key in e.block_hashes}
    assert removed == set(stored[0].block_hashes)
