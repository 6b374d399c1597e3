"""Daemon threads. Python joins an executor's threads at exit, so a hung disk would block exit."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue

from kvblend.store.base import TierError

logger = logging.getLogger("kvblend.store")

LOCK_HANDOVER_SECONDS = 0.001  # a loop sleeps between batches, because locks are not fair
_JOIN_TIMEOUT_SECONDS = 1


def create_future[T]() -> Future[T]:
    """A future that cannot be cancelled, because several callers may share it."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    return future


def try_set_result[T](future: Future[T], result: T) -> None:
    """Does nothing if `future` is done: a job and its timeout race to set the result."""
    with suppress(InvalidStateError):
        future.set_result(result)


def map_parallel[T, R](
    function: Callable[[T], R], items: Iterable[T], num_threads: int
) -> Iterator[R]:
    """Like `map`, with up to `num_threads` calls running ahead of the consumer.

    Each call has a thread of its own. After an error, the calls that have started run to their end.
    """
    pending: deque[SimpleQueue[tuple[R] | Exception]] = deque()
    for item in items:
        # A future would keep an exception, and its frames' buffers, in a reference cycle.
        pending.append(SimpleQueue())
        arguments = (pending[-1], function, item)
        threading.Thread(target=_run_call, args=arguments, name="kvblend-call", daemon=True).start()
        if len(pending) == num_threads:
            yield _get_result(pending.popleft())
    while pending:
        yield _get_result(pending.popleft())


def _run_call[T, R](
    outcome: SimpleQueue[tuple[R] | Exception], function: Callable[[T], R], item: T
) -> None:
    try:
        outcome.put((function(item),))
    except Exception as error:
        outcome.put(error)
    del outcome  # the error's traceback references this frame


def _get_result[R](outcome: SimpleQueue[tuple[R] | Exception]) -> R:
    result = outcome.get()
    try:
        if isinstance(result, Exception):
            raise result
        return result[0]
    finally:
        del result


class DaemonThreadPool:
    """Starts jobs in FIFO order."""

    def __init__(self, name: str, num_threads: int) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._job_start_times: list[float | None] = [None] * num_threads  # None while idle
        for index in range(num_threads):
            threading.Thread(target=self._run_jobs, args=[index], name=name, daemon=True).start()

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def is_stalled(self, timeout: float) -> bool:
        """Whether every thread has been in its current job for more than `timeout` seconds."""
        cutoff = time.monotonic() - timeout
        return all(start is not None and start < cutoff for start in self._job_start_times)

    def close(self) -> None:
        """Does not block. The threads exit after the jobs that are already queued."""
        for _ in self._job_start_times:
            self._jobs.put(None)

    def _run_jobs(self, thread_index: int) -> None:
        while job := self._jobs.get():
            self._job_start_times[thread_index] = time.monotonic()
            try:
                job()
            except Exception:
                logger.exception("kvblend: a background job failed")
            self._job_start_times[thread_index] = job = None  # `job` references a chunk


class TimeoutMonitor:
    """Sets a fallback result on futures that time out. The owner calls `expire_futures`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The deadline and the timeout callback of each pending future.
        self._pending: dict[object, tuple[float, Callable[[], None]]] = {}

    def add_future[T](
        self, future: Future[T], timeout: float, get_fallback: Callable[[], T]
    ) -> None:
        with self._lock:
            self._pending[future] = (
                time.monotonic() + timeout,
                lambda: try_set_result(future, get_fallback()),
            )
        future.add_done_callback(self._remove_future)

    def expire_futures(self, force: bool = False) -> None:
        """Resolve the futures that are past their deadline, or with `force` all of them."""
        with self._lock:
            now = time.monotonic()
            callbacks = [
                callback
                for deadline, callback in self._pending.values()
                if force or deadline <= now
            ]
        for callback in callbacks:
            callback()

    def _remove_future(self, future: object) -> None:
        with self._lock:
            del self._pending[future]


class PeriodicTask:
    """A thread that calls `callback` immediately, and again `interval` seconds after each return.

    Of consecutive failures, only the first is logged.
    """

    def __init__(
        self,
        name: str,
        interval: float,
        callback: Callable[[], None],
        on_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_stop = on_stop  # runs on the thread, so that `close` returns even if it hangs
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._run_loop, args=(name, interval, callback), name=name, daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._stopped.set()
        self._thread.join(_JOIN_TIMEOUT_SECONDS)

    def _run_loop(self, name: str, interval: float, callback: Callable[[], None]) -> None:
        is_failing = False
        while not self._stopped.is_set():
            try:
                callback()
                if is_failing:
                    logger.warning("%s recovered", name)
                is_failing = False
            except Exception as error:
                if not is_failing and not self._stopped.is_set():
                    is_unexpected = not isinstance(error, TierError)
                    logger.warning("%s failed: %s", name, error, exc_info=is_unexpected)
                is_failing = True
            self._stopped.wait(interval)
        self._on_stop()
