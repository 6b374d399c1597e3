"""A view of one sequence's paged KV."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvblend.device import to_device
from kvblend.utils import cdiv

type Positions = NDArray[np.int64]  # [num_tokens], strictly ascending, on the host
type BlockOffsets = tuple[Tensor, Tensor]  # block ids and offsets, each [num_tokens], on the device


@dataclass(frozen=True, eq=False)
class Quantization:
    """An fp8 cache holds keys and values divided by `scales`."""

    dtype: torch.dtype  # the model's
    # float32 [num_layers, 2, num_kv_heads], contiguous, on the device. Latent KV uses only the
    # keys' scales, so its axis 1 may have size 1.
    scales: Tensor


@dataclass(frozen=True, eq=False)
class Pages:
    """Position `p` is at `[block_table[p // block_size], p % block_size]` of each layer's tensors.

    The tensors are either views of the engine's own cache, shared with other sequences, or a
    private buffer of one block. Only the last axis is known to be contiguous. Slots that were
    never written may hold anything, NaN included.

    Latent KV (MLA) has one tensor per layer, and `values is keys`. Its contiguous tensors have size
    1 in place of 2 along axis 1.
    """

    keys: Sequence[Tensor]  # per layer: [num_blocks, block_size, num_kv_heads, head_size]
    values: Sequence[Tensor]  # the same
    block_table: NDArray[np.int64]  # this sequence's block ids
    quantization: Quantization | None = None  # `read` and `write` apply it
    buffer: Tensor | None = None  # the tensor that `from_contiguous` was given

    def __post_init__(self) -> None:
        num_blocks = len(self.keys[0])
        if (
            len(self.block_table) == 0
            or self.block_table.min() < 0
            or self.block_table.max() >= num_blocks
        ):
            raise ValueError(
                f"a block table needs at least one id, each in [0, {num_blocks}), "
                f"got {self.block_table}"
            )

    @classmethod
    def from_contiguous(cls, kv: Tensor) -> Pages:
        """View a [num_layers, 2, num_kv_heads, num_tokens, head_size] tensor as a single block."""
        caches = [cache.unbind() for cache in kv.transpose(2, 3)[:, :, None].unbind(1)]
        return cls(caches[0], caches[-1], np.zeros(1, np.int64), buffer=kv)

    @property
    def is_latent(self) -> bool:
        return self.values is self.keys

    @property
    def caches(self) -> tuple[Sequence[Tensor], ...]:
        """`keys`, and `values` unless they are the same: axis 1 of a contiguous tensor."""
        return (self.keys,) if self.is_latent else (self.keys, self.values)

    @property
    def block_size(self) -> int:
        return self.keys[0].shape[1]

    @property
    def capacity(self) -> int:
        return len(self.block_table) * self.block_size

    @property
    def device(self) -> torch.device:
        return self.keys[0].device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that `read` returns and `write` takes."""
        return self.quantization.dtype if self.quantization else self.keys[0].dtype

    @cached_property
    def block_table_tensor(self) -> Tensor:
        """`block_table` as int32 on the device."""
        return to_device(self.block_table.astype(np.int32), self.device)

    def check_bounds(self, start: int, end: int) -> None:
        """Kernels do not check bounds, so this runs on the host before any launch."""
        if not 0 <= start <= end <= self.capacity:
            raise ValueError(
                f"positions [{start}, {end}) are outside a table of {self.capacity} slots"
            )

    def get_slot_mapping(self, positions: Positions) -> NDArray[np.int64]:
        """[num_tokens]: block id times `block_size`, plus the offset in the block."""
        self.check_bounds(int(positions[0]), int(positions[-1]) + 1)
        block_indices, offsets = np.divmod(positions, self.block_size)
        return self.block_table[block_indices] * self.block_size + offsets

    def get_block_offsets(self, positions: Positions) -> BlockOffsets:
        indices = np.stack(np.divmod(self.get_slot_mapping(positions), self.block_size))
        block_ids, offsets = to_device(indices, self.device)
        return block_ids, offsets

    def write(self, layer: int, block_offsets: BlockOffsets, keys: Tensor, values: Tensor) -> None:
        """Overwrite slots of `layer`. keys, values: [num_tokens, num_kv_heads, head_size]."""
        for cache, rows in zip(self.caches, (keys, values), strict=False):
            paged = cache[layer]
            if self.quantization:
                # As bytes, since torch does not index fp8 on every device.
                paged, rows = paged.view(torch.uint8), self.quantize(paged, rows).view(torch.uint8)
            paged[block_offsets] = rows

    def read(self, paged: Tensor, end: int) -> Tensor:
        """One layer's keys or values as [end, num_kv_heads, head_size]; a view if in one block."""
        self.check_bounds(0, end)
        stored = paged.view(torch.uint8) if self.quantization else paged
        if end <= self.block_size:
            rows = stored[int(self.block_table[0]), :end]
        else:
            block_ids = self.block_table_tensor[: cdiv(end, self.block_size)]
            rows = stored.index_select(0, block_ids).flatten(0, 1)[:end]
        return self.dequantize(paged, rows.view(paged.dtype)) if self.quantization else rows

    def read_kv(self, layer: int, end: int) -> tuple[Tensor, Tensor]:
        """`read` of the layer's keys and of its values. Latent KV is read once."""
        keys = self.read(self.keys[layer], end)
        return keys, keys if self.is_latent else self.read(self.values[layer], end)

    def copy_to(self, start: int, kv: Tensor, layers: range | None = None) -> Tensor:
        """Fill and return kv: [num_layers, 2, num_kv_heads, num_tokens, head_size], on any device.

        A copy to the host is complete only once the current stream has reached it.
        """
        end = start + kv.shape[3]
        for layer, target in zip(layers or range(len(self.keys)), kv, strict=True):
            parts = [self.read(cache[layer], end)[start:] for cache in self.caches]
            target.copy_(torch.stack([rows.transpose(0, 1) for rows in parts]), non_blocking=True)
        return kv

    def quantize(self, paged: Tensor, rows: Tensor) -> Tensor:
        """rows: [num_tokens, num_kv_heads, head_size], as the fp8 tensor `paged` stores them."""
        limit = torch.finfo(paged.dtype).max
        return (rows / self._scales[id(paged)]).clamp_(-limit, limit).to(paged.dtype)

    def dequantize(self, paged: Tensor, rows: Tensor) -> Tensor:
        return (rows.float() * self._scales[id(paged)]).to(self.dtype)

    def select_layers(self, layers: range) -> Pages:
        if len(layers) == len(self.keys):
            return self
        layer_slice, quantization = slice(layers.start, layers.stop), self.quantization
        buffer = None if self.buffer is None else self.buffer[layer_slice]
        if quantization:
            quantization = Quantization(quantization.dtype, quantization.scales[layer_slice])
        caches = [cache[layer_slice] for cache in self.caches]
        return Pages(caches[0], caches[-1], self.block_table, quantization, buffer)

    @cached_property
    def _scales(self) -> dict[int, Tensor]:
        """[num_kv_heads, 1], by the `id` of each tensor in `keys` and `values`."""
        assert self.quantization
        return {
            id(paged): scales
            for index, cache in enumerate(self.caches)
            for paged, scales in zip(
                cache, self.quantization.scales[:, index, :, None], strict=True
            )
        }
