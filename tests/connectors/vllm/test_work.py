"""kvblend computes no more on the requests' path than stock vLLM, and keeps vLLM's order."""

from unittest.mock import patch

import pytest

from tests.connectors.vllm.helpers import RATIO, A, B, C, make_prompt
from tests.utils.engines import (
    LINEAR_COST,
    assert_same_output,
    record_batch_sizes,
    start_offline_engine,
)
from tests.utils.models import random_token_ids
from tests.utils.traces import TRACES, replay_traces, save_trace_model

pytestmark = pytest.mark.vllm

CASES = [(name, 8 if index % 2 else 1) for index, name in enumerate(TRACES)]


def generate_outputs(engine, prompts, **options):
    requests = [engine.make_request(prompt, max_tokens=1, **options) for prompt in prompts]
    return engine.llm.generate(*map(list, zip(*requests, strict=True)), use_tqdm=False)


def step_until_finished(engine, request_id, max_steps=2000):
    """Returns the ids of the requests that finished, in order."""
    finished = []
    for _ in range(max_steps):
        finished += [out.request_id for out in engine.llm.llm_engine.step() if out.finished]
        if request_id in finished:
            return finished
    raise AssertionError(f"request {request_id} did not finish in {max_steps} steps")


@pytest.mark.official
def test_no_trace_computes_more_than_stock(tmp_path, record_property):
    results = replay_traces(save_trace_model(tmp_path), CASES, num_requests=96)
    ratios = {}
    for (name, _), (stock, blended) in results.items():
        ratios[name] = blended.request_path / stock.request_path
        record_property(name, f"stock {stock.request_path}, kvblend {blended}")
    assert max(ratios.values()) <= 1.02, results
    assert ratios["RAG"] < 0.76, results
    assert results["dated system prompt", 1][1].background > 0


def test_the_reported_forward_tokens_are_the_models_inputs(tiny_model):
    from kvblend_vllm.offline.token_counter import TokenCounter

    with start_offline_engine(tiny_model, {"audit_share": 1}, LINEAR_COST) as engine:
        engine.store([B])  # before the counter starts
        counter, connector = TokenCounter(engine.llm), engine.scheduler.connector
        # vLLM then does not take the stats, so they accumulate.
        with (
            patch.object(connector, "get_kv_connector_stats", return_value=None),
            record_batch_sizes(engine.llm) as batch_sizes,
        ):
            engine.store([A])
            store_counts = counter.take_counts()
            assert (store_counts.request_path, store_counts.background) == (sum(batch_sizes), 0)
            assert store_counts.request_path > len(A)
            batch_sizes.clear()
            assert engine.generate(make_prompt(A, B)).usage["matched_tokens"] > 380
            counts = counter.take_counts()
        assert counts.total == sum(batch_sizes)
        assert 0 < counts.request_path < len(A + B) < counts.background  # the audit prefills all
        metric = connector.get_kv_connector_stats().data["forward_tokens"]
    assert metric["background"] == counts.background
    assert len(A) < metric["request_path"] < store_counts.total + counts.request_path


@pytest.mark.parametrize("options", [{"quality": "fast"}, RATIO], ids=["preset", "ratio"])
def test_a_recurring_prefix_is_computed_exactly_once_and_blending_starts_after_it(
    tiny_model, options
):
    documents = [random_token_ids(500, seed) for seed in range(10, 14)]
    system_prompt = random_token_ids(8, 21) + A + random_token_ids(48, 22)
    prompts = [system_prompt + document + random_token_ids(12, 3) for document in documents]
    with start_offline_engine(tiny_model, cost_profile=LINEAR_COST, block_size=32) as engine:
        engine.store([A, *documents])
        first, second, third = (generate_outputs(engine, [p], **options)[0] for p in prompts[:3])
        first_usage, *later_usages = (
            out.kv_transfer_params["kvblend"] for out in (first, second, third)
        )
        assert first_usage["matched_tokens"] > 690
        assert [490 < usage["matched_tokens"] <= 500 for usage in later_usages] == [True, True]
        assert later_usages[0]["skipped_tokens"] == {"repeated_prefix": pytest.approx(200, abs=4)}
        reused = [usage["matched_tokens"] - usage["recomputed_tokens"] for usage in later_usages]
        assert second.num_cached_tokens == reused[0]
        assert third.num_cached_tokens == len(system_prompt) + reused[1]
        exact = engine.generate(prompts[3], enabled=False)
        assert_same_output(exact, engine.generate(prompts[3], salt="uncached", enabled=False))


def test_an_exact_prefix_hit_is_preferred_to_an_earlier_turns_blend(tiny_model):
    with start_offline_engine(tiny_model, cost_profile=LINEAR_COST, block_size=32) as engine:
        engine.store([A])
        assert engine.generate(make_prompt(A)).usage["matched_tokens"] > 190
        continuation = make_prompt(A) + random_token_ids(400, 21)
        engine.generate(continuation, enabled=False)
        (output,) = generate_outputs(engine, [continuation])
    assert output.num_cached_tokens == len(continuation) // 32 * 32
    assert output.kv_transfer_params["kvblend"]["reason"] == "prefix_cached"


def test_concurrent_blends_compute_their_shared_prefix_once(tiny_model):
    system_prompt = random_token_ids(256, 21)
    prompts = [system_prompt + document + random_token_ids(12, 3) for document in (A, B, C)]
    with start_offline_engine(tiny_model, block_size=32) as engine:
        engine.store([A, B, C])
        outputs = generate_outputs(
            engine, [*prompts, system_prompt + [500] * 20], recompute_ratio=1
        )
    assert [output.num_cached_tokens for output in outputs] == [0, 256, 256, 256]


def test_blends_follow_priorities(tiny_model):
    arguments = {"scheduling_policy": "priority", "max_num_batched_tokens": 64, "max_num_seqs": 16}
    with start_offline_engine(tiny_model, **arguments) as engine:
        engine.store([A, B])
        for seed, priority in enumerate([10] * 8 + [-10]):
            request = engine.make_request(
                make_prompt(A, B, seed=seed), max_tokens=1, recompute_ratio=1
            )
            engine.llm.llm_engine.add_request(str(seed), *request, priority=priority)
            if seed == 7:
                engine.llm.llm_engine.step()
        assert step_until_finished(engine, "8").index("8") <= 1


def test_a_store_under_load_waits_no_longer_than_a_prompt_and_preempts_nobody(tiny_model):
    def count_overtaking_requests(request, seed):
        llm_engine, num_sent, finished = engine.llm.llm_engine, 0, []
        for step in range(600):
            if step == 20:
                llm_engine.add_request("large", *request)
                num_earlier = num_sent
            while llm_engine.get_num_unfinished_requests() < 12:
                prompt = random_token_ids(200, seed + num_sent)
                small = engine.make_request(prompt, max_tokens=5 + num_sent % 11)
                llm_engine.add_request(f"{seed + num_sent}", *small)
                num_sent += 1
            finished += [output.request_id for output in llm_engine.step() if output.finished]
            assert not any(other.num_preemptions for other in engine.scheduler.requests.values())
            if "large" in finished:
                engine.drain_background_jobs()
                return sum(int(name) - seed >= num_earlier for name in finished if name != "large")
        raise AssertionError("the large request starved")

    with start_offline_engine(tiny_model, num_gpu_blocks_override=57, block_size=32) as engine:
        plain = engine.make_request(random_token_ids(900, 1), max_tokens=1)
        store = engine.make_request(random_token_ids(900, 2), max_tokens=1, store=True)
        assert count_overtaking_requests(store, 1000) <= count_overtaking_requests(plain, 2000)


def test_background_jobs_evict_no_prefix_that_fills_the_cache(tiny_model):
    arguments = {"num_gpu_blocks_override": 33, "block_size": 32}
    with start_offline_engine(tiny_model, {"learn": True}, **arguments) as engine:
        system_prompt = random_token_ids(672, 21)
        outputs = []
        for seed in range(3):
            prompt = system_prompt + random_token_ids(8, seed + 5) + A + B[:100]
            # With a ratio, no span is encoded within the request.
            outputs += generate_outputs(engine, [prompt], **RATIO)
            engine.drain_background_jobs()
        (repeated,) = generate_outputs(engine, [prompt])
    assert [output.num_cached_tokens for output in outputs[1:]] == [672, 672]
    assert repeated.num_cached_tokens == len(prompt) // 32 * 32
