"""The internals of vLLM's front end, as the scheduler sees them: request ids and step outputs.

The front end turns one API call into several engine requests, and builds the response from some
of their outputs. Only the request ids and the sampling parameters show which API was called.
"""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol

from vllm import envs
from vllm.sampling_params import RequestOutputKind
from vllm.v1.request import Request

# These APIs build their own `SamplingParams`, without the body's `kv_transfer_params`.
_ID_PREFIXES_WITHOUT_OPTIONS = ("generative-scoring-", "decision-")
_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}\Z")
_CHOICE_PREFIX = re.compile(r"([0-9]{1,9})_")
_COMPLETION_ID = re.compile(r"(cmpl-.*)-([0-9]{1,9})", re.DOTALL)
_RESPONSES_TURN_ID = re.compile(r"(resp_.*)_([0-9]{1,9})", re.DOTALL)


@dataclass(frozen=True, slots=True)
class ResponsePart:
    """An engine request's position in a response that may consist of several."""

    response_id: str  # not unique: a client may choose it
    prompt_index: int  # in a list of prompts, or the turn of a tool loop
    choice_index: int | None  # None if `n` is 1
    # The response has the `kv_transfer_params` of prompt 0, not those of the last output.
    reports_first_prompt: bool = False


class EngineOutput(Protocol):
    """The part of vLLM's `EngineCoreOutput` that kvblend uses."""

    request_id: str
    kv_transfer_params: dict[str, Any] | None


def may_have_lost_options(request: Request) -> bool:
    """Whether `request` comes from an API that discards the caller's `kv_transfer_params`."""
    params = request.sampling_params
    if params is None or request.kv_transfer_params is not None:
        return False
    # Offline, only the parameters identify a step of a beam search.
    has_logprobs = params.logprobs is not None or bool(params.logprob_token_ids)
    is_beam_step = params.max_tokens == 1 and has_logprobs and not params.detokenize
    return is_beam_step or request.request_id.startswith(_ID_PREFIXES_WITHOUT_OPTIONS)


def get_response_part(request: Request) -> ResponsePart | None:
    """None if `request` is the only engine request whose counts reach its response."""
    if request.sampling_params is None or may_have_lost_options(request):
        return None
    parent_id, choice_index = request.request_id, None
    if match := _CHOICE_PREFIX.match(parent_id):
        parent_id, choice_index = parent_id[match.end() :], int(match[1])
    external_id = parent_id
    if not envs.VLLM_DISABLE_REQUEST_ID_RANDOMIZATION:
        external_id = _RANDOM_SUFFIX.sub("", parent_id)
    if match := _COMPLETION_ID.fullmatch(external_id):
        is_streamed = request.sampling_params.output_kind != RequestOutputKind.FINAL_ONLY
        return ResponsePart(match[1], int(match[2]), choice_index, not is_streamed)
    if match := _RESPONSES_TURN_ID.fullmatch(external_id):
        return ResponsePart(match[1], int(match[2]), choice_index)
    return None if choice_index is None else ResponsePart(parent_id, 0, choice_index)


def has_stop_strings(request: Request) -> bool:
    """The front end matches stop strings, and responds before `request_finished` is called."""
    return bool(request.sampling_params and request.sampling_params.stop)


def find_step_outputs() -> Iterator[EngineOutput]:
    """The outputs that vLLM is about to send to its front ends. Call within `take_events`.

    No connector hook receives them, but the scheduler method that collects them is on the call
    stack. The iterator is empty if it is not.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "update_from_output":
            outputs_by_client = frame.f_locals.get("outputs")
            if isinstance(outputs_by_client, dict):
                return chain.from_iterable(outputs_by_client.values())
        frame = frame.f_back
    return iter(())
