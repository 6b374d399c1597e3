import random

import numpy as np

from kvblend.chunk import ChunkInfo
from kvblend.matching.index import Hit
from kvblend.planning.plan import MAX_QUESTION_TOKENS, MIN_TAIL_TOKENS, NUM_SINK_TOKENS, make_plan


def make_hit(prompt, start, end):
    return Hit(ChunkInfo("m", "t", "d", prompt[start:end].tobytes()), start, end)


def test_a_plan_keeps_all_that_may_be_reused_and_no_more():
    for seed in range(500):
        rng = random.Random(seed)
        prompt = np.arange(rng.choice([1, 5, 12, 13, 60, 600]), dtype=np.int32)
        edges = sorted(rng.choices(range(len(prompt) + 1), k=2 * rng.randint(0, 4)))
        hits = [make_hit(prompt, *edges[index : index + 2]) for index in range(0, len(edges), 2)]
        start = rng.choice([0, rng.randrange(len(prompt))])
        plan = make_plan(prompt, hits, start)

        matched = {position for hit in hits for position in range(hit.start, hit.end)}
        allowed = range(max(start, NUM_SINK_TOKENS), len(prompt) - MIN_TAIL_TOKENS)
        planned = [position for hit in plan.hits for position in range(hit.start, hit.end)]
        assert planned == sorted(matched.intersection(allowed))
        assert plan.num_matched_tokens == len(planned)
        assert np.array_equal(plan.token_ids, prompt[: plan.end])
        for hit in plan.hits:
            stored = hit.info.token_ids[hit.offset : hit.offset + len(hit)]
            assert np.array_equal(stored, prompt[hit.start : hit.end])
        if planned:
            assert MIN_TAIL_TOKENS <= len(plan.question_token_ids) <= MAX_QUESTION_TOKENS
            assert plan.end == plan.hits[-1].end + len(plan.question_token_ids)


def test_a_prompt_that_is_only_stored_text_keeps_a_sink_and_a_tail():
    prompt = np.arange(100, dtype=np.int32)
    plan = make_plan(prompt, [make_hit(prompt, 0, 100)])
    assert [(hit.start, hit.end) for hit in plan.hits] == [(NUM_SINK_TOKENS, 100 - MIN_TAIL_TOKENS)]


def test_both_ends_of_a_long_tail_form_the_question():
    prompt = np.arange(1000, dtype=np.int32)
    question = make_plan(prompt, [make_hit(prompt, 10, 100)]).question_token_ids
    assert (len(question), question[0], question[-1]) == (MAX_QUESTION_TOKENS, 100, 999)


def test_a_plan_without_the_last_token_keeps_it_in_the_question():
    prompt = np.arange(120, dtype=np.int32)
    plan = make_plan(prompt, [make_hit(prompt, 10, 100)], excludes_last_token=True)
    assert (plan.end, plan.question_token_ids.tolist()) == (119, list(range(101, 120)))
    assert make_plan(prompt, [], excludes_last_token=True).end == 119


def test_with_segments_a_hit_is_only_the_whole_segments_after_the_start():
    prompt = np.arange(1000, dtype=np.int32)
    hits = [make_hit(prompt, 10, 510), make_hit(prompt, 520, 550), make_hit(prompt, 600, 700)]
    plan = make_plan(prompt, hits, 64, has_segments=True)
    assert [(hit.start, hit.end) for hit in plan.hits] == [(266, 506), (608, 696)]
    assert plan.num_repeated_tokens == plan.end - 64 - 240 - 88
