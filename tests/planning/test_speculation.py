import pytest

from kvblend.planning.speculation import SpeculationLoss

LOST_STEPS_PER_TOKEN = 1 - 1 / 1.75  # with one speculative token


def test_the_loss_grows_with_the_draft_and_is_zero_for_the_first_token():
    losses = [SpeculationLoss(num_tokens).estimate_lost_steps(101) for num_tokens in (0, 1, 3)]
    assert losses == pytest.approx([0, 100 * LOST_STEPS_PER_TOKEN, 63.4], abs=0.1)
    assert SpeculationLoss(3).estimate_lost_steps(1) == 0


@pytest.mark.parametrize(
    ("recent_length", "recent_max_tokens", "max_tokens", "ignore_eos", "expected_length"),
    [
        (20, 1000, 1000, False, 20),
        (20, 1000, 10, False, 10),
        (20, 1000, 1000, True, 1000),
        (1, 1, 1000, False, 256),
        (600, 600, 1000, False, 600),
    ],
)
def test_the_expected_length_follows_recent_outputs(
    recent_length, recent_max_tokens, max_tokens, ignore_eos, expected_length
):
    loss = SpeculationLoss(1)
    for _ in range(100):
        loss.record_output(recent_length, recent_max_tokens)
    num_steps = loss.estimate_lost_steps(max_tokens, ignore_eos=ignore_eos)
    assert num_steps == pytest.approx((expected_length - 1) * LOST_STEPS_PER_TOKEN)
