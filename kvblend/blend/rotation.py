"""The rotation that moves keys to other positions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kvblend.device import to_device

_ROTATION_BATCH_SIZE = 8
# Below this, a measured frequency is rounding error: it adds 2**-12 radians in 2**20 positions.
_MIN_FREQUENCY = 2.0**-32


@dataclass(frozen=True)
class Rope:
    pair_indices: Tensor  # [head_size], the other dimension of each dimension's rotary pair
    # float64 [num_layers, head_size], in radians per position. The two of a pair differ in sign.
    frequencies: Tensor
    _device_tables: dict[torch.device, tuple[Tensor, Tensor]] = field(
        default_factory=dict, init=False, compare=False
    )

    @cached_property
    def first_rotary_dimension(self) -> int:
        """No layer rotates a dimension before this one, and no rotated pair crosses it."""
        is_rotated = (self.frequencies.abs() >= _MIN_FREQUENCY).any(0)
        is_rotated[-1] = True  # so that the rotation is never empty
        first_dimension = int(is_rotated.nonzero()[0])
        while (first_paired := int(self.pair_indices[first_dimension:].min())) < first_dimension:
            first_dimension = first_paired
        return first_dimension

    def get_device_tables(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """`frequencies` in revolutions per position, and `pair_indices`, on `device`."""
        if device not in self._device_tables:
            self._device_tables[device] = (
                to_device(self.frequencies.numpy() / (2 * math.pi), device),
                to_device(self.pair_indices.numpy(), device),
            )
        return self._device_tables[device]

    def get_rotation(self, shift: int, device: torch.device) -> Tensor:
        """float32 [num_layers, head_size, head_size]. `key @ rotation` adds `shift` positions."""
        return next(self.get_rotations([shift], device))

    def get_rotations(
        self, shifts: Sequence[int], device: torch.device, first_dimension: int = 0
    ) -> Iterator[Tensor]:
        """`get_rotation` of each shift, built in batches because kernel launches dominate.

        The matrices omit the dimensions before `first_dimension`: 0 or `first_rotary_dimension`.
        """
        pair_indices = self.get_device_tables(device)[1][first_dimension:, None]
        if first_dimension:
            pair_indices = pair_indices - first_dimension
        frequencies = self.frequencies.numpy()[:, first_dimension:]
        for start in range(0, len(shifts), _ROTATION_BATCH_SIZE):
            # In NumPy, which uses no thread pool for such small arrays.
            batch_shifts = shifts[start : start + _ROTATION_BATCH_SIZE]
            revolutions = np.multiply.outer(batch_shifts, frequencies / (2 * math.pi))
            angles = to_device(
                (2 * math.pi * (revolutions - revolutions.round())).astype(np.float32), device
            )
            sin = angles.sin()[..., None]
            yield from torch.diag_embed(angles.cos()).scatter_add_(
                3, pair_indices.expand_as(sin), sin
            )
