"""One pinned allocation of exactly the host tier's size, from which chunks are suballocated.

torch's pinned allocator rounds each request up to a power of two and never returns memory, so it
cannot enforce a capacity.
"""

import threading
import weakref
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from kvblend.errors import ConfigError
from kvblend.utils import cdiv

ALIGNMENT = 256


class Arena:
    """A best-fit allocator. A buffer is freed when the last tensor that views it is."""

    def __init__(self, num_bytes: int) -> None:
        memory = np.empty(num_bytes + ALIGNMENT, np.uint8)
        self._memory = memory[-memory.ctypes.data % ALIGNMENT :][:num_bytes]
        self._lock = threading.Lock()
        self._free_ranges = [(0, num_bytes)]  # start and end, ascending, never adjacent
        # Finalizers can run inside `allocate`, so they only append here.
        self._released_ranges: deque[tuple[int, int]] = deque()

    def pin(self) -> None:
        """Page-lock the memory, so that CUDA copies to and from it are asynchronous."""
        runtime, address = torch.cuda.cudart(), self._memory.ctypes.data
        if int(status := runtime.cudaHostRegister(address, self._memory.nbytes, 0)):
            raise ConfigError(
                f"kvblend setting `host_gib`: {self._memory.nbytes} bytes could not be pinned "
                f"({runtime.cudaGetErrorString(status)}); reduce host_gib"
            )
        weakref.finalize(self._memory, runtime.cudaHostUnregister, address).atexit = False

    def allocate(self, num_bytes: int) -> Tensor | None:
        """uint8 [num_bytes], or None if no free range is large enough."""
        size = _align_size(num_bytes)
        with self._lock:
            self._merge_released_ranges()
            candidates = [
                (end - start, start) for start, end in self._free_ranges if end - start >= size
            ]
            if not candidates:
                return None
            range_size, start = min(candidates)
            index = bisect_left(self._free_ranges, (start, 0))
            remainder = [(start + size, start + range_size)] if range_size > size else []
            self._free_ranges[index : index + 1] = remainder
        # Through a memoryview, so that every view keeps `buffer` alive and not just `_memory`.
        buffer = np.frombuffer(self._memory.data[start : start + num_bytes], np.uint8)
        weakref.finalize(buffer, self._released_ranges.append, (start, start + size)).atexit = False
        return torch.from_numpy(buffer)

    def select_buffers(
        self, num_bytes: int, candidates: Iterable[tuple[str, Tensor]]
    ) -> list[str] | None:
        """The names of the buffers whose release frees a range of `num_bytes`, or None.

        It takes `candidates` in order until some are adjacent, and selects only those.
        """
        with self._lock:
            self._merge_released_ranges()
            ends = dict(self._free_ranges)  # by start, of ranges that are free or candidates
        starts = {end: start for start, end in ends.items()}
        size, offsets = _align_size(num_bytes), {}
        for name, buffer in candidates:
            start = buffer.data_ptr() - self._memory.ctypes.data
            end = start + _align_size(buffer.nbytes)
            offsets[name] = start
            start, end = starts.pop(start, start), ends.pop(end, end)
            ends[start], starts[end] = end, start
            if end - start >= size:
                return [name for name, offset in offsets.items() if 0 <= offset - start < size]
        return None

    def contains(self, tensor: Tensor) -> bool:
        return 0 <= tensor.data_ptr() - self._memory.ctypes.data < len(self._memory)

    def _merge_released_ranges(self) -> None:
        free_ranges = self._free_ranges
        while self._released_ranges:
            start, end = self._released_ranges.popleft()
            first = last = bisect_left(free_ranges, (start, end))
            if first and free_ranges[first - 1][1] == start:
                first -= 1
                start = free_ranges[first][0]
            if last < len(free_ranges) and free_ranges[last][0] == end:
                end = free_ranges[last][1]
                last += 1
            free_ranges[first:last] = [(start, end)]


def _align_size(num_bytes: int) -> int:
    return cdiv(num_bytes, ALIGNMENT) * ALIGNMENT
