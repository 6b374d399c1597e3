import tracemalloc
from itertools import pairwise

import numpy as np
import pytest

from kvblend.chunk import as_token_ids
from kvblend.matching import learner as learner_module
from kvblend.matching.index import ChunkIndex
from kvblend.matching.learner import MIN_LEARNED_TOKENS, RETRY_AFTER_NUM_REQUESTS
from tests.matching.learner_harness import LearnerHarness

STOP, OTHER_STOP, BLANK_LINE = 1, 2, (3, 3)


@pytest.fixture
def harness():
    return LearnerHarness()


@pytest.mark.parametrize("length", [MIN_LEARNED_TOKENS, 48, 63, 64, 500])
def test_a_span_is_learned_exactly_in_its_second_context(harness, length):
    passage = harness.random_token_ids(length)
    assert [harness.send_in_new_context(passage) for _ in range(4)] == [0, 0, length, length]
    assert harness.proposed == [passage]


def test_a_long_span_is_split():
    harness = LearnerHarness(max_chunk_tokens=100)
    passage = harness.random_token_ids(240)
    assert [harness.send_in_new_context(passage) for _ in range(3)] == [0, 0, 240]
    assert harness.proposed == [passage[:80], passage[80:160], passage[160:]]


def test_a_repeated_prefix_is_not_learned(harness):
    system, retried_prompt, history = (
        harness.random_token_ids(300),
        harness.random_token_ids(300),
        harness.random_token_ids(300),
    )
    for _ in range(10):
        harness.send(system + harness.random_token_ids(100))
        harness.send(retried_prompt)
        history += harness.random_token_ids(100)
        harness.send(history)
    assert harness.proposed == []


def test_unique_and_short_spans_are_not_learned(harness):
    short_span, repeated_span = (
        harness.random_token_ids(MIN_LEARNED_TOKENS - 1),
        harness.random_token_ids(200),
    )
    for prompt in ([], [5], [5] * 16, repeated_span + harness.random_token_ids(30) + repeated_span):
        harness.send(prompt)
    for _ in range(10):
        harness.send_in_new_context(short_span)
        harness.send_in_new_context([7] * 5000)
        harness.send(harness.random_token_ids(5000))
    assert harness.proposed == []


def test_a_passage_that_a_prompt_has_twice_is_proposed_once(harness):
    passage = harness.random_token_ids(100)
    harness.send_in_new_context(passage)
    harness.send_in_new_context(passage + harness.random_token_ids(5) + passage)
    assert harness.proposed == [passage]


@pytest.mark.parametrize("is_stored_first", [True, False])
def test_the_span_after_a_hit_is_learned_separately(harness, is_stored_first):
    a, b = harness.random_token_ids(100), harness.random_token_ids(120)
    if is_stored_first:
        harness.add(a)
    else:
        harness.send_in_new_context(a)
    harness.send_in_new_context(a + b)
    harness.send_in_new_context(a + b)
    assert harness.send_in_new_context(b) == len(b)
    assert harness.proposed == ([b] if is_stored_first else [a, b])


def test_the_span_after_a_repeated_prefix_is_learned_once_its_prefix_changes(harness):
    a, b = harness.random_token_ids(100), harness.random_token_ids(120)
    for prompt in (a, a + b, a + b, b):
        harness.send(prompt)
    assert harness.send(b) == len(b)


def test_passages_that_were_adjacent_by_chance_are_learned_separately(harness):
    a, b = harness.random_token_ids(100), harness.random_token_ids(120)
    for _ in range(3):
        harness.send_in_new_context(a + b)
    for passage in (b, a):
        harness.send_in_new_context(passage)
        assert harness.send_in_new_context(passage) == len(passage)
    for pair in (a + b, b + a, a + b):
        assert harness.send_in_new_context(pair) == len(pair)
    assert harness.proposed == [a + b, b, a]


def test_an_unstored_span_is_proposed_again_only_after_the_retry_interval(harness):
    passage = harness.random_token_ids(200)
    harness.send_in_new_context(passage)
    for request_index in range(RETRY_AFTER_NUM_REQUESTS):
        harness.send_in_new_context(passage[: 200 - request_index % 2], store=False)
    assert harness.proposed == [passage]
    harness.send_in_new_context(passage)
    assert harness.proposed == [passage, passage[:-1]]


def test_an_evicted_span_is_proposed_again_at_once(harness):
    passage = harness.random_token_ids(200)
    for _ in range(3):
        harness.send_in_new_context(passage)
    harness.index = ChunkIndex()
    assert [harness.send_in_new_context(passage) for _ in range(2)] == [0, 200]


def test_a_part_of_a_stored_span_is_proposed_at_once(harness):
    a, b = harness.random_token_ids(100), harness.random_token_ids(120)
    for _ in range(2):
        harness.send_in_new_context(a + b)
    harness.send_in_new_context(b)
    assert harness.proposed == [a + b, b]


@pytest.mark.parametrize("num_cached_tokens", [0, 64, 192])
def test_a_span_reports_whether_the_prefix_cache_served_most_of_it(harness, num_cached_tokens):
    passage = harness.random_token_ids(200)
    harness.send_in_new_context(passage, num_cached_tokens=num_cached_tokens)
    harness.send_in_new_context(passage)
    assert harness.spans == [(20, 220, num_cached_tokens == 192)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("header_length", "shared_length"), [(12, 0), (12, 40), (30, 0)])
def test_items_that_share_boilerplate_are_learned_whole(seed, header_length, shared_length):
    """Like tool definitions, of which some have the same parameter."""
    harness = LearnerHarness(seed)
    header, shared, footer = map(harness.random_token_ids, (header_length, shared_length, 4))
    items = [
        [
            *header,
            *harness.random_token_ids(harness.rng.randint(20, 60)),
            *shared * (index % 2),
            *harness.random_token_ids(harness.rng.randint(4, 30)),
            *footer,
        ]
        for index in range(16)
    ]
    hit_ratios = []
    for _ in range(12):
        prompt = [token_id for item in harness.rng.sample(items, len(items)) for token_id in item]
        harness.send_in_new_context(prompt)
        hits = harness.index.find_hits("m", "t", as_token_ids(prompt))
        hit_ratios.append(sum(map(len, hits)) / len(prompt))
        assert all(first.end <= second.start for first, second in pairwise(harness.spans))
    assert np.mean(hit_ratios[1:]) > 0.85
    assert sum(map(len, harness.proposed)) < 1.7 * len(prompt)


def test_counters_may_wrap(harness):
    harness.learner._stream_offset, harness.learner._num_requests = 2**32 - 100, 2**16 - 3
    passage = harness.random_token_ids(200)
    for _ in range(6):
        harness.send_in_new_context(passage, store=False)
    assert harness.proposed == [passage]


def test_tenants_are_isolated(harness):
    passage = harness.random_token_ids(200)
    for tenant in "abc":
        harness.send_in_new_context(passage, tenant=tenant)
    assert harness.proposed == []


@pytest.mark.parametrize("seed", range(2))
def test_stored_tokens_and_hit_ratio_converge_on_shuffled_passages(seed):
    harness = LearnerHarness(seed)
    rng, system, titles = (
        harness.rng,
        harness.random_token_ids(20),
        [harness.random_token_ids(3) for _ in range(12)],
    )
    stops = [STOP, STOP, STOP, OTHER_STOP]
    passages = [
        [
            *rng.choice(titles),
            *harness.random_token_ids(rng.randint(70, 200)),
            rng.choice(stops),
            *BLANK_LINE,
        ]
        for _ in range(60)
    ]
    hit_ratios, num_stored_tokens = [], []
    for _ in range(1000):
        prompt = system + [token_id for passage in rng.sample(passages, 8) for token_id in passage]
        prompt += harness.random_token_ids(15)
        hit_ratios.append(harness.send(prompt) / len(prompt))
        num_stored_tokens.append(sum(map(len, harness.proposed)))
    assert np.mean(hit_ratios[50:100]) > 0.85
    assert np.mean(hit_ratios[900:]) > np.mean(hit_ratios[100:200]) - 0.01
    assert num_stored_tokens[-1] < 1.05 * num_stored_tokens[199]
    assert num_stored_tokens[-1] < 1.3 * sum(map(len, passages))


def test_a_span_is_learned_despite_table_collisions(monkeypatch):
    monkeypatch.setattr(learner_module, "_TABLE_BITS", 14)
    harness = LearnerHarness()
    passage = harness.random_token_ids(500)
    harness.send_in_new_context(passage)
    harness.send(harness.random_token_ids(5000))  # overwrites a quarter of the passage's windows
    harness.send_in_new_context(passage)
    assert len(harness.proposed) == 1
    assert harness.send_in_new_context(passage) > 490


def test_memory_does_not_grow_and_holds_no_text(harness):
    prompt = harness.random_token_ids(1000)
    harness.send(prompt)
    tracemalloc.start()
    for _ in range(50):
        harness.send(harness.random_token_ids(2000))
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert allocated_bytes < 50_000
    assert as_token_ids(prompt[100:102]).tobytes() not in harness.learner._table.tobytes()


def add_passages(harness, num_passages, length):
    passages = [harness.random_token_ids(length) for _ in range(num_passages)]
    for passage in passages:
        harness.add(passage)
    return passages


def send_shuffled(harness, passages):
    shuffled = harness.rng.sample(passages, len(passages))
    return harness.send(
        [token for passage in shuffled for token in passage + harness.random_token_ids(2)]
    )


def test_a_recorded_full_hit_is_not_written_to_the_table_again(harness):
    (passage,) = add_passages(harness, 1, 500)
    harness.send_in_new_context(passage)
    old_table = harness.learner._table.copy()
    harness.send(passage)
    assert harness.learner._table.tobytes() == old_table.tobytes()


def test_evicted_passages_of_long_prompts_are_proposed_again_at_once(harness):
    passages = add_passages(harness, 12, 400)
    for _ in range(8):
        send_shuffled(harness, passages)
    assert harness.proposed == []
    harness.index = ChunkIndex()
    send_shuffled(harness, passages)
    assert sorted(harness.proposed) == sorted(passages)


def test_a_full_hit_is_written_again_after_many_other_windows(monkeypatch):
    monkeypatch.setattr(learner_module, "_TABLE_BITS", 14)
    harness = LearnerHarness()
    (passage,) = add_passages(harness, 1, 200)
    harness.send_in_new_context(passage)
    harness.send(harness.random_token_ids(100_000))
    harness.send_in_new_context(passage)
    harness.index = ChunkIndex()
    harness.send_in_new_context(passage)
    assert harness.send_in_new_context(passage) > 190


def test_a_span_is_proposed_again_at_once_after_each_eviction(harness):
    passage = harness.random_token_ids(200)
    harness.send_in_new_context(passage)
    for _ in range(3):
        assert [harness.send_in_new_context(passage) for _ in range(3)] == [0, 200, 200]
        harness.index = ChunkIndex()


def test_text_between_skipped_hits_is_learned_exactly(harness):
    first, last = add_passages(harness, 2, 100)
    harness.send_in_new_context(first + last)
    middle = harness.random_token_ids(MIN_LEARNED_TOKENS)
    for _ in range(2):
        harness.send_in_new_context(first + middle + last)
    assert harness.proposed == [middle]


def test_the_middle_of_a_skipped_hit_is_learned_when_it_occurs_alone(harness):
    (passage,) = add_passages(harness, 1, 300)
    for _ in range(3):
        harness.send_in_new_context(passage)
    harness.send_in_new_context(passage[100:200])
    assert harness.proposed == [passage[100:200]]


def replace_every(token_ids, interval):
    """As escaping does to each newline. The first token stays."""
    return [
        STOP if index % interval == interval - 1 else each for index, each in enumerate(token_ids)
    ]


def test_a_rewritten_document_is_learned_as_one_chunk(harness):
    document = harness.random_token_ids(6 * 64)
    harness.add_with_excerpts(document)
    rewritten = replace_every(document, 64)
    counts = [harness.send_in_new_context(rewritten) for _ in range(4)]
    assert counts == [6 * 48, 6 * 48, 6 * 64, 6 * 64]
    assert harness.proposed == [rewritten]


def test_a_span_of_fragments_is_not_proposed_again_while_it_is_queued(harness):
    document = harness.random_token_ids(4 * 64)
    harness.add_with_excerpts(document)
    for _ in range(5):
        harness.send_in_new_context(document[30:], store=False)
    assert harness.proposed == [document[30:]]


@pytest.mark.parametrize(("num_excerpts", "num_unmatched_tokens"), [(3, 24), (4, 46)])
def test_excerpt_chunks_that_match_nearly_all_of_a_span_are_not_stored_again(
    harness, num_excerpts, num_unmatched_tokens
):
    document = harness.random_token_ids((1 + num_excerpts) * 64)
    harness.add_with_excerpts(document)
    for _ in range(3):
        harness.send_in_new_context(document[64 - num_unmatched_tokens :])
    assert harness.proposed == []


def test_short_documents_are_not_fragments(harness):
    first, second = add_passages(harness, 2, 60)
    pair = first + harness.random_token_ids(30) + second
    assert [harness.send_in_new_context(pair) for _ in range(3)] == [120] * 3
    assert harness.proposed == []
