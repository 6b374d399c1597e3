"""The scheduler's side of a blend: the planner's inputs, and the bookkeeping of its decision."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kvblend.blend.result import BlendResult
from kvblend.matching.registry import ChunkRegistry
from kvblend.planning.audit_policy import AuditPolicy
from kvblend.planning.cost_model import CostModel, Estimate
from kvblend.planning.plan import BlendSpec, Plan, make_plan
from kvblend.planning.planner import (
    Decision,
    PlanningContext,
    build_blend_spec,
    get_calibration_estimate,
    is_forced,
    plan_request,
)
from kvblend.planning.savings import SavingsLedger
from kvblend.planning.speculation import SpeculationLoss
from kvblend.usage import SkipReason
from kvblend_vllm.compat.kv_cache_groups import BlockSizes
from kvblend_vllm.compat.scheduler import (
    CachedGroup,
    SaltedEventFilter,
    get_block_pool,
    set_num_external_cached_tokens,
)
from kvblend_vllm.metadata import BlendJob
from kvblend_vllm.scheduler.borrowed_blocks import BorrowedBlocks
from kvblend_vllm.scheduler.estimator import (
    count_waited_steps,
    estimate_decode_step,
    estimate_prefill_step,
)
from kvblend_vllm.scheduler.leases import LeaseTable
from kvblend_vllm.scheduler.prefix_cache import PrefixCacheIsolation
from kvblend_vllm.scheduler.recurrence import RecurrenceTracker
from kvblend_vllm.scheduler.request_state import RequestPhase, RequestState

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request


class BlendCoordinator:
    def __init__(
        self,
        config: VllmConfig,
        registry: ChunkRegistry,
        leases: LeaseTable,
        audit_policy: AuditPolicy,
        states: Mapping[str, RequestState],
        *,
        kv_cache_manager: Any,
        block_sizes: BlockSizes,
        use_cost_model: bool,
    ) -> None:
        """`states` is the scheduler's table of requests, which this class only reads."""
        self._registry, self._leases = registry, leases
        self._audit_policy, self._states = audit_policy, states
        self._has_prefix_cache = config.cache_config.enable_prefix_caching
        self._has_segments = bool(block_sizes.recurrent_group_ids)
        self.cost_model = CostModel(config.scheduler_config.max_num_batched_tokens)
        self._use_cost_model = use_cost_model
        self.speculation_loss: SpeculationLoss | None = None  # set if blends zero draft KV
        self.borrowed_blocks = BorrowedBlocks(
            kv_cache_manager, block_sizes, config.num_speculative_tokens
        )
        block_pool = get_block_pool(kv_cache_manager)
        self._group = group = CachedGroup(kv_cache_manager, block_sizes.sizes)
        self.isolation = PrefixCacheIsolation(
            group, SaltedEventFilter(block_pool), enable_prefix_caching=self._has_prefix_cache
        )
        num_cache_tokens = (block_pool.num_gpu_blocks - 1) * group.block_size
        self._recurrence = RecurrenceTracker(group, num_cache_tokens)
        self._savings = SavingsLedger(group.block_size, num_cache_tokens)
        # By request id: the first salt of a conversation whose cached blocks that blend is writing.
        self._locked_salts: dict[str, tuple[int, bytes]] = {}

    @property
    def is_saving_tokens(self) -> bool:
        return self._savings.is_saving_tokens

    def add_request(self, state: RequestState) -> None:
        if self._has_prefix_cache:
            state.exact_hashes = tuple(self._group.get_hashes(state.request))
        if state.phase is RequestPhase.NEW:
            state.hash_chain = self.isolation.create_chain(state.request, state.prompt_token_ids)

    def record_output(self, request: Request) -> None:
        if self.speculation_loss:
            self.speculation_loss.record_output(request.num_output_tokens, request.max_tokens)

    def estimate_step(self, scheduler_output: Any) -> Estimate | None:
        """None if the cost model has no use for the time of vLLM's step."""
        estimate = estimate_prefill_step(self.cost_model, scheduler_output, self._states)
        if self.speculation_loss and not estimate:
            return estimate_decode_step(self.cost_model, scheduler_output)
        return estimate

    def is_prefix_in_progress(self, state: RequestState, num_computed_tokens: int) -> bool:
        hashes, priority = state.exact_hashes, state.order.priority
        return self._recurrence.is_prefix_in_progress(hashes, num_computed_tokens, priority)

    def plan_blend(self, state: RequestState, num_computed_tokens: int) -> Decision | None:
        """Record the planner's decision in `state`. None if vLLM must repeat its prefix lookup."""
        self.borrowed_blocks.cancel_reservation()
        context = self.build_context(state, num_computed_tokens)
        state.num_lost_tokens = context.recurring_end - num_computed_tokens
        # The blend of a previous turn may also start while this request waits.
        may_have_previous_turn = state.decision is None or state.num_lost_tokens
        if may_have_previous_turn and self._follow_previous_turn(state, num_computed_tokens):
            return None
        is_writing = context.inherited_staleness is not None
        if is_writing and state.hash_chain.salts[0] in self._locked_salts.values():
            return None
        decision = plan_request(state.prompt_token_ids, state.candidates, state.options, context)
        if not (
            decision.skip_reason or self.borrowed_blocks.reserve(state.request, num_computed_tokens)
        ):
            context = replace(context, has_free_blocks=False)
            decision = plan_request(
                state.prompt_token_ids, state.candidates, state.options, context
            )
        state.apply_decision(decision, num_computed_tokens)
        return decision

    def start_blend(
        self, state: RequestState, blocks: Any, num_external_tokens: int
    ) -> BlendJob | None:
        """Act on the decision for a request that vLLM has allocated. None if there is no blend."""
        request, options, priority = state.request, state.options, state.order.priority
        if (decision := state.take_decision()) is None:
            return None
        if not (is_forced(options) or request.num_preemptions):
            self._savings.record_decision(decision, state.exact_hashes, state.num_lost_tokens)
        if decision.skip_reason is SkipReason.CALIBRATING:
            context = self.build_context(state, decision.plan.start)
            state.withheld_spec = self._build_spec(state, decision.plan, context)
        if decision.skip_reason or not num_external_tokens:
            state.skip_reason = decision.skip_reason or SkipReason.OTHER_CONNECTOR
            return None
        plan = decision.plan
        if (end := plan.start + num_external_tokens) != plan.end:
            token_ids = state.prompt_token_ids[:end]
            plan = make_plan(token_ids, plan.hits, plan.start, has_segments=plan.has_segments)
            if plan.end != end:
                plan = make_plan(token_ids, (), plan.start)
        context = self.build_context(state, plan.start)
        if plan.has_stale_tokens:
            self.isolation.add_blend(request, state.hash_chain, plan, options)
        if plan.hits and not options.store:
            self._recurrence.start_blend(state.exact_hashes, plan, state.hash_chain, priority)
        if plan.is_later_turn:
            self._locked_salts[request.request_id] = state.hash_chain.salts[0]
        spec = self._build_spec(state, plan, context)
        if self._has_prefix_cache and not options.store:
            checkpoints = self.borrowed_blocks.list_checkpoints(
                request, plan, context.recurring_end
            )
            spec = replace(spec, checkpoints=checkpoints)
        state.start_blend(spec)
        estimate = None  # the cost model does not predict the work on inherited tokens
        if not plan.is_later_turn:
            estimate = get_calibration_estimate(plan, options, context)  # before the new leases
        # A chunk from a shared tier gets a lease on its next hit.
        infos = filter(self._registry.is_in_memory, (hit.info for hit in plan.hits))
        block_ids = self.borrowed_blocks.borrow(request.request_id, blocks, spec)
        leases = self._leases.acquire(request.request_id, infos)
        next_token_ids = state.prompt_token_ids[plan.end : plan.end + 1]
        return BlendJob(
            request.request_id,
            spec,
            block_ids,
            leases,
            estimate,
            priority,
            next_token_ids,
            state.lora,
        )

    def finish_blend(self, request_id: str, result: BlendResult) -> None:
        self._leases.release(request_id)
        self._locked_salts.pop(request_id, None)
        state = self._states.get(request_id)
        if state and not result.has_failed:
            self.borrowed_blocks.cache_checkpoints(state.request)
        self.borrowed_blocks.release(request_id)
        if state is None:  # it was aborted
            return
        assert state.blend_spec and state.decision
        request, plan = state.request, state.blend_spec.plan
        state.finish_blend(plan, result)
        state.hash_chain.record_blend(plan, result.staleness)
        num_reused_tokens = result.num_matched_tokens - result.num_recomputed_tokens
        num_encoded_tokens = min(state.num_encoded_tokens, max(0, num_reused_tokens))
        set_num_external_cached_tokens(request, num_reused_tokens - num_encoded_tokens)
        if plan.hits and not state.options.store:
            self._recurrence.finish_blend(state.exact_hashes, self._group.get_hashes(request), plan)
        if not request.num_preemptions:
            num_saved_tokens = num_reused_tokens - result.num_repeated_gap_tokens
            self._savings.record_result(state.decision, num_saved_tokens)

    def _follow_previous_turn(self, state: RequestState, num_computed_tokens: int) -> bool:
        """Inherit the salts of the blended prompt that this one continues.

        Returns True if vLLM must repeat its prefix lookup, with new hashes or after that blend.
        """
        options, chain = state.options, state.hash_chain
        # The `high` preset does not reuse KV that was selected for another question.
        if options.quality == "high" or options.store or options.explain or state.blend_spec:
            return False
        hashes, token_ids = state.exact_hashes, state.prompt_token_ids
        previous = self.isolation.find_previous_turn(hashes, token_ids, options)
        if previous is None or (chain.has_inherited(previous) and not previous.is_loading):
            return False
        is_follow_up = chain.num_prompt_tokens > previous.num_prompt_tokens
        is_default = options.is_preset and options.quality == "balanced"
        if is_follow_up and is_default and not self._keeps_all_positions(state):
            return False  # it could not select for its question, so it computes the prefix exactly
        if not chain.salts and self.isolation.is_covered(previous, token_ids, num_computed_tokens):
            return False  # the prefix cache has that turn's exact KV too
        if not previous.is_loading:
            self.isolation.inherit_salts(state.request, chain, previous)
        return True

    def _keeps_all_positions(self, state: RequestState) -> bool:
        """Whether vLLM has the KV that recomputing any cached position of the request reads."""
        return not (self._has_segments or self.borrowed_blocks.is_needed(state.request.num_tokens))

    def _build_spec(self, state: RequestState, plan: Plan, context: PlanningContext) -> BlendSpec:
        preamble = self._registry.namespaces[state.options.preamble].preamble_token_ids
        return build_blend_spec(plan, state.options, len(preamble), context)

    def build_context(self, state: RequestState, num_computed_tokens: int) -> PlanningContext:
        recurring_end = self._recurrence.find_recurring_end(state.exact_hashes, num_computed_tokens)
        num_waited_steps = count_waited_steps(state, self._states) if state.candidates.hits else 0
        staleness = None
        if state.hash_chain.salts and not state.blend_spec and self._keeps_all_positions(state):
            staleness = state.hash_chain.get_inherited_staleness(num_computed_tokens)
        return PlanningContext(
            cost_model=self.cost_model if self._use_cost_model else None,
            is_in_memory=lambda info: (
                info.key in state.prefetched_keys or self._registry.is_in_memory(info)
            ),
            is_on_device=self._leases.__contains__,
            has_prefix_cache=self._has_prefix_cache,
            can_isolate_blocks=self.isolation.can_isolate(state.hash_chain),
            has_segments=self._has_segments,
            excludes_last_token=self.borrowed_blocks.is_needed(state.request.num_tokens),
            is_calibrating=self._audit_policy.is_calibrating(state.options),
            num_computed_tokens=num_computed_tokens,
            inherited_staleness=staleness,
            recurring_end=recurring_end,
            is_saving_tokens=self._savings.is_saving_tokens,
            num_output_tokens=state.request.num_output_tokens,
            num_waited_steps=num_waited_steps,
            num_lost_steps=self._estimate_lost_steps(state.request),
            is_exclusive=len(self._states) == 1,
            budget_multiplier=self._audit_policy.get_budget_multiplier(state.options),
        )

    def _estimate_lost_steps(self, request: Request) -> float:
        if self.speculation_loss is None:
            return 0
        max_tokens = request.max_tokens - request.num_output_tokens
        ignore_eos = request.sampling_params.ignore_eos
        return self.speculation_loss.estimate_lost_steps(max_tokens, ignore_eos=ignore_eos)
