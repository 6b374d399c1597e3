"""The blocks that a blend needs and that vLLM does not allocate for its request.

After an external load, vLLM keeps only what the next token reads: the last window of a
sliding-window layer, and the last state of a recurrent one. A blend also computes earlier
positions. So it borrows free blocks for those, and holds the prefix-cache blocks that its first
position reads. It returns both when it ends.

Prefill would also leave the window or the state at a few *checkpoints* in the prefix cache, where
later prompts resume. A blend puts its borrowed blocks there in the same way.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any

from kvblend.planning.plan import BlendSpec, Plan
from kvblend.utils import cdiv
from kvblend_vllm.compat.kv_cache_groups import BlockSizes
from kvblend_vllm.compat.scheduler import (
    KVCacheBlock,
    cache_blocks,
    find_prefix_blocks,
    get_block_pool,
    get_shared_prefix_end,
    list_skipped_tokens,
)

if TYPE_CHECKING:
    from vllm.v1.request import Request

_MAX_CHECKPOINTS = 2

type _GroupBlocks = Sequence[Sequence[KVCacheBlock]]


@dataclass
class _Loan:
    held: list[KVCacheBlock]
    # The blocks of the checkpoints, by KV cache group and index in the request.
    cacheable: dict[int, dict[int, KVCacheBlock]] = field(default_factory=dict)


class BorrowedBlocks:
    def __init__(
        self, kv_cache_manager: Any, block_sizes: BlockSizes, num_speculative_tokens: int
    ) -> None:
        self._manager, self._block_pool = kv_cache_manager, get_block_pool(kv_cache_manager)
        self._block_sizes, self._num_speculative_tokens = block_sizes, num_speculative_tokens
        self._prefix_blocks: _GroupBlocks = ()  # of the request that vLLM is scheduling
        self._loans: dict[str, _Loan] = {}  # by request id

    def __bool__(self) -> bool:
        return bool(self._loans)

    def is_needed(self, num_tokens: int) -> bool:
        """Whether any group would keep less than all of `num_tokens` tokens."""
        return any(list_skipped_tokens(self._manager, num_tokens))

    def reserve(self, request: Request, num_computed_tokens: int) -> bool:
        """Whether `borrow` will succeed if vLLM allocates `request` next.

        It holds the prefix-cache hit, which that allocation could evict, until `borrow` or
        `cancel_reservation`.
        """
        if not self.is_needed(request.num_tokens):
            return True
        sizes = self._block_sizes.sizes
        if num_computed_tokens:
            blocks, _ = find_prefix_blocks(self._manager, request)
            counts = [num_computed_tokens // size for size in sizes]
            skipped_counts = list_skipped_tokens(self._manager, num_computed_tokens)
            # vLLM rounds a hit down to a block boundary, whose window may not be cached.
            for group, size, count, skipped in zip(
                blocks, sizes, counts, skipped_counts, strict=True
            ):
                if len(group) < count or any(
                    each.is_null for each in group[skipped // size : count]
                ):
                    return False
            self._prefix_blocks = [
                group[:count] for group, count in zip(blocks, counts, strict=True)
            ]
            self._block_pool.touch(_list_real_blocks(self._prefix_blocks))
        num_tokens = request.num_tokens + self._num_speculative_tokens - num_computed_tokens
        num_state_blocks = len(self._block_sizes.recurrent_group_ids) * (
            2 + _MAX_CHECKPOINTS + self._num_speculative_tokens
        )
        num_blocks = self._block_sizes.count_blocks(num_tokens + 1) + num_state_blocks
        return num_blocks <= self._block_pool.get_num_free_blocks()

    def cancel_reservation(self) -> None:
        if self._prefix_blocks:
            self._block_pool.free_blocks(reversed(_list_real_blocks(self._prefix_blocks)))
            self._prefix_blocks = ()

    def list_checkpoints(self, request: Request, plan: Plan, recurring_end: int) -> tuple[int, ...]:
        """The end of the prefix that `request` shares with others, and that of its whole prompt."""
        if not self.is_needed(request.num_tokens):
            return ()
        alignment = math.lcm(*self._block_sizes.sizes)
        ends = (max(recurring_end, get_shared_prefix_end(request)), request.num_prompt_tokens - 1)
        positions = {end // alignment * alignment for end in ends}
        return tuple(sorted(position for position in positions if position > plan.start))

    def borrow(self, request_id: str, blocks: Any, spec: BlendSpec) -> list[list[int]]:
        """Complete the tables of the request's `blocks` for the blend of `spec`.

        A recurrent group gets the ids of its states instead: at the plan's start, at each of
        `spec.inner_checkpoints`, and at the plan's end.
        """
        tables, plan = [list(table) for table in blocks.get_block_ids()], spec.plan
        prefix_blocks, self._prefix_blocks = self._prefix_blocks, ()
        loan = _Loan(_list_real_blocks(prefix_blocks))
        for group_id, group_blocks in enumerate(blocks.blocks):
            table, block_size = tables[group_id], self._block_sizes.sizes[group_id]
            prefix = prefix_blocks[group_id] if prefix_blocks else ()
            if group_id in self._block_sizes.recurrent_group_ids:
                borrowed = self._block_pool.get_new_blocks(len(spec.inner_checkpoints))
                indices = [position // block_size - 1 for position in spec.inner_checkpoints]
                loan.cacheable[group_id] = dict(zip(indices, borrowed, strict=True))
                initial_id = prefix[-1].block_id if prefix else 0
                final_id = table[(plan.end - 1) // block_size]
                tables[group_id] = [initial_id, *(each.block_id for each in borrowed), final_id]
            elif group_blocks[0].is_null:
                first_index, num_blocks = plan.start // block_size, cdiv(plan.end, block_size)
                num_nulls = sum(block.is_null for block in group_blocks[:num_blocks])
                borrowed = self._block_pool.get_new_blocks(max(0, num_nulls - first_index))
                loan.cacheable[group_id] = {
                    index: borrowed[index - first_index]
                    for index in self._list_window_indices(group_id, spec.checkpoints)
                    if first_index <= index < min(num_nulls, plan.end // block_size)
                }
                table[:num_nulls] = [block.block_id for block in (*prefix, *borrowed)][:num_nulls]
                # No query reads the remaining nulls, but a kernel may multiply them by zero.
                num_unread = sum(block.is_null for block in prefix)
                table[:num_unread] = [table[num_unread]] * num_unread
            else:
                continue
            loan.held += borrowed
        if loan.held:
            self._loans[request_id] = loan
        return tables

    def cache_checkpoints(self, request: Request) -> None:
        """Call after a successful blend, once the request's hashes are salted."""
        if loan := self._loans.get(request.request_id):
            for group_id, blocks in loan.cacheable.items():
                block_size = self._block_sizes.sizes[group_id]
                cache_blocks(self._block_pool, request, blocks, block_size, group_id)

    def release(self, request_id: str) -> None:
        """Call once the workers have queued all of the blend's work on the device."""
        if loan := self._loans.pop(request_id, None):
            self._block_pool.free_blocks(reversed(loan.held))

    def _list_window_indices(self, group_id: int, positions: Sequence[int]) -> Iterator[int]:
        """The blocks that a request reads if it resumes at one of `positions`."""
        block_size = self._block_sizes.sizes[group_id]
        for position in positions:
            num_skipped = list_skipped_tokens(self._manager, position)[group_id]
            yield from range(num_skipped // block_size, position // block_size)


def _list_real_blocks(blocks: _GroupBlocks) -> list[KVCacheBlock]:
    return [block for block in chain.from_iterable(blocks) if not block.is_null]
