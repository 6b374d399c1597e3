"""The queue of encode and audit jobs.

A job runs in scratch blocks from vLLM's pool, because vLLM leaves no other device memory free. A
blocking job holds its blocks like a request. A background job's blocks stay in the free queue: when
vLLM needs them, or resets its cache, it takes them and the job is cancelled.
"""

import heapq
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from itertools import count
from typing import NamedTuple

from kvblend_vllm.compat.kv_cache_groups import BlockSizes
from kvblend_vllm.compat.scheduler import BlockPool, KVCacheBlock, count_uncached_free_blocks
from kvblend_vllm.metadata import AuxiliaryJob, AuxiliaryResult, AuxiliarySpec
from kvblend_vllm.scheduler.leases import LeaseTable

_MAX_RUNNING_JOBS = 16
_MAX_RUNNING_JOBS_FOR_BACKGROUND = 4  # a background job starts only while fewer jobs are running
_MAX_WAITING_BACKGROUND_JOBS = 1024
# Background jobs evict cached blocks only from this least recently used part of the free blocks.
_MAX_EVICTED_RATIO = 1 / 8
_BACKGROUND_STEP_TOKENS = 256  # bounds how long a new request waits behind background work
_BACKGROUND_TOKEN_RATIO = 0.25  # background tokens for each token computed for requests
_MAX_TOKEN_CREDIT = 8 * _BACKGROUND_STEP_TOKENS


type _JobKey = tuple[str, JobKind]


class QueueOrder(NamedTuple):
    """A request's position in vLLM's queue. Lower values are scheduled first."""

    priority: int
    arrival_time: float


class JobKind(Enum):
    OTHER = auto()  # a document's chunk, or an audit
    LEARNED = auto()  # a span that has recurred
    SPECULATIVE = auto()  # text that may recur; it gets no token budget under load


@dataclass
class AuxiliaryJobState:
    spec: AuxiliarySpec
    order: QueueOrder | None  # of the first request that waits for it; None in the background
    kind: JobKind = JobKind.OTHER
    blocks: list[KVCacheBlock] = field(default_factory=list)  # while it runs
    result: AuxiliaryResult | None = None
    was_starved: bool = False  # it had to wait for free blocks

    @property
    def is_blocking(self) -> bool:
        return self.order is not None

    @property
    def key(self) -> _JobKey:
        """A document must not share a learned chunk's job, which saves to fewer tiers."""
        return self.spec.key, self.kind


class AuxiliaryJobQueue:
    block_pool: BlockPool  # set by `bind_kv_cache_manager`

    def __init__(self, block_sizes: BlockSizes, leases: LeaseTable) -> None:
        self._leases = leases
        self._block_sizes = block_sizes
        self._job_ids = count()
        # Waiting jobs are by their key, and running ones by their id.
        self._blocking: dict[_JobKey, AuxiliaryJobState] = {}
        self._background: dict[_JobKey, AuxiliaryJobState] = {}
        # (order, sequence number, job) of `_blocking`. `start_jobs` skips those that have left it.
        self._blocking_heap: list[tuple[QueueOrder, int, AuxiliaryJobState]] = []
        self._sequence_numbers = count()
        self._running: dict[int, AuxiliaryJobState] = {}
        self._cancelled_job_ids: list[int] = []
        self._token_credit = 0.0
        # Set while a blocking job waits for free blocks. Later requests must not take them.
        self.starved_order: QueueOrder | None = None

    def __len__(self) -> int:
        return len(self._blocking) + len(self._background) + len(self._running)

    @property
    def holds_blocks(self) -> bool:
        """Whether a blocking job is running."""
        return any(job.is_blocking for job in self._running.values())

    def add(
        self, spec: AuxiliarySpec, order: QueueOrder | None = None, kind: JobKind = JobKind.OTHER
    ) -> AuxiliaryJobState:
        """Add a blocking job, or without `order` a background job, which may be dropped.

        Specs with the same key and `kind` share one blocking and one background job.
        """
        job = AuxiliaryJobState(spec, order, kind)
        key = job.key
        for running in self._running.values():
            if running.key == key and running.is_blocking == job.is_blocking:
                return running
        if order is not None:
            if key not in self._blocking:
                heapq.heappush(self._blocking_heap, (order, next(self._sequence_numbers), job))
            return self._blocking.setdefault(key, job)
        has_capacity = len(self._background) < _MAX_WAITING_BACKGROUND_JOBS
        return self._background.setdefault(key, job) if has_capacity else job

    def move_to_background(self, job: AuxiliaryJobState) -> None:
        """Replace a blocking job by a background one. It does nothing if `job` has started."""
        if self._blocking.get(job.key) is job:
            del self._blocking[job.key]
            self.add(job.spec, kind=job.kind)

    def start_jobs(self) -> list[AuxiliaryJob]:
        """Allocate blocks for waiting jobs: the blocking ones first, in their requests' order."""
        started: list[AuxiliaryJob] = []
        self.starved_order = None
        while self._blocking_heap and len(self._running) < _MAX_RUNNING_JOBS:
            *_, job = self._blocking_heap[0]
            if self._blocking.get(job.key) is job:
                if self.block_pool.get_num_free_blocks() < self._count_blocks(job):
                    self.starved_order, job.was_starved = job.order, True
                    return started
                started.append(self._start_job(self._blocking.pop(job.key)))
            heapq.heappop(self._blocking_heap)
        while self._background and len(self._running) < _MAX_RUNNING_JOBS_FOR_BACKGROUND:
            key, job = next(iter(self._background.items()))
            if self._has_spare_blocks(job):
                started.append(self._start_job(job))
            elif self._running:
                break  # it may fit when those have finished; otherwise it is dropped
            del self._background[key]
        return started

    def finish_job(self, job_id: int, result: AuxiliaryResult) -> AuxiliaryJobState | None:
        """Returns None if the job was cancelled."""
        if (job := self._running.pop(job_id, None)) is None:
            return None
        job.result = result
        if not job.is_blocking:
            self.block_pool.touch(job.blocks)  # so that they move to the front of the free queue
        self.block_pool.free_blocks(job.blocks)
        self._leases.release(("job", job_id))
        return job

    def take_cancelled_job_ids(self) -> list[int]:
        job_ids, self._cancelled_job_ids = self._cancelled_job_ids, []
        return job_ids

    def drop_background_jobs(self) -> None:
        self._background.clear()
        for job_id in [job_id for job_id, job in self._running.items() if not job.is_blocking]:
            self._cancel_job(job_id)

    def fail_waiting_jobs(self, error_message: str) -> None:
        for job in self._blocking.values():
            job.result = job.spec.make_failure(error_message)
        self._blocking.clear()
        self.starved_order = None

    def add_token_credit(self, num_computed_tokens: int) -> None:
        """Count tokens that were computed for requests towards the background budget."""
        credit = self._token_credit + _BACKGROUND_TOKEN_RATIO * num_computed_tokens
        self._token_credit = min(credit, _MAX_TOKEN_CREDIT)

    def take_background_token_budget(self, *, is_idle: bool) -> int:
        """A whole step or 0, because a small forward pass costs nearly as much as a large one."""
        if is_idle:
            return _BACKGROUND_STEP_TOKENS
        is_speculative = all(job.kind is JobKind.SPECULATIVE for job in self._running.values())
        if is_speculative or self._token_credit < _BACKGROUND_STEP_TOKENS:
            return 0
        self._token_credit -= _BACKGROUND_STEP_TOKENS
        return _BACKGROUND_STEP_TOKENS

    def _count_blocks(self, job: AuxiliaryJobState) -> int:
        return self._block_sizes.count_blocks(job.spec.num_tokens)

    def _has_spare_blocks(self, job: AuxiliaryJobState) -> bool:
        """Whether a background job can start without evicting a recently used prefix."""
        background = (running for running in self._running.values() if not running.is_blocking)
        num_blocks = self._count_blocks(job) + sum(len(running.blocks) for running in background)
        if num_blocks <= _MAX_EVICTED_RATIO * self.block_pool.get_num_free_blocks():
            return True
        return count_uncached_free_blocks(self.block_pool, num_blocks) == num_blocks

    def _start_job(self, job: AuxiliaryJobState) -> AuxiliaryJob:
        job_id = next(self._job_ids)
        job.blocks = self.block_pool.get_new_blocks(self._count_blocks(job))
        self._running[job_id] = job
        flat_ids = [block.block_id for block in job.blocks]
        block_ids = self._block_sizes.split_blocks(flat_ids, job.spec.num_tokens)
        if job.order is None:
            self.block_pool.unpin_blocks(job.blocks, partial(self._cancel_job, job_id))
            return AuxiliaryJob(job_id, job.spec, block_ids, False, {}, priority=0)
        leases = self._leases.acquire(("job", job_id), job.spec.chunk_infos)
        return AuxiliaryJob(job_id, job.spec, block_ids, True, leases, job.order.priority)

    def _cancel_job(self, job_id: int, reused_block: object = None) -> None:
        if self._running.pop(job_id, None):
            self._cancelled_job_ids.append(job_id)
