"""The bodies of the service's two listing routes, which a client reads a batch at a time."""

import re
import struct
from collections.abc import Callable, Iterator
from http.client import IncompleteRead

import msgspec

from kvblend.store.entries import ChunkEntry

_FRAME_HEADER = struct.Struct("<I")  # the size of the frame's MessagePack
_KEYS_SLICE_BYTES = 2**17
_find_keys = re.compile('"([0-9a-f]{64})"').findall
_decode_entries = msgspec.msgpack.Decoder(list[ChunkEntry]).decode

type Reader = Callable[[int], bytes]  # returns fewer bytes only at the end of the body


def encode_frame(entries: list[ChunkEntry]) -> bytearray:
    frame = bytearray(_FRAME_HEADER.size)
    msgspec.msgpack.Encoder().encode_into(entries, frame, _FRAME_HEADER.size)
    _FRAME_HEADER.pack_into(frame, 0, len(frame) - _FRAME_HEADER.size)
    return frame


def read_frames(read: Reader) -> Iterator[list[ChunkEntry]]:
    while header := read(_FRAME_HEADER.size):
        if len(header) < _FRAME_HEADER.size:
            raise IncompleteRead(header)
        yield _decode_entries(read(*_FRAME_HEADER.unpack(header)))


def read_keys(read: Reader) -> Iterator[list[str]]:
    """Of a `KeysResponse`. Decoding it in one call would hold the GIL for too long."""
    text = ""
    while data := read(_KEYS_SLICE_BYTES):
        complete_text, _, text = (text + data.decode("latin-1")).rpartition(",")
        yield _find_keys(complete_text)
    if not text.endswith("]}"):
        raise IncompleteRead(b"")
    yield _find_keys(text)
