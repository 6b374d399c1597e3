"""Finds stored chunks at any position in a prompt, by token ids alone.

Only a prefix of a chunk can match, never its middle: the KV of a stored token depends on the
tokens before it, so those must be in the prompt too.

A window is `WINDOW_SIZE` consecutive tokens. A bitmap filter of the hashes of all chunks' first
windows gives the positions at which a chunk may start. From each of those, a trie with one window
per level gives the longest hit. The trie compares token bytes, so no hash collision causes a hit.

A learned chunk has fewer partial hits than a document's: see `_is_learned_hit_allowed`.

A leaf is a `ChunkInfo`, or a `ListedChunk`, whose token ids are read once its first window matches.
"""

import secrets
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvblend.chunk import MIN_CHUNK_TOKENS, ChunkInfo, TokenIds
from kvblend.store.documents.tombstones import is_learned
from kvblend.store.spill import ListedChunk, hash_compactly

# Privacy: the length of a hit grows by at least this many tokens at once, so a client cannot use
# it to guess stored text one token at a time.
WINDOW_SIZE = MIN_CHUNK_TOKENS
LEARNED_STEP_TOKENS = 16 * WINDOW_SIZE  # the same for a hit on a learned chunk
_WINDOW_BYTES = 4 * WINDOW_SIZE
_NUM_DOUBLINGS = WINDOW_SIZE.bit_length() - 1
_FILTER_BITS = 25  # 4 MiB; the false positive rate is 0.3% with 100,000 chunks
# The filter exceeds the CPU cache, so a summary with one flag per filter block is tested first.
_SUMMARY_BITS = 17
_BLOCK_BYTES = 2 ** (_FILTER_BITS - _SUMMARY_BITS) // 8
_EMPTY_BLOCK = bytes(_BLOCK_BYTES)
_MAX_OVERLAP_CANDIDATES = 4  # candidate starts inside a hit that are also looked up

type Scope = tuple[str, str]  # model, tenant
type _Leaf = ChunkInfo | ListedChunk
type _Entries = dict[Any, _Node | _Leaf]


@dataclass(frozen=True)
class Hit:
    """Prompt positions [start, end) are the chunk's tokens from `offset` on."""

    info: ChunkInfo
    start: int
    end: int
    offset: int = 0

    def __len__(self) -> int:
        return self.end - self.start

    def clip(self, start: int, end: int) -> Hit:
        """The part within [start, end), which may be empty."""
        if start <= self.start and self.end <= end:
            return self
        start = max(start, self.start)
        return Hit(
            self.info, start, max(start, min(end, self.end)), self.offset + start - self.start
        )


class WindowHasher[UInt: (np.uint32, np.uint64)]:
    """Hashes windows under a random key, so that a client cannot construct collisions."""

    def __init__(self, dtype: type[UInt]) -> None:
        self._dtype: type[UInt] = dtype
        self._half_bits = np.iinfo(dtype).bits // 2
        self._mask = int(np.iinfo(dtype).max)
        # The factors are odd, so that a change of any one token changes the hash.
        random_values = np.frombuffer(secrets.token_bytes(8 * _NUM_DOUBLINGS), dtype)
        self._factors: list[int] = [value | 1 for value in random_values[:_NUM_DOUBLINGS].tolist()]
        self._weights = self._sum_windows(np.eye(WINDOW_SIZE, dtype=dtype))[0]

    def __call__(self, scope: Hashable, token_ids: TokenIds) -> NDArray[UInt]:
        """[num_tokens - WINDOW_SIZE + 1]: the hash of the window at each position, in `scope`."""
        sums = self._sum_windows(token_ids.astype(self._dtype))
        return self._mix_sums(sums, self._dtype(hash(scope) & self._mask))

    def hash_windows(self, scopes: Iterable[Hashable], windows: Iterable[bytes]) -> NDArray[UInt]:
        """[num_windows]: the hash of each window's token bytes, in its own scope."""
        token_ids = np.frombuffer(b"".join(windows), "<i4").reshape(-1, WINDOW_SIZE)
        scope_hashes = np.fromiter(map(hash, scopes), np.int64).astype(self._dtype)
        return self._mix_sums(token_ids.astype(self._dtype) @ self._weights, scope_hashes)

    def _mix_sums(self, hashes: NDArray[Any], scope_hashes: Any) -> NDArray[UInt]:
        hashes += scope_hashes
        hashes ^= hashes >> self._dtype(self._half_bits)
        hashes *= self._dtype(self._factors[0])
        return hashes

    def _sum_windows(self, sums: NDArray[Any]) -> NDArray[Any]:
        """Weighted sums over windows along the first axis, doubling their length in each pass."""
        for doubling, factor in enumerate(self._factors):
            doubled_sums = sums[: -(2**doubling)] * self._dtype(factor)
            doubled_sums += sums[2**doubling :]
            sums = doubled_sums
        return sums


@dataclass(slots=True)
class _Node:
    """A trie node: the chunks that share some leading windows. A single chunk needs no node."""

    # The chunks that have another full window, by that window's bytes.
    children: _Entries = field(default_factory=dict)
    # The chunks that have less than a window left, by their remaining bytes. All are leaves.
    tails: _Entries = field(default_factory=dict)
    is_document_prefix: bool = False  # a chunk that is not learned has been below this node

    def get_entries(self, window: bytes) -> _Entries:
        return self.children if len(window) == _WINDOW_BYTES else self.tails


class ChunkIndex:
    """A trie of chunks per model and tenant, behind a filter on each chunk's first window.

    The filter is tested at all positions at once, so the trie is searched only at candidates.
    """

    def __init__(self) -> None:
        # By a hash of the first window, which is smaller than its bytes. A node that is an entry
        # of a root has the first windows as its children.
        self._roots: dict[Scope, _Entries] = {}
        self._filter = bytearray(2**_FILTER_BITS // 8)
        self._summary = bytearray(2**_SUMMARY_BITS)
        self._num_extra_chunks_by_bit: Counter[int] = Counter()  # besides the one that set the bit
        self._hasher = WindowHasher(np.uint32)
        self._num_chunks = 0

    def __len__(self) -> int:
        return self._num_chunks

    def __contains__(self, info: ChunkInfo) -> bool:
        return bool(self._find_path(info))

    def add(self, info: ChunkInfo) -> None:
        self.add_leaves([(info, info.token_bytes)])

    def add_leaves(self, leaves: Iterable[tuple[_Leaf, bytes]]) -> None:
        """Add chunks, each with its token bytes. A `ListedChunk` replaces an equal chunk."""
        scopes, windows = [], []
        try:
            for leaf, token_bytes in leaves:
                if len(window := token_bytes[:_WINDOW_BYTES]) == _WINDOW_BYTES:
                    root = self._roots.setdefault(scope := (leaf.model, leaf.tenant), {})
                    if _insert_leaf(root, hash_compactly(window), leaf, token_bytes):
                        scopes.append(scope)
                        windows.append(window)
        finally:
            self._num_chunks += len(scopes)
            for bit in self._get_filter_bits(scopes, windows):
                if self._filter[bit >> 3] & (flag := 1 << (bit & 7)):
                    self._num_extra_chunks_by_bit[bit] += 1
                self._filter[bit >> 3] |= flag
                self._summary[bit >> _FILTER_BITS - _SUMMARY_BITS] = True

    def remove(self, leaf: _Leaf) -> None:
        """A `ListedChunk` is removed only by itself, and not by an equal chunk."""
        info = _get_info(leaf)
        if not (path := self._find_path(info)):
            return
        entries, key = path[-1]
        if entries[key] is not leaf and ListedChunk in (type(entries[key]), type(leaf)):
            return
        for entries, key in reversed(path):
            entry = entries[key]
            if isinstance(entry, _Node) and (entry.children or entry.tails):
                break
            del entries[key]
        if not self._roots[scope := (info.model, info.tenant)]:
            del self._roots[scope]
        self._num_chunks -= 1
        self._release_filter_bit(
            *self._get_filter_bits([scope], [info.token_bytes[:_WINDOW_BYTES]])
        )

    def find_hits(self, model: str, tenant: str, token_ids: TokenIds) -> list[Hit]:
        """Hits in ascending order, without overlap."""
        root = self._roots.get((model, tenant))
        if root is None or len(token_ids) < WINDOW_SIZE:
            return []
        starts = self._find_candidate_starts((model, tenant), token_ids)
        prompt_bytes = token_ids.tobytes()
        hits: list[Hit] = []
        covered_end = index = 0
        while index < len(starts):
            hit = _find_longest_hit(root, prompt_bytes, starts[index])
            index += 1
            if hit and hit.end > covered_end:
                # Another document's hit that this one contains is not needed. Within a document,
                # the earlier of two overlapping chunks has more context.
                while (
                    hits
                    and hit.start <= hits[-1].start
                    and hit.info.document != hits[-1].info.document
                ):
                    hits.pop()
                    covered_end = hits[-1].end if hits else 0
                hits.append(hit if hit.start >= covered_end else hit.clip(covered_end, hit.end))
                covered_end = hit.end
                # Another chunk may start inside this hit. Trying only the last few candidates
                # keeps the time linear on repetitive text.
                index = max(
                    index, bisect_left(starts, covered_end, index) - _MAX_OVERLAP_CANDIDATES
                )
        return hits

    def _find_path(self, info: ChunkInfo) -> list[tuple[_Entries, Any]]:
        """Each entry from the root to the leaf that equals `info`, or an empty list."""
        token_bytes, offset = info.token_bytes, 0
        entries = self._roots.get((info.model, info.tenant), {})
        key: Any = hash_compactly(token_bytes[:_WINDOW_BYTES])
        path = [(entries, key)]
        while isinstance(entry := entries.get(key), _Node):
            key = token_bytes[offset : offset + _WINDOW_BYTES]
            path.append((entries := entry.get_entries(key), key))
            offset += _WINDOW_BYTES
        return path if entry is not None and _get_info(entry).token_bytes == token_bytes else []

    def _get_filter_bits(self, scopes: Sequence[Scope], windows: Sequence[bytes]) -> list[int]:
        if not scopes:
            return []
        return (self._hasher.hash_windows(scopes, windows) >> 32 - _FILTER_BITS).tolist()

    def _release_filter_bit(self, bit: int) -> None:
        if num_extra_chunks := self._num_extra_chunks_by_bit.pop(bit, 0):
            if num_extra_chunks > 1:
                self._num_extra_chunks_by_bit[bit] = num_extra_chunks - 1
            return
        self._filter[bit >> 3] &= ~(1 << (bit & 7))
        block = bit >> _FILTER_BITS - _SUMMARY_BITS
        self._summary[block] = not self._filter.startswith(_EMPTY_BLOCK, block * _BLOCK_BYTES)

    def _find_candidate_starts(self, scope: Scope, token_ids: TokenIds) -> list[int]:
        """The ascending positions whose window passes the filter."""
        hashes = self._hasher(scope, token_ids)
        blocks = hashes >> np.uint32(32 - _SUMMARY_BITS)
        starts = np.frombuffer(self._summary, np.bool_).take(blocks).nonzero()[0]
        bits = hashes.take(starts) >> np.uint32(32 - _FILTER_BITS)
        filter_bytes = np.frombuffer(self._filter, np.uint8).take(bits >> 3)
        return starts[filter_bytes >> (bits & 7) & 1 == 1].tolist()


def _get_any_leaf(entry: _Node | _Leaf) -> _Leaf:
    while isinstance(entry, _Node):
        entry = next(iter((entry.tails or entry.children).values()))
    return entry


def _get_info(leaf: _Leaf) -> ChunkInfo:
    return leaf if isinstance(leaf, ChunkInfo) else leaf.info


def _make_hit(leaf: _Leaf, start: int, length: int | None = None) -> Hit | None:
    """By default on the whole chunk. None if the tier's entry for it is corrupt."""
    info = _get_info(leaf)
    if info is not leaf and info.key != leaf.key:
        return None
    return Hit(info, start, start + (length or len(info)))


def _insert_leaf(entries: _Entries, key: Any, leaf: _Leaf, token_bytes: bytes) -> bool:
    """Insert `leaf` under the entry `key` of a root. Returns False if an equal chunk was there."""
    offset, is_new = 0, True
    path: list[_Node] = []
    other: _Leaf = leaf  # the chunk that `leaf` shares its new nodes with, if there are any
    while (entry := entries.get(key)) is not None:
        if not isinstance(entry, _Node):
            other_info = _get_info(entry)
            if other_info.token_bytes == token_bytes:
                is_new = False
                break
            window, other = other_info.token_bytes[offset : offset + _WINDOW_BYTES], entry
            entry = entries[key] = _Node()
            entry.get_entries(window)[window] = other
        path.append(entry)
        key = token_bytes[offset : offset + _WINDOW_BYTES]
        entries = entry.get_entries(key)
        offset += _WINDOW_BYTES
    is_unmarked = path and not path[-1].is_document_prefix
    if is_unmarked and not all(is_learned(_get_info(each)) for each in (other, leaf)):
        for node in path:
            node.is_document_prefix = True
    if is_new or (isinstance(leaf, ListedChunk) and leaf.key == other_info.key):
        entries[key] = leaf
    return is_new


def _find_longest_hit(root: _Entries, prompt_bytes: bytes, start: int) -> Hit | None:
    """The longest hit on a chunk that begins at token `start` of the prompt."""
    offset = 4 * start  # in bytes
    window = prompt_bytes[offset : offset + _WINDOW_BYTES]
    entry = root.get(hash_compactly(window))
    if entry is None:
        return None
    if isinstance(entry, _Node):
        entry = entry.children.get(window)
    path: list[_Node] = []
    while isinstance(entry, _Node):
        path.append(entry)
        offset += _WINDOW_BYTES
        entry = entry.children.get(prompt_bytes[offset : offset + _WINDOW_BYTES])
    if entry is not None:
        info = _get_info(entry)
        length = _get_hit_length(info, prompt_bytes, start)
        if not _is_learned_hit_allowed(info, length) and is_learned(info):
            length -= length % LEARNED_STEP_TOKENS
        if length > WINDOW_SIZE * len(path):
            return _make_hit(entry, start, length)
    # From the deepest node up: a chunk that ends there in full, or else a prefix of a longer one.
    for node in reversed(path):
        for num_tail_bytes in reversed(range(0, _WINDOW_BYTES, 4)) if node.tails else ():
            if entry := node.tails.get(prompt_bytes[offset : offset + num_tail_bytes]):
                return _make_hit(_get_any_leaf(entry), start)
        if node.children:
            child, length = next(iter(node.children.values())), offset // 4 - start
            if node.is_document_prefix or _is_learned_hit_allowed(child, length):
                return _make_hit(_get_any_leaf(child), start, length)
        offset -= _WINDOW_BYTES
    return None


def _get_hit_length(info: ChunkInfo, prompt_bytes: bytes, start: int) -> int:
    """The chunk's length if all of it matches at `start`, or else that of the partial hit.

    Privacy: a partial hit is a multiple of `WINDOW_SIZE` and ends at least `WINDOW_SIZE` tokens
    before the chunk does, so the increase to a full hit is no smaller than any other.
    """
    if prompt_bytes.startswith(info.token_bytes, 4 * start):
        return len(info)

    def has_mismatch(length: int) -> bool:
        return not prompt_bytes.startswith(info.token_bytes[: 4 * length], 4 * start)

    return WINDOW_SIZE * bisect_left(
        range(WINDOW_SIZE, len(info) - WINDOW_SIZE + 1, WINDOW_SIZE), True, key=has_mismatch
    )


def _is_learned_hit_allowed(entry: _Node | _Leaf, length: int) -> bool:
    """Whether a hit of `length` may end on `_get_any_leaf(entry)`, if that chunk is learned.

    If `entry` is a node, its chunks share `length + WINDOW_SIZE` tokens.

    Privacy: a learned chunk often copies the text of another chunk from a different start. With
    steps of `WINDOW_SIZE` in both, a client could alternate between them in shorter steps.
    """
    if length % LEARNED_STEP_TOKENS == 0:
        return True
    # The last partial hit, for a chunk whose last tokens were adjacent by chance.
    if isinstance(entry, _Node):
        return bool(entry.tails)
    return len(_get_info(entry)) - length < 2 * WINDOW_SIZE
