"""The internals of vLLM's scheduler: block hashes, the block pool, KV events and pausing."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice, takewhile
from typing import Any, Protocol

from blake3 import blake3
from cachetools import LRUCache
from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash
from vllm.v1.core.sched.interface import PauseState, SchedulerInterface
from vllm.v1.request import Request, RequestStatus

from kvblend.errors import UnsupportedError

_MAX_PENDING_HASHES = 2**18  # more than the blocks of the requests that vLLM runs at once


class KVCacheBlock(Protocol):
    block_id: int
    is_null: bool  # it stands for a block that a group does not keep


class BlockPool(Protocol):
    """The part of vLLM's `BlockPool` that kvblend uses. Cached idle blocks count as free."""

    num_gpu_blocks: int
    hash_block_size: int

    def get_num_free_blocks(self) -> int: ...

    def get_new_blocks(self, num_blocks: int) -> list[KVCacheBlock]: ...

    def free_blocks(self, ordered_blocks: Iterable[KVCacheBlock]) -> None: ...

    def unpin_blocks(
        self, blocks: Iterable[KVCacheBlock], on_reuse: Callable[[KVCacheBlock], None]
    ) -> None:
        """Free `blocks`, which stay readable until the pool calls `on_reuse`."""

    def touch(self, blocks: Sequence[KVCacheBlock]) -> None:
        """Add a reference to `blocks`, which removes free ones from the free queue."""

    def get_cached_block(
        self, block_hash: bytes, kv_cache_group_ids: list[int]
    ) -> list[KVCacheBlock] | None: ...


def get_block_pool(kv_cache_manager: Any) -> BlockPool:
    return kv_cache_manager.block_pool


def count_uncached_free_blocks(block_pool: Any, limit: int) -> int:
    """How many blocks, up to `limit`, `get_new_blocks` returns before it evicts a cached one."""
    blocks = islice(block_pool.free_block_queue.iter_blocks_after(None), limit)
    return sum(1 for _ in takewhile(lambda block: block.block_hash is None, blocks))


def list_skipped_tokens(kv_cache_manager: Any, num_computed_tokens: int) -> list[int]:
    """For each KV cache group, how many of the first tokens vLLM keeps no state for."""
    managers = kv_cache_manager.coordinator.single_type_managers
    return [manager.get_num_skipped_tokens(num_computed_tokens) for manager in managers]


def find_prefix_blocks(
    kv_cache_manager: Any, request: Request
) -> tuple[Sequence[Sequence[KVCacheBlock]], int]:
    """Repeat vLLM's prefix-cache lookup. Returns each group's blocks, and the number of tokens."""
    blocks, num_tokens, *_ = kv_cache_manager.get_computed_blocks(request)
    return blocks.blocks, num_tokens


def get_shared_prefix_end(request: Request) -> int:
    """Where the hit of the full-attention layers ends, if that of the other layers ends sooner."""
    return request.shared_prefix_boundary


def cache_blocks(
    block_pool: Any,
    request: Request,
    blocks: Mapping[int, KVCacheBlock],
    block_size: int,
    group_id: int,
) -> None:
    """Add computed blocks to the prefix cache, under the request's hashes at their indices."""
    if blocks:
        table = [blocks.get(index, block_pool.null_block) for index in range(max(blocks) + 1)]
        block_pool.cache_full_blocks(request, table, min(blocks), len(table), block_size, group_id)


def get_block_hashes(request: Request) -> Sequence[bytes]:
    """The prefix-cache hash of each full hash block. Each depends on its predecessor.

    With EAGLE or MTP a hash also covers the next token, so the last full block may have none yet.
    """
    return request.block_hashes


class CachedGroup:
    """The prefix cache of the KV cache group that keeps the most positions, in its own blocks."""

    def __init__(self, kv_cache_manager: Any, block_sizes: Sequence[int]) -> None:
        skipped_counts = list_skipped_tokens(kv_cache_manager, kv_cache_manager.max_model_len)
        self._group_id = skipped_counts.index(min(skipped_counts))
        self._block_pool = get_block_pool(kv_cache_manager)
        self.block_size = block_sizes[self._group_id]
        # The hash of a block is that of its last hash block.
        self.num_hashes_per_block = max(1, self.block_size // self._block_pool.hash_block_size)

    def get_hashes(self, request: Request) -> Sequence[bytes]:
        step = self.num_hashes_per_block
        return get_block_hashes(request)[step - 1 :: step]

    def is_cached(self, block_hash: bytes) -> bool:
        return bool(self._block_pool.get_cached_block(block_hash, [self._group_id]))


def salt_block_hash(request: Request, block_index: int, salt: bytes) -> None:
    """Change the hash of block `block_index`, and thereby those of all later blocks."""
    hashes = request.block_hashes
    if block_index < len(hashes):
        original = hashes[block_index]
        hashes[block_index:] = [blake3(salt + original).digest(len(original))]
        request.update_block_hashes()


def restore_block_hashes(request: Request) -> None:
    """Undo every `salt_block_hash`. The request must hold no blocks."""
    request.block_hashes.clear()
    request.update_block_hashes()


def set_num_external_cached_tokens(request: Request, num_tokens: int) -> None:
    """Correct `cached_tokens`, in which vLLM counts every token of an external load.

    A negative `num_tokens` is subtracted from the prefix-cache hit.
    """
    if (stats := request.prefill_stats) and not request.num_preemptions:
        num_local_tokens = max(0, stats.num_local_cached_tokens + min(0, num_tokens))
        stats.set(stats.num_prompt_tokens, num_local_tokens, max(0, num_tokens))


class SchedulerView:
    """vLLM's scheduler, which tells a connector nothing about a pause.

    It must be created within a call from the scheduler's constructor.
    """

    def __init__(self) -> None:
        frame = inspect.currentframe()
        while frame is not None and not isinstance(frame.f_locals.get("self"), SchedulerInterface):
            frame = frame.f_back
        if frame is None:
            raise UnsupportedError("kvblend cannot find the scheduler in this version of vLLM")
        self._scheduler = weakref.proxy(frame.f_locals["self"])

    @property
    def is_paused(self) -> bool:
        """True during any pause, and during sleep."""
        return self._scheduler.pause_state != PauseState.UNPAUSED

    @property
    def is_frozen(self) -> bool:
        """Whether even requests that hold blocks are not scheduled: a pause in `keep` mode."""
        return self._scheduler.pause_state == PauseState.PAUSED_ALL

    def release_loaded_blocks(self, request: Request) -> bool:
        """Free the blocks of a request whose external load is complete, if it is not running yet.

        vLLM does the same after a failed load, and then looks the request up again.
        """
        # After a failed load, it has blocks but may have no computed tokens.
        is_loaded = request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
        if request.status == RequestStatus.RUNNING or not (
            is_loaded or request.num_computed_tokens
        ):
            return False
        self._scheduler.kv_cache_manager.free(request)
        request.num_computed_tokens = 0
        return True


class SaltedEventFilter:
    """Removes salted blocks from vLLM's KV events, which would describe them by their tokens.

    A router would take them for exact prefix-cache entries.
    """

    def __init__(self, block_pool: Any) -> None:
        self._block_pool = block_pool
        self._prompt_hashes: LRUCache[object, None] = LRUCache(_MAX_PENDING_HASHES)
        self._cached_hashes: set[object] = set()  # of salted blocks

    def add_salted_hashes(self, block_hashes: Iterable[bytes]) -> None:
        """Hide the blocks with these hashes, and their descendants."""
        if self._block_pool.enable_kv_cache_events:
            converted = map(maybe_convert_block_hash, block_hashes)
            self._prompt_hashes.update(dict.fromkeys(converted))

    def filter_pending_events(self) -> None:
        """Call between the caching of blocks and the publication of their events."""
        if events := self._block_pool.kv_event_queue:
            events[:] = filter(self._remove_salted_blocks, events)

    def _remove_salted_blocks(self, event: Any) -> bool:
        """Returns whether anything remains of `event`."""
        if isinstance(event, AllBlocksCleared):
            self._cached_hashes.clear()
        elif isinstance(event, BlockRemoved):
            hashes = event.block_hashes
            event.block_hashes = [key for key in hashes if key not in self._cached_hashes]
            self._cached_hashes.difference_update(hashes)
            return bool(event.block_hashes)
        elif isinstance(event, BlockStored):
            hashes = event.block_hashes
            exact = list(takewhile(lambda key: key not in self._prompt_hashes, hashes))
            num_exact = 0 if event.parent_block_hash in self._cached_hashes else len(exact)
            self._cached_hashes.update(hashes[num_exact:])
            event.block_hashes = hashes[:num_exact]
            event.token_ids = event.token_ids[: num_exact * event.block_size]
            event.extra_keys = event.extra_keys and event.extra_keys[:num_exact]
            return num_exact > 0
        return True
