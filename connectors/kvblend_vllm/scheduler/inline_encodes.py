"""The blocking encode jobs of learned spans, and the requests that wait for them."""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from kvblend.blend.result import EncodeResult
from kvblend.chunk import ChunkInfo
from kvblend.matching.index import ChunkIndex, Hit
from kvblend_vllm.compat.scheduler import find_prefix_blocks, get_block_pool
from kvblend_vllm.metadata import EncodeSpec
from kvblend_vllm.scheduler.job_queue import AuxiliaryJobQueue, AuxiliaryJobState, JobKind
from kvblend_vllm.scheduler.request_state import RequestState

# vLLM looks past a request that waits, so without this limit its whole queue would start encodes.
_MAX_PENDING_TOKENS = 32768
# A wait ends after this many times its predicted time. Under load, jobs get a quarter of a step.
_TIMEOUT_RATIO = 8
_MIN_TIMEOUT_SECONDS = 1.0


@dataclass(frozen=True)
class _Wait:
    infos: list[ChunkInfo]
    own_keys: set[str]  # of the jobs that this request added
    deadline: float


class InlineEncodes:
    kv_cache_manager: Any  # set by `bind_kv_cache_manager`

    def __init__(self, jobs: AuxiliaryJobQueue) -> None:
        self._queue = jobs
        self._waits: dict[RequestState, _Wait] = {}
        # These three have the chunks that any request waits for, by key.
        self._index = ChunkIndex()
        self._jobs: dict[str, AuxiliaryJobState] = {}
        self._num_waiters: Counter[str] = Counter()
        self._num_pending_tokens = 0

    def __contains__(self, state: RequestState) -> bool:
        return state in self._waits

    @property
    def has_capacity(self) -> bool:
        return self._num_pending_tokens < _MAX_PENDING_TOKENS

    def find_pending_hits(self, state: RequestState, model_id: str) -> list[Hit]:
        """On the chunks that other requests of at least this priority wait for."""
        hits = self._index.find_hits(model_id, state.tenant, state.prompt_token_ids)
        return [
            hit
            for hit in hits
            if (order := self._jobs[hit.info.key].order) and order.priority <= state.order.priority
        ]

    def start_wait(self, state: RequestState, specs: Iterable[EncodeSpec], seconds: float) -> None:
        """`specs` have distinct keys, and `seconds` is their predicted time."""
        self._refresh_prefix_blocks(state)
        infos, own_keys = [], set()
        for spec in specs:
            if spec.key not in self._jobs:
                self._jobs[spec.key] = self._queue.add(spec, state.order, JobKind.LEARNED)
                self._index.add(spec.info)
                self._num_pending_tokens += len(spec.info)
                own_keys.add(spec.key)
            self._num_waiters[spec.key] += 1
            infos.append(spec.info)
        # The jobs of the other waiting requests run first.
        timeout = _MIN_TIMEOUT_SECONDS + _TIMEOUT_RATIO * seconds * (len(self._waits) + 1)
        self._waits[state] = _Wait(infos, own_keys, time.monotonic() + timeout)

    def take_finished_requests(self) -> list[RequestState]:
        """End the waits whose jobs have all finished or failed, and those that have timed out."""
        now = time.monotonic()
        states = [
            state
            for state, wait in self._waits.items()
            if now >= wait.deadline or all(self._jobs[info.key].result for info in wait.infos)
        ]
        for state in states:
            self.end_wait(state)
        return states

    def end_wait(self, state: RequestState) -> None:
        """Set `num_encoded_tokens`. Jobs that no request waits for move to the background."""
        if (wait := self._waits.pop(state, None)) is None:
            return
        for info in wait.infos:
            job = self._jobs[info.key]
            is_stored = isinstance(job.result, EncodeResult) and not job.result.error
            if is_stored and info.key in wait.own_keys:
                state.num_encoded_tokens += len(info)
            self._num_waiters[info.key] -= 1
            if not self._num_waiters[info.key]:
                del self._num_waiters[info.key], self._jobs[info.key]
                self._index.remove(info)
                self._num_pending_tokens -= len(info)
                self._queue.move_to_background(job)

    def _refresh_prefix_blocks(self, state: RequestState) -> None:
        """Make the request's prefix-cache hit the last that the jobs' scratch blocks evict."""
        groups, _ = find_prefix_blocks(self.kv_cache_manager, state.request)
        blocks = [block for block in chain.from_iterable(groups) if not block.is_null]
        block_pool = get_block_pool(self.kv_cache_manager)
        block_pool.touch(blocks)
        block_pool.free_blocks(reversed(blocks))
