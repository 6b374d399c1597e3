# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as types of its own, so kernel arguments are not annotated.
"""Add a weighted offset to the keys and values of all layers, in one launch."""

import torch
import triton
import triton.language as tl

from kvblend.blend.offset_update import OffsetUpdate
from kvblend.blend.rotation import Rope
from kvblend.device import to_device
from kvblend.utils import cdiv
from kvblend_attention.triton.cache_access import get_offsets, load_rows, store_rows
from kvblend_attention.triton.copy import OFFSET_UNIT, TWO_PI, get_layer_offsets
from kvblend_attention.triton.launch import (
    check_tensor,
    get_static_block_size,
    on_device,
    pad_head_size,
)

_TILE_ELEMENTS = 2**11


@triton.jit
def _add_rows(base, offsets, mask, rows, HEAD_SIZE: tl.constexpr, HEAD_SIZE_PADDED: tl.constexpr):
    rows += load_rows(base, offsets, mask, HEAD_SIZE, HEAD_SIZE_PADDED).to(tl.float32)
    store_rows(base, offsets, mask, rows, HEAD_SIZE, HEAD_SIZE_PADDED)


@triton.jit(do_not_specialize=["start", "num_tokens"])
def offset_kernel(
    kv_offset,  # float32 [num_layers, 2, NUM_KV_HEADS, HEAD_SIZE]
    weights,  # float32 [num_tokens]
    start, num_tokens, block_table,
    cache, cache_strides, layer_offsets, revolutions, pair_indices,  # as in `copy_kernel`
    NUM_KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, HEAD_SIZE_PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, NUM_TOKENS: tl.constexpr,
):  # fmt: skip
    """Grid: (token tiles, num_layers). It does not access the slots whose weight is 0."""
    tile_start, layer = tl.program_id(0) * NUM_TOKENS, tl.program_id(1)
    distances = tl.arange(0, NUM_TOKENS)
    token_indices = tile_start + distances
    token_weights = tl.load(weights + token_indices, mask=token_indices < num_tokens, other=0.0)
    mask = token_weights != 0
    slots = get_offsets(block_table, start + token_indices, mask, cache_strides, BLOCK_SIZE)

    columns = tl.minimum(tl.arange(0, HEAD_SIZE_PADDED), HEAD_SIZE - 1)[None, :]
    pairs = tl.load(pair_indices + columns)
    # Only the tile's first angle needs float64.
    layer_revolutions = tl.load(revolutions + layer * HEAD_SIZE + columns)
    start_revolutions = layer_revolutions * (start + tile_start)
    angles = TWO_PI * (
        (start_revolutions - tl.floor(start_revolutions + 0.5)).to(tl.float32)
        + layer_revolutions.to(tl.float32) * distances[:, None]
    )
    cos, sin = tl.cos(angles) * token_weights[:, None], tl.sin(angles) * token_weights[:, None]

    key_cache = cache + tl.load(layer_offsets + 2 * layer) * OFFSET_UNIT
    value_cache = cache + tl.load(layer_offsets + 2 * layer + 1) * OFFSET_UNIT
    for head in range(NUM_KV_HEADS):
        key_offset = kv_offset + (2 * layer * NUM_KV_HEADS + head) * HEAD_SIZE
        k = tl.load(key_offset + columns) * cos - tl.load(key_offset + pairs) * sin
        v = tl.load(key_offset + NUM_KV_HEADS * HEAD_SIZE + columns) * token_weights[:, None]
        head_offset = tl.cast(head, tl.int64) * cache_strides[2]
        _add_rows(key_cache + head_offset, slots, mask, k, HEAD_SIZE, HEAD_SIZE_PADDED)
        _add_rows(value_cache + head_offset, slots, mask, v, HEAD_SIZE, HEAD_SIZE_PADDED)


def launch_offset_kernel(update: OffsetUpdate, rope: Rope) -> bool:
    """Returns False, without a launch, if the cache's layout is unsupported."""
    pages, num_tokens = update.target, len(update.weights)
    if (layer_offsets := get_layer_offsets(pages)) is None:
        return False
    num_layers, _, num_kv_heads, head_size = update.offset.shape
    revolutions, pair_indices = rope.get_device_tables(pages.device)
    check_tensor(revolutions, (num_layers, head_size), torch.float64, pages.device)
    cache, weights = pages.keys[0], to_device(update.weights, pages.device)
    tile_size = _TILE_ELEMENTS // pad_head_size(head_size)
    with on_device(pages.device):
        offset_kernel[cdiv(num_tokens, tile_size), num_layers](
            *(update.offset, weights, update.start, num_tokens, pages.block_table_tensor),
            *(cache, cache.stride()[:3], layer_offsets, revolutions, pair_indices),
            *(num_kv_heads, head_size, pad_head_size(head_size)),
            *(get_static_block_size(pages), tile_size),
        )
    return True
