"""The planner's decisions, with a cost of one second for each computed token."""

import random
from dataclasses import replace

import pytest

from kvblend.chunk import ChunkInfo, as_token_ids
from kvblend.config import Options
from kvblend.matching.index import Hit
from kvblend.planning.cost_model import CostModel, CostProfile
from kvblend.planning.planner import (
    Candidates,
    PlanningContext,
    build_blend_spec,
    filter_reusable_hits,
    get_calibration_estimate,
    plan_request,
)
from kvblend.usage import SkipReason

PROMPT = as_token_ids(random.Random(0).sample(range(50_000), 1030))
BALANCED = Options(quality="balanced")
RATIO = Options(recompute_ratio=0.2)


def make_hit(start, end, prompt=PROMPT):
    return Hit(ChunkInfo("model", "tenant", "document", prompt[start:end].tobytes()), start, end)


def make_context(load_seconds=0, **fields):
    profile = CostProfile(forward_seconds=(1,), load_seconds=load_seconds)
    return PlanningContext(CostModel(8192, profile), has_prefix_cache=True, **fields)


FIRST, SECOND, SHORT = make_hit(10, 810), make_hit(810, 1010), make_hit(10, 50)


@pytest.mark.parametrize(
    ("hits", "options", "context_fields", "expected"),
    [
        ([FIRST, SECOND], BALANCED, {}, None),
        ([FIRST, SECOND], Options(enabled=False), {}, SkipReason.DISABLED),
        ([], BALANCED, {}, SkipReason.NO_MATCH),
        ([], RATIO, {"num_computed_tokens": 816}, SkipReason.NO_MATCH),
        ([FIRST], RATIO, {"num_computed_tokens": 816}, SkipReason.PREFIX_CACHED),
        ([SHORT], BALANCED, {}, SkipReason.LOW_MATCH),
        ([SHORT], RATIO, {}, None),
        ([FIRST], RATIO, {"can_isolate_blocks": False}, SkipReason.TOO_SHORT),
        ([FIRST, SECOND], BALANCED, {"num_waited_steps": 1000}, SkipReason.NOT_FASTER),
        ([FIRST, SECOND], BALANCED, {"num_waited_steps": 500}, SkipReason.NOT_FASTER),
        ([FIRST, SECOND], BALANCED, {"num_waited_steps": 500, "budget_multiplier": 0.2}, None),
        ([FIRST, SECOND], BALANCED, {"budget_multiplier": 3}, None),
        ([FIRST, SECOND], BALANCED, {"num_lost_steps": 100}, None),
        ([FIRST, SECOND], BALANCED, {"num_lost_steps": 1000}, SkipReason.NOT_FASTER),
        ([FIRST, SECOND], RATIO, {"num_lost_steps": 1000}, None),
        ([FIRST, SECOND], BALANCED, {"num_output_tokens": 10_000}, SkipReason.NOT_FASTER),
        ([FIRST, SECOND], BALANCED, {"recurring_end": 1008}, SkipReason.REPEATED_PREFIX),
        ([FIRST, SECOND], RATIO, {"recurring_end": 1008}, None),
        ([FIRST, SECOND], BALANCED, {"is_saving_tokens": False}, SkipReason.REPEATED_PREFIX),
        ([FIRST, SECOND], RATIO, {"is_saving_tokens": False}, None),
        ([FIRST, SECOND], BALANCED, {"num_computed_tokens": 992}, SkipReason.PREFIX_CACHED),
        ([FIRST, SECOND], Options(explain=True), {"recurring_end": 1008}, None),
    ],
)
def test_skip_reasons(hits, options, context_fields, expected):
    candidates = Candidates(tuple(hits))
    decision = plan_request(PROMPT, candidates, options, make_context(**context_fields))
    assert decision.skip_reason is expected
    assert (decision.candidates, decision.prefetch) == (candidates, ())


@pytest.mark.parametrize("options", [BALANCED, RATIO])
def test_blending_starts_after_a_recurring_prefix(options):
    candidates = Candidates((make_hit(10, 210), make_hit(210, 1010)))
    decision = plan_request(PROMPT, candidates, options, make_context(recurring_end=192))
    assert [(hit.start, hit.offset) for hit in decision.plan.hits] == [(192, 182), (210, 0)]
    assert (decision.skip_reason, decision.plan.start) == (None, 0)
    assert decision.skipped_tokens == {SkipReason.REPEATED_PREFIX: 182}


@pytest.mark.parametrize("options", [BALANCED, RATIO])
def test_small_hits_before_long_unmatched_text_do_not_make_it_approximate(options):
    hits = (make_hit(10, 30), make_hit(35, 55), make_hit(400, 1010))
    decision = plan_request(PROMPT, Candidates(hits), options, make_context())
    assert (decision.plan.hits, decision.skipped_tokens) == (hits[2:], {SkipReason.LOW_MATCH: 40})
    no_prefix_cache = replace(make_context(), has_prefix_cache=False)
    assert plan_request(PROMPT, Candidates(hits), options, no_prefix_cache).plan.hits == hits


def test_without_a_cost_model_every_hit_is_blended():
    decision = plan_request(PROMPT, Candidates((SHORT,)), BALANCED, PlanningContext())
    assert (decision.skip_reason, decision.plan.hits) == (None, (SHORT,))


def test_slow_chunks_are_left_out_and_prefetched_once():
    context = make_context(100, is_in_memory=lambda info: info == FIRST.info)
    decision = plan_request(PROMPT, Candidates((FIRST, SECOND)), BALANCED, context)
    assert (decision.skip_reason, decision.plan.hits) == (None, (FIRST,))
    assert decision.prefetch == (SECOND.info,)
    assert plan_request(PROMPT, decision.candidates, BALANCED, context).prefetch == ()


@pytest.mark.parametrize(
    ("hit", "expected"), [(FIRST, SkipReason.SLOW_STORE), (SHORT, SkipReason.LOW_MATCH)]
)
def test_the_store_is_the_reason_only_if_the_chunk_would_win_from_memory(hit, expected):
    context = make_context(100, is_in_memory=lambda info: False)
    decision = plan_request(PROMPT, Candidates((hit,)), BALANCED, context)
    assert decision.skip_reason is expected
    assert bool(decision.prefetch) == (expected is SkipReason.SLOW_STORE)


def test_templated_hits_are_removed_unless_the_options_accept_them():
    rows = [token for row in range(40) for token in (1, 2, 1000 + row, 3, 2000 + row)]
    prompt = as_token_ids([*PROMPT[:510], *rows, *PROMPT[-20:]])
    prose, *lists = (make_hit(*span, prompt) for span in ((10, 510), (510, 610), (610, 710)))
    candidates = filter_reusable_hits(prompt, [prose, *lists], BALANCED)
    assert candidates == Candidates((prose,), tuple((hit, SkipReason.LOOK_ALIKE) for hit in lists))
    candidates = filter_reusable_hits(prompt, lists, BALANCED)
    decision = plan_request(prompt, candidates, BALANCED, make_context())
    assert decision.skip_reason is SkipReason.LOOK_ALIKE
    for options in (RATIO, Options(quality="fast")):
        assert filter_reusable_hits(prompt, lists, options) == Candidates(tuple(lists))


def test_prefill_overlaps_a_load_only_for_a_preset_on_an_otherwise_idle_engine():
    context = make_context(0.5, is_in_memory=lambda info: False, budget_multiplier=2)
    plan = plan_request(PROMPT, Candidates((FIRST,)), RATIO, context).plan
    spec = build_blend_spec(plan, BALANCED, 30, context)
    assert (spec.num_overlap_tokens, spec.budget_multiplier) == (399, 2)
    assert build_blend_spec(plan, RATIO, 30, context).num_overlap_tokens == 0
    busy = replace(context, is_exclusive=False)
    assert build_blend_spec(plan, BALANCED, 30, busy).num_overlap_tokens == 0


def test_only_typical_blends_calibrate_the_cost_model():
    context = make_context()
    plan = plan_request(PROMPT, Candidates((FIRST,)), BALANCED, context).plan
    assert get_calibration_estimate(plan, BALANCED, context).seconds > 0
    assert get_calibration_estimate(plan, RATIO, context) is None
    assert get_calibration_estimate(plan, Options(explain=True), context) is None
    remote = replace(context, is_in_memory=lambda info: False)
    assert get_calibration_estimate(plan, BALANCED, remote) is None
