"""Staleness, quote scores, the recompute budget and top-k selection, against references."""

import numpy as np
import pytest

from kvblend.blend.selectors.quotes import add_quote_scores, score_quotes
from kvblend.blend.state import BlendState
from kvblend.chunk import as_token_ids
from kvblend.config import Options
from kvblend.matching.index import Hit
from kvblend.planning.budget import PRESETS, get_num_recompute_tokens
from kvblend.planning.plan import make_plan
from kvblend.planning.staleness import estimate_staleness
from tests.blend import reference
from tests.utils.samples import make_chunk_info

SEEDS = range(30)
INFOS = [
    make_chunk_info(0, 1000),
    make_chunk_info(1, 1000),
    make_chunk_info(2, 150, document="excerpted"),
]


def generate_state(rng):
    boundaries = 4 + rng.integers(1, 150, size=2 * rng.integers(1, 5)).cumsum()
    hits = [Hit(INFOS[pair[0] % 3], *pair) for pair in boundaries.reshape(-1, 2).tolist()]
    size = boundaries[-1] + rng.integers(8, 200)
    plan = make_plan(as_token_ids(rng.integers(rng.choice([1, 3, 10, 40]), size=size)), hits)
    return BlendState(None, None, plan, plan.hits, 0)


def generate_scores(rng, size):
    """Rounding to one decimal makes most scores tie."""
    return (rng.random(size, np.float32) ** int(rng.choice([1, 20]))).round(rng.choice([1, 6]))


@pytest.mark.parametrize("seed", SEEDS)
def test_quote_scores_equal_the_reference(seed):
    state = generate_state(np.random.default_rng(seed))
    token_ids, question_token_ids = state.plan.token_ids, state.plan.question_token_ids
    expected = reference.score_quotes(
        token_ids.tolist(), question_token_ids.tolist(), state.matched_mask
    )
    np.testing.assert_allclose(score_quotes(state), expected, rtol=1e-5)


@pytest.mark.parametrize("seed", SEEDS)
def test_combined_scores_equal_the_reference(seed):
    rng = np.random.default_rng(seed)
    state = generate_state(rng)
    attention_scores, quote_scores = (
        scale * generate_scores(rng, state.plan.end) for scale in (1, 4)
    )
    num_tokens = rng.integers(state.matched_mask.sum()) + 1
    expected = reference.add_quote_scores(
        attention_scores, quote_scores, state.matched_mask, num_tokens
    )
    np.testing.assert_array_equal(
        add_quote_scores(state, attention_scores, quote_scores, num_tokens), expected
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_the_recompute_budget_equals_the_reference(seed):
    rng = np.random.default_rng(seed)
    scores = generate_scores(rng, rng.choice([1, 7, 3000]))
    scores /= 5 * scores.sum() or 1
    for quality, preset in PRESETS.items():
        remaining = sorted(scores.tolist())
        residual = sum(remaining)
        while residual > preset.max_residual * min(1, 1600 / len(scores)):
            residual -= remaining.pop()
        minimum = preset.get_num_tokens(preset.min_ratio, len(scores))
        expected = min(len(scores), round(max(len(scores) - len(remaining), minimum)))
        assert get_num_recompute_tokens(scores, Options(quality=quality), 1) == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_staleness_equals_the_reference(seed):
    plan = generate_state(np.random.default_rng(seed)).plan
    hits = [hit.clip(hit.start + seed % 3, hit.end) for hit in plan.hits if len(hit) > 2]
    spans = [(hit.start, hit.end, hit.offset, hit.info.document) for hit in hits]
    expected = reference.estimate_staleness(plan.token_ids.tolist(), spans, {"excerpted"})
    np.testing.assert_allclose(estimate_staleness(plan.token_ids, hits), expected, rtol=1e-5)


def test_an_instance_of_a_template_is_staler_than_a_revision_and_that_than_new_text():
    original = np.arange(100, 400)
    revision = np.where(original == 300, 7, original)
    instance = np.where(original % 12 < 8, original, original + 1000)
    token_ids = as_token_ids(np.concatenate([original, revision, instance, original + 2000]))
    hits = [Hit(make_chunk_info(start, 1000), start, start + 300) for start in range(0, 1200, 300)]
    means = estimate_staleness(token_ids, hits).reshape(4, 300).mean(1)
    assert means[2] > 3 * means[1] > 9 * means[3]
    assert means[0] == pytest.approx(means[3], rel=0.05)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_selected_tokens_equal_those_of_a_stable_sort(seed):
    rng = np.random.default_rng(seed)
    state = generate_state(rng)
    scores = generate_scores(rng, state.plan.end)
    scores[rng.random(len(scores)) < rng.choice([0, 0.5])] = np.nan
    num_matched_tokens = int(state.matched_mask.sum())
    for k in (0, 1, num_matched_tokens // 3, num_matched_tokens, num_matched_tokens + 1):
        expected = reference.select_top_k(scores, state.matched_mask, k, state.plan.question_start)
        np.testing.assert_array_equal(state.select_top_k(scores, k), expected)


def test_a_later_turn_selects_only_what_earlier_turns_left_stale_of_its_top_tokens():
    inherited = np.array([0] * 4 + [-0.2] * 10 + [0.2] * 20 + [0] * 30, np.float32)
    plan = make_plan(as_token_ids(range(80)), (), 64, inherited_staleness=inherited)
    state = BlendState(None, None, plan, (), 64)
    scores = np.linspace(1, 0.5, 80, dtype=np.float32)
    scores[34:] = np.linspace(3, 2, 46)
    assert state.count_stale_in_top_k(scores, 10) == 0
    assert state.count_stale_in_top_k(scores, 16) == 6
    selected_positions = np.flatnonzero(state.select_top_k(scores, 6)).tolist()
    assert selected_positions == [*range(14, 20), *range(34, 37)]
