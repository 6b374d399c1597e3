"""One stage's `Pipeline`: forward passes across the stages, and a delayed all-gather."""

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvblend.blend.forward import ForwardCoroutine, ForwardRequest
from kvblend.store.base import CacheEvent
from kvblend_vllm.compat.pipeline import Stage
from kvblend_vllm.worker.pipeline.channel import StageChannel
from kvblend_vllm.worker.pipeline.evictions import EvictionReplicator, Evictions


@dataclass(frozen=True)
class _Report:
    """What a stage sends to all others at the end of a step in which an all-gather was polled."""

    step_index: int
    values: dict[int, Any]  # by the id of the all-gather
    evictions: Evictions


class StagePipeline:
    """All stages read a step's reports exactly `delay` steps later, so they see the same values.

    `delay` is the number of steps that vLLM keeps in flight. The reports have thus been sent when
    they are read, and no stage waits for a later one.
    """

    def __init__(
        self,
        stage: Stage,
        channel: StageChannel,
        replicator: EvictionReplicator,
        device: torch.device,
        layer_counts: Sequence[int],
        delay: int,
    ) -> None:
        """`layer_counts` has each stage's number of attention layers."""
        self._stage, self._channel, self._replicator = stage, channel, replicator
        self._device, self._delay = device, delay
        self.middle_layer = sum(layer_counts) // 2 - sum(layer_counts[: stage.pp_rank])
        self.min_num_layers = min(layer_counts)
        self._gather_ids = count()
        self._gathered: dict[int, dict[int, Any]] = {}  # by the all-gather's id, then by stage
        self._unsent_values: dict[int, Any] = {}
        self._must_report = False  # in this step; it is equal on all stages
        self._unread_reports: deque[_Report] = deque()  # this stage's own

    def start_step(self) -> None:
        channel = self._channel
        channel.step_index += 1
        due_step_index = channel.step_index - self._delay
        channel.release_sends(due_step_index - self._delay)
        if not self._unread_reports or self._unread_reports[0].step_index > due_step_index:
            return
        own_report = self._unread_reports.popleft()
        reports: list[_Report] = [
            own_report if pp_rank == channel.pp_rank else channel.receive_from(pp_rank)
            for pp_rank in range(channel.pp_size)
        ]
        self._replicator.apply_evictions([report.evictions for report in reports])
        for pp_rank, report in enumerate(reports):
            for gather_id in report.values.keys() & self._gathered.keys():  # unless cancelled
                self._gathered[gather_id][pp_rank] = report.values[gather_id]

    def finish_step(self, cache_events: Iterable[CacheEvent]) -> None:
        self._replicator.record_events(cache_events)
        if self._must_report:
            evictions = self._replicator.take_evictions()
            report = _Report(self._channel.step_index, self._unsent_values, evictions)
            self._channel.send_to_all(report)
            self._unread_reports.append(report)
            self._unsent_values, self._must_report = {}, False

    def all_gather[T](
        self, get_value: Callable[[], T], is_ready: Callable[[], bool]
    ) -> ForwardCoroutine[list[T]]:
        gather_id, is_sent = next(self._gather_ids), False
        values = self._gathered[gather_id] = {}
        try:
            while len(values) < self._channel.pp_size:
                self._must_report = True
                if not is_sent and (is_sent := is_ready()):
                    self._unsent_values[gather_id] = get_value()
                yield None
        finally:
            del self._gathered[gather_id]
        return [values[pp_rank] for pp_rank in sorted(values)]

    def execute(
        self,
        requests: Sequence[ForwardRequest],
        execute_layers: Callable[[Sequence[ForwardRequest]], None],
    ) -> None:
        stage = self._stage
        if requests[0].num_layers is not None:
            if stage.is_first:
                execute_layers(requests)
            return
        checksum, inputs = self._compute_checksum(requests), None
        if not stage.is_first:
            inputs = torch.empty(sum(map(len, requests)), stage.width, dtype=stage.dtype)
            self._channel.receive_hidden_states(inputs, checksum)
            inputs = inputs.to(self._device)
        outputs: list[Tensor] = []
        if not stage.is_last:
            requests = [
                replace(request, on_hidden_states=partial(_collect_output, request, outputs))
                for request in requests
            ]
        with stage.use_inputs(inputs):
            execute_layers(requests)
        if not stage.is_last:
            self._channel.send_hidden_states(torch.cat(outputs), checksum)

    def _compute_checksum(self, requests: Sequence[ForwardRequest]) -> int:
        parts = [part for request in requests for part in (request.token_ids, request.positions)]
        return zlib.crc32(np.concatenate([[self._channel.step_index], *parts], dtype=np.int64).data)


def _collect_output(request: ForwardRequest, outputs: list[Tensor], hidden_states: Tensor) -> None:
    outputs.append(hidden_states)
    if request.on_hidden_states:
        request.on_hidden_states(hidden_states)
