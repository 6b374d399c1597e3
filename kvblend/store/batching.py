"""Group commit: threads that wait for the same slow operation share one run of it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from copy import copy

from kvblend.store.base import TierError
from kvblend.store.threads import create_future

type Calls[T, R] = list[tuple[T, Future[R]]]


class CallBatcher[T, R]:
    """One batch runs at a time, on a caller's thread. Calls that arrive meanwhile form the next."""

    def __init__(self, run_batch: Callable[[Calls[T, R]], None]) -> None:
        """`run_batch` resolves each future. If it raises, the unresolved ones get that error."""
        self._run_batch = run_batch
        self._run_lock = threading.Lock()
        self._queue_lock = threading.Lock()  # guards the next attribute
        self._queued_calls: Calls[T, R] = []

    def run_call(self, argument: T) -> R:
        future: Future[R] = create_future()
        with self._queue_lock:
            self._queued_calls.append((argument, future))
        with self._run_lock:
            if not future.done():
                self._run_queued_calls()
        if error := future.exception():
            raise detach_error(error)
        return future.result()

    def _run_queued_calls(self) -> None:
        with self._queue_lock:
            calls, self._queued_calls = self._queued_calls, []
        try:
            self._run_batch(calls)
        except BaseException as error:
            for _, future in calls:
                if not future.done():
                    future.set_exception(detach_error(error))


def detach_error(error: BaseException) -> BaseException:
    """Drops a `TierError`'s traceback, which would keep a chunk in a future's reference cycle."""
    return copy(error) if isinstance(error, TierError) else error
