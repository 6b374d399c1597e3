"""A pool of large buffers. A buffer returns to it when its last reference is dropped.

New memory has to be faulted in and zeroed, which can cost more than filling it from a socket.
"""

import threading
import weakref

import numpy as np
from numpy.typing import NDArray

type Bytes = NDArray[np.uint8]

MAX_FREE_BYTES = 2**30
_MIN_POOLED_BYTES = 2**22  # below this, the C allocator already reuses freed memory
_MAX_SIZE_RATIO = 1.125  # buffer size / requested size; capacities do not count the excess

_lock = threading.RLock()  # the garbage collector can release a buffer inside `allocate_buffer`
_free_buffers: list[Bytes] = []  # oldest first


def allocate_buffer(num_bytes: int) -> Bytes:
    """Uninitialised memory. NumPy requests huge pages from the kernel, which PyTorch does not."""
    if num_bytes < _MIN_POOLED_BYTES:
        return np.empty(num_bytes, np.uint8)
    with _lock:
        max_bytes = num_bytes * _MAX_SIZE_RATIO
        candidates = [free for free in tuple(_free_buffers) if num_bytes <= len(free) <= max_bytes]
        buffer = min(candidates, key=len) if candidates else np.empty(num_bytes, np.uint8)
        _free_buffers[:] = [free for free in tuple(_free_buffers) if free is not buffer]
    # Through a memoryview, so that every slice and tensor keeps `view` alive and not just `buffer`.
    view = np.frombuffer(buffer.data[:num_bytes], np.uint8)
    weakref.finalize(view, _release_buffer, buffer).atexit = False
    return view


def _release_buffer(buffer: Bytes) -> None:
    with _lock:
        _free_buffers.append(buffer)
        while sum(map(len, _free_buffers)) > MAX_FREE_BYTES:
            del _free_buffers[0]
