"""Copies of stored KV into a sequence's pages."""

from dataclasses import dataclass

from kvblend.blend.pages import Pages
from kvblend.codecs import StoredKV


@dataclass(frozen=True)
class ChunkCopy:
    """A copy of `num_tokens` tokens' KV, with the keys rotated by `shift` positions."""

    # Stored KV is [num_layers, 2, num_kv_heads, num_tokens, head_size], with 1 in place of 2 for
    # latent KV. It may be a strided slice along the layer axis.
    source: StoredKV | Pages
    source_start: int
    target: Pages
    target_start: int
    num_tokens: int
    shift: int = 0

    def __post_init__(self) -> None:
        """Kernels do not check bounds."""
        self.target.check_bounds(self.target_start, self.target_start + self.num_tokens)
        source = self.source
        capacity = source.capacity if isinstance(source, Pages) else source.shape[3]
        source_end = self.source_start + self.num_tokens
        if not 0 <= self.source_start < source_end <= capacity:
            raise ValueError(
                f"the range of source_start ({self.source_start}) and num_tokens "
                f"({self.num_tokens}) is empty or outside the source's {capacity} tokens"
            )
