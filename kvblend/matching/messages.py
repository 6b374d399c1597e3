"""The messages of chat prompts, and whether a prompt continues an earlier conversation."""

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from kvblend.chunk import MIN_CHUNK_TOKENS, TokenIds
from kvblend.matching.namespace import Tokenizer

_MAX_RECORDS = 32768


@dataclass(slots=True, eq=False)
class MessageRecord:
    """What is known of a message's text. It holds no tokens."""

    prefix_hash: int  # of the tokens before its latest occurrence
    is_last: bool = False  # it ended a prompt that no later prompt has continued
    is_in_conversation: bool = False  # a prompt that continued another had it
    is_encoded: bool = False


class Message(NamedTuple):
    start: int
    end: int
    prefix_hash: int
    record: MessageRecord


@dataclass
class Turn:
    """The complete messages of a prompt, without the first, which is a prefix in every turn."""

    messages: list[Message] = field(default_factory=list)
    end: int = 0  # of the last complete message
    end_hash: int = 0  # of the tokens before `end`
    is_continuation: bool = False  # more messages follow the last one of an earlier prompt
    num_moved_tokens: int = 0  # of a conversation's messages that now follow another prefix

    def get_prefix_hash(self, position: int) -> int | None:
        """That of the message that has `position`. None in the first message."""
        if position >= self.end:
            return self.end_hash
        index = bisect_right(self.messages, position, key=lambda message: message.start)
        return self.messages[index - 1].prefix_hash if index else None


class MessageHistory:
    """Privacy: only whole messages are looked up, so a client cannot test a part of one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        # `all_special_ids` omits the end-of-turn token of some chat templates.
        added_tokens = getattr(tokenizer, "added_tokens_decoder", {})
        special_ids = [token_id for token_id, token in added_tokens.items() if token.special]
        special_ids += tokenizer.all_special_ids
        self._is_special = np.zeros(max(special_ids, default=0) + 2, np.bool_)
        self._is_special[special_ids] = True
        self._records: LRUCache[int, MessageRecord] = LRUCache(_MAX_RECORDS)

    def observe_prompt(self, scope: str, token_ids: TokenIds) -> Turn:
        turn = Turn()
        self.add_messages(scope, token_ids, turn)
        if not turn.messages:
            return turn
        *earlier, last = (message.record for message in turn.messages)
        turn.is_continuation = any(record.is_last for record in earlier)

        # Of several copies of a message, only the first counts.
        for record, message in {each.record: each for each in reversed(turn.messages)}.items():
            if record.is_in_conversation and record.prefix_hash != message.prefix_hash:
                turn.num_moved_tokens += message.end - message.start
            record.prefix_hash, record.is_last = message.prefix_hash, record is last
            record.is_in_conversation |= turn.is_continuation
        return turn

    def add_messages(self, scope: str, token_ids: TokenIds, turn: Turn) -> None:
        """Append the complete messages that `token_ids` has after `turn.end`."""
        for end in self._find_message_ends(token_ids, turn.end):
            key = hash((scope, token_ids[turn.end : end].tobytes()))
            if turn.end:
                if (record := self._records.get(key)) is None:
                    record = self._records[key] = MessageRecord(turn.end_hash)
                turn.messages.append(Message(turn.end, end, turn.end_hash, record))
            turn.end, turn.end_hash = end, hash((turn.end_hash, key))

    def _find_message_ends(self, token_ids: TokenIds, start: int) -> list[int]:
        """A message ends with a special token that follows a chunk's length of other tokens.

        The role header thus belongs to its message, and a short message to the next one.
        """
        positions = self._is_special.take(token_ids[start:], mode="clip").nonzero()[0]
        is_end = np.diff(positions, prepend=-1) > MIN_CHUNK_TOKENS
        return (positions[is_end] + start + 1).tolist()
