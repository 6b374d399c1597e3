"""Blocks of keys, each with the range of queries that attend to it.

With scattered queries, a tile of queries spans most keys, so it skips few of the masked pairs. A
block of keys skips nearly all of them.
"""

from bisect import bisect_left
from dataclasses import dataclass

import torch
from torch import Tensor

from kvblend.blend.attention import AttentionSpec
from kvblend.blend.pages import Positions

KEYS_PER_BLOCK = 512


@dataclass(frozen=True)
class KeyBlock:
    keys: slice
    rows: slice  # the queries that attend to any of `keys`
    mask: Tensor  # additive, [num_masked_rows, num_keys]; later rows attend to all of `keys`


def list_key_blocks(
    spec: AttentionSpec, positions: Positions, dtype: torch.dtype
) -> list[KeyBlock]:
    """The blocks that queries at the ascending `positions` attend to. The masks are on the CPU."""
    blocks, position_list = [], positions.tolist()
    seq_len = position_list[-1] + 1
    for start in range(0, seq_len, KEYS_PER_BLOCK):
        end = min(start + KEYS_PER_BLOCK, seq_len)
        first_row = bisect_left(position_list, start)
        end_row = bisect_left(position_list, end, key=spec.get_first_key)
        if first_row < end_row:
            is_start_masked = spec.get_first_key(position_list[end_row - 1]) > start
            masked_end = end_row if is_start_masked else bisect_left(position_list, end, hi=end_row)
            query_positions = torch.tensor(positions[first_row:masked_end])
            is_masked = spec.make_mask(query_positions, torch.arange(start, end))
            mask = torch.where(is_masked, -torch.inf, 0).to(dtype)
            blocks.append(KeyBlock(slice(start, end), slice(first_row, end_row), mask))
    return blocks
