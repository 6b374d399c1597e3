"""Receiving a record directly into its final buffer, over one or several connections."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

from kvblend.store.base import CorruptChunkError
from kvblend.store.format.record import (
    Allocate,
    ReadInto,
    Record,
    allocate_payload,
    read_body,
    read_header,
    read_slices,
)
from kvblend.store.threads import map_parallel

STRIPE_BYTES = 2**23  # of one request, when a record is read over several connections

# Opens a stream of a range of the file. The stream ends early if those bytes are absent.
type OpenRange = Callable[[range], AbstractContextManager[ReadInto]]


@dataclass(frozen=True)
class Receiver:
    """`allocate` is called only for a header that is valid, and matches the key and the size."""

    allocate: Allocate = allocate_payload
    num_connections: int = 1

    def get_first_stripe(self, alignment: int = 1) -> range | None:
        """The range to request first, or None for the whole file."""
        if self.num_connections == 1:
            return None
        return range(max(1, STRIPE_BYTES // alignment) * alignment)

    def read_record(
        self,
        key: str,
        read_into: ReadInto,
        stored_bytes: int,
        first_stripe: range | None,
        open_range: OpenRange,
    ) -> Record:
        """`read_into` reads `first_stripe`. `stored_bytes` is an upper bound of the file's size."""
        header = read_header(read_into, key)
        if header.record_bytes > stored_bytes:
            raise CorruptChunkError(
                f"the chunk is truncated: its header declares {header.record_bytes} bytes, but the "
                f"tier has at most {stored_bytes}"
            )
        record = Record.from_header(header, self.allocate)
        if first_stripe is None or record.nbytes <= len(first_stripe):
            return read_body(read_into, record)

        def read_stripe(start: int) -> list[memoryview]:
            stop = min(start + len(first_stripe), record.nbytes)
            if not start:
                return list(read_slices(read_into, record.get_views(len(header.raw), stop)))
            with open_range(range(start, stop)) as read_range:
                return list(read_slices(read_range, record.get_views(start, stop)))

        def iterate_views() -> Iterator[memoryview]:
            starts = range(0, record.nbytes, len(first_stripe))
            for views in map_parallel(read_stripe, starts, self.num_connections):
                yield from views

        return record.verify_checksum(iterate_views())


DEFAULT_RECEIVER = Receiver()


def format_range_header(byte_range: range) -> str:
    return f"bytes={byte_range.start}-{byte_range.stop - 1}"
