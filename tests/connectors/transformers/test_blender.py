import gc
import random
import time
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvblend.errors import ConfigError, KVBlendError
from kvblend.store.format import codec
from kvblend_transformers import KVBlend
from tests.utils.models import (
    ARCHITECTURES,
    SMOL,
    load_smol_tokenizer,
    make_tiny_model,
    random_token_ids,
)
from tests.utils.texts import PASSAGES, make_chat_token_ids
from tests.utils.wait import wait_until

DOCUMENTS = [random_token_ids(150, seed) for seed in range(2)]
PROMPT = random_token_ids(8, 10) + DOCUMENTS[1] + DOCUMENTS[0] + random_token_ids(12, 11)


@pytest.fixture(scope="module")
def smol_blend():
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    with KVBlend(model, load_smol_tokenizer()) as blend:
        for passage in PASSAGES:
            blend.store(passage)
        yield model, blend


@torch.no_grad()
def compute_logprobs(model, prompt, answer, cache=None):
    """Of each token of the answer and the one after: [len(answer) + 1, vocabulary]."""
    uncached = (prompt + answer)[cache.get_seq_length() if cache else 0 :]
    logits = model(torch.tensor([uncached]), cache=cache, logits_to_keep=len(answer) + 1).logits
    return logits[0].log_softmax(-1)


def generate(model, prompt, cache=None, max_new_tokens=6):
    input_ids = torch.tensor([prompt])
    options = {
        "max_new_tokens": max_new_tokens,
        "do_sample": False,
        "attention_mask": torch.ones_like(input_ids),
    }
    return model.generate(input_ids, cache=cache, **options)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_generate_takes_the_cache(name):
    model = make_tiny_model(*ARCHITECTURES[name])
    model.set_attn_implementation("eager")  # the only one that applies a soft cap
    with KVBlend(model, load_smol_tokenizer()) as blend:
        for document in DOCUMENTS:
            blend.store(document)
        prefill = blend.prefill(PROMPT, recompute_ratio=1)
    assert prefill.usage.matched_tokens > 280
    assert generate(model, PROMPT, prefill.cache) == generate(model, PROMPT)


def test_divergence_falls_as_the_ratio_rises(smol_blend):
    model, blend = smol_blend
    questions = ("How tall is the lighthouse?", "What is a moraine?", "What is a bow strung with?")
    totals = dict.fromkeys((0, 0.1, 0.5, 1), 0)
    for order, question in zip(((1, 0, 3), (4, 0, 2), (2, 3, 1)), questions, strict=True):
        prompt = make_chat_token_ids(load_smol_tokenizer(), order, question)
        answer = generate(model, prompt, max_new_tokens=10)
        exact = compute_logprobs(model, prompt, answer)
        for ratio in totals:
            cache = blend.prefill(prompt, recompute_ratio=ratio).cache
            blended = compute_logprobs(model, prompt, answer, cache)
            totals[ratio] += float((exact.exp() * (exact - blended)).sum(-1).mean())
    assert totals[0] > totals[0.1] > totals[0.5] > totals[1] == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_codes_in_similar_lists_are_recalled_as_under_full_prefill(smol_blend, seed):
    model, blend = smol_blend
    rng, tokenizer = random.Random(seed), load_smol_tokenizer()
    names = [tokenizer.decode(random_token_ids(2, rng.random())).strip() for _ in range(20)]
    lines = [f"The code for {name} is {rng.randrange(10**4, 10**5)}." for name in names]
    lists = ["\n".join(lines[start : start + 5]) for start in range(0, 20, 5)]
    for document in lists:
        blend.store(document)
    text = "\n\n".join([PASSAGES[0], *lists, f"To repeat: the code for {names[7]} is"])
    prompt = tokenizer.encode(text)
    default = blend.prefill(prompt)
    assert generate(model, prompt, default.cache) == generate(model, prompt)
    assert default.usage.reason == "look_alike"
    # `fast` blends regardless, and recomputes the record that the question names.
    recomputed = blend.prefill(prompt, quality="fast", explain=True).usage.explanation.repaired
    record = len(tokenizer.encode(text[: text.index(lines[7])]))
    assert len(set(recomputed) & set(range(record, record + 12))) >= 10


@pytest.mark.parametrize("layout", ["question first", "long tail", "no tail"])
def test_any_layout_is_exact_at_full_recompute_and_close_by_default(smol_blend, layout):
    model, blend = smol_blend
    documents, question = "\n\n".join(PASSAGES[:3]), "How tall is the lighthouse?"
    text = {
        "question first": f"{question}\n\n{documents}\n\nThe lighthouse tower is",
        "long tail": f"{documents}\n\n{'Keep your answer short. ' * 40}{question} The tower is",
        "no tail": documents[:-12],
    }[layout]
    prompt = load_smol_tokenizer().encode(text)
    exact = compute_logprobs(model, prompt, [])
    recomputed = compute_logprobs(model, prompt, [], blend.prefill(prompt, recompute_ratio=1).cache)
    torch.testing.assert_close(recomputed, exact, atol=2e-3, rtol=0)
    default = blend.prefill(prompt)
    assert default.usage.matched_tokens > 280
    blended = compute_logprobs(model, prompt, [], default.cache)
    assert (exact.exp() * (exact - blended)).sum() < 0.25


def test_a_shared_tier_serves_the_same_weights_only(tmp_path):
    def open_blend(seed):
        return KVBlend(
            make_tiny_model("llama", {}, seed=seed), load_smol_tokenizer(), disk_path=str(tmp_path)
        )

    with open_blend(0) as writer, open_blend(1) as other:
        writer.store(DOCUMENTS[0])
        other.store(DOCUMENTS[1])
        with open_blend(0) as reader:
            assert 140 < wait_until(lambda: reader.prefill(PROMPT).usage.matched_tokens) <= 150
            assert reader.prefill(PROMPT, cache_salt="other").usage.reason == "no_match"


def test_bad_input_is_named(smol_blend):
    _, blend = smol_blend
    with pytest.raises(KVBlendError, match="too short"):
        blend.store("")
    with pytest.raises(ConfigError, match="ratio"):
        blend.prefill(PROMPT, ratio=0.1)
    with pytest.raises(ConfigError, match="one prompt"):
        blend.prefill(torch.tensor([PROMPT, PROMPT]))


def test_a_fetched_chunk_that_no_tier_keeps_is_freed_at_once(tmp_path, monkeypatch):
    fetched, decode = [], codec.decode

    def decode_slowly(*arguments):
        time.sleep(0.05)
        fetched.append(weakref.ref((chunk := decode(*arguments)).kv))
        return chunk

    monkeypatch.setattr(codec, "decode", decode_slowly)
    model = make_tiny_model("llama", {})
    with KVBlend(model, load_smol_tokenizer(), disk_path=str(tmp_path), host_gib=0) as blend:
        blend.store(DOCUMENTS[0])
        gc.disable()  # an engine may collect cycles only after gigabytes of them
        try:
            wait_until(lambda: blend.prefill(PROMPT).usage.matched_tokens)
            wait_until(lambda: fetched and not any(kv() is not None for kv in fetched), 5)
        finally:
            gc.enable()


def count_matched_tokens(blend, document):
    prompt = random_token_ids(8, 10) + document + random_token_ids(12, 11)
    return blend.prefill(prompt, recompute_ratio=0.1).usage.matched_tokens


@pytest.mark.parametrize("has_disk", [False, True])
def test_a_named_document_is_replaced_and_deleted(has_disk, tmp_path):
    model = make_tiny_model(*next(iter(ARCHITECTURES.values())))
    settings = {"disk_path": str(tmp_path)} if has_disk else {}
    with KVBlend(model, load_smol_tokenizer(), **settings) as blend:
        for document in DOCUMENTS:
            blend.store(document, name="a.md")
        assert [count_matched_tokens(blend, document) > 0 for document in DOCUMENTS] == [
            False,
            True,
        ]
        assert not blend.delete("a.md", cache_salt="other")
        assert blend.delete("a.md")
        assert count_matched_tokens(blend, DOCUMENTS[1]) == 0
        with pytest.raises(ConfigError, match="name"):
            blend.store(DOCUMENTS[0], name="")


@pytest.mark.parametrize("has_disk", [False, True])
def test_an_excerpt_matches_while_its_document_has_excerpt_chunks(has_disk, tmp_path):
    model = make_tiny_model(*next(iter(ARCHITECTURES.values())))
    settings = {"disk_path": str(tmp_path)} if has_disk else {}
    document = random_token_ids(300, 0)
    with KVBlend(model, load_smol_tokenizer(), **settings) as blend:
        document_ids = set()
        for excerpts in (None, True, False, True):
            document_ids.add(blend.store(document, name="a.md", excerpts=excerpts))
            assert (count_matched_tokens(blend, document[100:]) > 130) == bool(excerpts)
            assert count_matched_tokens(blend, document) > 290
        assert len(document_ids) == 1
        assert blend.delete("a.md")
        assert count_matched_tokens(blend, document[100:]) == 0


def test_a_document_is_stored_in_a_tier_that_cannot_also_hold_its_excerpt_chunks():
    model = make_tiny_model(*next(iter(ARCHITECTURES.values())))
    document = random_token_ids(300, 0)
    with KVBlend(model, load_smol_tokenizer()) as blend:
        blend.store(document)
        num_bytes = blend._store.get_stats()["host"].bytes
    with KVBlend(model, load_smol_tokenizer(), host_gib=1.5 * num_bytes / 2**30) as blend:
        blend.store(document, excerpts=True)
        assert count_matched_tokens(blend, document) > 290
