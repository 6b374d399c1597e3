"""Later turns of a conversation, which recompute stale tokens in an earlier turn's blocks."""

import numpy as np
import pytest

from tests.connectors.vllm.helpers import A, B, C, make_prompt
from tests.utils.engines import LINEAR_COST, assert_same_output, start_offline_engine
from tests.utils.models import random_token_ids
from tests.utils.wait import wait_until

pytestmark = pytest.mark.vllm

FIRST_TURN = make_prompt(A, B) + random_token_ids(100, 69)  # no hit is in its last, partial block
LONG_DOCUMENT = random_token_ids(300, 68)
DEFAULT_TURN = make_prompt(A, LONG_DOCUMENT)  # likewise, and the default preset blends it
# Longer than a block of either build, so that each turn has a block hash of its own.
QUESTIONS = [random_token_ids(130, seed) for seed in range(70, 74)]


@pytest.fixture(scope="module")
def shared_engine(tiny_model):
    arguments = {"max_num_batched_tokens": 128, "max_num_seqs": 8}
    with start_offline_engine(tiny_model, {"audit_share": 0}, LINEAR_COST, **arguments) as engine:
        engine.store([A, B, C, LONG_DOCUMENT])
        yield engine


@pytest.fixture
def engine(shared_engine):
    def is_blending():
        """An earlier test's conversation may have cost more tokens than it saved."""
        usage = shared_engine.generate(make_prompt(C, B, A), quality="fast", max_tokens=1).usage
        assert shared_engine.llm.reset_prefix_cache()
        return usage["matched_tokens"]

    wait_until(is_blending)
    yield shared_engine
    assert shared_engine.num_used_blocks == 0


def measure_error(engine, prompt, reply):
    exact = engine.generate(prompt, salt="exact", enabled=False, max_tokens=1)
    return abs(reply.logprobs[0] - exact.logprobs[0])


def test_each_turn_adds_only_the_tokens_that_earlier_turns_did_not_recompute(engine):
    prompt, usages = FIRST_TURN, []
    for seed in range(80, 86):
        usages.append(engine.generate(prompt, recompute_ratio=0.5, max_tokens=1).usage)
        prompt = prompt + random_token_ids(20, seed)
    first_count, *later_counts = (usage["recomputed_tokens"] for usage in usages)
    assert {usage["matched_tokens"] for usage in usages} == {usages[0]["matched_tokens"]}
    assert 0 < later_counts[0] < sum(later_counts) < first_count


def test_a_long_default_conversation_recomputes_each_matched_token_once(engine):
    prompt, replies = DEFAULT_TURN, []
    for seed in range(80, 86):
        replies.append(engine.generate(prompt, max_tokens=1))
        last_prompt, prompt = prompt, prompt + random_token_ids(20, seed)
    counts = [reply.usage["recomputed_tokens"] for reply in replies]
    assert sum(counts) == replies[0].usage["matched_tokens"] > 0
    assert counts[-1] == 0
    assert measure_error(engine, last_prompt, replies[-1]) < measure_error(
        engine, DEFAULT_TURN, replies[0]
    )


def test_short_turns_keep_the_blend_if_its_partial_block_has_a_hit(engine):
    prompt = make_prompt(A, B)
    replies = [
        engine.generate(prompt + QUESTIONS[0][:length], recompute_ratio=0.5, max_tokens=1)
        for length in (0, 2, 4, 6)
    ]
    assert len({reply.usage["matched_tokens"] for reply in replies}) == 1


def test_a_retry_that_blends_its_partial_block_keeps_the_earlier_tokens_stale(engine):
    prompt = make_prompt(A, B)[:410]
    first, retry = (engine.generate(prompt, recompute_ratio=0.5).usage for _ in range(2))
    assert 0 < retry["recomputed_tokens"] < first["recomputed_tokens"] / 2
    follow_up = engine.generate(prompt + QUESTIONS[0], recompute_ratio=0.5).usage
    # With only its partial block stale, it would recompute as many tokens as the retry.
    assert follow_up["recomputed_tokens"] > retry["recomputed_tokens"] + 4


def test_a_retry_recomputes_nothing_and_an_exact_request_stays_exact(engine):
    engine.generate(FIRST_TURN, recompute_ratio=0.2)
    second_turn = FIRST_TURN + QUESTIONS[0]
    follow_up, retry = (engine.generate(second_turn, recompute_ratio=0.2) for _ in range(2))
    assert follow_up.usage["recomputed_tokens"] > retry.usage["recomputed_tokens"] == 0
    assert_same_output(retry, follow_up)
    exact = engine.generate(second_turn, enabled=False)
    assert exact.logprobs != pytest.approx(follow_up.logprobs, abs=0.01)
    assert_same_output(exact, engine.generate(second_turn, salt="unseen", enabled=False))


def test_the_recomputed_kv_reaches_the_cached_blocks(engine):
    """A retry of the first turn reads the blocks that the second turn has improved."""
    first = engine.generate(FIRST_TURN, recompute_ratio=0.5)
    assert_same_output(engine.generate(FIRST_TURN, recompute_ratio=0.5), first)
    engine.generate(FIRST_TURN + QUESTIONS[0], recompute_ratio=0.5)
    retry = engine.generate(FIRST_TURN, recompute_ratio=0.5)
    assert retry.usage["recomputed_tokens"] == 0
    assert retry.logprobs != pytest.approx(first.logprobs, abs=1e-3)


def test_a_default_follow_up_selects_among_old_and_new_documents(engine):
    first = engine.generate(DEFAULT_TURN).usage
    second = engine.generate(DEFAULT_TURN + B + C + QUESTIONS[0][:20]).usage
    assert second["matched_tokens"] > first["matched_tokens"] + 0.9 * len(B + C)
    third = engine.generate(DEFAULT_TURN + B + C + QUESTIONS[0][:20] + QUESTIONS[1][:3]).usage
    assert third["matched_tokens"] > first["matched_tokens"]
    assert third["recomputed_tokens"] > 0


def test_a_default_follow_up_recomputes_a_small_remainder_at_once(engine):
    first, second, third = (
        engine.generate(DEFAULT_TURN + QUESTIONS[0][:length]).usage for length in (0, 60, 120)
    )
    assert first["recomputed_tokens"] + second["recomputed_tokens"] == first["matched_tokens"] > 0
    assert third["recomputed_tokens"] == 0


def test_concurrent_branches_write_shared_blocks_one_at_a_time(engine):
    prompts = [FIRST_TURN + question for question in (QUESTIONS[0], QUESTIONS[1], QUESTIONS[1])]
    engine.generate(FIRST_TURN, recompute_ratio=0.5)
    expected = [engine.generate(prompt, recompute_ratio=0.5, max_tokens=1) for prompt in prompts]
    assert engine.llm.reset_prefix_cache()
    engine.generate(FIRST_TURN, recompute_ratio=0.5)
    requests = [engine.make_request(each, recompute_ratio=0.5, max_tokens=1) for each in prompts]
    replies = engine.generate_batch(requests)
    assert [reply.usage for reply in replies] == [reply.usage for reply in expected]
    assert_same_output(replies[-1], expected[-1])


def test_an_aborted_follow_up_leaves_the_conversation_usable(engine):
    engine.generate(FIRST_TURN, recompute_ratio=0.5)
    second_turn, llm_engine = FIRST_TURN + QUESTIONS[0], engine.llm.llm_engine
    llm_engine.add_request("aborted", *engine.make_request(second_turn, recompute_ratio=0.5))
    while not engine.num_used_blocks:
        llm_engine.step()
    llm_engine.abort_request(list(llm_engine.output_processor.request_states), internal=True)
    engine.drain_background_jobs()
    reply = engine.generate(second_turn, recompute_ratio=0.5)
    assert reply.usage["recomputed_tokens"] > 0
    assert np.isfinite(reply.logprobs).all()


def test_recomputed_tokens_of_earlier_turns_are_not_billed_as_cached(engine):
    engine.generate(FIRST_TURN, recompute_ratio=0.5, max_tokens=1)
    request = engine.make_request(FIRST_TURN + QUESTIONS[0], recompute_ratio=0.5)
    (output,) = engine.llm.generate(*request, use_tqdm=False)
    num_recomputed_tokens = output.kv_transfer_params["kvblend"]["recomputed_tokens"]
    assert 0 < output.num_cached_tokens <= len(FIRST_TURN) - num_recomputed_tokens
