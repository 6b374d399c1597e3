"""What a client's matched token counts reveal of another client's text."""

import numpy as np
import pytest

from kvblend.chunk import as_token_ids
from kvblend.matching.index import WINDOW_SIZE
from kvblend.matching.learner import MIN_LEARNED_TOKENS
from tests.matching.learner_harness import LearnerHarness

GUESSES = range(4, 9)


def collect_matched_token_counts(secret, known_length, make_prompts, is_reversed):
    """The matched token counts of a client that knows the text adjacent to a one-token secret."""
    harness = LearnerHarness()
    known_ids, unknown_ids = harness.random_token_ids(known_length), harness.random_token_ids(100)
    direction = -1 if is_reversed else 1
    other_prompt = [*harness.random_token_ids(30), *known_ids, secret, *unknown_ids][::direction]
    counts = []
    for guess in GUESSES:
        harness.send(other_prompt)
        for prompt in make_prompts(harness, known_ids, guess):
            counts.append(harness.send_in_new_context(prompt[::direction]))
    return counts


def make_single_guess_prompts(harness, known_ids, guess):
    return [[*known_ids, guess]] * 3


def make_shrinking_context_prompts(harness, known_ids, guess):
    return [[*known_ids[guess - GUESSES[0] :], guess]] * 3


def make_combined_guess_prompts(harness, known_ids, guess):
    copies = [
        token
        for token_id in GUESSES[::-1]
        for token in [*known_ids, token_id, *harness.random_token_ids(20)]
    ]
    return [copies, [*known_ids, guess], [*known_ids, guess]]


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(
    "make_prompts",
    [make_single_guess_prompts, make_shrinking_context_prompts, make_combined_guess_prompts],
)
@pytest.mark.parametrize("known_length", [30, MIN_LEARNED_TOKENS - 1, 64, 100])
def test_after_a_wrong_guess_matched_token_counts_do_not_depend_on_the_secret(
    known_length, make_prompts, is_reversed
):
    """The first guess is wrong. A later guess equals the first secret, and none the second."""
    counts_with_correct_guess = collect_matched_token_counts(
        GUESSES[2], known_length, make_prompts, is_reversed
    )
    assert counts_with_correct_guess == collect_matched_token_counts(
        9, known_length, make_prompts, is_reversed
    )


def test_whether_a_hit_is_skipped_does_not_reveal_a_guess_in_its_last_window():
    def count_matched_tokens(guess):
        harness = LearnerHarness()
        known_ids, client_ids = harness.random_token_ids(15), harness.random_token_ids(200)
        harness.send_in_new_context([*known_ids, 4])  # another client's prompt
        harness.send_in_new_context(client_ids[:20])
        harness.add([*client_ids, *known_ids, guess])
        harness.send_in_new_context([*client_ids, *known_ids, guess])
        return [harness.send_in_new_context(client_ids[50:150]) for _ in range(3)]

    assert count_matched_tokens(4) == count_matched_tokens(5)


def list_hit_ends(harness, token_ids, starts):
    """The distinct ends of the hits in all slices of `token_ids` that begin at one of `starts`."""
    token_ids = as_token_ids(token_ids)
    return sorted(
        {
            start + hit.end
            for start in starts
            for end in range(start, len(token_ids) + 1)
            for hit in harness.index.find_hits("m", "t", token_ids[start:end])
        }
    )


def test_a_learned_copy_of_a_document_adds_no_steps_before_its_last_two_windows():
    harness = LearnerHarness()
    document = harness.random_token_ids(240)
    harness.add_with_excerpts(document, 48)
    document_ends = list_hit_ends(harness, document, range(0, 240, 48))
    for _ in range(2):
        harness.send_in_new_context(document[7:230])
    assert harness.proposed == [document[7:230]]
    all_ends = list_hit_ends(harness, document, [7, *range(0, 240, 48)])
    assert sorted(set(all_ends) - set(document_ends)) == [7 + 192, 230]


def test_the_steps_of_two_documents_with_a_common_passage_interleave():
    """The limitation that docs/matching.md describes."""
    harness = LearnerHarness()
    passage = harness.random_token_ids(100)
    harness.add(passage)
    harness.add(passage[5:])
    steps = np.diff(list_hit_ends(harness, passage[:70], [0, 5]))
    assert set(steps) == {5, WINDOW_SIZE - 5}
