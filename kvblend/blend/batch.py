"""The KV writes, attention and scoring of all the sequences in one forward pass."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor

from kvblend.blend.forward import GroupRequest

if TYPE_CHECKING:
    from kvblend.blend.attention import Attention, AttentionSpec

MAX_NUM_SEQS = 16
_MIN_TOTAL_SEQ_LEN = 2**19


def get_max_total_seq_len(max_seq_len: int) -> int:
    """The limit on the sum of `ForwardRequest.seq_len` in a batch, which sizes static buffers."""
    return min(MAX_NUM_SEQS * max_seq_len, max(max_seq_len, _MIN_TOTAL_SEQ_LEN))


class BatchAttention:
    """Calls an adapter once for each sequence. Subclasses process a batch in one launch.

    A forward pass calls `prepare`, then `forward` for each layer, then `finish`. No method
    synchronises with the device.
    """

    # If true, `forward` reads per-batch data only from static device buffers, so a CUDA graph can
    # replay it, and rows past the last request are padding: they write no KV and their output is 0.
    is_capturable: ClassVar[bool] = False

    def __init__(
        self,
        adapter: type[Attention],
        specs: Sequence[AttentionSpec],
        max_num_tokens: int,
        max_seq_len: int,
    ) -> None:
        self.adapter, self.specs = adapter, specs
        self.max_num_tokens, self.max_seq_len = max_num_tokens, max_seq_len
        self.requests: Sequence[GroupRequest] = ()

    def can_batch(self, first: GroupRequest, other: GroupRequest) -> bool:
        """Whether the two requests may share a forward pass."""
        return True

    def prepare(self, requests: Sequence[GroupRequest]) -> None:
        """Set the current batch. Its rows are the tokens of the requests, in order."""
        self.requests = requests
        self._query_lens = [len(request) for request in requests]
        self._sequences = [
            (
                request,
                request.pages.get_block_offsets(request.positions),
                self.adapter(request.pages, request.positions),
            )
            for request in requests
        ]

    def forward(
        self, layer: int, tensors: Sequence[Tensor], *, is_scored: bool, needs_output: bool
    ) -> None:
        """Write the keys and values to each request's pages, and attend over those pages.

        tensors: queries, keys, values and out, each [num_rows, num_heads or num_kv_heads,
        head_size]. `out` is written if `needs_output`. If `is_scored`, this layer's attention
        weights count towards each request's `scoring.scores`.
        """
        spec = self.specs[layer]
        split_tensors = [
            tensor.split(self._query_lens) if len(self._query_lens) > 1 else [tensor]
            for tensor in tensors
        ]
        for (request, block_offsets, attention), queries, keys, values, out in zip(
            self._sequences, *split_tensors, strict=True
        ):
            request.pages.write(layer, block_offsets, keys, values)
            if is_scored and request.scoring and (num_queries := request.num_scored_queries):
                weights = attention.received(layer, spec, queries[-num_queries:])
                request.scoring.scores[: attention.end].add_(weights)
            if needs_output:
                attention.attend(layer, spec, queries, out)

    def finish(self) -> None:
        """Release the batch. Each `scoring.scores` is then up to date, in stream order."""
        self.requests, self._sequences = (), []
