"""Attention for scattered queries on kernels whose only masks are none and bottom-right causal.

The sequence is split into segments, and two partial results are merged by their log-sum-exp (lse):

- Intra-segment attention covers the keys in a query's own segment. The queries are scattered to
  their true positions, with zeros between them, so that the causal mask is correct.
- Prefix attention covers the keys of all earlier segments, and needs no mask and no scattering.

Scattering wastes at most one segment of keys per position. The alternative, one sequence for each
run of consecutive queries, would read all keys again for every run.

With chunked attention, the segments are the attention chunks, and there is no prefix attention.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvblend.blend.attention import Attention, AttentionSpec
from kvblend.blend.pages import Pages, Positions

SEGMENT_SIZE = 1024

# From queries, keys and values, each [num_tokens, num_heads or num_kv_heads, head_size], to the
# output and the float32 lse, [num_heads, num_queries].
type Kernel = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class SeqLens:
    """The lengths, each at least 1, of a batch of sequences whose queries are concatenated."""

    query_lens: NDArray[np.int64]
    key_lens: NDArray[np.int64]

    @property
    def max_seqlen_q(self) -> int:
        """An upper bound of at least 2: with 1, FlashAttention 2 returns a reordered lse."""
        return max(2, int(self.query_lens.max()))


class SegmentedAttention(Attention):
    def __init__(self, pages: Pages, positions: Positions) -> None:
        super().__init__(pages, positions)
        self._first_position = int(positions[0])
        self._is_scattered = len(positions) < self.end - self._first_position
        self._kernels: dict[AttentionSpec, tuple[Kernel, Kernel | None, Tensor | None]] = {}
        self._segment_starts = self._list_segment_starts(SEGMENT_SIZE)

    @abstractmethod
    def build_intra_segment_kernel(self, seq_lens: SeqLens, spec: AttentionSpec) -> Kernel:
        """Bottom-right causal attention within the sliding window. The keys are concatenated."""

    @abstractmethod
    def build_prefix_kernel(self, seq_lens: SeqLens, spec: AttentionSpec) -> Kernel:
        """Unmasked attention. Each sequence's keys are whole segments, from position 0."""

    def attend(self, layer: int, spec: AttentionSpec, queries: Tensor, out: Tensor) -> None:
        if spec not in self._kernels:
            self._kernels[spec] = self._build_kernels(spec, queries)
        intra_kernel, prefix_kernel, scatter_buffer = self._kernels[spec]
        keys, values = self.pages.read_kv(layer, self.end)
        key_rows = slice(spec.get_first_key(self._first_position), None)
        if scatter_buffer is None:
            result, lse = intra_kernel(queries, keys[key_rows], values[key_rows])
        else:
            scatter_buffer.index_copy_(0, self._scatter_rows, queries)
            result, lse = intra_kernel(scatter_buffer, keys[key_rows], values[key_rows])
            result = result.index_select(0, self._scatter_rows)
            lse = lse.index_select(1, self._scatter_rows)
        out.copy_(result)
        if prefix_kernel is not None:
            query_rows = slice(int(self.positions.searchsorted(self._segment_starts[0])), None)
            key_rows = slice(int(self._segment_starts[-1]))
            result, prefix_lse = prefix_kernel(
                queries[query_rows], keys[key_rows], values[key_rows]
            )
            prefix_weight = (prefix_lse - lse[:, query_rows]).sigmoid_()
            out[query_rows].lerp_(result, prefix_weight.T[:, :, None].to(out.dtype))
            if spec.has_sinks:
                lse[:, query_rows] = lse[:, query_rows].logaddexp(prefix_lse)
        if spec.sinks is not None:
            out.mul_((lse.T - spec.sinks).sigmoid_()[:, :, None])

    @cached_property
    def _scatter_rows(self) -> Tensor:
        """Each query's row in the scatter buffer."""
        return self.device_positions - self._first_position

    def _list_segment_starts(self, segment_size: int) -> NDArray[np.int64]:
        """The starts after the first query's segment, which extends back to its first key."""
        first_segment_end = (self._first_position // segment_size + 1) * segment_size
        return np.arange(first_segment_end, self.end, segment_size)

    def _build_kernels(
        self, spec: AttentionSpec, queries: Tensor
    ) -> tuple[Kernel, Kernel | None, Tensor | None]:
        """The intra-segment kernel; the prefix kernel and the scatter buffer, if needed."""
        # If queries differ in their first key, they also differ in their range of prefix keys,
        # which an unmasked kernel cannot express. A segment is then a whole attention chunk, or
        # the whole sequence.
        has_prefix = self._is_scattered and spec.get_first_key(self.end - 1) == 0
        if has_prefix:
            segment_starts = self._segment_starts
        else:
            segment_starts = self._list_segment_starts(spec.attention_chunk_size or self.end)
        intra_lens = SeqLens(
            np.diff([self._first_position, *segment_starts, self.end]),
            np.diff([spec.get_first_key(self._first_position), *segment_starts, self.end]),
        )
        prefix_kernel, scatter_buffer = None, None
        if has_prefix and len(segment_starts):
            query_lens = np.diff(
                [*np.searchsorted(self.positions, segment_starts), len(self.positions)]
            )
            prefix_kernel = self.build_prefix_kernel(
                SeqLens(query_lens[query_lens > 0], segment_starts[query_lens > 0]), spec
            )
        if self._is_scattered:
            scatter_buffer = queries.new_zeros(
                (self.end - self._first_position, *queries.shape[1:])
            )
        return self.build_intra_segment_kernel(intra_lens, spec), prefix_kernel, scatter_buffer
