"""The inputs of the cost model that depend on vLLM's batch."""

from collections.abc import Mapping
from typing import Any

from kvblend.planning.cost_model import CostModel, Estimate
from kvblend.usage import SkipReason
from kvblend_vllm.compat.common import get_device_type
from kvblend_vllm.scheduler.request_state import RequestState

# With two steps in flight, a blend waits two steps for its scores and two for its completion.
_NUM_WAITED_DEVICE_STEPS = 4
_MIN_PREFILL_RATIO = 0.9  # of a step's tokens, for the step's time to count as one prefill's
_ATYPICAL_PREFILLS = (SkipReason.NOT_PLAIN_TEXT, SkipReason.NEEDS_EVERY_POSITION)


def estimate_prefill_step(
    cost_model: CostModel, scheduler_output: Any, states: Mapping[str, RequestState]
) -> Estimate | None:
    """None unless vLLM's step is mostly the prefill of one text prompt."""
    num_tokens = scheduler_output.total_num_scheduled_tokens
    num_tokens_by_request = scheduler_output.num_scheduled_tokens
    min_num_tokens = _MIN_PREFILL_RATIO * num_tokens
    # Every other request has at least one token, which rules out a decode batch in O(1).
    if not num_tokens or num_tokens - len(num_tokens_by_request) + 1 < min_num_tokens:
        return None
    request_id = max(num_tokens_by_request, key=num_tokens_by_request.get)
    state = states.get(request_id)
    if state is None or num_tokens_by_request[request_id] < min_num_tokens:
        return None
    request = state.request
    is_prefill = request.num_computed_tokens < request.num_prompt_tokens
    if not is_prefill or state.skip_reason in _ATYPICAL_PREFILLS:
        return None
    return cost_model.estimate_step(num_tokens, request.num_computed_tokens + num_tokens)


def estimate_decode_step(cost_model: CostModel, scheduler_output: Any) -> Estimate | None:
    """None unless every request in vLLM's step verifies a draft."""
    num_drafts = len(scheduler_output.scheduled_spec_decode_tokens)
    is_decode = 0 < num_drafts == len(scheduler_output.num_scheduled_tokens)
    return cost_model.estimate_decode_step() if is_decode else None


def count_waited_steps(state: RequestState, states: Mapping[str, RequestState]) -> int:
    """How many decode steps of other requests would delay the blend of `state`.

    0 if another prompt is waiting: then the device time that a blend saves outweighs the delay.
    """
    others = (other.request for other in states.values() if other is not state)
    if len(states) == 1 or not all(other.num_output_tokens for other in others):
        return 0
    return 1 if get_device_type() == "cpu" else _NUM_WAITED_DEVICE_STEPS
