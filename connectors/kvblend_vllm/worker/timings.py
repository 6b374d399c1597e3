"""Timings that wait for the device. A worker reports each in a step after it has completed."""

from collections import deque
from collections.abc import Callable

from kvblend.blend.result import PhaseTimer
from kvblend.device import Interval
from kvblend.planning.cost_model import Estimate
from kvblend_vllm.metadata import Timing


class TimingQueue:
    """Entries complete in order, since all are on the compute stream."""

    def __init__(self) -> None:
        self._pending: deque[tuple[Callable[[], bool], Callable[[], Timing]]] = deque()

    def add_step(self, estimate: Estimate, interval: Interval) -> None:
        self._pending.append((interval.end.is_complete, lambda: Timing(estimate, interval.seconds)))

    def add_blend(
        self,
        estimate: Estimate | None,
        timer: PhaseTimer,
        time_shares: list[tuple[Interval, float]] | None,
    ) -> None:
        """`time_shares` is None if the blend ran alone, in which case all its phases count."""

        def get_timing() -> Timing:
            phase_seconds = timer.get_seconds()
            if time_shares is None:
                return Timing(estimate, sum(phase_seconds.values()), phase_seconds)
            seconds = sum(interval.seconds * share for interval, share in time_shares)
            return Timing(estimate, seconds, phase_seconds)

        self._pending.append((timer.is_complete, get_timing))

    def take_complete(self) -> list[Timing]:
        timings = []
        while self._pending and self._pending[0][0]():
            timings.append(self._pending.popleft()[1]())
        return timings
