# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as types of its own, so kernel arguments are not annotated.
"""Decode stored KV, rotate its keys and write it into the pages, for many chunks in one launch."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from kvblend.blend.copy import ChunkCopy
from kvblend.blend.pages import Pages
from kvblend.blend.rotation import Rope
from kvblend.codecs import PackedKV, StoredKV, get_data
from kvblend.device import to_device
from kvblend.utils import cdiv
from kvblend_attention.triton.cache_access import get_offsets, load_rows, quantize, store_rows
from kvblend_attention.triton.launch import (
    check_tensor,
    get_fp8_max,
    get_static_block_size,
    on_device,
    pad_head_size,
)
from kvblend_attention.triton.unpack import MIN_HADAMARD_SIZE, load_packed_kv

# Offsets are in units of this many elements, so the compiler can prove alignment and vectorise.
OFFSET_UNIT = tl.constexpr(8)
NUM_FIELDS = tl.constexpr(8)
TWO_PI = tl.constexpr(6.283185307179586)
_TILE_ELEMENTS = 2**12

# From a cache's first tensor to the addresses of all its tensors, and their offsets from the first.
_layer_offsets = WeakTensorKeyDictionary()


@triton.jit
def _select_columns(rows, START: tl.constexpr, END: tl.constexpr, NUM_COLUMNS: tl.constexpr):
    """NUM_COLUMNS columns from START on. Those from END on repeat the one before it."""
    columns = tl.minimum(START + tl.arange(0, NUM_COLUMNS), END - 1)
    return tl.gather(rows, tl.broadcast_to(columns[None, :], (rows.shape[0], NUM_COLUMNS)), 1)


@triton.jit(do_not_specialize=["first_layer"])
def copy_kernel(
    metadata,  # int64: NUM_FIELDS for each copy, then the block tables
    chunks,  # the first copy's source, or None if the sources are blocks of the cache
    cache, cache_strides,  # the first layer's keys
    layer_offsets,  # [num_layers, 2], from `cache` to each layer's keys and values
    scales, scale_stride,  # [num_layers, 2, NUM_KV_HEADS] or None, and its first stride
    revolutions,  # float64 [num_layers, HEAD_SIZE]: RoPE's angle per position, divided by 2 pi
    pair_indices,  # [HEAD_SIZE]
    first_layer,
    NUM_KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
    KEY_SIZE: tl.constexpr, KEY_SIZE_PADDED: tl.constexpr,
    VALUE_SIZE: tl.constexpr, VALUE_SIZE_PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, FP8_MAX: tl.constexpr, NUM_TOKENS: tl.constexpr,
    IS_LATENT: tl.constexpr,
    KEY_BITS: tl.constexpr, HADAMARD_SIZE: tl.constexpr,  # of `PackedLayout`, or both 0
    HEAD_SIZE_PADDED: tl.constexpr,
):  # fmt: skip
    """Grid: (token tiles of the longest copy, layers from `first_layer` on, num_copies).

    It rotates the last KEY_SIZE columns of the keys, and copies the first VALUE_SIZE columns of the
    values. With latent KV, these are the two parts of one tensor. Otherwise both are HEAD_SIZE.
    """
    fields = metadata + tl.program_id(2) * NUM_FIELDS
    num_tokens = tl.load(fields).to(tl.int32)
    if tl.program_id(0) * NUM_TOKENS >= num_tokens:
        return
    source_start, target_start = tl.load(fields + 1).to(tl.int32), tl.load(fields + 2).to(tl.int32)
    shift, target_table = tl.load(fields + 3), metadata + tl.load(fields + 4)
    token_indices = tl.program_id(0) * NUM_TOKENS + tl.arange(0, NUM_TOKENS)
    mask = token_indices < num_tokens
    layer = first_layer + tl.program_id(1)

    key_start: tl.constexpr = HEAD_SIZE - KEY_SIZE
    value_head: tl.constexpr = 0 if IS_LATENT else NUM_KV_HEADS  # in `chunks` and in `scales`
    columns = key_start + tl.arange(0, KEY_SIZE_PADDED)
    is_column = columns < HEAD_SIZE
    num_revolutions = (
        tl.load(revolutions + layer * HEAD_SIZE + columns, mask=is_column, other=0.0) * shift
    )
    angles = (num_revolutions - tl.floor(num_revolutions + 0.5)).to(tl.float32) * TWO_PI
    cos, sin = tl.cos(angles)[None, :], tl.sin(angles)[None, :]
    pairs = tl.load(pair_indices + columns, mask=is_column, other=key_start).to(tl.int32)
    pairs = tl.broadcast_to(pairs[None, :] - key_start, (NUM_TOKENS, KEY_SIZE_PADDED))

    key_cache = cache + tl.load(layer_offsets + 2 * layer) * OFFSET_UNIT
    value_cache = cache + tl.load(layer_offsets + 2 * layer + 1) * OFFSET_UNIT
    target_offsets = get_offsets(
        target_table, target_start + token_indices, mask, cache_strides, BLOCK_SIZE
    )
    if chunks is None:
        source_table = metadata + tl.load(fields + 5)
        source_offsets = get_offsets(
            source_table, source_start + token_indices, mask, cache_strides, BLOCK_SIZE
        )
        head_stride = cache_strides[2]
        keys, values = key_cache, value_cache
    else:
        source_rows, num_source_tokens = source_start + token_indices, tl.load(fields + 6)
        source_offsets = source_rows * HEAD_SIZE
        head_stride = num_source_tokens * HEAD_SIZE
        layer_stride = tl.load(fields + 7)
        keys = chunks + (tl.load(fields + 5) + tl.program_id(1) * layer_stride) * OFFSET_UNIT
        values = keys + value_head * head_stride
    key_cache += key_start
    for head in range(NUM_KV_HEADS):
        scale_index = layer * scale_stride + head
        source_head_offset = tl.cast(head, tl.int64) * head_stride
        if KEY_BITS:
            k, v = load_packed_kv(
                keys, head, num_source_tokens, source_rows, mask,
                HEAD_SIZE, HEAD_SIZE_PADDED, KEY_BITS, HADAMARD_SIZE, IS_LATENT,
            )  # fmt: skip
            if IS_LATENT:
                k = _select_columns(k, key_start, HEAD_SIZE, KEY_SIZE_PADDED)
                v = _select_columns(v, 0, HEAD_SIZE, VALUE_SIZE_PADDED)
        else:
            head_keys, head_values = keys + source_head_offset, values + source_head_offset
            k = load_rows(head_keys + key_start, source_offsets, mask, KEY_SIZE, KEY_SIZE_PADDED)
            v = load_rows(head_values, source_offsets, mask, VALUE_SIZE, VALUE_SIZE_PADDED)
        if chunks is None and scales is not None:  # source and target have the same scale
            k = k.to(tl.float32)
            k = tl.clamp(k * cos - tl.gather(k, pairs, 1) * sin, -FP8_MAX, FP8_MAX)
        else:
            k = k.to(tl.float32) * cos - tl.gather(k, pairs, 1).to(tl.float32) * sin
            k = quantize(k, scales, scale_index, FP8_MAX)
            v = quantize(v, scales, scale_index + value_head, FP8_MAX)
        target_head_offset = tl.cast(head, tl.int64) * cache_strides[2]
        store_rows(
            key_cache + target_head_offset, target_offsets, mask, k, KEY_SIZE, KEY_SIZE_PADDED
        )
        store_rows(
            value_cache + target_head_offset, target_offsets, mask, v, VALUE_SIZE, VALUE_SIZE_PADDED
        )


def launch_copies(copies: Sequence[ChunkCopy], rope: Rope, layers: range) -> list[ChunkCopy]:
    """One launch for each kind of source. Returns the copies that are unsupported."""
    pages = copies[0].target
    if (layer_offsets := get_layer_offsets(pages)) is None:
        return list(copies)
    copies_by_kind: dict[str | int, list[ChunkCopy]] = {}
    unsupported_copies: list[ChunkCopy] = []
    for copy in copies:
        source = copy.source
        if copy.target.keys is not pages.keys or not _is_supported(source, pages):
            unsupported_copies.append(copy)
        else:
            kind = source.layout.key_bits if isinstance(source, PackedKV) else type(source).__name__
            copies_by_kind.setdefault(kind, []).append(copy)
    for group in copies_by_kind.values():
        _launch_copy_kernel(group, layer_offsets, rope, layers)
    return unsupported_copies


def _is_supported(source: StoredKV | Pages, pages: Pages) -> bool:
    """Blocks must be of the same cache, and each layer of a chunk contiguous and aligned."""
    if isinstance(source, Pages):
        return source.keys is pages.keys
    if isinstance(source, PackedKV) and source.layout.hadamard_size < MIN_HADAMARD_SIZE:
        return False
    data = get_data(source)
    return (
        data.data_ptr() % (OFFSET_UNIT.value * data.itemsize) == 0
        and data.stride(0) % OFFSET_UNIT.value == 0
        and (data.is_contiguous() or data[0].is_contiguous())
    )


def get_layer_offsets(pages: Pages) -> Tensor | None:
    """None unless all layers have the same layout and are aligned."""
    first_tensor = pages.keys[0]
    tensors = [tensor for pair in zip(pages.keys, pages.values, strict=True) for tensor in pair]
    addresses = [tensor.data_ptr() for tensor in tensors]
    cached_addresses, offsets = _layer_offsets.get(first_tensor, (None, None))
    if addresses != cached_addresses:
        is_uniform = (
            len(
                {(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors}
            )
            == 1
        )
        units, remainders = np.divmod(
            np.array(addresses) - addresses[0], OFFSET_UNIT.value * first_tensor.itemsize
        )
        offsets = to_device(units, pages.device) if is_uniform and not remainders.any() else None
        _layer_offsets[first_tensor] = (addresses, offsets)
    return offsets


def _launch_copy_kernel(
    copies: list[ChunkCopy], layer_offsets: Tensor, rope: Rope, layers: range
) -> None:
    pages = copies[0].target
    cache = pages.keys[0]
    num_kv_heads, head_size = cache.shape[2:]
    revolutions, pair_indices = rope.get_device_tables(pages.device)
    check_tensor(revolutions, (len(pages.keys), head_size), torch.float64, pages.device)
    if not 0 <= layers.start < layers.stop <= len(pages.keys):
        raise ValueError(f"layers must be within {range(len(pages.keys))}, not {layers}")
    first_source = copies[0].source
    chunks = None if isinstance(first_source, Pages) else get_data(first_source)
    fields, block_tables = [], []
    num_values = len(copies) * NUM_FIELDS.value
    table_offsets: dict[Pages, int] = {}

    def add_block_table(table_pages: Pages) -> int:
        nonlocal num_values
        if table_pages not in table_offsets:
            table_offsets[table_pages] = num_values
            block_tables.append(table_pages.block_table)
            num_values += len(table_pages.block_table)
        return table_offsets[table_pages]

    for copy in copies:
        source = copy.source
        if isinstance(source, Pages):
            source_fields = (add_block_table(source), 0, 0)
        else:
            assert chunks is not None
            shape = (len(layers), len(pages.caches), num_kv_heads, source.shape[3], head_size)
            data = get_data(source)
            if not isinstance(source, PackedKV):
                check_tensor(data, shape, pages.dtype, pages.device)
            elif source.shape != shape:
                raise ValueError(f"a packed source must have shape {shape}, not {source.shape}")
            else:
                check_tensor(
                    data, (*data.shape[:2], source.layout.nbytes), torch.uint8, pages.device
                )
            source_offset = (data.data_ptr() - chunks.data_ptr()) // (
                OFFSET_UNIT.value * data.itemsize
            )
            source_fields = (source_offset, shape[3], data.stride(0) // OFFSET_UNIT.value)
        ranges = (copy.num_tokens, copy.source_start, copy.target_start, copy.shift)
        fields += [*ranges, add_block_table(copy.target), *source_fields]
    metadata = to_device(np.concatenate([fields, *block_tables]), pages.device)
    value_size = rope.first_rotary_dimension if pages.is_latent else head_size
    key_size = head_size - value_size if pages.is_latent else head_size
    sizes = (key_size, pad_head_size(key_size), value_size, pad_head_size(value_size))
    tile_size, packing = _TILE_ELEMENTS // max(sizes), (0, 0)
    if isinstance(first_source, PackedKV):
        packing = (first_source.layout.key_bits, first_source.layout.hadamard_size)
    grid = (cdiv(max(copy.num_tokens for copy in copies), tile_size), len(layers), len(copies))
    scales = pages.quantization.scales if pages.quantization else None
    scale_stride = 0 if scales is None else scales.stride(0)
    with on_device(pages.device):
        copy_kernel[grid](
            *(metadata, chunks, cache, cache.stride()[:3], layer_offsets, scales, scale_stride),
            *(revolutions, pair_indices, layers.start, num_kv_heads, head_size, *sizes),
            *(get_static_block_size(pages), get_fp8_max(pages), tile_size, pages.is_latent),
            *(*packing, pad_head_size(head_size)),
        )
