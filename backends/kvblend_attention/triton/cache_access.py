# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as types of its own, so kernel arguments are not annotated.
"""The device functions with which all kernels address, load and store rows of the paged cache.

Offsets of blocks are 64-bit: a layer's cache can exceed 2**31 elements.
"""

import triton
import triton.language as tl


@triton.jit
def get_offsets(block_table, positions, mask, strides, BLOCK_SIZE: tl.constexpr):
    """The cache offset of each position. BLOCK_SIZE is 0 for a cache of one block of any size."""
    if BLOCK_SIZE:
        block_ids = tl.load(block_table + positions // BLOCK_SIZE, mask=mask, other=0)
        return block_ids.to(tl.int64) * strides[0] + (positions % BLOCK_SIZE) * strides[1]
    return positions.to(tl.int64) * strides[1]


@triton.jit
def _get_pointers(base, offsets, mask, HEAD_SIZE: tl.constexpr, HEAD_SIZE_PADDED: tl.constexpr):
    columns = tl.arange(0, HEAD_SIZE_PADDED)[None, :]
    mask = mask[:, None]
    if HEAD_SIZE < HEAD_SIZE_PADDED:
        mask = mask & (columns < HEAD_SIZE)
    return base + offsets[:, None] + columns, mask


@triton.jit
def load_rows(base, offsets, mask, HEAD_SIZE: tl.constexpr, HEAD_SIZE_PADDED: tl.constexpr):
    """[len(offsets), HEAD_SIZE_PADDED], with 0 where `mask` is false."""
    pointers, mask = _get_pointers(base, offsets, mask, HEAD_SIZE, HEAD_SIZE_PADDED)
    return tl.load(pointers, mask=mask, other=0.0)


@triton.jit
def store_rows(base, offsets, mask, rows, HEAD_SIZE: tl.constexpr, HEAD_SIZE_PADDED: tl.constexpr):
    pointers, mask = _get_pointers(base, offsets, mask, HEAD_SIZE, HEAD_SIZE_PADDED)
    tl.store(pointers, rows.to(base.dtype.element_ty), mask=mask)


@triton.jit
def quantize(rows, scales, index, FP8_MAX: tl.constexpr):
    """For an fp8 cache, divide by `scales[index]` and saturate."""
    if scales is not None:
        rows = tl.clamp(rows.to(tl.float32) / tl.load(scales + index), -FP8_MAX, FP8_MAX)
    return rows
