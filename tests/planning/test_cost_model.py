"""The cost model, with a profile like that of an 8B model on a GPU."""

import time
from dataclasses import replace

import pytest

from kvblend.chunk import ChunkInfo, as_token_ids
from kvblend.matching.index import Hit
from kvblend.planning.cost_model import CostModel, CostProfile
from kvblend.planning.plan import make_plan

PROFILE = CostProfile(
    forward_sizes=(32, 256, 1024, 4096),
    forward_seconds=(0.007, 0.008, 0.024, 0.096),
    query_key_pair_seconds=1.2e-9,
    copy_seconds=1e-7,
    upload_seconds=3e-6,
    load_seconds=1e-4,
)
STEP_SIZE = 8192


def make_hit_plan(num_matched):
    hit = Hit(ChunkInfo("model", "tenant", "document", b""), 40, 40 + num_matched)
    return make_plan(as_token_ids(range(num_matched + 72)), [hit])


def estimate_blend(model, num_matched, num_uploaded=0):
    plan = make_hit_plan(num_matched)
    return model.estimate_blend(plan, "balanced", num_matched // 10, num_uploaded)


def is_faster(model, num_matched, num_uploaded=0, num_loaded=0, num_waited_steps=0):
    plan, estimate = make_hit_plan(num_matched), estimate_blend(model, num_matched, num_uploaded)
    return model.is_faster_than_prefill(plan, plan.end, estimate, num_loaded, num_waited_steps)


def record_prefills(model, num_tokens, ratio, num_samples=3):
    estimate = model.estimate_step(num_tokens, num_tokens)
    for _ in range(num_samples):
        model.record(estimate, ratio * estimate.seconds)


@pytest.fixture
def model():
    return CostModel(STEP_SIZE, PROFILE)


def test_a_blend_must_beat_prefill(model):
    assert is_faster(model, 8000)
    assert not is_faster(model, 500)
    assert not is_faster(model, 8000, num_loaded=8000)
    assert not is_faster(CostModel(STEP_SIZE, CostProfile(forward_seconds=(1,))), 20)


def test_other_requests_steps_count_against_a_blend(model):
    assert is_faster(model, 1500)
    assert not is_faster(model, 1500, num_waited_steps=4)
    assert is_faster(model, 4000, num_waited_steps=4)


def test_an_upload_counts_against_a_blend():
    model = CostModel(STEP_SIZE, replace(PROFILE, upload_seconds=3e-5))
    assert is_faster(model, 4000)
    assert not is_faster(model, 4000, num_uploaded=4000)


def test_a_pass_is_interpolated_and_includes_attention_to_its_context():
    assert PROFILE.estimate_forward(8, 4) == 0.007
    assert PROFILE.estimate_forward(640, 320) == pytest.approx(0.016)
    assert PROFILE.estimate_forward(32, 16_016) == pytest.approx(0.007 + 32 * 16_000 * 1.2e-9)
    assert PROFILE.estimate_forward(8192, 2048) == pytest.approx(0.192)


def test_a_prefill_that_is_faster_than_our_passes_stops_blending_at_that_length_alone(model):
    assert is_faster(model, 2000)
    record_prefills(model, 2072, ratio=0.3)
    assert not is_faster(model, 2000)
    assert is_faster(model, 30_000)


def test_a_blend_that_is_slower_than_estimated_is_declined_until_its_samples_expire(
    model, monkeypatch
):
    estimate = estimate_blend(model, 2000)
    for _ in range(3):
        assert is_faster(model, 2000)
        model.record(estimate, 4 * estimate.seconds)
    assert not is_faster(model, 2000)
    assert is_faster(model, 2000, num_uploaded=2000)
    later = time.monotonic() + 601
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert is_faster(model, 2000)


def test_one_slow_prefill_changes_nothing(model):
    record_prefills(model, 572, ratio=50, num_samples=1)
    record_prefills(model, 572, ratio=1, num_samples=2)
    assert not is_faster(model, 500)


def test_a_close_case_is_prefilled_until_prefill_has_been_measured(model):
    assert not is_faster(model, 1100)
    record_prefills(model, 1172, ratio=1)
    assert is_faster(model, 1100)


def test_only_a_long_load_leaves_time_for_overlap_tokens(model):
    assert model.get_num_overlap_tokens(80) == 0
    assert model.get_num_overlap_tokens(1000) == int(0.093 / PROFILE.token_seconds)
