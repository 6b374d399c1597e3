"""Skip reasons in the responses of a real engine."""

import pytest
import torch

from tests.connectors.vllm.helpers import RATIO, A, B, C, make_prompt
from tests.utils.engines import IS_NATIVE, LINEAR_COST, start_offline_engine
from tests.utils.models import load_smol_tokenizer, random_token_ids

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def engine(tiny_model):
    arguments = {"enable_prompt_embeds": IS_NATIVE, "block_size": 128}
    with start_offline_engine(tiny_model, cost_profile=LINEAR_COST, **arguments) as engine:
        engine.store([A, B[:24], C])
        yield engine


def test_prefix_cached(engine):
    prompt = make_prompt(A) + random_token_ids(100, 7)
    engine.generate(prompt, enabled=False)
    assert engine.generate(prompt).usage["reason"] == "prefix_cached"


def test_a_prompt_that_the_prefix_cache_nearly_covers_is_prefix_cached(engine):
    prompt = random_token_ids(64, 8) + make_prompt(A)
    engine.generate(prompt, enabled=False)
    assert engine.generate(prompt).usage["reason"] == "prefix_cached"


def test_low_match_unless_a_ratio_is_given(engine):
    prompt = make_prompt(B[:24], seed=1) + random_token_ids(100, 7)
    assert engine.generate(prompt).usage["reason"] == "low_match"
    assert engine.llm.reset_prefix_cache()
    assert engine.generate(prompt, **RATIO).usage["matched_tokens"] > 16


def test_not_faster(engine):
    prompt = random_token_ids(60, 9) + B[:24] * 3 + random_token_ids(30, 7)
    assert engine.generate(prompt, quality="high").usage["reason"] == "not_faster"


def test_too_short(engine):
    assert engine.generate(make_prompt(B[:24], seed=2), **RATIO).usage["reason"] == "too_short"


def test_look_alike_unless_the_quality_is_fast(engine):
    encode = load_smol_tokenizer().encode
    lists = [
        encode("".join(f"The code of item {row} is {row * 7919}.\n" for row in rows))
        for rows in (range(100, 110), range(200, 210))
    ]
    engine.store(lists)
    assert engine.generate(make_prompt(*lists), quality="fast").usage["matched_tokens"] > 300
    assert engine.generate(make_prompt(*lists, seed=3)).usage["reason"] == "look_alike"
    engine.store([prose := random_token_ids(220, "prose")])
    usage = engine.generate(make_prompt(A, *lists, C, prose, seed=4)).usage
    assert "reason" not in usage
    assert usage["skipped_tokens"] == {"look_alike": pytest.approx(sum(map(len, lists)), abs=10)}


@pytest.mark.native
def test_not_plain_text(engine):
    _, params = engine.make_request([])
    (output,) = engine.llm.generate({"prompt_embeds": torch.randn(20, 128)}, params, use_tqdm=False)
    assert output.kv_transfer_params["kvblend"]["reason"] == "not_plain_text"
