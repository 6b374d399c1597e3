"""The measurement and use of the context offset, against references on plain Transformers."""

import re

import numpy as np
import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from kvblend.blend.offset_passages import INSTRUCTION, PASSAGES
from kvblend.errors import UnsupportedError
from kvblend.matching.index import Hit
from kvblend.matching.namespace import get_preamble_token_ids
from kvblend_attention.sdpa import SdpaAdapter
from kvblend_transformers import KVBlend
from kvblend_transformers.engine import TransformersEngine
from tests.blend import reference
from tests.utils.models import load_smol_tokenizer, make_tiny_model, random_token_ids

DOCUMENTS = [random_token_ids(num_tokens, seed) for seed, num_tokens in enumerate((200, 230, 240))]
PROMPT = [
    *random_token_ids(8, 10),
    *DOCUMENTS[0],
    *DOCUMENTS[1],
    *random_token_ids(15, 11),
    *DOCUMENTS[2],
    *random_token_ids(9, 12),
]


def create_blend(model, **settings):
    return KVBlend(model, load_smol_tokenizer(), codec="lossless", attention="sdpa", **settings)


@pytest.fixture(scope="module")
def model():
    model = make_tiny_model("llama", {}, 3)
    model.set_attn_implementation("eager")  # `ReferenceBlend` reads the attention weights
    return model


@pytest.fixture(scope="module")
def blend(model):
    with create_blend(model) as blend:
        for document in DOCUMENTS:
            blend.store(document)
            blend.store(document, preamble="bos")
        yield blend


def encode_text(text):
    """Each blank line is tokenized alone, as it is between stored documents."""
    tokenizer, parts = load_smol_tokenizer(), re.split(r"(\n\n)", text)
    return [token for part in parts for token in tokenizer.encode(part, add_special_tokens=False)]


def rotate_keys(model, kv, positions):
    """kv: [num_layers, 2, num_kv_heads, num_tokens or 1, head_size]."""
    cos, sin = model.model.rotary_emb(kv, torch.as_tensor(positions)[None])
    keys, _ = apply_rotary_pos_emb(kv[:, 0], kv[:, 0], cos, sin)
    return torch.stack([keys, kv[:, 1].expand_as(keys)], 1)


@pytest.fixture(scope="module")
def expected_offset(model):
    """[num_layers, 2, num_kv_heads, 1, head_size]."""
    tokenizer = load_smol_tokenizer()
    preamble = get_preamble_token_ids("passage", tokenizer).tolist()
    text = tokenizer.bos_token + INSTRUCTION + "\n\n".join(PASSAGES)
    context_kv, differences = reference.compute_kv(model, encode_text(text)), []
    for passage in PASSAGES[1:]:
        chunk = encode_text(passage)[2:]
        end = len(encode_text(text[: text.index(passage) + len(passage)]))
        start = end - len(chunk)
        kv = reference.compute_kv(model, preamble + chunk, start - len(preamble))
        difference = context_kv[:, :, :, start:end] - kv[:, :, :, len(preamble) :]
        differences.append(rotate_keys(model, difference, -np.arange(start, end))[:, :, :, 16:])
    return torch.cat(differences, 3).mean(3, keepdim=True)


def test_the_measured_offset_equals_the_reference(blend, expected_offset):
    (offset,) = blend.runtime.blender.context_offset.offsets.values()
    assert expected_offset[1:].abs().mean() > 0.02
    torch.testing.assert_close(offset, expected_offset[:, :, :, 0], rtol=0, atol=1e-4)


@pytest.mark.parametrize("quality", ["fast", "balanced"])
def test_a_preset_adds_the_offset_to_the_kv_that_it_does_not_recompute(
    model, blend, expected_offset, quality
):
    """The second case also fails if the first has changed a stored chunk."""
    result = blend.prefill(PROMPT, quality=quality, explain=True)
    explanation = result.usage.explanation
    preamble = get_preamble_token_ids("passage", load_smol_tokenizer()).tolist()
    expected = reference.ReferenceBlend(model, preamble, PROMPT, explanation.spans)
    expected.recompute(~expected.matched_mask)
    assert [span.start for span in explanation.spans] == [9, 209, 454]
    for span, weight in zip(explanation.spans, (9 / 400, 209 / 400, 1), strict=True):
        offsets = rotate_keys(model, expected_offset, np.arange(span.start, span.end))
        expected.kv[:, :, :, span.start : span.end] += 0.7 * weight * offsets
    num_recomputed_tokens = result.usage.recomputed_tokens
    assert 0 < num_recomputed_tokens < result.usage.matched_tokens - 200
    scores = np.array(explanation.scores)
    mask = reference.select_top_k(
        scores, expected.matched_mask, num_recomputed_tokens, expected.question_start
    )
    mask[expected.question_start :] = True
    expected.recompute(mask)
    actual_kv = reference.stack_kv(result.cache)
    torch.testing.assert_close(actual_kv, expected.kv[:, :, :, :-1], rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    "options", [{"recompute_ratio": 0.15}, {"selector": "heads"}, {"preamble": "bos"}]
)
def test_other_options_do_not_use_the_offset(blend, options, monkeypatch):
    result = blend.prefill(PROMPT, **options)
    assert 0 < result.usage.recomputed_tokens < result.usage.matched_tokens
    monkeypatch.setattr(blend.runtime.blender, "context_offset", None)
    expected_kv = reference.stack_kv(blend.prefill(PROMPT, **options).cache)
    assert torch.equal(reference.stack_kv(result.cache), expected_kv)


@torch.inference_mode()
def test_a_weight_depends_on_the_chunks_start_and_is_zero_for_computed_tokens(
    blend, expected_offset
):
    cache = blend.runtime.runner.engine.allocate_cache(600)
    kv = cache.groups[0].buffer.zero_()
    hits = [
        Hit(None, 10, 30),
        Hit(None, 40, 80),
        Hit(None, 90, 100, offset=200),
        Hit(None, 500, 550, offset=300),
    ]
    blend.runtime.blender.context_offset.add_to_hits(cache, hits, 60)
    weights = torch.zeros(600, 1)
    weights[60:80], weights[500:550] = 0.7 * 0.1, 0.7 * 0.5
    torch.testing.assert_close(kv[:, 1], weights * expected_offset[:, 1], rtol=0, atol=1e-4)


def test_a_model_that_is_shorter_than_the_passages_has_no_offset(model):
    with create_blend(model, max_positions=512) as blend:
        assert blend.runtime.blender.context_offset is None


def test_a_model_that_needs_calibration_has_no_offset(model, monkeypatch):
    monkeypatch.setattr(TransformersEngine, "needs_calibration", True)
    with create_blend(model) as blend:
        assert blend.runtime.blender.context_offset is None


def test_a_non_finite_offset_is_not_used():
    model = make_tiny_model("llama", {})
    token_id = load_smol_tokenizer().encode(" castle", add_special_tokens=False)[0]
    model.get_input_embeddings().weight.data[token_id] = torch.inf
    with create_blend(model) as blend:
        assert blend.runtime.blender.context_offset is None


def test_an_adapter_that_adds_a_wrong_offset_fails_the_self_check(model, monkeypatch):
    monkeypatch.setattr(SdpaAdapter, "add_offset", lambda update, rope: None)
    with pytest.raises(UnsupportedError, match="added offset"):
        create_blend(model)
