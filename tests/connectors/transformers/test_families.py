"""Every model family through `KVBlend`, compared with the model's own forward pass."""

from functools import cache
from unittest.mock import patch

import pytest
import torch
from transformers import DynamicCache

from kvblend.blend.audit import compute_mean_kl_divergence
from kvblend.errors import UnsupportedError
from kvblend.planning import audit_policy
from kvblend_transformers import KVBlend
from kvblend_transformers.audit import ExactAnswer
from tests.utils.families import FAMILIES
from tests.utils.models import load_smol_tokenizer, make_tiny_model, random_token_ids
from tests.utils.wait import wait_until

DOCUMENTS = [random_token_ids(58, seed) for seed in range(4)]
# Past the families' sliding windows. The answer crosses the attention chunks' bound at 256.
PROMPT = [
    *random_token_ids(6, 10),
    *(token_id for index in (2, 0, 3, 1) for token_id in DOCUMENTS[index]),
    *random_token_ids(16, 11),
]
ANSWER = random_token_ids(12, 12)
MIN_MATCHED_TOKENS = 4 * 40  # each document has one segment
FAMILIES_WITHOUT_CALIBRATION = {"gemma3_vl"}


@pytest.fixture(scope="module", autouse=True)
def reduce_run_time():
    with patch("kvblend_transformers.audit._MAX_AUDITED_OUTPUT_TOKENS", 2):
        yield


@pytest.fixture(scope="module")
def get_checkpoint(tmp_path_factory):
    return cache(lambda name: FAMILIES[name].save(tmp_path_factory.mktemp(name), hidden_size=64))


@pytest.fixture
def load_model(get_checkpoint):
    def load(name, **options):
        return FAMILIES[name].load_transformers_model(get_checkpoint(name), **options)

    return load


def open_blend(model, **settings):
    return KVBlend(model, load_smol_tokenizer(), attention="sdpa", **settings)


def store_documents(blend):
    for document in DOCUMENTS:
        blend.store(document)


def generate_logprobs(model, cache=None, num_tokens=4):
    """[num_tokens, vocab_size]."""
    input_ids = torch.tensor([PROMPT])
    output = model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        cache=cache,
        max_new_tokens=num_tokens,
        min_new_tokens=num_tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(output.logits).log_softmax(-1)


@torch.no_grad()
def compute_forced_logprobs(model, cache):
    """Along a fixed answer: [len(ANSWER), vocab_size]."""
    input_ids = torch.tensor([(PROMPT + ANSWER)[len(PROMPT) - 1 if cache else 0 :]])
    logits = model(input_ids=input_ids, cache=cache, logits_to_keep=len(ANSWER)).logits
    return logits[0].log_softmax(-1)


def assert_same_logprobs(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


def snapshot_modules(model):
    return [(set(vars(each)), len(each._forward_pre_hooks)) for each in model.modules()]


@pytest.mark.parametrize("name", FAMILIES)
def test_family(name, load_model, tmp_path):
    model = load_model(name)
    expected = generate_logprobs(model)
    modules = snapshot_modules(model)
    # The second start runs the self-checks.
    with (
        patch("kvblend.blend.tuning.check_adapter"),
        patch("kvblend.blend.startup.check_recompute"),
        patch("kvblend_transformers.blender.check_continuation"),
        open_blend(model, disk_path=str(tmp_path)) as blend,
    ):
        store_documents(blend)

    with open_blend(model, disk_path=str(tmp_path)) as blend:
        wait_until(
            lambda: (
                blend.prefill(PROMPT, recompute_ratio=0).usage.matched_tokens >= MIN_MATCHED_TOKENS
            )
        )
        *partial, full = (blend.prefill(PROMPT, recompute_ratio=ratio) for ratio in (0, 0.75, 1))
        preset = blend.prefill(PROMPT)

    own_layers = DynamicCache(config=model.config).layers
    assert list(map(type, full.cache.layers)) == list(map(type, own_layers))
    assert full.cache.get_seq_length() == len(PROMPT) - 1
    assert_same_logprobs(generate_logprobs(model, full.cache), expected)

    exact, *blended = (
        compute_forced_logprobs(model, cache) for cache in (None, *(each.cache for each in partial))
    )
    kl_divergences = [compute_mean_kl_divergence(exact, logprobs) for logprobs in blended]
    assert kl_divergences[0] > kl_divergences[1] > 1e-6

    if name in FAMILIES_WITHOUT_CALIBRATION:
        assert preset.usage.reason is None
    else:
        assert (preset.usage.reason, preset.usage.matched_tokens) == ("calibrating", 0)
        assert preset.cache.get_seq_length() == len(PROMPT) - 1
        assert_same_logprobs(generate_logprobs(model, preset.cache, 2), expected[:2])
    assert snapshot_modules(model) == modules


@pytest.fixture
def kl_divergences(monkeypatch):
    """The results of all audits so far."""
    results, measure = [], ExactAnswer.measure_kl_divergence

    def record_result(*arguments):
        results.append(measure(*arguments))
        return results[-1]

    monkeypatch.setattr(ExactAnswer, "measure_kl_divergence", record_result)
    return results


def test_audits_confirm_or_withhold_each_preset(load_model, monkeypatch, kl_divergences):
    monkeypatch.setattr(audit_policy, "_KL_LIMITS", {"fast": 100, "balanced": 0, "high": 0})
    monkeypatch.setattr(audit_policy, "_MIN_CALIBRATION_AUDITS", 2)
    monkeypatch.setattr(audit_policy, "_MAX_MULTIPLIER", 1)
    with open_blend(load_model("gpt_oss"), audit_share=0.5) as blend:
        store_documents(blend)
        reasons = [blend.prefill(PROMPT, quality="fast").usage.reason for _ in range(4)]
        assert reasons == ["calibrating", "calibrating", None, None]
        assert len(kl_divergences) == 3 and min(kl_divergences) > 1e-4

        monkeypatch.setattr(ExactAnswer, "measure_kl_divergence", lambda *_: 1.0)
        prefills = [blend.prefill(PROMPT, quality="high") for _ in range(3)]
        assert {prefill.usage.reason for prefill in prefills} == {"calibrating"}
        assert prefills[-1].cache.get_seq_length() == 0  # calibration has failed


def test_a_model_without_calibration_is_not_audited(kl_divergences):
    with open_blend(make_tiny_model("llama", {}), audit_share=1) as blend:
        store_documents(blend)
        assert blend.prefill(PROMPT).usage.matched_tokens and not kl_divergences


def test_images_do_not_affect_a_blend(load_model):
    model = load_model("qwen3_vl")
    expected = generate_logprobs(model, num_tokens=2)
    with open_blend(model) as blend:
        store_documents(blend)
        with_image = blend.prefill([model.config.image_token_id, *PROMPT], recompute_ratio=1)
        assert (with_image.usage.reason, with_image.cache.get_seq_length()) == ("not_plain_text", 0)
        model.model.rope_deltas = torch.tensor([[-20]])  # as after a prompt with an image
        prefill = blend.prefill(PROMPT, recompute_ratio=1)
    assert_same_logprobs(generate_logprobs(model, prefill.cache, 2), expected)


def use_other_activation(model):
    model.model.layers[2].linear_attn.activation = "relu"


def add_latent_bias(model):
    projection = model.model.layers[1].self_attn.kv_b_proj
    projection.bias = torch.nn.Parameter(torch.ones(projection.out_features))


def change_input_in_wrapper(model):
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"input_ids": kwargs["input_ids"] + 1}),
        with_kwargs=True,
    )


@pytest.mark.parametrize(
    ("name", "modify_model", "expected_message"),
    [
        ("qwen3_next", use_other_activation, "layer 2 differs from kvblend's gated_delta"),
        ("deepseek_v3", add_latent_bias, "not a linear map"),
        ("qwen3_vl", change_input_in_wrapper, "logits after kvblend's prefill differ"),
    ],
)
def test_an_unknown_variant_is_refused(load_model, name, modify_model, expected_message):
    model = load_model(name)
    modify_model(model)
    with pytest.raises(UnsupportedError, match=expected_message):
        open_blend(model)


def test_an_unknown_recurrent_layer_is_refused():
    overrides = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}
    with pytest.raises(UnsupportedError, match=r"indices \[0\], but .* intercept are \[\]"):
        open_blend(make_tiny_model("jamba", overrides))


def test_a_recurrent_model_stores_no_excerpt_chunks(load_model):
    with open_blend(load_model("qwen3_next")) as blend:
        blend.store(random_token_ids(150, 0), excerpts=True)
        assert blend._registry.num_chunks == 1
