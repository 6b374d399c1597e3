"""Mixed and concurrent traffic, on tiny models."""

import os
from unittest.mock import patch

import pytest

from kvblend.blend.blender import Blender
from tests.connectors.vllm.helpers import RATIO, A, B, C, make_prompt
from tests.utils.engines import (
    IS_NATIVE,
    LINEAR_COST,
    assert_same_output,
    start_offline_engine,
)
from tests.utils.models import random_token_ids, save_tiny_model
from tests.utils.soak import SETTINGS, assert_all_outcomes_occurred, run_soak

pytestmark = [pytest.mark.vllm, *[pytest.mark.matrix] * IS_NATIVE]


def test_soak(tmp_path):
    assert_all_outcomes_occurred(run_soak(tmp_path, 120)[0])


@pytest.mark.official
def test_soak_with_two_steps_in_flight_and_prefetching(tmp_path):
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler

    from kvblend_vllm.worker.prefetch import PrefetchTable

    spy = patch.object(
        AsyncScheduler, "schedule", autospec=True, side_effect=AsyncScheduler.schedule
    )
    with (
        patch.dict(os.environ, TORCH_CPU_ASYNC_SCHEDULING="1"),
        patch.dict(SETTINGS, disk_path=str(tmp_path / "chunks")),
        patch.object(
            PrefetchTable, "start_loads", autospec=True, side_effect=PrefetchTable.start_loads
        ) as start_loads,
        # The host tier holds eight documents, so the default window would hold only two.
        patch("kvblend_vllm.worker.startup._PREFETCH_RATIO", 2),
        spy as schedule,
    ):
        assert_all_outcomes_occurred(run_soak(tmp_path, 120)[0])
    assert schedule.called
    prefetch_table = start_loads.call_args.args[0]
    assert not prefetch_table._prefetches


def test_recurring_spans_are_learned_and_then_hit_alone(tiny_model):
    with start_offline_engine(tiny_model, {"learn": True}) as engine:
        for seed, documents in enumerate([(A,), (A, B), (A,), (C, B), (B, A), (B,)]):
            engine.generate(make_prompt(*documents, seed=seed))
            engine.drain_background_jobs()
        assert engine.generate(make_prompt(B, seed=9), **RATIO).usage["matched_tokens"] > 160
        assert engine.generate(make_prompt(C, seed=10), **RATIO).usage["reason"] == "no_match"
        assert (
            engine.generate(make_prompt(B, seed=11), salt="other", **RATIO).usage["reason"]
            == "no_match"
        )


def test_documents_that_recur_in_the_same_order_are_left_to_the_prefix_cache(tiny_model):
    with start_offline_engine(tiny_model, cost_profile=LINEAR_COST) as engine:
        engine.store([A, B, C])
        shared = random_token_ids(8, 1) + A + B + C
        replies = [engine.generate(shared + random_token_ids(130, seed)) for seed in range(50, 53)]
    reasons = [reply.usage.get("reason") for reply in replies]
    assert reasons == [None, "repeated_prefix", "prefix_cached"]


def test_audits_raise_the_budget_of_a_model_that_blends_badly(tmp_path):
    model = save_tiny_model(tmp_path, overrides={"initializer_range": 0.3})
    with start_offline_engine(model, {"audit_share": 1}, LINEAR_COST) as engine:
        engine.store([A, B])
        recomputed = []
        for seed in range(6):
            recomputed.append(
                engine.generate(make_prompt(B, A, seed=seed)).usage["recomputed_tokens"]
            )
            engine.drain_background_jobs()
        assert engine.num_used_blocks == 0
    assert recomputed[-1] > 1.5 * recomputed[0]


def test_an_abort_in_the_middle_of_a_blend_frees_its_blocks(tiny_model):
    with start_offline_engine(tiny_model, max_num_batched_tokens=32, max_num_seqs=4) as engine:
        engine.store([A, B])
        llm_engine = engine.llm.llm_engine
        for num_steps in (1, 3):
            llm_engine.add_request(
                "aborted", *engine.make_request(make_prompt(A, B), recompute_ratio=1)
            )
            for _ in range(num_steps):
                llm_engine.step()
            assert engine.num_used_blocks
            llm_engine.abort_request(["aborted"])
            engine.drain_background_jobs()
            assert engine.num_used_blocks == 0


def test_others_keep_decoding_during_a_blend(tiny_model):
    with start_offline_engine(tiny_model, max_num_batched_tokens=32, max_num_seqs=4) as engine:
        engine.store([A, B])
        llm_engine = engine.llm.llm_engine
        llm_engine.add_request(
            "decoding", *engine.make_request(random_token_ids(5, 0), max_tokens=200)
        )
        llm_engine.add_request(
            "blend", *engine.make_request(make_prompt(A, B), max_tokens=1, recompute_ratio=1)
        )
        num_decode_steps = 0
        while "blend" not in (request_ids := [output.request_id for output in llm_engine.step()]):
            assert request_ids == ["decoding"]
            num_decode_steps += 1
    assert num_decode_steps >= len(make_prompt(A, B)) // 32


def test_the_first_token_comes_in_the_second_step(tiny_model):
    with start_offline_engine(tiny_model) as engine:
        engine.store([A, B])
        llm_engine = engine.llm.llm_engine
        llm_engine.add_request(
            "blend", *engine.make_request(make_prompt(A, B), max_tokens=1, **RATIO)
        )
        assert not llm_engine.step()
        (output,) = llm_engine.step()
    assert output.kv_transfer_params["kvblend"]["recomputed_tokens"] > 70


@pytest.mark.parametrize(
    ("mismeasured", "use_cost_model"), [("prefill", True), ("blend", True), ("blend", False)]
)
def test_measured_times_override_the_start_up_profile(tiny_model, mismeasured, use_cost_model):
    """By the profile a blend wins, but either prefill is measured faster or the blend slower."""
    step_seconds, blend_seconds = (40, 160) if mismeasured == "prefill" else (420, 1000)
    with (
        patch("kvblend.blend.startup.BlendRuntime.cost_profile", LINEAR_COST),
        patch("kvblend.device.Interval.seconds", 1),
        start_offline_engine(tiny_model, {"cost_model": use_cost_model}) as engine,
    ):
        engine.store([A, B])
        reasons = []
        for seed in range(5):
            with patch("kvblend.blend.result.PhaseTimer.get_seconds") as get_seconds:
                get_seconds.return_value = {"repair": blend_seconds}
                reasons.append(engine.generate(make_prompt(A, B, seed=seed)).usage.get("reason"))
            with patch("kvblend.device.Interval.seconds", step_seconds):
                engine.generate(random_token_ids(420, 50 + seed), max_tokens=1)
    assert reasons == [None] * 3 + ["not_faster" if use_cost_model else None] * 2


def test_a_failed_blend_is_computed_in_full(tiny_model):
    with start_offline_engine(tiny_model) as engine:
        engine.store([A, B])
        with patch(
            "kvblend.blend.rotation.Rope.get_rotations", side_effect=RuntimeError("out of memory")
        ):
            reply = engine.generate(make_prompt(A, B), **RATIO)
        assert reply.usage["reason"] == "blend_failed"
        assert_same_output(reply, engine.generate(make_prompt(A, B), enabled=False))


def test_blocks_are_reported_as_load_errors_if_the_full_computation_fails_too(tiny_model):
    with start_offline_engine(tiny_model) as engine:
        engine.store([A, B])
        expected = engine.generate(make_prompt(A, B), salt="exact", enabled=False)
        blend, errors = Blender.blend, [RuntimeError("blend"), RuntimeError("full computation")]

        def fail_twice(*args, **kwargs):
            if errors:
                raise errors.pop(0)
            return blend(*args, **kwargs)

        with patch.object(Blender, "blend", fail_twice):
            actual = engine.generate(make_prompt(A, B), recompute_ratio=1)
        assert not errors
        assert_same_output(actual, expected)


def test_five_thousand_identical_tokens(tmp_path):
    model = save_tiny_model(tmp_path, overrides={"max_position_embeddings": 6000}, layers=1)
    with start_offline_engine(model, {"learn": True}, max_model_len=6000) as engine:
        token_ids = random_token_ids(1, 0) * 5000
        engine.store([token_ids[:300]])
        blended = engine.generate(token_ids, **RATIO)
        assert blended.usage["matched_tokens"] > 4900
        assert_same_output(blended, engine.generate(token_ids, enabled=False))


def test_a_request_that_needs_a_jobs_scratch_blocks_gets_them(tiny_model):
    with start_offline_engine(
        tiny_model, {"audit_share": 1}, LINEAR_COST, num_gpu_blocks_override=9, block_size=128
    ) as engine:
        engine.store([A, B])
        assert engine.llm.reset_prefix_cache()
        assert engine.generate(make_prompt(A, B)).usage["matched_tokens"]
        engine.llm.llm_engine.step()
        assert engine.scheduler.has_requests()  # the audit
        actual = engine.generate(random_token_ids(1000, 7))
        assert not engine.scheduler.connector.has_pending_push_work()
        assert_same_output(actual, engine.generate(random_token_ids(1000, 7), salt="uncached"))
