import numpy as np
import pytest

from kvblend.config import Options
from kvblend.planning.budget import estimate_num_recompute_tokens, get_num_recompute_tokens

PROSE_STALENESS = 0.18


def get_budget(attention, quality, staleness=PROSE_STALENESS, multiplier=1):
    scores = (staleness * attention / attention.sum()).astype(np.float32)
    return get_num_recompute_tokens(scores, Options(quality=quality), multiplier)


CONCENTRATED, UNIFORM = 1 / np.arange(1, 5001), np.ones(5000)


def test_uniform_attention_gets_a_larger_budget_than_concentrated_attention():
    counts = {
        quality: [
            get_budget(attention, quality) for attention in (CONCENTRATED[:1600], UNIFORM[:1600])
        ]
        for quality in ("balanced", "high")
    }
    assert all(2 * concentrated < uniform for concentrated, uniform in counts.values())
    assert counts["balanced"] < counts["high"]
    assert get_budget(UNIFORM, "high", multiplier=3) == 5000


def test_staler_tokens_get_a_larger_budget():
    # At this length the residual is a third of the preset's, so the staleness is scaled with it.
    stale, prose = (
        get_budget(CONCENTRATED, "balanced", each / 3) for each in (0.7, PROSE_STALENESS)
    )
    assert stale > 4 * prose


@pytest.mark.parametrize(
    ("num_tokens", "expected_residual"),
    [(800, 0.06), (1600, 0.06), (3200, 0.03), (4800, 0.02), (48_000, 0.02)],
)
def test_the_residual_falls_with_the_length_within_limits(num_tokens, expected_residual):
    reused_ratio = 1 - get_budget(np.ones(num_tokens), "balanced") / num_tokens
    assert reused_ratio * PROSE_STALENESS == pytest.approx(expected_residual, abs=3e-4)


@pytest.mark.parametrize(("num_tokens", "expected_ratio"), [(1600, 0.48), (4800, 0.77)])
def test_the_estimate_follows_the_residual(num_tokens, expected_ratio):
    estimate = estimate_num_recompute_tokens(num_tokens, Options(quality="balanced"))
    assert estimate / num_tokens == pytest.approx(expected_ratio, abs=0.01)


def test_the_default_recomputes_at_least_one_passage_of_a_short_prompt():
    assert get_budget(CONCENTRATED[:1000], "balanced") == 256
    assert get_budget(CONCENTRATED[:400], "balanced") == 140


@pytest.mark.parametrize("num_tokens, expected", [(200, 70), (1000, 96), (5000, 132)])
def test_the_fast_budget_depends_only_on_the_length(num_tokens, expected):
    assert estimate_num_recompute_tokens(num_tokens, Options(quality="fast")) == expected
    for attention in (CONCENTRATED, UNIFORM):
        assert get_budget(attention[:num_tokens], "fast") == expected


def test_a_multiplier_below_1_keeps_the_minimum():
    assert get_budget(UNIFORM, "balanced", multiplier=0.2) == pytest.approx(889, abs=1)
    assert get_budget(UNIFORM[:1000], "balanced", multiplier=0.2) == 256
