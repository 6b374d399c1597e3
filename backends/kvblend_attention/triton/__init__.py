"""kvblend's Triton kernels, which read and write the paged cache directly, in any layout.

Only the submodules import Triton, so that `why_unusable` works when Triton is not installed.
"""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from kvblend.blend.attention import Attention, AttentionSpec
from kvblend.blend.batch import BatchAttention
from kvblend.blend.copy import ChunkCopy
from kvblend.blend.forward import ForwardRequest, Scoring
from kvblend.blend.offset_update import OffsetUpdate
from kvblend.blend.rotation import Rope
from kvblend_attention.requirements import HALF_DTYPES, get_unsupported_gpu_reason
from kvblend_attention.triton.tiles import Tiles, get_max_head_size, list_tiles


class TritonAdapter(Attention):
    priority = 40
    tiles: ClassVar[Tiles | None] = None  # set on the subclasses from `list_variants`

    @classmethod
    def why_unusable(
        cls, spec: AttentionSpec, dtype: torch.dtype, device: torch.device
    ) -> str | None:
        dtypes, max_head_size = (*HALF_DTYPES, torch.float32), get_max_head_size(spec, dtype)
        if reason := get_unsupported_gpu_reason(spec, dtype, device, dtypes, max_head_size):
            return reason
        return None if find_spec("triton") else "Triton is missing; run `pip install triton`"

    @classmethod
    def list_variants(
        cls, specs: Sequence[AttentionSpec], dtype: torch.dtype, device: torch.device
    ) -> list[type[Attention]]:
        return [
            type(f"{cls.__name__}[{tiles}]", (cls,), {"tiles": tiles, "variant_of": cls})
            for tiles in list_tiles(specs, dtype, device)
        ]

    @classmethod
    def get_tiles(
        cls, specs: Sequence[AttentionSpec], dtype: torch.dtype, device: torch.device
    ) -> Tiles:
        return cls.tiles or list_tiles(specs, dtype, device)[0]

    @classmethod
    def create_batch(
        cls, specs: Sequence[AttentionSpec], max_num_tokens: int, max_seq_len: int
    ) -> BatchAttention:
        from kvblend_attention.triton.batch import TritonBatch

        return TritonBatch(cls, specs, max_num_tokens, max_seq_len)

    @classmethod
    def copy_chunks(cls, copies: Sequence[ChunkCopy], rope: Rope, layers: range) -> None:
        from kvblend_attention.triton.copy import launch_copies

        super().copy_chunks(launch_copies(copies, rope, layers), rope, layers)

    @classmethod
    def add_offset(cls, update: OffsetUpdate, rope: Rope) -> None:
        from kvblend_attention.triton.offset import launch_offset_kernel

        if not launch_offset_kernel(update, rope):
            super().add_offset(update, rope)

    def attend(self, layer: int, spec: AttentionSpec, queries: Tensor, out: Tensor) -> None:
        self._run_batch(layer, spec, queries, out, len(self.positions), None)

    def received(self, layer: int, spec: AttentionSpec, queries: Tensor) -> Tensor:
        scores = torch.zeros(self.end, device=queries.device)
        out = queries.new_empty(queries.shape)
        self._run_batch(layer, spec, queries, out, len(queries), Scoring(0, scores))
        return scores

    def _run_batch(
        self,
        layer: int,
        spec: AttentionSpec,
        queries: Tensor,
        out: Tensor,
        num_queries: int,
        scoring: Scoring | None,
    ) -> None:
        """Run the last `num_queries` positions as a batch of one sequence."""
        from kvblend_attention.triton.batch import TritonBatch

        positions = self.positions[-num_queries:]
        batch = TritonBatch(type(self), [spec] * (layer + 1), len(positions), self.end)
        batch.prepare(
            [ForwardRequest(self.pages, np.zeros(0, np.int32), positions, scoring=scoring)]
        )
        batch.attend(layer, queries, out, is_scored=scoring is not None)
        batch.finish()
