"""The addition of one vector per layer and KV head to a range of a sequence's pages."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvblend.blend.pages import Pages
from kvblend.blend.rotation import Rope
from kvblend.device import to_device

# These bound the temporary memory, and the float32 rounding error of an angle within a tile.
_CPU_TILE_SIZE, _DEVICE_TILE_SIZE = 1024, 8192


def supports_offsets(pages: Pages) -> bool:
    return not (pages.is_latent or pages.quantization)


@dataclass(frozen=True, eq=False)
class OffsetUpdate:
    """Add `weights[i] * offset` at position `start + i`, with the keys' offset rotated to it."""

    offset: Tensor  # float32 [num_layers, 2, num_kv_heads, head_size], contiguous, on the device
    target: Pages
    start: int
    weights: NDArray[np.float32]  # [num_tokens]

    def __post_init__(self) -> None:
        """Kernels do not check bounds."""
        pages, offset = self.target, self.offset
        pages.check_bounds(self.start, self.start + len(self.weights))
        if not supports_offsets(pages):
            raise ValueError("target must hold neither latent nor fp8 KV")
        shape = (len(pages.keys), 2, *pages.keys[0].shape[2:])
        actual = (tuple(offset.shape), offset.is_contiguous(), offset.dtype, offset.device)
        if actual != (expected := (shape, True, torch.float32, pages.device)):
            raise ValueError(
                f"offset's (shape, is_contiguous, dtype, device) must be {expected}, not {actual}"
            )


def apply_with_torch(update: OffsetUpdate, rope: Rope) -> None:
    """Its time depends on the length of the range, not on how often the weight changes."""
    pages = update.target
    tile_size = _CPU_TILE_SIZE if pages.device.type == "cpu" else _DEVICE_TILE_SIZE
    revolutions, pair_indices = rope.get_device_tables(pages.device)
    frequencies = (2 * math.pi * revolutions).float()
    key_offsets, value_offsets = update.offset.to(pages.dtype).unbind(1)
    paired_offsets = key_offsets.index_select(2, pair_indices)
    for index in range(0, len(update.weights), tile_size):
        host_weights = update.weights[index : index + tile_size]
        if not host_weights.any():
            continue
        start, num_tokens = update.start + index, len(host_weights)
        weights = to_device(host_weights, pages.device).to(pages.dtype)[:, None, None]
        distances = torch.arange(num_tokens, dtype=torch.float32, device=pages.device)
        start_angles = (2 * math.pi * (revolutions * start).frac()).float()
        is_view = pages.buffer is not None  # otherwise, indexing returns a copy
        slots: tuple[int, slice] | tuple[Tensor, Tensor] = (0, slice(start, start + num_tokens))
        if not is_view:
            slots = pages.get_block_offsets(np.arange(start, start + num_tokens))
        for layer, caches in enumerate(zip(pages.keys, pages.values, strict=True)):
            keys, values = (cache[slots] for cache in caches)
            angles = torch.addr(start_angles[layer], distances, frequencies[layer])[:, None]
            keys.addcmul_(angles.cos().to(pages.dtype).mul_(weights), key_offsets[layer])
            sin = angles.sin_().to(pages.dtype).mul_(weights)
            keys.addcmul_(sin, paired_offsets[layer], value=-1)
            values.addcmul_(weights, value_offsets[layer])
            if not is_view:
                caches[0][slots], caches[1][slots] = keys, values
