"""The connector's scheduler hooks, which order the work and dispatch it to the workers."""

import math
from collections import Counter
from typing import TYPE_CHECKING, Any

from kvblend.config import Settings
from kvblend.matching.registry import ChunkRegistry
from kvblend.planning.audit_policy import AuditPolicy
from kvblend.planning.planner import Candidates
from kvblend.planning.speculation import SpeculationLoss
from kvblend.store.base import TierStats
from kvblend.usage import SkipReason
from kvblend_vllm.compat.common import load_tokenizer, logger
from kvblend_vllm.compat.kv_cache_groups import BlockSizes
from kvblend_vllm.compat.scheduler import (
    SchedulerView,
    get_block_pool,
    restore_block_hashes,
)
from kvblend_vllm.identity import compute_model_fingerprints
from kvblend_vllm.metadata import (
    KVBlendConnectorMetadata,
    KVBlendWorkerMetadata,
    LoRASpec,
    WorkerProperties,
)
from kvblend_vllm.metrics import KVBlendConnectorStats
from kvblend_vllm.scheduler.blends import BlendCoordinator
from kvblend_vllm.scheduler.documents import DocumentRequests
from kvblend_vllm.scheduler.job_queue import AuxiliaryJobQueue, QueueOrder
from kvblend_vllm.scheduler.job_results import JobResultHandler
from kvblend_vllm.scheduler.learning import LearningCoordinator
from kvblend_vllm.scheduler.leases import LeaseTable
from kvblend_vllm.scheduler.lookups import PromptLookups
from kvblend_vllm.scheduler.lora import LoRADigests
from kvblend_vllm.scheduler.prefetch import Prefetcher
from kvblend_vllm.scheduler.request_state import RequestPhase, RequestState
from kvblend_vllm.scheduler.responses import ResponseTracker
from kvblend_vllm.scheduler.self_check import check_hash_salting
from kvblend_vllm.scheduler.weight_checks import WeightChecks

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request

# Blends get the tokens that vLLM leaves unused in a step, and at least this fraction of the step.
_MIN_TOKEN_BUDGET_RATIO = 1 / 4


class KVBlendConnectorScheduler:
    # Both are set by `bind_kv_cache_manager`.
    _vllm_scheduler: SchedulerView
    _blends: BlendCoordinator

    def __init__(self, config: VllmConfig, settings: Settings, kv_cache_config: Any) -> None:
        self._config, self._settings = config, settings
        self._has_priorities = config.scheduler_config.policy == "priority"
        self._max_num_batched_tokens = config.scheduler_config.max_num_batched_tokens
        self._block_sizes = block_sizes = BlockSizes.from_config(kv_cache_config)
        num_blocks = kv_cache_config.num_blocks - 1  # less the null block
        max_model_len = min(config.model_config.max_model_len, block_sizes.get_capacity(num_blocks))
        tokenizer = load_tokenizer(config)
        self._registry = ChunkRegistry(
            settings,
            tokenizer,
            compute_model_fingerprints(config) if settings.has_shared_tier else [],
            max_model_len,
            is_recurrent=bool(block_sizes.recurrent_group_ids),
        )
        self._leases = LeaseTable(block_sizes)
        self._jobs = AuxiliaryJobQueue(block_sizes, self._leases)
        parallel = config.parallel_config
        num_shards = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
        self._documents = DocumentRequests(
            self._registry,
            self._jobs,
            num_shards if settings.has_shared_tier else 1,
            is_read_only=settings.read_only,
        )
        self._weight_checks = WeightChecks()
        self._lora_digests = LoRADigests(self._registry)
        self._lookups = PromptLookups(self._registry)
        self._prefetcher = Prefetcher(
            self._registry, self._lookups, self._lora_digests, self._leases
        )
        self._learning = LearningCoordinator(
            settings,
            tokenizer,
            self._registry,
            self._lookups,
            self._jobs,
            max_model_len=max_model_len,
            num_shards=num_shards,
        )
        self._has_cost_profile = False  # the workers report it in the first step
        self._audit_policy = AuditPolicy(settings.audit_share)
        self._job_results = JobResultHandler(
            settings, self._registry, self._jobs, self._learning, self._audit_policy
        )
        self._states: dict[str, RequestState] = {}  # by request id
        self._responses = ResponseTracker()
        self._metadata = KVBlendConnectorMetadata()  # of the next step
        self._stats = KVBlendConnectorStats()
        self._tier_stats: dict[str, TierStats] = {}  # as last reported
        self.forward_token_totals: Counter[str] = Counter()  # by queue, since start-up

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        self._vllm_scheduler = SchedulerView()
        block_pool = get_block_pool(kv_cache_manager)
        check_hash_salting(self._config, block_pool)
        self._jobs.block_pool = self._leases.block_pool = block_pool
        self._blends = BlendCoordinator(
            self._config,
            self._registry,
            self._leases,
            self._audit_policy,
            self._states,
            kv_cache_manager=kv_cache_manager,
            block_sizes=self._block_sizes,
            use_cost_model=self._settings.cost_model,
        )
        self._learning.bind_kv_cache_manager(kv_cache_manager, self._blends)

    def on_new_request(self, request: Request) -> None:
        order = QueueOrder(request.priority if self._has_priorities else 0, request.arrival_time)
        state = self._states[request.request_id] = RequestState(request, self._settings, order)
        self._blends.add_request(state)
        self._responses.add_request(request)
        if self._settings.has_shared_tier:
            self._prefetcher.add_request(state)

    def may_load_async(self, request: Request) -> bool:
        """vLLM asks only if it limits the number of asynchronous loads."""
        state = self._states[request.request_id]
        if state.phase is RequestPhase.NEW:
            return bool(request.lora_request or self._lookups.find_hits(state, None).hits)
        return state.phase is not RequestPhase.BYPASSED and bool(state.candidates.hits)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> int | None:
        """How many tokens after `num_computed_tokens` a blend would supply.

        None makes vLLM ask again in a later step. Side effects: the first call starts a request's
        document operation, looks the prompt up and learns from it; any call may queue a prefetch.
        """
        state = self._states[request.request_id]
        if self._must_wait(state, num_computed_tokens):
            return None
        if state.phase is RequestPhase.BYPASSED:
            return 0
        if not (state.options.is_document_request or self._responses.can_report_blend(request)):
            restore_block_hashes(request)  # it may have inherited the salts of a previous turn
            state.discard_blend(state.skip_reason or SkipReason.LATE_PROMPT)
            return None  # vLLM must repeat its prefix lookup
        if not self._has_cost_profile:
            return None
        if not self._weight_checks.is_verified:
            self._weight_checks.request_check()
            return None
        if state.phase is RequestPhase.NEW:
            # Not in `on_new_request`: vLLM also adds requests while it sleeps, without weights.
            if request.lora_request and not self._lora_digests.poll_request(state):
                return None
            if state.skip_reason is SkipReason.LORA_FAILED:
                return 0
            if state.options.is_document_request and not self._documents.poll_request(state):
                return None
            self._match_prompt(state)
        if self._learning.is_waiting(state):  # after the weight check, which its jobs need
            return None
        if (decision := self._blends.plan_blend(state, num_computed_tokens)) is None:
            return None
        self._metadata.chunks_to_prefetch += decision.prefetch
        self._learning.learn_prompt(state, decision, num_computed_tokens)
        if self._learning.is_waiting(state):
            return None
        return 0 if decision.skip_reason else decision.plan.end - num_computed_tokens

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        """After a blend, vLLM calls this again when it schedules the request."""
        state = self._states[request.request_id]
        if job := self._blends.start_blend(state, blocks, num_external_tokens):
            self._metadata.blend_jobs.append(job)
        else:
            self._prefetcher.remove_request(request.request_id)
            self._responses.record_usage(request, state.build_usage())

    def build_connector_meta(self, scheduler_output: Any) -> KVBlendConnectorMetadata:
        num_scheduled_tokens = scheduler_output.total_num_scheduled_tokens
        self._blends.borrowed_blocks.cancel_reservation()
        self._documents.poll_tasks()
        self._learning.step(self._tier_stats, is_idle=self._can_run_jobs and not self._states)
        self._apply_shared_tier_events()
        self._jobs.add_token_credit(num_scheduled_tokens)
        metadata, self._metadata = self._metadata, KVBlendConnectorMetadata()
        metadata.weight_check_id = self._weight_checks.take_requested_id()
        metadata.lora_queries = self._lora_digests.take_queries()
        if self._can_run_jobs:
            metadata.request_prefetches = self._prefetcher.take_batch()
            metadata.auxiliary_jobs = self._jobs.start_jobs()
            # Waiting requests do not count as load: they may be waiting for a job.
            is_idle = not (num_scheduled_tokens or self._is_blending or self._jobs.holds_blocks)
            budget = self._jobs.take_background_token_budget(is_idle=is_idle)
            metadata.background_token_budget = budget
        metadata.released_req_ids = self._prefetcher.take_released_req_ids()
        metadata.cancelled_job_ids = self._jobs.take_cancelled_job_ids()
        metadata.revoked_leases = self._leases.take_revoked()
        metadata.step_estimate = self._blends.estimate_step(scheduler_output)
        metadata.is_exclusive = len(self._states) == 1 and not num_scheduled_tokens
        min_budget = math.ceil(self._max_num_batched_tokens * _MIN_TOKEN_BUDGET_RATIO)
        metadata.token_budget = max(self._max_num_batched_tokens - num_scheduled_tokens, min_budget)
        return metadata

    def update_connector_output(self, metadata: KVBlendWorkerMetadata | None) -> None:
        """Call with every output of the workers: after it, vLLM may cache a blend's blocks."""
        self._blends.isolation.salt_block_hashes()
        if metadata is None:
            return
        if not self._has_cost_profile:
            self._apply_worker_properties(metadata.properties)
        self._blends.cost_model.profile, self._has_cost_profile = metadata.cost_profile, True
        for timing in metadata.timings:
            if timing.estimate:
                self._blends.cost_model.record(timing.estimate, timing.seconds)
            for phase, seconds in timing.phase_seconds.items():
                self._stats.record("phase_seconds", seconds, phase)
        for queue_name, num_tokens in metadata.forward_tokens.items():
            self.forward_token_totals[queue_name] += num_tokens
            self._stats.record("forward_tokens", num_tokens, queue_name)
        self._registry.apply_worker_events(metadata.cache_events)
        for check_id, has_changed in metadata.weight_checks.items():
            self._weight_checks.finish_check(check_id)
            if has_changed:
                self._abandon_chunks()
        self._lora_digests.finish_queries(metadata.lora_digests)
        for lora in metadata.outdated_loras:
            self._abandon_lora(lora)
        self._stats.record_tiers(metadata.tier_stats, self._tier_stats)
        self._tier_stats = metadata.tier_stats
        invalidated_infos = self._job_results.finish_jobs(metadata.job_results, self._stats)
        self._metadata.chunks_to_invalidate += invalidated_infos
        self._learning.finish_waits()
        for request_id, result in metadata.blend_results.items():
            self._jobs.add_token_credit(result.num_forward_tokens)
            self._blends.finish_blend(request_id, result)
            self._prefetcher.remove_request(request_id)
        self._prefetcher.finish_loads(metadata.prefetched_keys)

    def request_finished(self, request: Request) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` of the request's last output."""
        state = self._states.pop(request.request_id, None)
        if state is None:
            return None
        state.hash_chain.is_loading = False
        self._learning.finish_request(state)
        self._prefetcher.remove_request(request.request_id)
        if state.phase is RequestPhase.BLENDING:
            self._metadata.aborted_req_ids.append(request.request_id)
        usage = state.build_usage()
        if request.num_output_tokens and not state.options.is_document_request:
            self._stats.record_request(usage)
            self._blends.record_output(request)
            self._job_results.submit_audit_if_sampled(state)
        return self._responses.finish_request(request, usage)

    def take_events(self) -> None:
        """vLLM calls this hook in every step, between collecting its outputs and sending them."""
        self._responses.annotate_step_outputs()

    def get_kv_connector_stats(self) -> KVBlendConnectorStats | None:
        """Returns the stats since the last call, and resets them."""
        # This is the last hook before vLLM publishes a step's KV events.
        self._blends.isolation.event_filter.filter_pending_events()
        if self._stats.is_empty():
            return None
        stats, self._stats = self._stats, KVBlendConnectorStats()
        stats.record("indexed_chunks", self._registry.num_chunks)
        return stats

    def has_pending_push_work(self) -> bool:
        """Whether the engine must keep stepping. A pause completes only when this is False.

        Side effect: during a pause in `keep` mode, it releases the blocks of finished blends. vLLM
        calls no other hook between that pause and its reset of the prefix cache.
        """
        if self._vllm_scheduler.is_frozen:
            self._release_blended_blocks()
        if not self._can_run_jobs:
            return self._is_blending or self._jobs.holds_blocks
        has_idle_work = self._learning.has_pending_messages and not self._states
        has_tasks = self._jobs or self._documents or has_idle_work
        return bool(has_tasks or self._metadata.chunks_to_invalidate)

    def has_pending_block_frees(self) -> bool:
        """Whether a job or a blend holds blocks that it frees soon. Then vLLM preempts nobody."""
        return (
            self._jobs.holds_blocks
            or bool(self._blends.borrowed_blocks)
            or any(
                state.phase is RequestPhase.BLENDING and self._leases.is_held_by(request_id)
                for request_id, state in self._states.items()
            )
        )

    def reset_cache(self) -> None:
        """vLLM calls this on a pause or sleep, after which the weights may be replaced."""
        self._weight_checks.invalidate()
        self._jobs.drop_background_jobs()
        self._learning.drop_pending_messages()

    def shutdown(self) -> None:
        self._registry.close()

    @property
    def _can_run_jobs(self) -> bool:
        return self._weight_checks.is_verified and not self._vllm_scheduler.is_paused

    @property
    def _is_blending(self) -> bool:
        return any(state.phase is RequestPhase.BLENDING for state in self._states.values())

    def _apply_worker_properties(self, properties: WorkerProperties) -> None:
        self._leases.is_enabled = properties.accepts_leases
        self._prefetcher.worker_properties = properties
        self._audit_policy.reset(
            needs_calibration=properties.needs_calibration and self._settings.calibrate
        )
        if properties.zeroes_draft_kv:
            self._blends.speculation_loss = SpeculationLoss(self._config.num_speculative_tokens)

    def _must_wait(self, state: RequestState, num_computed_tokens: int) -> bool:
        reserved_order = self._documents.get_reserved_order()
        if reserved_order and state.order > reserved_order and self._can_run_jobs:
            return True
        if self._responses.must_wait(state.request):
            return True
        return self._blends.is_prefix_in_progress(state, num_computed_tokens)

    def _release_blended_blocks(self) -> None:
        """vLLM resets its cache only if no waiting request holds blocks."""
        for state in self._states.values():
            is_blended = state.blend_spec and state.phase is RequestPhase.MATCHED
            if is_blended and self._vllm_scheduler.release_loaded_blocks(state.request):
                restore_block_hashes(state.request)
                state.discard_blend(SkipReason.PAUSED)

    def _abandon_chunks(self) -> None:
        """The weights have changed, so no existing chunk may hit again."""
        logger.warning("kvblend found new weights, and ignores earlier chunks until a restart")
        self._registry.reset()
        self._audit_policy.reset(needs_calibration=self._audit_policy.needs_calibration)
        self._jobs.drop_background_jobs()
        self._jobs.fail_waiting_jobs("the model's weights have changed")
        for state in self._states.values():
            state.candidates = Candidates()

    def _abandon_lora(self, lora: LoRASpec) -> None:
        """The adapter no longer has `lora.digest`, so its requests must not blend those chunks."""
        self._lora_digests.invalidate(lora)
        for state in self._states.values():
            if state.lora == lora:
                self._learning.cancel_wait(state)
                state.candidates = Candidates()

    def _apply_shared_tier_events(self) -> None:
        self._metadata.chunks_to_invalidate += self._registry.apply_shared_tier_events()

    def _match_prompt(self, state: RequestState) -> None:
        """Set `state.candidates`, and pass the prompt to the learner."""
        self._apply_shared_tier_events()
        lookup = self._lookups.find_hits(state, state.lora_digest)
        state.candidates, state.phase = lookup.candidates, RequestPhase.MATCHED
        if self._settings.can_learn:
            self._learning.add_request(state, lookup.hits)
