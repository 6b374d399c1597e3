"""Copies of stored KV into all layers of a sequence, by each layer group's adapter."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvblend.blend.attention import Attention
from kvblend.blend.copy import ChunkCopy
from kvblend.blend.layout import ModelLayout
from kvblend.blend.rotation import Rope
from kvblend.blend.sequence import SequenceCache, Tensors


@dataclass(frozen=True)
class SequenceCopy:
    """A `ChunkCopy` for every layer group."""

    source: Tensors | SequenceCache
    source_start: int
    target: SequenceCache
    target_start: int
    num_tokens: int
    shift: int = 0


@dataclass(frozen=True)
class Copier:
    layout: ModelLayout
    adapters: Sequence[type[Attention]]  # one for each of `layout.groups`, as are `ropes`
    ropes: Sequence[Rope]

    def copy(self, copies: Sequence[SequenceCopy], layers: range | None = None) -> None:
        """Queue copies whose sources are on the device. Source tensors contain only `layers`."""
        for run in self.layout.list_runs(layers or self.layout.all_layers) if copies else ():
            index = run.group_index
            name = self.layout.groups[index].tensor_name
            group_copies = [
                ChunkCopy(
                    copy.source.groups[index]
                    if isinstance(copy.source, SequenceCache)
                    else copy.source[name][run.rows],
                    copy.source_start,
                    copy.target.groups[index],
                    copy.target_start,
                    copy.num_tokens,
                    copy.shift,
                )
                for copy in copies
            ]
            self.adapters[index].copy_chunks(group_copies, self.ropes[index], run.local_layers)
