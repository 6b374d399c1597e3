"""The prefix-cache hits that a request would have had if earlier requests had not been blended."""

from collections.abc import Sequence
from dataclasses import dataclass

from kvblend.planning.plan import Plan
from kvblend.utils import cdiv
from kvblend_vllm.compat.scheduler import CachedGroup
from kvblend_vllm.scheduler.prefix_cache import SaltedHashChain

# A request computes a shorter shared prefix itself, which is faster than waiting for a blend.
_MIN_AWAITED_TOKENS = 64


@dataclass(frozen=True)
class _RunningBlend:
    chain: SaltedHashChain
    num_exact_blocks: int
    priority: int


class RecurrenceTracker:
    """Maps the exact hash of each block of a blended prompt to the hash that vLLM caches.

    Salted blocks age in vLLM's pool as the exact ones would have. So stock vLLM would hit a block
    exactly while its salted counterpart is cached.
    """

    def __init__(self, group: CachedGroup, num_cache_tokens: int) -> None:
        self._group, self._block_size = group, group.block_size
        self._max_num_entries = num_cache_tokens // group.block_size
        # Two generations bound the memory. Each has as many entries as the pool has blocks.
        self._entries: dict[bytes, bytes | _RunningBlend] = {}
        self._old_entries: dict[bytes, bytes | _RunningBlend] = {}

    def find_recurring_end(self, exact_hashes: Sequence[bytes], num_computed_tokens: int) -> int:
        """The position at which stock vLLM's prefix-cache hit would end."""
        index = num_computed_tokens // self._block_size
        while index < len(exact_hashes) and (entry := self._find_entry(exact_hashes[index])):
            if isinstance(entry, _RunningBlend):
                if not entry.chain.is_loading:  # it was aborted
                    break
            elif not self._group.is_cached(entry):
                break
            index += 1
        return max(num_computed_tokens, index * self._block_size)

    def is_prefix_in_progress(
        self, exact_hashes: Sequence[bytes], num_computed_tokens: int, priority: int
    ) -> bool:
        """Whether a blend of at least this priority is computing the next blocks exactly."""
        index = cdiv(num_computed_tokens + _MIN_AWAITED_TOKENS, self._block_size) - 1
        entry = self._find_entry(exact_hashes[index]) if index < len(exact_hashes) else None
        return (
            isinstance(entry, _RunningBlend)
            and entry.chain.is_loading
            and index < entry.num_exact_blocks
            and entry.priority <= priority
        )

    def start_blend(
        self, exact_hashes: Sequence[bytes], plan: Plan, chain: SaltedHashChain, priority: int
    ) -> None:
        if len(self._entries) >= self._max_num_entries:
            self._old_entries, self._entries = self._entries, {}
        num_exact_blocks = min((block_index for block_index, _ in chain.salts), default=0)
        blend = _RunningBlend(chain, num_exact_blocks, priority)
        self._entries.update(dict.fromkeys(exact_hashes[plan.start // self._block_size :], blend))

    def finish_blend(
        self, exact_hashes: Sequence[bytes], salted_hashes: Sequence[bytes], plan: Plan
    ) -> None:
        blocks = slice(plan.start // self._block_size, None)
        self._entries.update(zip(exact_hashes[blocks], salted_hashes[blocks], strict=False))

    def _find_entry(self, exact_hash: bytes) -> bytes | _RunningBlend | None:
        return self._entries.get(exact_hash) or self._old_entries.get(exact_hash)
