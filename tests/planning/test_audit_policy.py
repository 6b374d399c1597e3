import random
from itertools import cycle
from statistics import fmean

import pytest

from kvblend.chunk import ChunkInfo, as_token_ids
from kvblend.config import Options
from kvblend.matching.index import Hit
from kvblend.planning.audit_policy import AuditPolicy
from kvblend.planning.plan import BlendSpec, make_plan

BALANCED = Options(quality="balanced")
PLAN = make_plan(as_token_ids(range(100)), [Hit(ChunkInfo("m", "t", "d", b""), 40, 80)], start=32)
SPEC = BlendSpec(PLAN, BALANCED, 10)


def test_the_budget_of_one_preset_rises_with_divergence_and_falls_back():
    policy = AuditPolicy(1)
    policy.record(SPEC, 50)
    assert policy.get_budget_multiplier(BALANCED) == 1
    for _ in range(3):
        policy.record(SPEC, 0.5)
    assert policy.get_budget_multiplier(BALANCED) > 1.5
    assert policy.get_budget_multiplier(Options(quality="fast")) == 1
    assert policy.get_budget_multiplier(Options(quality="balanced", recompute_ratio=0.1)) == 1
    for _ in range(20):
        policy.record(SPEC, 0.01)
    assert policy.get_budget_multiplier(BALANCED) == 1


def test_only_preset_blends_are_sampled_and_an_audit_starts_at_position_0():
    policy = AuditPolicy(0.25)
    spec = BlendSpec(PLAN, BALANCED, 10, num_overlap_tokens=64, is_exclusive=True)
    fixed_ratio = BlendSpec(PLAN, Options(recompute_ratio=0.1), 10)
    assert not any(policy.sample(fixed_ratio) for _ in range(8))
    audits = [policy.sample(spec) for _ in range(8)]
    assert list(map(bool, audits)) == [False, False, False, True] * 2
    assert (audits[3].plan.start, audits[3].num_overlap_tokens, audits[3].is_exclusive) == (
        0,
        0,
        False,
    )


def run_audits(policy, get_kl, max_num_requests=300):
    """Offer requests until calibration ends. Returns the multiplier of each audit."""
    multipliers = []
    for _ in range(max_num_requests):
        if not policy.is_calibrating(BALANCED):
            break
        multiplier = policy.get_budget_multiplier(BALANCED)
        if audit := policy.sample(BlendSpec(PLAN, BALANCED, 10, multiplier)):
            multipliers.append(audit.budget_multiplier)
            policy.record(audit, get_kl(audit.budget_multiplier))
    return multipliers


def test_calibration_confirms_the_smallest_multiplier_within_the_limit():
    policy, rng = AuditPolicy(0, needs_calibration=True), random.Random(0)
    multipliers = run_audits(policy, lambda multiplier: rng.uniform(0.12, 0.16) / multiplier**2)
    assert multipliers == [1] * 8 + [1.5] * 8 + [2.25] * 8
    assert not policy.is_calibrating(BALANCED)
    assert policy.is_calibrating(Options(quality="high"))
    assert not policy.is_calibrating(Options(quality="high", recompute_ratio=0.1))
    for _ in range(20):
        policy.record(SPEC, 0)
    assert policy.get_budget_multiplier(BALANCED) == 2.25


@pytest.mark.parametrize("divergences", [[0.5], [0, 0, 0, 0.144]], ids=["high", "uncertain"])
def test_a_preset_that_no_multiplier_confirms_stays_exact_and_is_rarely_audited(divergences):
    policy, values = AuditPolicy(0.01, needs_calibration=True), cycle(divergences)
    run_audits(policy, lambda _: next(values))
    assert len(run_audits(policy, lambda _: next(values))) == pytest.approx(3, abs=1)
    assert policy.is_calibrating(BALANCED)


def test_calibration_ignores_audits_of_an_earlier_multiplier():
    policy = AuditPolicy(0, needs_calibration=True)
    for divergence in [1] * 8 + [0] * 8:
        policy.record(SPEC, divergence)
    assert policy.is_calibrating(BALANCED)


@pytest.mark.parametrize("needs_calibration", [False, True])
def test_only_a_calibrated_preset_is_withdrawn_if_the_largest_budget_fails(needs_calibration):
    policy = AuditPolicy(1, needs_calibration=needs_calibration)
    run_audits(policy, lambda _: 0.01)
    for _ in range(10):
        policy.record(SPEC, 1)
    assert policy.is_calibrating(BALANCED) == needs_calibration


def serve_audited_requests(policy, mean_kl, num_requests):
    """Skewed divergences, whose mean is `mean_kl` at multiplier 1 and doubles with each step down.

    Returns each request's multiplier and divergence.
    """
    rng, multipliers, divergences = random.Random(0), [], []
    for _ in range(num_requests):
        multipliers.append(multiplier := policy.get_budget_multiplier(BALANCED))
        divergences.append(mean_kl / multiplier**1.7 * rng.lognormvariate(-1.125, 1.5))
        policy.record(BlendSpec(PLAN, BALANCED, 10, multiplier), divergences[-1])
    return multipliers, divergences


@pytest.mark.parametrize("mean_kl, max_multiplier", [(0.0002, 0.25), (0.001, 0.5), (0.003, 0.9)])
def test_the_budget_falls_as_far_as_the_mean_divergence_meets_the_target(mean_kl, max_multiplier):
    multipliers, divergences = serve_audited_requests(AuditPolicy(1), mean_kl, 5000)
    assert multipliers[:64] == [1] * 64
    assert 0.2 <= min(multipliers) <= fmean(multipliers) < max_multiplier
    assert fmean(divergences) < 0.01


def test_the_budget_never_falls_on_traffic_that_misses_the_target():
    multipliers, _ = serve_audited_requests(AuditPolicy(1), 0.012, 5000)
    assert min(multipliers) == 1


def test_a_lowered_budget_recovers_when_the_traffic_gets_harder():
    policy = AuditPolicy(1)
    assert serve_audited_requests(policy, 0.0001, 400)[0][-1] == 0.2
    multipliers, _ = serve_audited_requests(policy, 0.012, 1000)
    assert fmean(multipliers[10:40]) > 0.4
    assert min(multipliers[500:]) == 1
