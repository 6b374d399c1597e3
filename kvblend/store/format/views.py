"""A sequence of byte views as one stream, without a copy."""

from collections.abc import Iterable, Iterator

_SLICE_BYTES = 2**20  # fits the CPU cache, and a socket's timeout


def slice_views(views: Iterable[memoryview], start: int, stop: int) -> list[memoryview]:
    """The bytes from `start` to `stop` of the concatenation of `views`. It has no empty view."""
    result = []
    for view in views:
        if part := view[max(0, start) : max(0, stop)]:
            result.append(part)
        start, stop = start - len(view), stop - len(view)
    return result


def split_views(views: Iterable[memoryview], max_bytes: int = _SLICE_BYTES) -> Iterator[memoryview]:
    """The same bytes, in slices of at most `max_bytes`."""
    for view in views:
        for start in range(0, len(view), max_bytes):
            yield view[start : start + max_bytes]
