"""The connector's worker hooks: they run the scheduler's jobs within each step's token budget."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch

from kvblend.blend.forward import ForwardCoroutine
from kvblend.blend.result import BlendResult, PhaseTimer
from kvblend.blend.runner import MAX_QUEUED_FORWARDS, ForwardTask, gather_from_stages
from kvblend.config import Settings
from kvblend.device import Interval, Marker
from kvblend_vllm.compat.common import logger
from kvblend_vllm.metadata import (
    AuxiliaryJob,
    BlendJob,
    KVBlendConnectorMetadata,
    KVBlendWorkerMetadata,
)
from kvblend_vllm.worker.engine import VllmEngine
from kvblend_vllm.worker.jobs import JobExecutor
from kvblend_vllm.worker.lora import LoRAError, LoRAResolver
from kvblend_vllm.worker.memory_reservation import MAX_RECURRENT_BACKGROUND_JOBS, MAX_RECURRENT_JOBS
from kvblend_vllm.worker.pipeline.startup import initialize_stage
from kvblend_vllm.worker.prefetch import PrefetchTable
from kvblend_vllm.worker.startup import get_worker_properties, initialize_worker
from kvblend_vllm.worker.timings import TimingQueue
from kvblend_vllm.worker.weights import WeightMonitor

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_MAX_ACTIVE_JOBS = 16  # each keeps its chunks in memory, even after a tier has evicted them


@dataclass
class _RunningJob:
    job: BlendJob | AuxiliaryJob
    task: ForwardTask[Any]
    seq_len: int
    timer: PhaseTimer | None = None  # of a blend
    is_exclusive: bool = True  # the engine has had no other work since the job started


class KVBlendConnectorWorker:
    def __init__(
        self,
        config: VllmConfig,
        settings: Settings,
        engine: VllmEngine,
        kv_cache_config: Any,
    ) -> None:
        self._engine = engine
        initialize = initialize_stage if engine.stage else initialize_worker
        self._kv_cache, self._store, self._runtime = initialize(
            config, settings, engine, kv_cache_config
        )
        self._weight_monitor = WeightMonitor(engine, engine.model)
        self._lora_resolver = LoRAResolver(engine)
        self._prefetch_table = PrefetchTable(self._runtime.loader)
        self._job_executor = JobExecutor(
            engine, self._kv_cache, self._runtime, self._lora_resolver, self._prefetch_table
        )
        self._properties = get_worker_properties(engine, settings)
        self._max_active_jobs = (_MAX_ACTIVE_JOBS, _MAX_ACTIVE_JOBS)  # blocking, and background
        if engine.recurrent_specs:
            self._max_active_jobs = (MAX_RECURRENT_JOBS, MAX_RECURRENT_BACKGROUND_JOBS)
        self._blocking_jobs: list[_RunningJob] = []  # blends, and jobs that a request waits for
        self._background_jobs: list[_RunningJob] = []
        self._weight_checks: list[ForwardCoroutine[None]] = []
        self._metadata = KVBlendWorkerMetadata()  # of this step
        self._has_updates = True  # the first step reports the cost profile
        self._timings = TimingQueue()
        self._step_start: Marker | None = None
        self._finished_req_ids: set[str] = set()
        self._failed_req_ids: set[str] = set()

    @torch.inference_mode()
    def bind_connector_metadata(self, metadata: KVBlendConnectorMetadata) -> None:
        """Runs before vLLM's forward pass, which prefetching thus overlaps."""
        self._update_store(metadata)
        self._step_start = Marker(self._engine.device) if metadata.step_estimate else None

    @torch.inference_mode()
    def wait_for_save(self, metadata: KVBlendConnectorMetadata) -> None:
        """Runs after vLLM's forward pass. It queues work on the device, and does not wait."""
        if metadata.step_estimate and self._step_start:
            interval = Interval(self._step_start, Marker(self._engine.device))
            self._timings.add_step(metadata.step_estimate, interval)
        if pipeline := self._engine.pipeline:
            pipeline.start_step()
        self._advance_weight_checks(metadata.weight_check_id)
        for query_id, lora_request in metadata.lora_queries.items():
            lora = self._lora_resolver.resolve(lora_request, reload=True)
            self._metadata.lora_digests[query_id] = lora.digest if lora else None
            self._has_updates = True
        self._submit_jobs(metadata)
        # A new request waits behind all queued device work, so one background pass is queued.
        max_blocking, max_background = self._max_active_jobs
        blocking_limits = metadata.token_budget, MAX_QUEUED_FORWARDS, max_blocking
        background_limits = metadata.background_token_budget, 1, max_background
        forward_tokens = self._metadata.forward_tokens
        for queue_name, queue, (token_budget, max_queued_forwards, max_jobs) in (
            ("request_path", self._blocking_jobs, blocking_limits),
            ("background", self._background_jobs, background_limits),
        ):
            if not queue:
                continue
            self._has_updates = True
            num_tokens = self._runtime.runner.step(
                self._get_active_tasks(islice(queue, max_jobs)), token_budget, max_queued_forwards
            )
            forward_tokens[queue_name] = forward_tokens.get(queue_name, 0) + num_tokens
            for running in queue:
                running.is_exclusive &= metadata.is_exclusive
                if running.task.is_done:
                    self._record_result(running)
            queue[:] = [running for running in queue if not running.task.is_done]

    def take_finished(self) -> tuple[set[str], set[str]]:
        """The requests whose blends have ended since the last call, and those that have no KV."""
        req_ids = self._finished_req_ids, self._failed_req_ids
        self._finished_req_ids, self._failed_req_ids = set(), set()
        return req_ids

    def build_connector_worker_meta(self) -> KVBlendWorkerMetadata | None:
        cache_events, timings = self._store.take_events(), self._timings.take_complete()
        if pipeline := self._engine.pipeline:
            pipeline.finish_step(cache_events)
        prefetched_keys = self._prefetch_table.take_loaded_keys()
        if not (cache_events or timings or prefetched_keys or self._has_updates):
            return None
        metadata, self._metadata = self._metadata, KVBlendWorkerMetadata()
        metadata.outdated_loras = self._job_executor.take_outdated_loras()
        self._has_updates = False
        if self._engine.shard != 0:
            return None
        metadata.cache_events, metadata.timings = cache_events, timings
        metadata.prefetched_keys = prefetched_keys
        metadata.cost_profile = self._runtime.cost_profile
        metadata.tier_stats = self._store.get_stats()
        metadata.properties = self._properties
        return metadata

    def shutdown(self) -> None:
        self._store.close()

    def _advance_weight_checks(self, new_check_id: int | None) -> None:
        """A check ends in its first step, unless pipeline stages must agree on it."""
        if new_check_id is not None:
            self._weight_checks.append(self._check_weights(new_check_id))
        for check in self._weight_checks.copy():
            try:
                next(check)
            except StopIteration:
                self._weight_checks.remove(check)

    def _check_weights(self, check_id: int) -> ForwardCoroutine[None]:
        changes = yield from gather_from_stages(self._engine, self._weight_monitor.detect_change)
        self._metadata.weight_checks[check_id] = has_changed = any(changes)
        self._has_updates = True
        if has_changed:
            self._store.clear()
            self._runtime.encoder.clear_cache()
            self._runtime.blender.context_offset = None  # it was measured with the old weights

    def _update_store(self, metadata: KVBlendConnectorMetadata) -> None:
        store, shard = self._store, self._engine.shard
        if metadata.chunks_to_invalidate:
            store.invalidate([info.with_tp_rank(shard) for info in metadata.chunks_to_invalidate])
        for info, lease_id in metadata.revoked_leases:
            store.remove_block_copy(info.with_tp_rank(shard), lease_id)
        for request_id in metadata.released_req_ids:
            self._prefetch_table.release(request_id)
        if metadata.request_prefetches:
            self._prefetch_table.start_loads(metadata.request_prefetches)
        if metadata.chunks_to_prefetch:
            self._runtime.loader.load_chunks(metadata.chunks_to_prefetch)

    def _submit_jobs(self, metadata: KVBlendConnectorMetadata) -> None:
        task: ForwardTask[Any]
        for blend_job in metadata.blend_jobs:
            timer = PhaseTimer(self._engine.device)
            task = ForwardTask(self._job_executor.run_blend_job(blend_job, timer))
            self._blocking_jobs.append(_RunningJob(blend_job, task, blend_job.spec.plan.end, timer))
        for job in metadata.auxiliary_jobs:
            queue = self._blocking_jobs if job.is_blocking else self._background_jobs
            task = ForwardTask(self._job_executor.run_auxiliary_job(job))
            queue.append(_RunningJob(job, task, job.spec.num_tokens))
        self._blocking_jobs.sort(key=lambda running: running.job.priority)
        for running in self._background_jobs if metadata.cancelled_job_ids else ():
            if (
                isinstance(running.job, AuxiliaryJob)
                and running.job.job_id in metadata.cancelled_job_ids
            ):
                running.task.cancel()
        if aborted_req_ids := metadata.aborted_req_ids:
            for running in self._blocking_jobs:
                if isinstance(running.job, BlendJob) and running.job.request_id in aborted_req_ids:
                    running.task.cancel()

    def _get_active_tasks(self, queue: Iterable[_RunningJob]) -> Iterator[ForwardTask[Any]]:
        num_tokens = 0
        for running in queue:
            if num_tokens and num_tokens + running.seq_len > self._kv_cache.max_open_tokens:
                return
            num_tokens += running.seq_len
            yield running.task

    def _record_result(self, running: _RunningJob) -> None:
        job, task = running.job, running.task
        if task.error and self._engine.is_distributed and not isinstance(task.error, LoRAError):
            # The other workers may be inside a collective, where they would wait indefinitely.
            raise task.error
        if task.error:
            logger.error("kvblend could not run the model", exc_info=task.error)
        if isinstance(job, AuxiliaryJob):
            result = task.result or job.spec.make_failure(repr(task.error))
            self._metadata.job_results[job.job_id] = result
            return
        self._prefetch_table.release(job.request_id)
        # An aborted request is reported too: vLLM holds its blocks until then.
        self._finished_req_ids.add(job.request_id)
        self._metadata.blend_results[job.request_id] = task.result or BlendResult(has_failed=True)
        plan = job.spec.plan
        if running.timer and task.result:
            # The time of a blend with failed loads does not calibrate the cost model.
            is_complete = task.result.num_matched_tokens == plan.num_matched_tokens
            time_shares = None if running.is_exclusive else task.forward_time_shares
            self._timings.add_blend(
                job.estimate if is_complete else None, running.timer, time_shares
            )
        if task.error:
            self._failed_req_ids.add(job.request_id)
