"""Encoding the messages of growing conversations while the engine has no request.

The prefix cache serves a conversation until its history is compacted or its system prompt changes.
The next turn then blends these chunks. That may never happen, so a balance of tokens bounds the
work, and the chunks use only free memory.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from kvblend.chunk import ChunkInfo, TokenIds
from kvblend.config import Settings
from kvblend.matching.chunking import make_learned_info, split_evenly
from kvblend.matching.index import LEARNED_STEP_TOKENS, Hit
from kvblend.matching.messages import Message, MessageRecord, Turn
from kvblend.matching.registry import ChunkRegistry
from kvblend.store.base import GIB, TierStats
from kvblend_vllm.scheduler.job_queue import AuxiliaryJobQueue, JobKind
from kvblend_vllm.scheduler.learning_scope import LearningScope

# The balance starts at this many times `max_model_len`, which is also its limit.
_MAX_BALANCE_RATIO = 4
# A compaction keeps a small part of the history, so one blended token pays for several.
_CREDIT_PER_BLENDED_TOKEN = 8
_MAX_TIER_USAGE = 0.75  # above this fraction of a tier's capacity, unused chunks are removed
_MAX_PENDING_MESSAGES = 256
# A chunk's first tokens are its stalest, so a question this short shares one with its answer.
_MAX_JOINED_QUESTION_TOKENS = 64
_MAX_TRACKED_CHUNKS = 32768


class _PendingMessage(NamedTuple):
    scope: LearningScope
    token_ids: TokenIds
    prefix_hash: int
    records: list[MessageRecord]  # of one message, or of a question and its answer


class IdleEncodes:
    def __init__(
        self,
        settings: Settings,
        registry: ChunkRegistry,
        jobs: AuxiliaryJobQueue,
        max_model_len: int,
    ) -> None:
        self._registry, self._jobs = registry, jobs
        self._tier_name = "host" if settings.host_gib else "device"
        self._max_tier_bytes = _MAX_TIER_USAGE * (settings.host_gib or settings.device_gib) * GIB
        self._balance = self._max_balance = _MAX_BALANCE_RATIO * max_model_len  # in tokens
        self._pending: OrderedDict[MessageRecord, _PendingMessage] = OrderedDict()  # oldest first
        # By the chunk's key: the prefix after which its message was seen.
        self._prefix_hashes: LRUCache[str, int] = LRUCache(_MAX_TRACKED_CHUNKS)
        self._unused: OrderedDict[str, ChunkInfo] = OrderedDict()  # never blended; oldest first
        self.bytes_per_token = 0.0  # in one worker, of the latest learned chunk

    @property
    def has_pending_messages(self) -> bool:
        return bool(self._pending)

    def is_at_original_prefix(self, hit: Hit, turn: Turn) -> bool:
        """Such a hit is not blended, so that a conversation that only grows stays exact."""
        prefix_hash = self._prefix_hashes.get(hit.info.key)
        return prefix_hash is not None and prefix_hash == turn.get_prefix_hash(hit.start)

    def record_request(self, turn: Turn, blended_hits: Sequence[Hit]) -> None:
        """Moved messages earn credit without a hit too, so that encoding can resume."""
        credit = turn.num_moved_tokens
        for hit in blended_hits:
            if hit.info.key in self._prefix_hashes:
                self._unused.pop(hit.info.key, None)
                credit += _CREDIT_PER_BLENDED_TOKEN * len(hit)
        self._balance = min(self._balance + credit, self._max_balance)

    def add_turn(
        self,
        scope: LearningScope,
        turn: Turn,
        token_ids: TokenIds,
        stored_ranges: Sequence[tuple[int, int]],
        num_prompt_tokens: int,
    ) -> None:
        """Queue the messages of which `stored_ranges` has less than half.

        A long stored prefix, such as an edited file has, does not count as part of its message.
        """
        if self._balance <= 0:
            return
        is_stored = np.zeros(len(token_ids), np.bool_)
        for start, end in stored_ranges:
            is_stored[start:end] = True
        for group in _group_messages(turn.messages, num_prompt_tokens):
            start, end, records = group[0].start, group[-1].end, [each.record for each in group]
            for record in records:
                self._pending.pop(record, None)
            if (num_prefix_tokens := int(is_stored[start:end].argmin())) >= LEARNED_STEP_TOKENS:
                start += num_prefix_tokens
            if 2 * np.count_nonzero(is_stored[start:end]) < end - start:
                self._pending[records[0]] = _PendingMessage(
                    scope, token_ids[start:end].copy(), group[0].prefix_hash, records
                )
        while len(self._pending) > _MAX_PENDING_MESSAGES:
            self._pending.popitem(last=False)

    def drop_pending_messages(self) -> None:
        self._pending.clear()

    def step(self, tier_stats: Mapping[str, TierStats], *, is_idle: bool) -> None:
        """Remove one unused chunk, or queue the jobs of the latest message."""
        free_bytes = self._max_tier_bytes - tier_stats.get(self._tier_name, TierStats()).bytes
        if free_bytes < 0:
            self._remove_unused_chunk()
        if not (is_idle and self._pending and not self._jobs):
            return
        record, message = next(reversed(self._pending.items()))
        num_bytes = len(message.token_ids) * self.bytes_per_token
        if self._balance <= 0:
            self._pending.clear()
        elif num_bytes <= free_bytes:
            del self._pending[record]
            for each in message.records:
                each.is_encoded = True
            self._add_jobs(message)
        elif num_bytes > self._max_tier_bytes or not self._remove_unused_chunk():
            del self._pending[record]

    def _add_jobs(self, message: _PendingMessage) -> None:
        scope, registry = message.scope, self._registry
        if scope.deletion_epoch != registry.get_deletion_epoch(scope.tenant):
            return
        namespace = scope.get_namespace(registry)
        for token_ids in split_evenly(message.token_ids, namespace.max_chunk_tokens):
            info = make_learned_info(token_ids, namespace, scope.tenant)
            if not registry.is_in_memory(info):
                self._balance -= len(info)
                self._prefix_hashes[info.key], self._unused[info.key] = message.prefix_hash, info
                self._jobs.add(scope.make_spec(info, namespace), kind=JobKind.SPECULATIVE)
        while len(self._unused) > _MAX_TRACKED_CHUNKS:
            self._registry.invalidate([self._unused.popitem(last=False)[1]])

    def _remove_unused_chunk(self) -> bool:
        """Returns whether there was one."""
        while self._unused:
            _, info = self._unused.popitem(last=False)
            if self._registry.is_in_memory(info):
                self._registry.invalidate([info])
                return True
        return False


def _group_messages(messages: Sequence[Message], num_prompt_tokens: int) -> list[list[Message]]:
    """The messages that are not encoded yet, each alone, but a short question with its answer."""
    groups: list[list[Message]] = []
    for message in messages:
        if message.record.is_encoded:
            continue
        previous = groups[-1][-1] if groups else None
        if (
            previous
            and previous.end == message.start <= num_prompt_tokens < message.end
            and previous.end - previous.start <= _MAX_JOINED_QUESTION_TOKENS
        ):
            groups[-1].append(message)
        else:
            groups.append([message])
    return groups
