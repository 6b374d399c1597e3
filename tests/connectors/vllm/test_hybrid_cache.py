"""Blends with vLLM's hybrid KV cache manager on, and calibration on a new architecture."""

from unittest.mock import patch

import pytest

from kvblend.blend.recurrent.batch import RecurrentBatch
from kvblend.store.arena import Arena
from tests.connectors.vllm.helpers import A, B, C, make_prompt
from tests.utils.engines import LINEAR_COST, assert_same_output, start_offline_engine
from tests.utils.families import FAMILIES
from tests.utils.models import random_token_ids

pytestmark = pytest.mark.vllm

RATIO_1 = {"recompute_ratio": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Two sliding-window layers and two full ones, with sinks."""
    return FAMILIES["gpt_oss"].save(tmp_path_factory.mktemp("model"))


class TestSlidingWindow:
    @pytest.fixture(scope="class")
    @staticmethod
    def engine(model):
        arguments = {"block_size": 32, "num_gpu_blocks_override": 65, "max_num_batched_tokens": 128}
        with start_offline_engine(model, None, LINEAR_COST, max_num_seqs=8, **arguments) as engine:
            engine.store([A, B, C])
            yield engine

    @pytest.fixture(autouse=True)
    def check_blocks(self, engine):
        assert engine.llm.reset_prefix_cache()
        yield
        engine.drain_background_jobs()
        assert engine.num_used_blocks == 0

    def test_a_blended_request_keeps_no_more_blocks_than_an_exact_one(self, engine):
        counts = []
        for options in (RATIO_1, {"enabled": False}):
            llm_engine = engine.llm.llm_engine
            request = engine.make_request(make_prompt(A, B, C), max_tokens=8, **options)
            llm_engine.add_request("request", *request)
            while llm_engine.has_unfinished_requests():
                num_blocks = engine.num_used_blocks  # before the request's last step
                llm_engine.step()
            counts.append(num_blocks)
        assert counts[0] == counts[1] <= 20 + 4

    def test_a_blend_that_does_not_fit_is_prefilled(self, engine):
        block_pool = engine.scheduler.kv_cache_manager.block_pool
        blocks = block_pool.get_new_blocks(28)  # a blend needs 40 of the 64
        reply = engine.generate(make_prompt(A, B, C), **RATIO_1)
        block_pool.free_blocks(blocks)
        assert reply.usage["reason"] == "no_free_blocks"

    @pytest.mark.parametrize("num_tokens", [639, 640, 641])
    def test_the_last_token_reads_its_whole_window(self, engine, num_tokens):
        prompt = (make_prompt(A, B, C) + random_token_ids(30, 5))[:num_tokens]
        blended = engine.generate(prompt, **RATIO_1)
        assert blended.usage["matched_tokens"] > 590
        assert_same_output(blended, engine.generate(prompt, enabled=False))

    def test_concurrent_blends_under_memory_pressure_equal_stock(self, engine):
        prompts = [
            make_prompt(*[(A, B), (B, C), (C, A, B)][seed % 3], seed=seed % 4) for seed in range(8)
        ]
        blended = engine.generate_batch(
            [engine.make_request(each, max_tokens=20, **RATIO_1) for each in prompts]
        )
        assert sum(reply.usage["matched_tokens"] > 0 for reply in blended) >= 2
        exact = [engine.make_request(each, max_tokens=20, enabled=False) for each in prompts]
        for actual, expected in zip(blended, engine.generate_batch(exact), strict=True):
            assert_same_output(actual, expected)

    def test_an_aborted_blend_returns_its_borrowed_blocks(self, engine):
        llm_engine = engine.llm.llm_engine
        llm_engine.add_request("request", *engine.make_request(make_prompt(A, B, C), **RATIO_1))
        llm_engine.step()
        assert engine.num_used_blocks == 40
        llm_engine.abort_request(list(llm_engine.output_processor.request_states), internal=True)

    def test_a_preset_is_exact_until_audits_have_confirmed_its_budget(self, engine, monkeypatch):
        """Random weights blend badly, so the audits' results are scaled to within the limit."""
        from kvblend.planning.audit_policy import AuditPolicy

        divergences, record = [], AuditPolicy.record

        def record_scaled(policy, spec, kl_divergence):
            divergences.append(kl_divergence)
            record(policy, spec, kl_divergence / 1000)

        monkeypatch.setattr(AuditPolicy, "record", record_scaled)
        for seed in range(8):
            assert engine.llm.reset_prefix_cache()
            reply = engine.generate(make_prompt(B, A, seed=seed))
            assert (reply.usage["reason"], reply.usage["matched_tokens"]) == ("calibrating", 0)
            engine.drain_background_jobs()
        assert len(divergences) == 8
        assert min(divergences) > 0
        assert engine.generate(make_prompt(C, A, seed=9)).usage["matched_tokens"] > 390
        assert engine.generate(make_prompt(C, B), quality="fast").usage["reason"] == "calibrating"


@pytest.mark.official
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_next"])
def test_blends_leave_the_prefix_cache_hits_that_prefill_would(name, tmp_path):
    """A shared system prompt hits from its third request on, and a next turn hits at once."""
    family, system_prompt = FAMILIES[name], random_token_ids(300, 50)
    prompts = [
        system_prompt + make_prompt(*pair, seed=seed)
        for seed, pair in enumerate([(A, B), (B, C), (C, A)])
    ]
    prompts.append(prompts[-1] + random_token_ids(40, 51))
    with start_offline_engine(family.save(tmp_path), **family.engine_arguments) as engine:
        engine.store([A, B, C])
        manager, hits, replies = engine.scheduler.kv_cache_manager, [], []
        get_computed_blocks = manager.get_computed_blocks

        def record_hit(*arguments):
            hits[-1] = (result := get_computed_blocks(*arguments))[1]
            return result

        manager.get_computed_blocks = record_hit
        for options in ({"enabled": False}, RATIO_1):
            assert engine.llm.reset_prefix_cache()
            for prompt in prompts:
                hits.append(0)
                replies.append(engine.generate(prompt, **options))
    assert hits[4:] == hits[:4]
    assert 0 < hits[2] < hits[3]
    for blended, exact in zip(replies[4:], replies[:4], strict=True):
        assert blended.usage["matched_tokens"] > 250
        assert_same_output(blended, exact)


@pytest.mark.official
@pytest.mark.parametrize(
    "name",
    [
        "qwen3_next",
        *(
            pytest.param(each, marks=pytest.mark.matrix)
            for each in ("gemma4", "deepseek_v3", "nemotron_h")
        ),
    ],
)
def test_the_paths_of_a_gpu_with_audits_and_async_scheduling(name, tmp_path, monkeypatch):
    """Uploads, the device tier, and two steps in flight. This is not a GPU run."""
    monkeypatch.setattr("kvblend.blend.engine.Engine.has_device_memory", True)
    monkeypatch.setattr("kvblend.store.local_cache.create_arena", lambda *_: Arena(2**25))
    monkeypatch.setenv("TORCH_CPU_ASYNC_SCHEDULING", "1")
    family = FAMILIES[name]
    with start_offline_engine(
        family.save(tmp_path), None, LINEAR_COST, **family.engine_arguments
    ) as engine:
        engine.store([A, B, C])
        assert engine.llm.reset_prefix_cache()
        prompts = [make_prompt(A, B, C), make_prompt(C, B, seed=1), make_prompt(B, A, seed=2)]
        requests = [engine.make_request(each, recompute_ratio=0.3) for each in prompts]
        together = engine.generate_batch(requests)
        for request, expected in zip(requests, together, strict=True):
            assert expected.usage["matched_tokens"] > 350
            assert engine.llm.reset_prefix_cache()
            assert_same_output(engine.generate_batch([request])[0], expected)
        for selector in ("cacheblend", "cacheblend-gradual", "heads"):
            assert engine.generate(prompts[1], selector=selector, recompute_ratio=0.3).usage[
                "recomputed_tokens"
            ]
        recomputed = engine.generate(prompts[0], **RATIO_1)
        assert_same_output(recomputed, engine.generate(prompts[0], enabled=False))
        policy, divergences = engine.scheduler.connector._scheduler._audit_policy, []
        monkeypatch.setattr(policy, "record", lambda _, value: divergences.append(value))
        reply = engine.generate(make_prompt(C, A, B, seed=3), quality="fast")
        engine.drain_background_jobs()
        assert reply.usage["reason"] == "calibrating"
        assert len(divergences) == 1 and divergences[0] > 0
        assert engine.num_used_blocks == 0


@pytest.mark.matrix
def test_a_blend_that_fails_inside_its_first_pass_is_computed_from_the_initial_state(tmp_path):
    family, forward = FAMILIES["falcon_h1"], RecurrentBatch.forward
    errors = [RuntimeError("out of memory")]

    def fail_once_in_third_layer(batch, layer, *tensors):
        if layer == 2 and errors:
            raise errors.pop()
        forward(batch, layer, *tensors)

    prompt = make_prompt(A[:70])
    with start_offline_engine(family.save(tmp_path), **family.engine_arguments) as engine:
        engine.store([A[:70]])
        with patch.object(RecurrentBatch, "forward", fail_once_in_third_layer):
            reply = engine.generate(prompt, recompute_ratio=0.3)
        assert reply.usage["reason"] == "blend_failed"
        assert_same_output(reply, engine.generate(prompt, salt="exact", enabled=False))
