"""Detecting that the loaded model's weights have been replaced."""

import torch
from torch import Tensor

from kvblend.blend.engine import Engine
from kvblend.blend.rope import compute_single_token_kv

_PROBE_TOKEN_IDS = range(16)
_SLICE_BYTES = 2**26  # bounds the temporary memory of a sum that converts its input


class WeightMonitor:
    def __init__(self, engine: Engine, model: torch.nn.Module) -> None:
        self._engine, self._model = engine, model
        self._signature = self._compute_signature()

    def detect_change(self) -> bool:
        """Whether any TP rank's weights differ from those at the last call. It synchronises."""
        previous, self._signature = self._signature, self._compute_signature()
        return not self._engine.all_reduce_and([previous == self._signature])[0]

    @torch.inference_mode()
    def _compute_signature(self) -> tuple[list[int], list[int]]:
        """A checksum of each parameter, and one of the KV of a few tokens.

        The KV covers weights that a kernel has repacked into memory outside the parameters.
        """
        checksums = [_compute_checksum(parameter) for parameter in self._model.parameters()]
        kvs = compute_single_token_kv(self._engine, _PROBE_TOKEN_IDS, [0])
        return [int(checksum) for checksum in checksums], [int(_compute_checksum(kv)) for kv in kvs]


def _compute_checksum(tensor: Tensor) -> Tensor | int:
    """The wrapping sum of the tensor's bytes, as 64-bit words where their alignment allows."""
    if tensor.is_meta or tensor.layout != torch.strided:
        return 0
    data = tensor.detach().reshape(-1).contiguous().view(torch.uint8)
    if len(data) % 8 == 0 and data.storage_offset() % 8 == 0:
        return data.view(torch.int64).sum()
    return sum(part.sum() for part in data.split(_SLICE_BYTES))
