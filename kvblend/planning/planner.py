"""The decision whether and how to blend a request.

No function here changes its arguments or any other state. The connector applies the result.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress

from kvblend.chunk import ChunkInfo, TokenIds
from kvblend.config import Options
from kvblend.matching.index import Hit
from kvblend.matching.similarity import find_same_template_hits
from kvblend.planning.budget import estimate_num_recompute_tokens
from kvblend.planning.cost_model import CostModel, Estimate
from kvblend.planning.plan import BlendSpec, Plan, make_plan
from kvblend.planning.staleness import Staleness
from kvblend.usage import SkipReason

# A blend makes all KV after its first hit approximate, and so unusable as an exact prefix. It
# starts at a hit only if no more than this many unmatched tokens follow for each matched one.
_MAX_UNMATCHED_PER_MATCHED = 4


@dataclass(frozen=True)
class Candidates:
    """The hits that a request may reuse, and those that it may not."""

    hits: tuple[Hit, ...] = ()
    rejected: tuple[tuple[Hit, SkipReason], ...] = ()


@dataclass(frozen=True)
class PlanningContext:
    """What the planner reads of an engine. With the defaults, every plan with a hit is blended."""

    cost_model: CostModel | None = None
    is_in_memory: Callable[[ChunkInfo], bool] = lambda info: True  # False: only in a shared tier
    is_on_device: Callable[[ChunkInfo], bool] = lambda info: False
    has_prefix_cache: bool = False
    can_isolate_blocks: bool = True  # whether exact requests can be kept from the blended KV
    has_segments: bool = False  # as the arguments of `make_plan`
    excludes_last_token: bool = False
    has_free_blocks: bool = True  # for the KV that the engine would not keep after a blend
    is_calibrating: bool = False  # no audits have shown that the preset suits this model
    num_computed_tokens: int = 0
    inherited_staleness: Staleness | None = None  # as in `Plan`
    # The prefix cache would cover the positions before this one if no request had been blended.
    recurring_end: int = 0
    is_saving_tokens: bool = True  # recent blends saved more tokens than they cost in prefix hits
    num_output_tokens: int = 0  # of a preempted request, which computes them again
    num_waited_steps: int = 0  # the steps of other requests that a blend would wait for
    num_lost_steps: float = 0  # the decode steps that a blend would add, by `SpeculationLoss`
    is_exclusive: bool = True  # the engine has no other request
    budget_multiplier: float = 1


@dataclass(frozen=True)
class Decision:
    plan: Plan
    skip_reason: SkipReason | None  # None means that `plan` is to be blended
    candidates: Candidates  # the argument for the request's next `plan_request`
    prefetch: tuple[ChunkInfo, ...] = ()  # chunks to load into memory for later requests
    # The matched tokens after `num_computed_tokens` that are not reused, by reason.
    skipped_tokens: Mapping[SkipReason, int] = field(default_factory=dict)
    # What blending `plan` would save, if only `is_saving_tokens` can prevent it; otherwise None.
    num_saved_tokens: int | None = None


def is_forced(options: Options) -> bool:
    """Whether the request asks for a blend even if that costs later prefix-cache hits."""
    return options.recompute_ratio is not None or options.explain


def filter_reusable_hits(
    prompt_token_ids: TokenIds, hits: Sequence[Hit], options: Options
) -> Candidates:
    """Reject the hits that share a template with another part of the prompt.

    The `fast` preset and options that are not a preset keep them. This is separate from
    `plan_request` because it scans the whole prompt, and is needed only once per request.
    """
    if not hits or not options.is_preset or options.quality == "fast":
        return Candidates(tuple(hits))
    is_templated = find_same_template_hits(prompt_token_ids, hits)
    templated = list(compress(hits, is_templated))
    # If half of the matched tokens are templated, the others probably are too.
    if 2 * sum(map(len, templated)) >= sum(map(len, hits)):
        return Candidates((), tuple((hit, SkipReason.LOOK_ALIKE) for hit in hits))
    reusable = tuple(hit for hit, flag in zip(hits, is_templated, strict=True) if not flag)
    return Candidates(reusable, tuple((hit, SkipReason.LOOK_ALIKE) for hit in templated))


def plan_request(
    prompt_token_ids: TokenIds, candidates: Candidates, options: Options, context: PlanningContext
) -> Decision:
    """Decide which of `candidates` to blend, or why to blend none.

    Each rule removes hits. If none remains, the reason is the rule that removed the most tokens.
    With `context.inherited_staleness` there is always a blend, because quality depends on it.
    """
    start, num_prompt_tokens = context.num_computed_tokens, len(prompt_token_ids)
    num_tokens = num_prompt_tokens + context.num_output_tokens
    plan_hits = partial(
        make_plan,
        prompt_token_ids,
        start=start,
        has_segments=context.has_segments,
        excludes_last_token=context.excludes_last_token,
        inherited_staleness=context.inherited_staleness,
    )
    plan = plan_hits(candidates.hits)
    if not options.enabled:
        return Decision(plan, SkipReason.DISABLED, candidates)
    skipped = _count_excluded_tokens(candidates, start)

    def keep_hits(hits: Sequence[Hit], reason: SkipReason) -> Plan:
        if len(hits) == len(plan.hits) and sum(map(len, hits)) == plan.num_matched_tokens:
            return plan
        reduced = plan_hits(hits)
        skipped[reason] += plan.num_matched_tokens - reduced.num_matched_tokens
        return reduced

    if not context.can_isolate_blocks:
        plan = keep_hits((), SkipReason.TOO_SHORT)
    if not context.has_free_blocks:
        plan = keep_hits((), SkipReason.NO_FREE_BLOCKS)
    if context.has_prefix_cache:
        plan = keep_hits(_drop_recurring_hits(plan, options, context), SkipReason.REPEATED_PREFIX)
        plan = keep_hits(_drop_sparse_hits(plan, num_prompt_tokens, options), SkipReason.LOW_MATCH)
    prefetch: tuple[ChunkInfo, ...] = ()
    is_faster = _is_blend_faster(plan, num_tokens, options, context)
    if not is_faster and _is_slowed_by_loads(plan, num_tokens, options, context):
        remote = [hit for hit in plan.hits if not context.is_in_memory(hit.info)]
        prefetch = tuple(hit.info for hit in remote)  # it also measures the load rate again
        local = tuple(hit for hit in plan.hits if context.is_in_memory(hit.info))
        rejected = tuple((hit, SkipReason.SLOW_STORE) for hit in remote)
        candidates = Candidates(local, candidates.rejected + rejected)
        plan = keep_hits(local, SkipReason.SLOW_STORE)
        is_faster = _is_blend_faster(plan, num_tokens, options, context)
    num_saved_tokens = None
    if not is_faster:
        is_sparse = _is_sparse(plan.num_matched_tokens, num_prompt_tokens - start)
        skipped[SkipReason.LOW_MATCH if is_sparse else SkipReason.NOT_FASTER] += (
            plan.num_matched_tokens
        )
    elif plan.hits and not is_forced(options):
        num_recomputed = _estimate_budget(plan, options, context)
        num_saved_tokens = count_saved_tokens(plan, plan.num_matched_tokens - num_recomputed)
    is_vetoed = num_saved_tokens is not None and not context.is_saving_tokens
    if is_vetoed:
        skipped[SkipReason.REPEATED_PREFIX] += plan.num_matched_tokens
    skipped = +skipped  # removes the zero counts
    skip_reason = None
    if is_vetoed or not (is_faster and plan.hits):
        skip_reason = max(skipped, key=skipped.__getitem__, default=SkipReason.NO_MATCH)
    elif context.is_calibrating and options.is_preset:
        skip_reason, num_saved_tokens = SkipReason.CALIBRATING, None
        skipped[skip_reason] = plan.num_matched_tokens
    if skip_reason and context.inherited_staleness is not None:
        plan, skip_reason = plan_hits(()), None
        num_saved_tokens = None if is_forced(options) else 0
    del skipped[SkipReason.PREFIX_CACHED]
    return Decision(plan, skip_reason, candidates, prefetch, skipped, num_saved_tokens)


def count_saved_tokens(plan: Plan, num_reused_tokens: int) -> int:
    """How many tokens fewer than prefill a blend computes."""
    return num_reused_tokens - plan.num_repeated_tokens


def build_blend_spec(
    plan: Plan, options: Options, num_preamble_tokens: int, context: PlanningContext
) -> BlendSpec:
    num_overlap_tokens = 0
    # Overlap prefill with chunk loading only if no other request can use the token budget.
    can_overlap = not (plan.has_segments or plan.is_later_turn)
    if context.cost_model and context.is_exclusive and options.is_preset and can_overlap:
        num_loaded_tokens = _count_loaded_tokens(plan, context)
        num_overlap_tokens = context.cost_model.get_num_overlap_tokens(num_loaded_tokens)
    return BlendSpec(
        plan,
        options,
        num_preamble_tokens,
        context.budget_multiplier,
        num_overlap_tokens,
        context.is_exclusive,
    )


def get_calibration_estimate(
    plan: Plan, options: Options, context: PlanningContext
) -> Estimate | None:
    """The estimate to record with this blend's actual time. None if the time is not typical."""
    if context.cost_model is None or is_forced(options) or _count_loaded_tokens(plan, context):
        return None
    return _estimate_blend(context.cost_model, plan, options, context)


def _count_excluded_tokens(candidates: Candidates, start: int) -> Counter[SkipReason]:
    """The matched tokens before `start`, and those of rejected hits from `start` on."""
    counts: Counter[SkipReason] = Counter()
    for hit, reason in candidates.rejected:
        counts[reason] += len(hit.clip(start, hit.end))
    if start:
        hits = [*candidates.hits, *(hit for hit, _ in candidates.rejected)]
        counts[SkipReason.PREFIX_CACHED] = sum(len(hit.clip(0, start)) for hit in hits)
    return counts


def _drop_recurring_hits(plan: Plan, options: Options, context: PlanningContext) -> Sequence[Hit]:
    """A prefix that recurs is computed exactly, so that later requests hit it."""
    end = context.recurring_end
    if end <= plan.start or not plan.hits or (is_forced(options) and plan.hits[-1].start < end):
        return plan.hits
    return [hit.clip(end, hit.end) for hit in plan.hits if hit.end > end]


def _drop_sparse_hits(plan: Plan, num_prompt_tokens: int, options: Options) -> Sequence[Hit]:
    """Drop the leading hits that save little, compared with the text that follows them."""
    hits, first_index, num_matched = plan.hits, 0, 0
    next_starts = [hit.start for hit in hits[1:]]
    if hits and not is_forced(options):
        next_starts.append(num_prompt_tokens)
    for index, next_start in enumerate(next_starts):
        num_matched += len(hits[index])
        if _is_sparse(num_matched, next_start - hits[first_index].start):
            first_index, num_matched = index + 1, 0
    return hits[first_index:]


def _is_sparse(num_matched_tokens: int, num_tokens: int) -> bool:
    return num_tokens - num_matched_tokens > _MAX_UNMATCHED_PER_MATCHED * num_matched_tokens


def _is_slowed_by_loads(
    plan: Plan, num_tokens: int, options: Options, context: PlanningContext
) -> bool:
    """Whether a blend that is slower than prefill would be faster with its chunks in memory."""
    if not _count_loaded_tokens(plan, context):
        return False
    preloaded = replace(context, is_in_memory=lambda info: True)
    return _is_blend_faster(plan, num_tokens, options, preloaded)


def _is_blend_faster(
    plan: Plan, num_tokens: int, options: Options, context: PlanningContext
) -> bool:
    """Always True for an explicit `recompute_ratio`, and without a cost model."""
    if context.cost_model is None or options.recompute_ratio is not None:
        return True
    return bool(plan.hits) and context.cost_model.is_faster_than_prefill(
        plan,
        num_tokens,
        _estimate_blend(context.cost_model, plan, options, context),
        _count_loaded_tokens(plan, context),
        context.num_waited_steps,
        context.num_lost_steps,
    )


def _estimate_blend(
    cost_model: CostModel, plan: Plan, options: Options, context: PlanningContext
) -> Estimate:
    num_uploaded = sum(len(hit.info) for hit in plan.hits if not context.is_on_device(hit.info))
    num_recomputed = _estimate_budget(plan, options, context)
    kind = f"{options.quality} {options.selector}"
    return cost_model.estimate_blend(plan, kind, num_recomputed, num_uploaded)


def _estimate_budget(plan: Plan, options: Options, context: PlanningContext) -> int:
    """A raised multiplier is ignored: if it stopped all blends, no audit could lower it again."""
    multiplier = min(1, context.budget_multiplier)
    return estimate_num_recompute_tokens(plan.num_matched_tokens, options, multiplier)


def _count_loaded_tokens(plan: Plan, context: PlanningContext) -> int:
    return sum(len(hit.info) for hit in plan.hits if not context.is_in_memory(hit.info))
