"""Access to vLLM's KV cache in all layers, with one block table for each KV cache group."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from kvblend.blend.sequence import BlockIds, SequenceCache
from kvblend_vllm.compat.kv_cache_groups import BlockSizes
from kvblend_vllm.compat.layers import AttentionLayer, get_kv_sharing_target
from kvblend_vllm.compat.recurrent import RecurrentLayer, read_state, write_state
from kvblend_vllm.worker.engine import VllmEngine
from kvblend_vllm.worker.kv_cache import open_group_cache, zero_blocks


class ModelCache:
    def __init__(self, engine: VllmEngine, block_sizes: BlockSizes, scratch_ids: BlockIds) -> None:
        """Overwrites `scratch_ids`. Raises `UnsupportedError` if KV does not read back."""
        self._engine, self.block_sizes = engine, block_sizes.sizes
        self._group_ids = [group.kv_cache_group_id for group in engine.layout.groups]
        # One for each of the engine's layer groups.
        self.groups = [
            open_group_cache(engine, group, self.block_sizes[index], scratch_ids[index][-2:])
            for group, index in zip(engine.layout.groups, self._group_ids, strict=True)
        ]
        self.max_open_tokens = min(group.max_open_tokens for group in self.groups)

    def get_pages(self, block_ids: BlockIds) -> SequenceCache:
        caches = zip(self.groups, self._group_ids, strict=True)
        groups = tuple(cache.get_pages(block_ids[group_id]) for cache, group_id in caches)
        return SequenceCache(self._engine.layout, groups)

    @contextmanager
    def open(
        self, block_ids: BlockIds, start: int, end: int, write_start: int | None = None
    ) -> Iterator[SequenceCache]:
        """As `PagedCache.open`.

        A recurrent group's blocks are for the states at `start`, at each checkpoint and at `end`.
        """
        state = self._engine.create_recurrent_state()
        if state and start:
            state.set_initial(start, *self.read_states(block_ids, 0))
        with ExitStack() as stack:
            contexts = (
                cache.open(block_ids[group_id], start, end, write_start)
                for cache, group_id in zip(self.groups, self._group_ids, strict=True)
            )
            groups = tuple(map(stack.enter_context, contexts))
            yield SequenceCache(self._engine.layout, groups, state)
        if state and write_start is not None:
            snapshots = [*state.checkpoints, (end, state.conv, state.ssm)]
            for index, layer in enumerate(self._engine.recurrent_layers):
                target_ids = self._get_state_block_ids(layer, block_ids)[1:]
                for block_id, (_, conv, ssm) in zip(target_ids, snapshots, strict=True):
                    write_state(layer, block_id, conv[index], ssm[index])

    def read_states(self, block_ids: BlockIds, index: int) -> tuple[Tensor, Tensor]:
        """`RecurrentState.conv` and `.ssm`, from the block at `index` of each recurrent group."""
        states = [
            read_state(layer, self._get_state_block_ids(layer, block_ids)[index])
            for layer in self._engine.recurrent_layers
        ]
        conv_states, ssm_states = zip(*states, strict=True)
        return torch.stack(conv_states), torch.stack(ssm_states)

    def zero_blocks(
        self, layers: Iterable[AttentionLayer], block_ids: BlockIds, start: int
    ) -> None:
        """Clear the blocks of `layers`, from the one that contains position `start` on."""
        for layer in layers:
            if not get_kv_sharing_target(layer):
                group_id = self._engine.kv_cache_group_ids[layer.layer_name]
                block_size = self.block_sizes[group_id]
                zero_blocks(layer, block_ids[group_id][start // block_size :], block_size)

    def _get_state_block_ids(self, layer: RecurrentLayer, block_ids: BlockIds) -> Sequence[int]:
        return block_ids[self._engine.kv_cache_group_ids[layer.prefix]]
