"""Whether a request waits for the encoding of its recurring spans, and then blends them.

Otherwise those spans are computed twice: in its prefill, and again in the background.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from kvblend.chunk import ChunkInfo, TokenIds
from kvblend.config import Options
from kvblend.planning.planner import (
    Candidates,
    PlanningContext,
    get_calibration_estimate,
    plan_request,
)

MAX_SLOWDOWN = 1.6  # the time of the encodes and the blend, relative to that of prefill


class InlinePlan(NamedTuple):
    keys: set[str]  # of the chunks to wait for
    seconds: float  # the predicted time of their encodes and the blend


def plan_inline_encodes(
    prompt_token_ids: TokenIds,
    candidates: Candidates,
    options: Options,
    context: PlanningContext,
    *,
    new_infos: Sequence[ChunkInfo],
    num_preamble_tokens: int,
) -> InlinePlan | None:
    """None if the request would blend none of `new_infos`, or would take too long.

    `candidates` includes the hits that the request would have on `new_infos`.
    """
    new_keys, is_in_memory = {info.key for info in new_infos}, context.is_in_memory
    context = replace(context, is_in_memory=lambda info: info.key in new_keys or is_in_memory(info))
    decision = plan_request(prompt_token_ids, candidates, options, context)
    plan, cost_model = decision.plan, context.cost_model
    lengths = {hit.info.key: len(hit.info) for hit in plan.hits if hit.info.key in new_keys}
    if decision.skip_reason or not lengths or cost_model is None:
        return None
    # Loads from shared tiers overlap with the encodes.
    loaded = replace(context, is_in_memory=lambda info: True)
    if (estimate := get_calibration_estimate(plan, options, loaded)) is None:
        return None

    profile, num_tokens = cost_model.profile, sum(lengths.values())
    mean_position = num_preamble_tokens + sum(n * n for n in lengths.values()) / (2 * num_tokens)
    encode_seconds = profile.estimate_forward(num_tokens, mean_position)
    encode_seconds += num_tokens * (profile.copy_seconds + profile.upload_seconds)
    # An encode runs the same forward passes as a blend, so it gets the blend's correction.
    estimate = replace(estimate, seconds=estimate.seconds + encode_seconds)
    end = len(prompt_token_ids)
    seconds = cost_model.correct_estimate(estimate)
    seconds += cost_model.predict_prefill(min(plan.end, end - 1), end)[0]
    seconds += 2 * context.num_waited_steps * profile.forward_seconds[0]
    max_seconds = MAX_SLOWDOWN * cost_model.predict_prefill(plan.start, end)[0]
    return InlinePlan(set(lengths), seconds) if seconds <= max_seconds else None
