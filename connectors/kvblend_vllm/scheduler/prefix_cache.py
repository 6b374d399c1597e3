"""Isolation of approximate KV from exact KV in vLLM's prefix cache.

vLLM caches every block that a connector fills under the hash of its tokens, where any request
would hit it. Each block hash depends on the previous one, so salting the hash of a request's first
blended block also changes the hashes of all later blocks, including generated ones. Only a request
that repeats or continues the same prompt inherits the salts. A continuation then recomputes, in the
same blocks, the stale tokens that its own question needs.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from cachetools import LRUCache

from kvblend.chunk import TokenIds, decode_token_ids
from kvblend.config import Options
from kvblend.planning.plan import Plan
from kvblend.planning.staleness import Staleness
from kvblend_vllm.compat.scheduler import (
    CachedGroup,
    SaltedEventFilter,
    get_block_hashes,
    restore_block_hashes,
    salt_block_hash,
)

if TYPE_CHECKING:
    from vllm.v1.request import Request

_MAX_TRACKED_TOKENS = 2**25  # of all tracked prompts; each takes 4 bytes of staleness
_MIN_TRACKED_PROMPT_TOKENS = 2048  # a shorter prompt counts as this long

type _PrefixKey = tuple[bytes, Options]  # the hash of the prefix's last full block


@dataclass
class SaltedHashChain:
    """How the block hashes of one prompt differ from those of an exact request."""

    last_hash: bytes | None  # the unsalted hash of the prompt's last hashed block
    partial_block: bytes  # the token ids after that block; more than a block if hashes lag
    num_full_blocks: int = 0
    num_prompt_tokens: int = 0
    salts: list[tuple[int, bytes]] = field(default_factory=list)  # (block index, salt)
    matched_ranges: list[tuple[int, int]] = field(default_factory=list)  # [start, end) of each hit
    salted_last_hash: bytes = b""
    is_loading: bool = False  # a blend is writing the blocks, which vLLM has not cached yet
    # After the latest blend in these blocks, and the length of that blend's prompt.
    staleness: Staleness | None = None
    num_blended_prompt_tokens: int = 0

    def get_inherited_staleness(self, num_tokens: int) -> Staleness | None:
        """[num_tokens]. None if none of those is stale, or this prompt has no new question."""
        if self.staleness is None or self.num_prompt_tokens <= self.num_blended_prompt_tokens:
            return None
        staleness = self.staleness[:num_tokens]
        has_stale_tokens = (staleness > 0).any()
        return np.pad(staleness, (0, num_tokens - len(staleness))) if has_stale_tokens else None

    def record_blend(self, plan: Plan, staleness: Staleness | None) -> None:
        """Without `staleness`, as after a failure, the inherited one still holds."""
        if staleness is None:
            return
        if self.staleness is not None and not plan.is_later_turn:
            # The blend of a retry or a preempted request has left its cached prefix as it was.
            prefix = self.staleness[: plan.start]
            staleness = np.concatenate([prefix, staleness[len(prefix) :]])
        self.staleness, self.num_blended_prompt_tokens = staleness, self.num_prompt_tokens

    def has_inherited(self, previous: SaltedHashChain) -> bool:
        return self.salts == previous.salts and self.staleness is previous.staleness

    def count_matched_tokens(self, num_tokens: int) -> int:
        """How many of the first `num_tokens` tokens came from stored chunks."""
        return sum(max(0, min(end, num_tokens) - start) for start, end in self.matched_ranges)


class PrefixCacheIsolation:
    """Blocks and their hashes are those of `group`."""

    def __init__(
        self, group: CachedGroup, event_filter: SaltedEventFilter, *, enable_prefix_caching: bool
    ) -> None:
        self._group, self._block_size, self.event_filter = group, group.block_size, event_filter
        self._is_enabled = enable_prefix_caching
        self._chains: LRUCache[_PrefixKey, SaltedHashChain] = LRUCache(
            _MAX_TRACKED_TOKENS,
            lambda chain: max(chain.num_prompt_tokens, _MIN_TRACKED_PROMPT_TOKENS),
        )
        self._pending_salts: list[tuple[Request, SaltedHashChain]] = []

    def create_chain(self, request: Request, prompt_token_ids: TokenIds) -> SaltedHashChain:
        hashes = self._group.get_hashes(request) if self._is_enabled else ()
        partial_block = prompt_token_ids[len(hashes) * self._block_size :].tobytes()
        last_hash = hashes[-1] if hashes else None
        return SaltedHashChain(last_hash, partial_block, len(hashes), len(prompt_token_ids))

    def can_isolate(self, chain: SaltedHashChain) -> bool:
        """False for a prompt that is shorter than a block, which has no hash to salt."""
        return chain.last_hash is not None or not self._is_enabled

    def find_previous_turn(
        self, exact_hashes: Sequence[bytes], prompt_token_ids: TokenIds, options: Options
    ) -> SaltedHashChain | None:
        """The longest blended prompt that this one repeats or continues, if it is still cached.

        A prompt that shares only the documents does not count: its selector saw another question.
        """
        for block_index in reversed(range(len(exact_hashes))):
            if (chain := self._chains.get((exact_hashes[block_index], options))) is None:
                continue
            end = (block_index + 1) * self._block_size
            next_tokens = prompt_token_ids[end : end + len(decode_token_ids(chain.partial_block))]
            if next_tokens.tobytes() == chain.partial_block and (
                chain.is_loading or self._group.is_cached(chain.salted_last_hash)
            ):
                return chain
        return None

    def is_covered(
        self, previous: SaltedHashChain, prompt_token_ids: TokenIds, num_computed_tokens: int
    ) -> bool:
        """Whether a prefix-cache hit has every block of `previous` that this prompt could hit."""
        max_num_blocks = (len(prompt_token_ids) - 1) // self._block_size
        num_blocks = min(previous.num_full_blocks, max_num_blocks)
        return num_computed_tokens >= num_blocks * self._block_size

    def inherit_salts(
        self, request: Request, chain: SaltedHashChain, previous: SaltedHashChain
    ) -> None:
        """Salt the hashes of `request` at once, so that it hits the blocks of `previous`."""
        if chain.salts:
            restore_block_hashes(request)
        chain.salts, chain.matched_ranges = list(previous.salts), list(previous.matched_ranges)
        chain.staleness = previous.staleness
        chain.num_blended_prompt_tokens = previous.num_blended_prompt_tokens
        for block_index, salt in chain.salts:
            self._apply_salt(request, block_index, salt)

    def add_blend(
        self, request: Request, chain: SaltedHashChain, plan: Plan, options: Options
    ) -> None:
        """Record a blend that vLLM has allocated. `salt_block_hashes` applies its salt.

        With an inherited salt, it needs another only for hits in the prompt's full blocks.
        """
        inherited = [(start, min(end, plan.start)) for start, end in chain.matched_ranges]
        chain.matched_ranges = inherited + [(hit.start, hit.end) for hit in plan.hits]
        if chain.last_hash is None:
            return
        chain.is_loading = True
        self._chains[chain.last_hash, options] = chain
        hashes = self._group.get_hashes(request)
        block_index = plan.hits[0].start // self._block_size if plan.hits else len(hashes)
        if block_index < len(hashes) or not chain.salts:
            chain.salts.append((min(block_index, len(hashes) - 1), secrets.token_bytes(16)))
            self._pending_salts.append((request, chain))
        else:
            chain.salted_last_hash = hashes[chain.num_full_blocks - 1]

    def salt_block_hashes(self) -> None:
        """Apply the salts of `add_blend`. Call before vLLM processes each worker output.

        Hashing a long prompt takes milliseconds, which in `add_blend` would delay the blend. vLLM
        caches no block of an asynchronous load before the workers have reported the load.
        """
        for request, chain in self._pending_salts:
            self._apply_salt(request, *chain.salts[-1])
            chain.salted_last_hash = self._group.get_hashes(request)[chain.num_full_blocks - 1]
        self._pending_salts.clear()

    def _apply_salt(self, request: Request, block_index: int, salt: bytes) -> None:
        hash_index = block_index * self._group.num_hashes_per_block
        salt_block_hash(request, hash_index, salt)
        self.event_filter.add_salted_hashes(get_block_hashes(request)[hash_index:])
