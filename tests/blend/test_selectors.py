"""Each selector's scores and selected tokens, against references on plain Transformers."""

from dataclasses import FrozenInstanceError
from typing import get_args

import numpy as np
import pytest
import torch

from kvblend.blend.selectors import SELECTORS
from kvblend.blend.selectors.base import run_selector
from kvblend.config import SelectorName
from kvblend.matching.namespace import get_preamble_token_ids
from kvblend_transformers import KVBlend
from tests.blend import reference
from tests.utils.models import load_smol_tokenizer, make_tiny_model, random_token_ids

NUM_LAYERS = 6
RECOMPUTE_RATIO = 0.15
DOCUMENTS = [random_token_ids(num_tokens, seed) for seed, num_tokens in enumerate((90, 120, 70))]
PROMPTS = {
    "gap and quote": [
        *random_token_ids(8, 10),
        *DOCUMENTS[1],
        *DOCUMENTS[0],
        *random_token_ids(15, 11),
        *DOCUMENTS[2],
        *random_token_ids(9, 12),
        *DOCUMENTS[0][30:35],
    ],
    "long tail": [
        *random_token_ids(20, 13),
        *DOCUMENTS[2],
        *DOCUMENTS[1],
        *random_token_ids(150, 14),
    ],
}


def compute_value_deviations(kv, other_kv, layer, mask):
    return (kv[layer, 1] - other_kv[layer, 1]).square().sum((0, 2)).numpy() * mask


def compute_cacheblend_scores(blend, k):
    return compute_value_deviations(blend.full_prefill_kv, blend.kv, 1, blend.matched_mask)


def compute_gradual_scores(blend, k):
    """Layer 1 scores all matched tokens, layer 2 the top 2 k, and layer 3 the top 1.4 k."""
    stored_kv, matched_mask = blend.kv.clone(), blend.matched_mask
    scores = np.zeros(len(matched_mask))
    for layer, num_candidates in ((1, matched_mask.sum()), (2, 2 * k), (3, round(1.4 * k))):
        candidate_mask = (
            reference.select_top_k(scores, matched_mask, num_candidates, len(scores)) & matched_mask
        )
        blend.recompute(candidate_mask | ~matched_mask, num_layers=layer + 1)
        scores = compute_value_deviations(blend.kv, stored_kv, layer, candidate_mask)
    return scores


def compute_heads_scores(blend, k):
    scores = np.zeros(len(blend.token_ids))
    for span in blend.spans:
        for position in range(span.start, span.end):
            scores[position] = 1 / (1 + position - span.start)
    return scores


def compute_question_scores(blend, k):
    token_ids = blend.token_ids[: blend.question_start] + blend.question_token_ids
    weights = blend.recompute(~blend.matched_mask, token_ids=token_ids)
    question_weights = weights[NUM_LAYERS // 2 :, :, -len(blend.question_token_ids) :]
    attention = question_weights.sum((0, 1, 2)).numpy()
    spans = [(span.start, span.end, 0, span.document) for span in blend.spans]
    staleness = np.where(blend.matched_mask, reference.estimate_staleness(token_ids, spans), 0.25)
    attention /= 1 + 300 / (20 + abs(blend.question_start - np.arange(len(attention))))
    shares = (attention / attention[blend.matched_mask].sum() + 1 / blend.matched_mask.sum()) / 2
    return reference.add_quote_scores(
        shares * staleness,
        reference.score_quotes(blend.token_ids, blend.question_token_ids, blend.matched_mask),
        blend.matched_mask,
        k,
    )


# Every selector needs an entry: (a `ReferenceBlend`, the budget) -> the expected scores.
REFERENCES = {
    "question": compute_question_scores,
    "cacheblend": compute_cacheblend_scores,
    "cacheblend-gradual": compute_gradual_scores,
    "heads": compute_heads_scores,
}


@pytest.fixture(scope="module")
def model():
    model = make_tiny_model("llama", {}, NUM_LAYERS)
    model.set_attn_implementation("eager")  # the only one that returns attention weights
    return model


@pytest.fixture(scope="module")
def prefill(model):
    with KVBlend(model, load_smol_tokenizer(), codec="lossless", attention="sdpa") as blend:
        for document in DOCUMENTS:
            blend.store(document)
        yield lambda prompt_token_ids, selector: blend.prefill(
            prompt_token_ids, selector=selector, recompute_ratio=RECOMPUTE_RATIO, explain=True
        )


def make_reference_blend(model, prompt_token_ids, usage):
    """Returns the blend and its budget."""
    preamble_token_ids = get_preamble_token_ids("passage", load_smol_tokenizer()).tolist()
    spans = usage.explanation.spans
    blend = reference.ReferenceBlend(model, preamble_token_ids, prompt_token_ids, spans)
    return blend, round(RECOMPUTE_RATIO * blend.matched_mask.sum())


def test_every_selector_has_a_name_and_a_reference():
    assert set(SELECTORS) == set(REFERENCES) == set(get_args(SelectorName)) - {"none"}


@pytest.mark.parametrize("prompt_name", PROMPTS)
@pytest.mark.parametrize("selector", SELECTORS)
def test_scores_and_selected_tokens_equal_the_reference(model, prefill, selector, prompt_name):
    usage = prefill(PROMPTS[prompt_name], selector).usage
    blend, k = make_reference_blend(model, PROMPTS[prompt_name], usage)
    expected_scores = REFERENCES[selector](blend, k)
    np.testing.assert_allclose(usage.explanation.scores, expected_scores, rtol=1e-3, atol=1e-7)
    expected_mask = reference.select_top_k(
        expected_scores, blend.matched_mask, k, blend.question_start
    )
    assert usage.explanation.repaired == np.flatnonzero(expected_mask & blend.matched_mask).tolist()
    assert usage.recomputed_tokens == k


def test_heads_selects_the_first_tokens_of_each_chunk(prefill):
    explanation = prefill(PROMPTS["gap and quote"], "heads").usage.explanation
    assert len(explanation.spans) == len(DOCUMENTS)
    min_num_tokens = len(explanation.repaired) // len(DOCUMENTS)
    for span in explanation.spans:
        offsets = [
            position - span.start
            for position in explanation.repaired
            if span.start <= position < span.end
        ]
        assert offsets in (list(range(min_num_tokens)), list(range(min_num_tokens + 1)))


@pytest.mark.parametrize("prompt_name", PROMPTS)
def test_the_kv_after_question_equals_the_reference(model, prefill, prompt_name):
    """Covers `computed_mask`: the question and the selected gap tokens are computed again."""
    result = prefill(PROMPTS[prompt_name], "question")
    blend, k = make_reference_blend(model, PROMPTS[prompt_name], result.usage)
    mask = reference.select_top_k(
        compute_question_scores(blend, k), blend.matched_mask, k, blend.question_start
    )
    mask[blend.question_start :] = True
    blend.recompute(mask)
    expected_kv = blend.kv[:, :, :, : len(PROMPTS[prompt_name]) - 1]
    torch.testing.assert_close(reference.stack_kv(result.cache), expected_kv, rtol=0, atol=2e-3)


def serialize_input(inputs):
    state, plan = inputs.state, inputs.state.plan
    arrays = (state.matched_mask, state.uncomputed_mask, plan.token_ids, plan.question_token_ids)
    return (
        [array.tolist() for array in (*arrays, state.pages.groups[0].block_table)],
        (list(state.hits), state.num_computed_tokens, inputs.num_recompute_tokens),
    )


@pytest.mark.parametrize("selector", SELECTORS)
def test_a_selector_does_not_change_its_input(prefill, selector, monkeypatch):
    score_tokens, calls = SELECTORS[selector], []

    def record_input(inputs):
        expected = serialize_input(inputs)
        output = yield from run_selector(score_tokens, inputs)
        calls.append((inputs, serialize_input(inputs), expected))
        return output

    monkeypatch.setitem(SELECTORS, selector, record_input)
    prefill(PROMPTS["gap and quote"], selector)
    ((inputs, actual, expected),) = calls
    assert actual == expected
    for mask in (inputs.state.matched_mask, inputs.state.uncomputed_mask):
        with pytest.raises(ValueError, match="read-only"):
            mask[0] = True
    for owner, name in ((inputs, "num_recompute_tokens"), (inputs.state, "uncomputed_mask")):
        with pytest.raises(FrozenInstanceError):
            setattr(owner, name, None)
