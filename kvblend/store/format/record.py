"""The stored form of a chunk: one safetensors file that includes its metadata and a checksum.

The header is written and read here, because the safetensors library copies every tensor out of
a complete buffer, whereas a chunk should be received directly into its final buffer.

Format 2 has several tensors (see `Shapes`), or a packed codec. Any other chunk is in format 1.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

import msgspec
import numpy as np
from xxhash import xxh3_128

from kvblend.chunk import MAX_CHUNK_TOKENS, ChunkInfo
from kvblend.codecs import KEY_BITS, CodecName, PackedLayout, Shapes, has_token_axis
from kvblend.store.base import GIB, CorruptChunkError
from kvblend.store.format.buffer_pool import Bytes, allocate_buffer
from kvblend.store.format.views import slice_views, split_views

PREFIX_BYTES = 8  # the length of the JSON that follows
MAX_HEADER_BYTES = 2**16
MAX_RECORD_BYTES = 4 * GIB
_CHECKSUM_BYTES = 16
_DTYPE_SIZES = {"F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E5M2": 1, "I8": 1, "U8": 1}
_TENSOR_NAME = re.compile(r"(kv|latent)(\.[1-9][0-9]?)?|transition|state|conv")
_METADATA_KEY = "__metadata__"
_HEAD_SIZES_PATTERN = r"\A[1-9][0-9]{0,4}(,[1-9][0-9]{0,4})*\Z"  # in the order of the tensors

# Reads into the view and returns the number of bytes read, which is 0 at the end of the stream.
type ReadInto = Callable[[memoryview], int]
Label = Annotated[str, msgspec.Meta(pattern=r"\A[ -~]{1,128}\Z")]


class TensorInfo(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=1, le=MAX_RECORD_BYTES)], ...]
    data_offsets: tuple[int, int]


class _Metadata(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    format: Literal["kvblend-1", "kvblend-2"]
    model: Label
    tenant: Label
    document: Label
    shard: Annotated[str, msgspec.Meta(pattern=r"\A[0-9]{1,5}\Z")]
    tokens: bytes
    # Only with a packed codec, whose `kv` and `latent` tensors are bytes.
    codec: CodecName | None = None
    dtype: str | None = None
    head_sizes: Annotated[str, msgspec.Meta(pattern=_HEAD_SIZES_PATTERN)] | None = None


@dataclass(frozen=True)
class RecordHeader:
    """The start of a record: the chunk's metadata and the layout of its tensors."""

    raw: bytes
    info: ChunkInfo
    codec: CodecName
    dtype: str  # of every tensor, before quantisation
    shapes: Shapes  # before quantisation
    tensors: Mapping[str, TensorInfo]  # by the names of `Shapes`
    scales: Mapping[str, TensorInfo]  # of each `int8` tensor: its shape, with one token
    record_bytes: int

    @property
    def payload_bytes(self) -> int:
        return self.record_bytes - len(self.raw) - _CHECKSUM_BYTES


type Allocate = Callable[[RecordHeader], Bytes]  # returns memory for `payload_bytes` bytes


def allocate_payload(header: RecordHeader) -> Bytes:
    return allocate_buffer(header.payload_bytes)


@dataclass(frozen=True, eq=False)
class Record:
    """The three parts of the file are separate buffers, so that `payload` can be a chunk's KV."""

    header: RecordHeader
    payload: Bytes  # the tensors
    checksum: bytearray = field(default_factory=lambda: bytearray(_CHECKSUM_BYTES))

    @classmethod
    def from_header(cls, header: RecordHeader, allocate: Allocate = allocate_payload) -> Record:
        """Allocate a record whose tensors and checksum are uninitialised."""
        return cls(header, allocate(header))

    @property
    def info(self) -> ChunkInfo:
        return self.header.info

    @property
    def nbytes(self) -> int:
        return self.header.record_bytes

    @property
    def data(self) -> Bytes:
        """A copy of the whole file."""
        return np.concatenate(self.get_views())

    def get_views(self, start: int = 0, stop: int = MAX_RECORD_BYTES) -> list[memoryview]:
        """The bytes of the file from `start` to `stop`."""
        parts = (memoryview(self.header.raw), self.payload.data, memoryview(self.checksum))
        return slice_views(parts, start, stop)

    def get_tensor_bytes(self, tensor_info: TensorInfo) -> Bytes:
        return self.payload[slice(*tensor_info.data_offsets)]

    def write_checksum(self) -> Record:
        self.checksum[:] = self._compute_checksum([self.payload.data])
        return self

    def verify_checksum(self, views: Iterable[memoryview] | None = None) -> Record:
        """`views` yields the bytes after the header, and may receive them as it does."""
        if self._compute_checksum(views or [self.payload.data]) != self.checksum:
            raise CorruptChunkError("the chunk's checksum does not match its bytes")
        return self

    def _compute_checksum(self, views: Iterable[memoryview]) -> bytes:
        state, remaining_bytes = xxh3_128(self.header.raw), len(self.payload)
        for view in views:
            state.update(view[: max(0, remaining_bytes)])
            remaining_bytes -= len(view)
        return state.digest()


def make_header(
    info: ChunkInfo, dtype: str, shapes: Shapes, codec: CodecName = "lossless"
) -> RecordHeader:
    """`dtype` is the safetensors name of the KV's dtype before quantisation."""
    entries = _lay_out_tensors(info, dtype, shapes, codec)
    text = msgspec.json.encode(
        {_METADATA_KEY: _make_metadata(info, dtype, shapes, codec), **entries}
    )
    text += b" " * (-(PREFIX_BYTES + len(text)) % 64)
    return parse_header(len(text).to_bytes(PREFIX_BYTES, "little") + text)


def parse_header_size(prefix: bytes) -> int:
    """The size of a header in bytes, including `prefix`, its first `PREFIX_BYTES` bytes."""
    size = PREFIX_BYTES + int.from_bytes(prefix[:PREFIX_BYTES], "little")
    if size > MAX_HEADER_BYTES or size % 8:
        raise CorruptChunkError(
            f"header size must be a multiple of 8 and at most {MAX_HEADER_BYTES} bytes, got {size}"
        )
    return size


def parse_header(raw: bytes) -> RecordHeader:
    try:
        fields = msgspec.json.decode(raw[PREFIX_BYTES:], type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(fields.pop(_METADATA_KEY, b"null"), type=_Metadata)
        entries = {name: msgspec.json.decode(fields[name], type=TensorInfo) for name in fields}
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise CorruptChunkError(f"the chunk's header is malformed: {str(error)[:200]}") from None
    labels = (metadata.model, metadata.tenant, metadata.document)
    info = ChunkInfo(*labels, metadata.tokens, int(metadata.shard))
    tensors = {name: entry for name, entry in entries.items() if _TENSOR_NAME.fullmatch(name)}
    scales = {name: entry for name in tensors if (entry := entries.get(_get_scales_name(name)))}
    shapes: Shapes = {name: entry.shape for name, entry in tensors.items()}
    dtype = next((entry.dtype for entry in (*scales.values(), *tensors.values())), "")
    codec: CodecName = metadata.codec or ("int8" if scales else "lossless")
    if codec in KEY_BITS:
        dtype, shapes = metadata.dtype or "", _get_unpacked_shapes(shapes, metadata, len(info))
    expected_entries = _lay_out_tensors(info, dtype, shapes, codec)
    if (metadata, entries) != (_make_metadata(info, dtype, shapes, codec), expected_entries):
        raise CorruptChunkError(f"the chunk's tensor layout does not match {metadata.format}")
    record_bytes = len(raw) + entries["checksum"].data_offsets[1]
    if record_bytes > MAX_RECORD_BYTES:
        raise CorruptChunkError(
            f"chunk size must be at most {MAX_RECORD_BYTES} bytes, got {record_bytes}"
        )
    return RecordHeader(raw, info, codec, dtype, shapes, tensors, scales, record_bytes)


def read_header(read_into: ReadInto, key: str | None = None) -> RecordHeader:
    """With `key`, it verifies that the header is that chunk's."""
    raw = bytearray(PREFIX_BYTES)
    _read_exactly(read_into, memoryview(raw))
    raw = raw.ljust(parse_header_size(bytes(raw)))
    _read_exactly(read_into, memoryview(raw)[PREFIX_BYTES:])
    header = parse_header(bytes(raw))
    if key not in (None, header.info.key):
        raise CorruptChunkError(f"key mismatch: expected {key}, got {header.info.key}")
    return header


def read_record(read_into: ReadInto, key: str) -> Record:
    """Read the next record of a stream, and verify its key and its checksum."""
    return read_body(read_into, Record.from_header(read_header(read_into, key)))


def read_body(read_into: ReadInto, record: Record) -> Record:
    """Fill `record` with the bytes that follow its header, and verify its checksum."""
    return record.verify_checksum(read_slices(read_into, record.get_views(len(record.header.raw))))


def read_slices(read_into: ReadInto, views: Iterable[memoryview]) -> Iterator[memoryview]:
    """Fill `views`. Each slice is yielded while it is still in the CPU cache."""
    for view in split_views(views):
        _read_exactly(read_into, view)
        yield view


def _read_exactly(read_into: ReadInto, view: memoryview) -> None:
    while view:
        num_bytes = read_into(view)
        if not num_bytes:
            raise CorruptChunkError("the chunk is truncated")
        view = view[num_bytes:]


def _make_metadata(info: ChunkInfo, dtype: str, shapes: Shapes, codec: CodecName) -> _Metadata:
    fields = (info.model, info.tenant, info.document, str(info.tp_rank), info.token_bytes)
    if codec in KEY_BITS:
        head_sizes = ",".join(str(shapes[name][4]) for name in shapes if has_token_axis(name))
        return _Metadata("kvblend-2", *fields, codec, dtype, head_sizes)
    return _Metadata("kvblend-1" if shapes.keys() == {"kv"} else "kvblend-2", *fields)


def _get_unpacked_shapes(shapes: Shapes, metadata: _Metadata, num_tokens: int) -> Shapes:
    """Packed tensors must come first, because their sizes keep the others aligned."""
    head_sizes = (metadata.head_sizes or "").split(",")
    packed_names = list(filter(has_token_axis, shapes))
    is_valid = packed_names == list(shapes)[: len(head_sizes)] and len(shapes) >= len(head_sizes)
    if not (is_valid and metadata.head_sizes and num_tokens) or any(
        len(shapes[name]) != 3 for name in packed_names
    ):
        raise CorruptChunkError(f"the chunk's tensors do not match the codec {metadata.codec}")
    return dict(shapes) | {
        name: (shapes[name][0], _count_parts(name), shapes[name][1], num_tokens, int(head_size))
        for name, head_size in zip(packed_names, head_sizes, strict=True)
    }


def _count_parts(name: str) -> int:
    return 2 if name.startswith("kv") else 1


def _get_scales_name(name: str) -> str:
    return "scales" if name == "kv" else f"{name}.scales"


def _lay_out_tensors(
    info: ChunkInfo, dtype: str, shapes: Shapes, codec: CodecName
) -> dict[str, TensorInfo]:
    """The header's entries. In the file, `int8` tensors come last, which aligns the others."""
    if dtype not in (_DTYPE_SIZES if codec == "lossless" else ("F32", "F16", "BF16")):
        raise CorruptChunkError(f"unsupported KV dtype {dtype[:20]!r}")
    if len(info) > MAX_CHUNK_TOKENS:
        raise CorruptChunkError(f"num_tokens must be at most {MAX_CHUNK_TOKENS}, got {len(info)}")
    if not any(map(has_token_axis, shapes)):
        raise CorruptChunkError(f"a chunk needs a `kv` or `latent` tensor, got {list(shapes)}")
    entries: dict[str, tuple[str, tuple[int, ...]]] = {}
    for name, shape in shapes.items():
        _check_shape(name, shape, info)
        if codec == "lossless" or not has_token_axis(name):
            entries[name] = (dtype, shape)
        elif codec == "int8":
            entries[_get_scales_name(name)] = (dtype, (*shape[:3], 1, shape[4]))
            entries[name] = ("I8", shape)
        else:
            layout = PackedLayout.from_shape(codec, shape)
            entries[name] = ("U8", (shape[0], shape[2], layout.nbytes))
    entries["checksum"] = ("U8", (_CHECKSUM_BYTES,))
    offsets, end = {}, 0
    for name in sorted(entries, key=lambda name: entries[name][0] == "I8" or name == "checksum"):
        entry_dtype, shape = entries[name]
        start, end = end, end + _DTYPE_SIZES[entry_dtype] * math.prod(shape)
        offsets[name] = (start, end)
    return {name: TensorInfo(*entry, offsets[name]) for name, entry in entries.items()}


def _check_shape(name: str, shape: tuple[int, ...], info: ChunkInfo) -> None:
    if not has_token_axis(name):
        if not 2 <= len(shape) <= 5:
            raise CorruptChunkError(f"`{name}` must have 2 to 5 axes, got {shape[:8]}")
        return
    num_parts = _count_parts(name)
    if len(shape) != 5 or shape[1] != num_parts or shape[3] * 4 != len(info.token_bytes):
        raise CorruptChunkError(
            f"`{name}` must have shape [num_layers, {num_parts}, num_kv_heads, num_tokens, "
            f"head_size] with num_tokens = {len(info.token_bytes) / 4:g}, got {shape[:8]}"
        )
