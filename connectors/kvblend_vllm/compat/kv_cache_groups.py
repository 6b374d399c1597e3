"""vLLM's KV cache groups. Each has its own block tables, and all draw on one block pool."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from vllm.v1.kv_cache_interface import MambaSpec

from kvblend.utils import cdiv


@dataclass(frozen=True)
class BlockSizes:
    """The number of tokens in a block, for each group."""

    sizes: tuple[int, ...]
    recurrent_group_ids: tuple[int, ...] = ()  # a block of these holds one state, not tokens

    @classmethod
    def from_config(cls, kv_cache_config: Any) -> BlockSizes:
        specs = [_get_first_spec(group) for group in kv_cache_config.kv_cache_groups]
        recurrent_ids = (index for index, spec in enumerate(specs) if isinstance(spec, MambaSpec))
        return cls(tuple(spec.block_size for spec in specs), tuple(recurrent_ids))

    def list_counts(self, num_tokens: int) -> list[int]:
        """How many blocks of each group hold the attention KV of `num_tokens` tokens."""
        return [
            0 if group_id in self.recurrent_group_ids else cdiv(num_tokens, size)
            for group_id, size in enumerate(self.sizes)
        ]

    def count_blocks(self, num_tokens: int) -> int:
        return sum(self.list_counts(num_tokens))

    def get_capacity(self, num_blocks: int) -> int:
        """The most tokens whose attention KV fits in `num_blocks` blocks."""
        num_tokens = range(num_blocks * max(self.sizes) + 1)
        return bisect_right(num_tokens, num_blocks, key=self.count_blocks) - 1

    def split_blocks(self, block_ids: Sequence[int], num_tokens: int) -> list[list[int]]:
        """Divide `count_blocks(num_tokens)` blocks among the groups."""
        remaining_ids = iter(block_ids)
        return [list(islice(remaining_ids, count)) for count in self.list_counts(num_tokens)]


def get_group_ids(kv_cache_config: Any) -> dict[str, int]:
    """The index of each layer's group, by the layer's name."""
    groups = enumerate(kv_cache_config.kv_cache_groups)
    return {name: group_id for group_id, group in groups for name in group.layer_names}


def _get_first_spec(group: Any) -> Any:
    # vLLM 0.32 has one spec for a group, which may wrap those of its layers.
    holder = getattr(group, "kv_cache_spec", group)
    return next(iter(getattr(holder, "kv_cache_specs", {}).values()), holder)
