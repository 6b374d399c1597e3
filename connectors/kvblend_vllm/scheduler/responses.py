"""The counts of a whole response, which may consist of several engine requests.

vLLM copies the `kv_transfer_params` of one engine output into a response: that of the first prompt
in a list, and otherwise the last one. Each output therefore carries the totals of its response.
"""

import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec
from blake3 import blake3
from cachetools import TTLCache

from kvblend.usage import SkipReason, Usage
from kvblend_vllm.compat.common import get_device_type
from kvblend_vllm.compat.frontend import (
    ResponsePart,
    find_step_outputs,
    get_response_part,
    has_stop_strings,
)

if TYPE_CHECKING:
    from vllm.v1.request import Request

type UsageJson = dict[str, Any]  # a `Usage` in JSON types

# The longest expected interval between the arrivals of two prompts of a list. On a CPU, the front
# end competes with the model for cores.
_ARRIVAL_TIMEOUT_SECONDS = 0.005
_CPU_ARRIVAL_TIMEOUT_SECONDS = 0.05
# Only the tenants that sent a list this recently wait for that timeout.
_LIST_TTL_SECONDS, _MAX_LIST_TENANTS = 600, 4096
# Finished requests are kept for later requests of their response, such as the next turn of a loop.
_MAX_FINISHED_REQUESTS = 8192
_SUMMED_FIELDS = (
    "prompt_tokens",
    "matched_tokens",
    "recomputed_tokens",
    "encoded_tokens",
    "stored_tokens",
    "stored_bytes",
)


@dataclass(eq=False, slots=True)
class _Response:
    key: bytes | None  # None for a response of one request
    # By prompt index and choice index. A value is None until that request's counts are known.
    usages: dict[tuple[int, int], UsageJson | None] = field(default_factory=dict)
    num_pending: int = 0  # the values of `usages` that are None
    num_pending_after_first_prompt: int = 0
    num_unfinished: int = 0
    min_choices: int = 1  # a lower bound of `n`
    last_arrival_time: float = 0.0
    is_waiting: bool = False  # prompt 0 is deferred until the counts of the others are known
    is_closed: bool = False  # its counts may have been sent, or prompt 0 is on another engine
    totals: UsageJson | None = None  # a cache

    def add_request(self, index: tuple[int, int]) -> None:
        self.usages[index], self.totals = None, None
        self.num_unfinished += 1
        self.num_pending += 1
        self.num_pending_after_first_prompt += index[0] > 0

    def set_usage(self, index: tuple[int, int], usage: UsageJson) -> None:
        if self.usages[index] is None:
            self.num_pending -= 1
            self.num_pending_after_first_prompt -= index[0] > 0
        if self.usages[index] != usage:
            self.usages[index], self.totals = usage, None

    def get_totals(self) -> UsageJson | None:
        """None while the counts of a request are unknown, or if a request is evidently missing."""
        if self.totals is None and not self.num_pending:
            self.totals = self._compute_totals()
        return self.totals or None

    def _compute_totals(self) -> UsageJson:
        choices_by_prompt: dict[int, list[UsageJson]] = {}
        for (prompt_index, _), usage in sorted(self.usages.items()):
            assert usage is not None
            choices_by_prompt.setdefault(prompt_index, []).append(usage)
        # Under data parallelism, other engines serve some requests of the response.
        if max(choices_by_prompt) >= len(choices_by_prompt):
            return {}
        totals = _sum_usages([_select_choice(usages) for usages in choices_by_prompt.values()])
        has_all_choices = len(self.usages) == len(choices_by_prompt) * self.min_choices
        return totals if has_all_choices or totals["matched_tokens"] else {}


@dataclass(slots=True)
class _TrackedRequest:
    response: _Response
    index: tuple[int, int]  # the key in `response.usages`
    reports_first_prompt: bool
    # The fields that describe one prompt and have no total.
    own_fields: UsageJson = field(default_factory=dict)

    def build_transfer_params(self) -> dict[str, Any] | None:
        totals = self.response.get_totals()
        if totals is None:
            return None
        if self.index[0] == 0:
            self.response.is_closed = True
        usage = totals | self.own_fields
        if "error" in usage:
            usage.pop("document", None)
        return {"kvblend": usage}


class ResponseTracker:
    def __init__(self, get_time: Callable[[], float] = time.monotonic) -> None:
        self._get_time = get_time
        is_cpu = get_device_type() == "cpu"
        self._arrival_timeout = _CPU_ARRIVAL_TIMEOUT_SECONDS if is_cpu else _ARRIVAL_TIMEOUT_SECONDS
        self._requests: dict[str, _TrackedRequest] = {}  # unfinished ones, by request id
        self._ids_with_stop_strings: set[str] = set()
        self._list_tenants: TTLCache[int, bool] = TTLCache(
            _MAX_LIST_TENANTS, _LIST_TTL_SECONDS, get_time
        )
        self._responses: dict[bytes, _Response] = {}  # the latest one with each key
        self._finished_responses: OrderedDict[_Response, None] = OrderedDict()  # oldest first
        self._num_finished_requests = 0  # in `_finished_responses`

    def add_request(self, request: Request) -> None:
        part = get_response_part(request)
        if part is None:
            tracked = _TrackedRequest(_Response(None), (0, 0), reports_first_prompt=False)
        else:
            index = (part.prompt_index, part.choice_index or 0)
            response = self._find_response(request, part, index)
            tracked = _TrackedRequest(response, index, part.reports_first_prompt)
            response.last_arrival_time = self._get_time()
            if part.reports_first_prompt and part.prompt_index > 0:
                self._list_tenants[hash(request.cache_salt)] = True
            if part.choice_index is not None:
                response.min_choices = max(response.min_choices, part.choice_index + 1, 2)
        tracked.response.add_request(tracked.index)
        self._requests[request.request_id] = tracked
        if has_stop_strings(request):
            self._ids_with_stop_strings.add(request.request_id)

    def must_wait(self, request: Request) -> bool:
        """Whether to defer `request` because it will report other prompts with unknown counts.

        The number of prompts is unknown, so the list ends when none has arrived for a timeout.
        That would delay every single prompt too, so it applies only to tenants that send lists.
        """
        tracked = self._requests[request.request_id]
        response = tracked.response
        if tracked.index[0] > 0 or not response.is_waiting:
            return False
        timeout = self._arrival_timeout if hash(request.cache_salt) in self._list_tenants else 0
        is_arriving = self._get_time() < response.last_arrival_time + timeout
        response.is_waiting = is_arriving or response.num_pending_after_first_prompt > 0
        return response.is_waiting

    def can_report_blend(self, request: Request) -> bool:
        """If False, serve `request` exactly: its response might call a blended answer exact."""
        tracked = self._requests[request.request_id]
        response = tracked.response
        if not tracked.reports_first_prompt or tracked.index[0] == 0:
            return True
        usage = response.usages[tracked.index]  # set if the request was preempted
        return not response.is_closed if usage is None else bool(usage["matched_tokens"])

    def record_usage(self, request: Request, usage: Usage) -> None:
        """Call when vLLM schedules `request` and no blend of it is pending."""
        tracked = self._requests[request.request_id]
        fields = msgspec.to_builtins(usage)
        tracked.own_fields = {
            name: fields.pop(name) for name in ("document", "explanation") if name in fields
        }
        tracked.response.set_usage(tracked.index, fields)

    def finish_request(self, request: Request, usage: Usage) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` of the request's last output."""
        self.record_usage(request, usage)
        tracked = self._requests.pop(request.request_id)
        self._ids_with_stop_strings.discard(request.request_id)
        response = tracked.response
        response.num_unfinished -= 1
        if tracked.index[0] == 0:
            response.is_waiting = False
        if not response.num_unfinished and response.key is not None:
            self._retain_response(response)
        return tracked.build_transfer_params()

    def annotate_step_outputs(self) -> None:
        """Add the counts to each output that a stop string may make its request's last."""
        if not self._ids_with_stop_strings:
            return
        for output in find_step_outputs():
            if output.request_id in self._ids_with_stop_strings and not output.kv_transfer_params:
                tracked = self._requests[output.request_id]
                output.kv_transfer_params = tracked.build_transfer_params()

    def _find_response(
        self, request: Request, part: ResponsePart, index: tuple[int, int]
    ) -> _Response:
        identity = (request.client_index, request.cache_salt, part.response_id)
        key = blake3(ascii(identity).encode()).digest(16)
        response = self._responses.get(key)
        # An index that repeats belongs to a new response with the same client-chosen id.
        if response is None or index in response.usages or index == (0, 0):
            response = self._responses[key] = _Response(key, is_closed=part.prompt_index > 0)
            response.is_waiting = part.reports_first_prompt and part.prompt_index == 0
        elif response in self._finished_responses:
            del self._finished_responses[response]
            self._num_finished_requests -= len(response.usages)
        return response

    def _retain_response(self, response: _Response) -> None:
        self._finished_responses[response] = None
        self._num_finished_requests += len(response.usages)
        while self._num_finished_requests > _MAX_FINISHED_REQUESTS:
            oldest, _ = self._finished_responses.popitem(last=False)
            self._num_finished_requests -= len(oldest.usages)
            if oldest.key is not None and self._responses.get(oldest.key) is oldest:
                del self._responses[oldest.key]


def _select_choice(usages: Sequence[UsageJson]) -> UsageJson:
    """A prompt counts once, as the choice that matched the most tokens."""
    return max(usages, key=lambda usage: (usage["matched_tokens"], usage["recomputed_tokens"]))


def _sum_usages(usages: Sequence[UsageJson]) -> UsageJson:
    totals = dict(usages[0])
    for name in _SUMMED_FIELDS:
        if values := [usage[name] for usage in usages if name in usage]:
            totals[name] = sum(values)
    skipped_tokens = Counter[str]()
    for usage in usages:
        skipped_tokens.update(usage.get("skipped_tokens"))
    if skipped_tokens:
        totals["skipped_tokens"] = dict(skipped_tokens)
    if errors := [usage["error"] for usage in usages if "error" in usage]:
        totals["error"] = errors[0]
    totals.pop("reason", None)
    reasons = [usage["reason"] for usage in usages if "reason" in usage]
    if reasons and not totals["matched_tokens"]:
        # `no_match` is true of a response only if it is true of every prompt.
        totals["reason"] = min(reasons, key=lambda reason: reason == SkipReason.NO_MATCH)
    return totals
