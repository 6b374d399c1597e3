"""One sequence's state in all layers of a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from kvblend.blend.layout import ModelLayout
from kvblend.blend.pages import Pages, Positions
from kvblend.blend.recurrent.state import RecurrentState
from kvblend.chunk import TokenIds
from kvblend.codecs import StoredKV

type BlockIds = Sequence[Sequence[int]]  # for each of the engine's KV cache groups
type Tensors = Mapping[str, StoredKV]  # by the names of `Shapes`


@dataclass(frozen=True, eq=False)
class SequenceCache:
    layout: ModelLayout
    groups: tuple[Pages, ...]  # one for each of `layout.groups`
    # Without it, a forward pass gives recurrent layers no output, which suits only self-checks.
    recurrent: RecurrentState | None = None
    lora_request: object = None  # the engine's handle of the adapter that forward passes apply
    token_ids: TokenIds | None = None  # from position 0; only `get_next_token_ids` reads them

    def get_next_token_ids(self, token_ids: TokenIds, positions: Positions) -> TokenIds:
        """The token after each position. If the sequence has none, that of `token_ids` instead."""
        next_token_ids = np.array(token_ids)
        if self.token_ids is not None:
            has_next = positions + 1 < len(self.token_ids)
            next_token_ids[has_next] = self.token_ids[positions[has_next] + 1]
        return next_token_ids

    @property
    def capacity(self) -> int:
        return min(pages.capacity for pages in self.groups)

    def read_keys(self, layer: int, end: int) -> Tensor:
        """[end, num_kv_heads, head_size], as `Pages.read`."""
        group_index, local_layer = self.layout.locations[layer]
        pages = self.groups[group_index]
        return pages.read(pages.keys[local_layer], end)

    def read_values(self, layer: int, end: int) -> Tensor:
        """[end, num_kv_heads, head_size], as `Pages.read`."""
        group_index, local_layer = self.layout.locations[layer]
        pages = self.groups[group_index]
        return pages.read(pages.values[local_layer], end)

    def copy_to[T: Mapping[str, Tensor]](
        self, start: int, tensors: T, layers: range | None = None
    ) -> T:
        """Fill and return a chunk's attention tensors, which contain only `layers`.

        A copy to the host is complete only once the current stream has reached it.
        """
        for run in self.layout.list_runs(layers or self.layout.all_layers):
            kv = tensors[self.layout.groups[run.group_index].tensor_name][run.rows]
            self.groups[run.group_index].copy_to(start, kv, run.local_layers)
        return tensors
