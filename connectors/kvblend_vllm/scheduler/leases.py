"""The device tier's blocks: free blocks of vLLM's pool, leased to chunks until vLLM reuses them.

Between uses a lease's blocks are in the pool's free queue, where they age like prefix-cache
entries and count as free. They have no hash, so no request can hit them and no KV event names
them. Workers access a lease only while a job holds it, which keeps its blocks from being reused.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import count

from kvblend.blend.loader import Lease
from kvblend.chunk import ChunkInfo
from kvblend_vllm.compat.kv_cache_groups import BlockSizes
from kvblend_vllm.compat.scheduler import BlockPool, KVCacheBlock


@dataclass(eq=False)
class _LeaseEntry:
    info: ChunkInfo
    lease: Lease
    blocks: list[KVCacheBlock]


class LeaseTable:
    block_pool: BlockPool  # set by `bind_kv_cache_manager`

    def __init__(self, block_sizes: BlockSizes) -> None:
        self.is_enabled = False
        self._block_sizes = block_sizes
        self._lease_ids = count()
        self._entries: dict[str, _LeaseEntry] = {}  # by the chunk's key
        self._held: dict[object, list[_LeaseEntry]] = {}  # by the job that holds them
        self._revoked: list[tuple[ChunkInfo, int]] = []

    def __contains__(self, info: ChunkInfo) -> bool:
        return info.key in self._entries

    def is_held_by(self, holder: object) -> bool:
        return holder in self._held

    def acquire(self, holder: object, infos: Iterable[ChunkInfo]) -> dict[str, Lease]:
        """Hold the chunks' leases until `release`. New ones are granted if blocks are free."""
        if not self.is_enabled:
            return {}
        infos_by_key = {info.key: info for info in infos}
        entries = [self._entries[key] for key in infos_by_key if key in self._entries]
        # First, so that no new lease takes these blocks.
        self.block_pool.touch([block for entry in entries for block in entry.blocks])
        for key, info in infos_by_key.items():
            num_blocks = self._block_sizes.count_blocks(len(info))
            if key not in self._entries and self._can_grant(num_blocks):
                blocks = self.block_pool.get_new_blocks(num_blocks)
                flat_ids = [block.block_id for block in blocks]
                block_ids = self._block_sizes.split_blocks(flat_ids, len(info))
                lease = Lease(next(self._lease_ids), block_ids)
                self._entries[key] = _LeaseEntry(info, lease, blocks)
                entries.append(self._entries[key])
        if entries:
            self._held.setdefault(holder, []).extend(entries)
        return {entry.info.key: entry.lease for entry in entries}

    def release(self, holder: object) -> None:
        """Call once the workers have queued all of the holder's work on the device."""
        for entry in self._held.pop(holder, ()):
            self.block_pool.unpin_blocks(entry.blocks, partial(self._revoke, entry))

    def take_revoked(self) -> list[tuple[ChunkInfo, int]]:
        """The chunk and id of each lease that vLLM has reused or reset since the last call."""
        revoked, self._revoked = self._revoked, []
        return revoked

    def _can_grant(self, num_blocks: int) -> bool:
        """Held blocks are not free, so an eighth of the pool is left for running requests."""
        pool = self.block_pool
        return pool.get_num_free_blocks() - num_blocks >= pool.num_gpu_blocks // 8

    def _revoke(self, entry: _LeaseEntry, block: object) -> None:
        if self._entries.get(entry.info.key) is entry:
            del self._entries[entry.info.key]
            self._revoked.append((entry.info, entry.lease.id))
