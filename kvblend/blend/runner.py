"""Scheduling of forward requests: slicing them to a token budget, and batching them.

A blend is a coroutine that yields `ForwardRequest`s. Slicing a request by ascending position does
not change its result, because attention is causal. A request counts as done once it is queued on
the device's stream.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import add
from typing import Any, cast

from torch import Tensor

from kvblend.blend.attention import Attention
from kvblend.blend.batch import MAX_NUM_SEQS, get_max_total_seq_len
from kvblend.blend.engine import Engine, Float32Array
from kvblend.blend.executor import Executor
from kvblend.blend.forward import ForwardCoroutine, ForwardRequest
from kvblend.device import Interval, Marker

_POLL_INTERVAL_SECONDS = 0.0005
# One forward pass runs while the next is queued. With more, later tasks could not join the batches.
MAX_QUEUED_FORWARDS = 2


def gather_from_stages[T](
    engine: Engine, get_value: Callable[[], T], is_done: Callable[[], bool] | None = None
) -> ForwardCoroutine[list[T]]:
    """One value for each pipeline stage, from when `is_done` returns True on all its TP ranks."""

    def is_ready() -> bool:
        return is_done is None or engine.all_reduce_and([is_done()])[0]

    if engine.pipeline:
        return (yield from engine.pipeline.all_gather(get_value, is_ready))
    while not is_ready():
        yield None
    return [get_value()]


def wait_until(engine: Engine, is_done: Callable[[], bool]) -> ForwardCoroutine[None]:
    """Poll once per step until `is_done` has returned True on all workers."""
    yield from gather_from_stages(engine, lambda: None, is_done)


def start_download(engine: Engine, tensor: Tensor) -> ForwardCoroutine[Float32Array]:
    """Queue a copy of a float32 tensor to pinned memory now.

    The coroutine waits for it, and returns its sum over the pipeline stages.
    """
    host_tensor = tensor.to("cpu", non_blocking=True)
    marker = Marker(engine.device)

    def wait_for_download() -> ForwardCoroutine[Float32Array]:
        arrays = yield from gather_from_stages(engine, host_tensor.numpy, marker.is_complete)
        return reduce(add, arrays)

    return wait_for_download()


class ForwardTask[T]:
    """A running coroutine. Once `is_done`, it has a `result` or an `error`, unless cancelled."""

    def __init__(self, coroutine: ForwardCoroutine[T]) -> None:
        self._coroutine = coroutine
        self.pending_request: ForwardRequest | None = None  # the part that is not queued yet
        self.is_done = False
        self.result: T | None = None
        self.error: Exception | None = None
        # The forward passes that it took part in, each with its fraction of the batch's tokens.
        self.forward_time_shares: list[tuple[Interval, float]] = []

    def advance(self, error: Exception | None = None) -> None:
        """Resume the coroutine, raising `error` in it if given. Empty requests are skipped."""
        self.pending_request = None
        try:
            request = self._coroutine.throw(error) if error else next(self._coroutine)
            while request is not None and not len(request):
                request = next(self._coroutine)
            self.pending_request = request
        except StopIteration as stop:
            self.result, self.is_done = stop.value, True
        except Exception as failure:
            self.error, self.is_done = failure, True

    def cancel(self) -> None:
        self._coroutine.close()
        self.pending_request, self.is_done = None, True


class ForwardRunner:
    def __init__(self, engine: Engine, adapters: Sequence[type[Attention]]) -> None:
        """`adapters` has one element for each layer group."""
        self.engine = engine
        self.adapters = adapters
        self.executor = Executor(engine, adapters)
        self._max_total_seq_len = get_max_total_seq_len(engine.max_model_len)
        self._forward_end_markers: deque[Marker] = deque(maxlen=MAX_QUEUED_FORWARDS)

    def step(
        self,
        tasks: Iterable[ForwardTask[Any]],
        token_budget: int,
        max_queued_forwards: int = MAX_QUEUED_FORWARDS,
    ) -> int:
        """Advance `tasks` in order, and queue their requests. Returns the number of tokens queued.

        That is at most `token_budget`. No forward pass is queued while `max_queued_forwards` are
        incomplete on the device.
        """
        tasks, num_tokens = list(tasks), 0
        token_budget = min(token_budget, self.engine.max_num_batched_tokens)
        num_pending_tokens = 0
        for task in tasks:
            if task.pending_request is None and not task.is_done:
                task.advance()
            num_pending_tokens += len(task.pending_request or ())
            if num_pending_tokens >= token_budget > 0:
                break
        while batch := self._form_batch(tasks, token_budget - num_tokens):
            if not self._can_queue_forward(max_queued_forwards):
                break
            num_tokens += self._run_batch(batch)
        return num_tokens

    def run_to_completion[T](self, coroutine: ForwardCoroutine[T]) -> T:
        """Block until `coroutine` ends. Returns its result, or raises its error."""
        task = ForwardTask(coroutine)
        while not task.is_done:
            if not self.step([task], self.engine.max_num_batched_tokens) and not task.is_done:
                time.sleep(_POLL_INTERVAL_SECONDS)
        if task.error:
            raise task.error
        return cast(T, task.result)

    def _can_queue_forward(self, max_queued_forwards: int) -> bool:
        if self.engine.device.type == "cpu" or len(self._forward_end_markers) < max_queued_forwards:
            return True
        if self.engine.pipeline:  # each of its passes synchronises the host with the device
            return True
        marker = self._forward_end_markers[-max_queued_forwards]
        return self.engine.all_reduce_and([marker.is_complete()])[0]

    def _form_batch(
        self, tasks: Sequence[ForwardTask[Any]], token_budget: int
    ) -> list[tuple[ForwardTask[Any], ForwardRequest]]:
        batch: list[tuple[ForwardTask[Any], ForwardRequest]] = []
        total_seq_len = 0
        for task in tasks:
            if token_budget <= 0 or len(batch) == MAX_NUM_SEQS:
                break
            if not task.pending_request:
                continue
            request = task.pending_request[:token_budget]
            if not batch or (
                self.executor.can_batch(batch[0][1], request)
                and total_seq_len + request.seq_len <= self._max_total_seq_len
            ):
                batch.append((task, request))
                token_budget -= len(request)
                total_seq_len += request.seq_len
        return batch

    def _run_batch(self, batch: list[tuple[ForwardTask[Any], ForwardRequest]]) -> int:
        requests = [request for _, request in batch]
        num_tokens, failure = sum(map(len, requests)), None
        start = Marker(self.engine.device)
        try:
            if pipeline := self.engine.pipeline:
                pipeline.execute(requests, self.executor.execute)
            else:
                self.executor.execute(requests)
        except Exception as error:
            failure = error
        interval = Interval(start, Marker(self.engine.device))
        self._forward_end_markers.append(interval.end)
        for task, request in batch:
            task.forward_time_shares.append((interval, len(request) / num_tokens))
            task.pending_request = task.pending_request and task.pending_request[len(request) :]
            if failure or not task.pending_request:
                task.advance(failure)
        return num_tokens
