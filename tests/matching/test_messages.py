from itertools import chain
from types import SimpleNamespace

import pytest

from kvblend.chunk import as_token_ids
from kvblend.matching.messages import MessageHistory

START, END = 1, 2


@pytest.fixture
def history():
    """As in Gemma, the end-of-turn token is special but is not in `all_special_ids`."""
    added_tokens = {END: SimpleNamespace(special=True), 3: SimpleNamespace(special=False)}
    return MessageHistory(
        SimpleNamespace(all_special_ids=[START], added_tokens_decoder=added_tokens)
    )


def make_message(token_id, num_tokens=30):
    return [START, *[token_id] * (num_tokens - 2), END]


SYSTEM, OTHER_SYSTEM, A, B, C = map(make_message, (3, 10, 11, 12, 50_000))


def observe_messages(history, *messages, scope="t"):
    return history.observe_prompt(scope, as_token_ids([*chain(*messages), START]))


def test_a_short_message_belongs_to_the_next_and_the_first_is_omitted(history):
    turn = observe_messages(history, SYSTEM, A, make_message(20, 5), B, make_message(21, 5))
    assert [message[:2] for message in turn.messages] == [(30, 60), (60, 95)]


@pytest.mark.parametrize("token_ids", [[], [END], [7] * 100, [END] * 100])
def test_a_prompt_without_messages_has_none(history, token_ids):
    assert history.observe_prompt("t", as_token_ids(token_ids)).messages == []


@pytest.mark.parametrize(
    ("messages", "scope", "is_continuation"),
    [
        ((SYSTEM, A, B, C), "t", True),
        ((OTHER_SYSTEM, A, B, C), "t", True),
        ((SYSTEM, A, B), "t", False),
        ((SYSTEM, A, C), "t", False),
        ((SYSTEM, A, B, C), "other", False),
    ],
    ids=["next turn", "new system prompt", "retry", "other last message", "other scope"],
)
def test_a_continuation_extends_an_earlier_prompt(history, messages, scope, is_continuation):
    observe_messages(history, SYSTEM, A, B)
    assert observe_messages(history, *messages, scope=scope).is_continuation == is_continuation


def test_a_message_counts_as_moved_once_for_each_new_prefix(history):
    prompts = [(SYSTEM, A), (SYSTEM, A, B, A), (SYSTEM, A, B, A, C), (SYSTEM, B, C), (SYSTEM, B, C)]
    counts = [observe_messages(history, *prompt).num_moved_tokens for prompt in prompts]
    assert counts == [0, 0, 0, 60, 0]
