"""The attention kernel's candidate tile sizes. Startup times them and selects the fastest."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from kvblend.blend.attention import AttentionSpec
from kvblend_attention.triton.launch import pad_head_size


class Tiles(NamedTuple):
    block_m: int  # query rows
    block_n: int  # keys
    num_warps: int
    num_stages: int
    programs_per_sm: int = 1  # how many fit at once, by registers and shared memory
    max_registers: int | None = None

    def __str__(self) -> str:
        return (
            f"{self.block_m}x{self.block_n}, {self.num_warps} warps, {self.num_stages} stages, "
            f"{self.programs_per_sm} per SM"
        )


def get_max_head_size(spec: AttentionSpec, dtype: torch.dtype) -> int:
    """The widest head whose tiles fit in shared memory."""
    if dtype.itemsize == 4:
        return 256
    return 576 if spec.is_latent else 512


def split_head(spec: AttentionSpec) -> tuple[int, int]:
    """The padded widths of the two column ranges that a tile holds. The second may be 0.

    A latent head is split, because its size is a little above a power of two, as in 512 + 64.
    """
    padded_size = pad_head_size(spec.head_size)
    if spec.is_latent and 16 < spec.head_size <= padded_size * 3 // 4:
        return padded_size // 2, pad_head_size(spec.head_size - padded_size // 2)
    return padded_size, 0


def get_group_size(spec: AttentionSpec, tiles: Tiles) -> int:
    """How many query heads share a tile: the largest equal part of a KV head's that fits."""
    num_queries_per_kv = spec.heads // spec.kv_heads
    return max(size for size in range(1, tiles.block_m + 1) if num_queries_per_kv % size == 0)


def list_tiles(
    specs: Sequence[AttentionSpec], dtype: torch.dtype, device: torch.device
) -> list[Tiles]:
    """The first fits the 99 KiB of shared memory of the smallest supported GPU."""
    if dtype.itemsize == 4:
        return [Tiles(32, 16, 4, 2)]
    num_columns = sum(split_head(specs[0]))
    if num_columns > 256:
        candidates, large_candidates = [Tiles(32, 16, 8, 2)], [Tiles(64, 32, 8, 2)]
    elif num_columns > 128:
        candidates, large_candidates = [Tiles(64, 32, 8, 2)], []
    else:
        candidates = [Tiles(128, 64, 8, 2), Tiles(64, 64, 4, 2, programs_per_sm=2)]
        large_candidates = [
            Tiles(128, 64, 8, 2, programs_per_sm=2, max_registers=128),
            Tiles(128, 64, 8, 5),
            Tiles(128, 128, 8, 3),
        ]
    has_227_kib = torch.cuda.get_device_capability(device)[0] in (9, 10)
    return candidates + large_candidates if has_227_kib else candidates
