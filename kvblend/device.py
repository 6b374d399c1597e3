"""Transfers and timestamps that do not synchronise the host with the device."""

import threading
import time
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def to_device(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """A copy on `device`. A blocking copy would synchronise the stream."""
    return _to_host_tensor(array, device).to(device, non_blocking=True)


def copy_to_device(array: NDArray[np.generic], target: Tensor) -> None:
    target.copy_(_to_host_tensor(array, target.device), non_blocking=True)


def _to_host_tensor(array: NDArray[np.generic], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array.copy())
    return tensor.pin_memory() if device.type == "cuda" else tensor


class Marker:
    """An event that completes with the work already queued on the current stream.

    On a CPU it is a host timestamp, and is always complete.
    """

    def __init__(self, device: torch.device) -> None:
        self._host_time = time.perf_counter()
        self.event = None
        if device.type == "cuda":
            self.event = torch.cuda.Event(enable_timing=True)
            self.event.record(torch.cuda.current_stream(device))

    def is_complete(self) -> bool:
        return self.event is None or self.event.query()

    def get_seconds_since(self, earlier: Marker) -> float:
        """Both markers must be complete."""
        if self.event is None or earlier.event is None:
            return self._host_time - earlier._host_time
        return earlier.event.elapsed_time(self.event) / 1000


@dataclass(frozen=True)
class Interval:
    """A time span on the device's clock. `seconds` can be read once `end` is complete."""

    start: Marker
    end: Marker

    @property
    def seconds(self) -> float:
        return self.end.get_seconds_since(self.start)


_retained_lock = threading.Lock()
_retained: deque[tuple[Marker, object]] = deque()


def retain_until_complete(owner: object, marker: Marker) -> None:
    """Keep host memory alive for a copy in flight. torch does so only for memory that it pinned."""
    with _retained_lock:
        _retained.append((marker, owner))
    release_completed()


def release_completed() -> None:
    """Drop the oldest references of `retain_until_complete` whose markers are complete."""
    with _retained_lock:
        while _retained and _retained[0][0].is_complete():
            _retained.popleft()


def synchronize(device: torch.device) -> None:
    """Wait for all streams. Only for start-up."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
