"""Conversion between a chunk and its record."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from kvblend.chunk import Chunk, ChunkInfo
from kvblend.codecs import CodecName, count_memory_bytes, get_data, has_token_axis
from kvblend.store.format.buffer_pool import Bytes, allocate_buffer
from kvblend.store.format.record import Record, RecordHeader, TensorInfo, make_header

_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I8": torch.int8,
    "U8": torch.uint8,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_INT8_MAX = 127
_SLICE_ELEMENTS = 2**18  # converted at once, so that the second pass finds them in the CPU cache


def encode(chunk: Chunk, quantise: bool = False) -> Record:
    """`chunk.kv` must be on the host. `quantise` applies `int8` to finite KV of 16 or 32 bits.

    Unless it does, the result views `chunk`.
    """
    if quantise and (record := _encode_int8(chunk)):
        return record
    header = _make_chunk_header(chunk, chunk.packing.codec if chunk.packing else "lossless")
    return Record(header, chunk.kv.reshape(-1).view(torch.uint8).numpy()).write_checksum()


def decode(
    record: Record,
    info: ChunkInfo | None = None,
    allocate: Callable[[int], Bytes] = allocate_buffer,
) -> Chunk:
    """The result views `record`, or with the codec `int8` a buffer from `allocate`.

    `info` replaces the record's own.
    """
    header = record.header
    dtype = _DTYPES[header.dtype]
    num_bytes = count_memory_bytes(header.shapes, dtype.itemsize, header.codec)
    memory = allocate(num_bytes) if header.scales else record.payload
    buffer = torch.from_numpy(memory)
    chunk = Chunk.from_buffer(info or header.info, buffer, header.shapes, dtype, header.codec)
    for name, kv in chunk.tensors.items() if header.scales else ():
        tensor, stored = get_data(kv), _view_tensor(record, header.tensors[name])
        if name not in header.scales:
            tensor.copy_(stored)
            continue
        scales = _view_tensor(record, header.scales[name])
        for target, source, scale in _iterate_slices(tensor, stored, scales):
            target.copy_(source).mul_(scale)
    return chunk


def _make_chunk_header(chunk: Chunk, codec: CodecName) -> RecordHeader:
    dtype = chunk.packing.dtype if chunk.packing else chunk.kv.dtype
    shapes = chunk.shapes or {"kv": tuple(chunk.kv.shape)}
    return make_header(chunk.info, _DTYPE_NAMES.get(dtype, str(dtype)), shapes, codec)


def _encode_int8(chunk: Chunk) -> Record | None:
    """None if the chunk's KV has 8 bits, is packed or is not finite."""
    tensors = {name: get_data(kv) for name, kv in chunk.tensors.items()}
    scales = {name: _compute_scales(tensors[name]) for name in filter(has_token_axis, tensors)}
    if any(each is None for each in scales.values()):
        return None
    record = Record.from_header(_make_chunk_header(chunk, "int8"))
    for name, tensor in tensors.items():
        stored = _view_tensor(record, record.header.tensors[name])
        if (tensor_scales := scales.get(name)) is None:
            stored.copy_(tensor)
            continue
        _view_tensor(record, record.header.scales[name]).copy_(tensor_scales)
        for target, source, scale in _iterate_slices(stored, tensor, tensor_scales):
            target.copy_((source.float() / scale).round_().clamp_(-_INT8_MAX, _INT8_MAX))
    return record.write_checksum()


def _compute_scales(kv: Tensor) -> Tensor | None:
    """Scales are per channel and per attention head, because a few channels are outliers."""
    if kv.itemsize == 1:
        return None
    max_abs = torch.maximum(kv.amax(3, keepdim=True), -kv.amin(3, keepdim=True))
    scales = (max_abs / _INT8_MAX).clamp(min=torch.finfo(kv.dtype).tiny)
    return scales if (scales * _INT8_MAX).isfinite().all() else None


def _iterate_slices(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    num_heads = max(1, _SLICE_ELEMENTS // tensors[0][0, 0, 0].numel())
    return zip(*(tensor.flatten(0, 2).split(num_heads) for tensor in tensors), strict=True)


def _view_tensor(record: Record, tensor_info: TensorInfo) -> Tensor:
    data = torch.from_numpy(record.get_tensor_bytes(tensor_info))
    return data.view(_DTYPES[tensor_info.dtype]).view(tensor_info.shape)
