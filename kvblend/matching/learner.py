"""Finds spans of tokens that recur after different prefixes, without storing any text.

A window is `WINDOW_SIZE` consecutive tokens. A fixed-size hash table maps each window to its last
occurrence, as an offset in the concatenation of all observed prompts. For each new prompt:

1. Look up each window. Ignore those that last occurred after the same prefix, because the engine's
   prefix cache serves them.
2. Group the others by the distance from their last occurrence. Nearby windows with equal distances
   form a *run*: text that this prompt shares with one earlier prompt.
3. Record a *boundary* at both ends of each run.
4. Propose each recurring *span* between two consecutive boundaries for encoding.

A boundary stays until a collision overwrites its slot, and no span crosses one, except that of an
overlapping run near its edge. That separates passages that were adjacent by chance. It also
protects privacy: a client gets one guess at how another client's text continues, because a wrong
guess ends the run and records a boundary there.

A full hit, which reaches the end of its chunk, is stored already. Its windows are needed only to
learn it again after an eviction, or to learn a part of it. They are therefore written once, and
then skipped until collisions may have overwritten them.

A *fragment* is a hit on an excerpt chunk that has unmatched text nearby, as in a stored document
that a prompt quotes with escaped newlines. The gaps between fragments are too short to be learned,
so fragments do not count as stored, and a span can contain them.
"""

import math
import secrets
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvblend.chunk import TokenIds
from kvblend.matching.chunking import split_evenly
from kvblend.matching.excerpts import is_excerpt_chunk
from kvblend.matching.index import LEARNED_STEP_TOKENS, WINDOW_SIZE, Hit, WindowHasher
from kvblend.matching.runs import END, MIN_RUN_WINDOWS, START, list_spans, mark_runs, trim_spans
from kvblend.matching.windows import Hashes, Indices

_TABLE_BITS = 22
_ENTRY_DTYPE = np.dtype(
    [
        ("tag", "u4"),  # the low bits of the window's hash; the high bits select the slot
        ("prefix_hash", "u4"),  # of the prompt up to the window's end
        ("stream_offset", "u4"),  # in the concatenation of all observed prompts; wraps
        ("retry_at", "u2"),  # the request count from which it may be proposed again; wraps
        ("boundaries", "u1"),  # `START` before the window's first token, `END` after its last
        ("is_prefix_cached", "?"),  # the engine's prefix cache served this occurrence
    ]
)
# numpy copies opaque bytes faster than structured entries.
_RAW_ENTRY_DTYPE = np.dtype((np.void, _ENTRY_DTYPE.itemsize))

# Privacy: a wrong guess records no boundary if the correct text is too short to form a run. With
# this margin, such a guess must contain `WINDOW_SIZE` more correct tokens to be learned.
_MIN_SPAN_WINDOWS = MIN_RUN_WINDOWS + WINDOW_SIZE
MIN_LEARNED_TOKENS = _MIN_SPAN_WINDOWS + WINDOW_SIZE - 1
# A span queued for encoding is not queued again for this many requests, unless it is stored.
RETRY_AFTER_NUM_REQUESTS = 48
# A partial hit leaves up to 2 * `WINDOW_SIZE` equal tokens unmatched. For a hit of this length or
# more, that loss does not justify storing the text a second time. A hit on a learned chunk can
# leave more, which is then a span of its own.
_LONG_PARTIAL_HIT_TOKENS = LEARNED_STEP_TOKENS
# A span with fragments needs more unmatched tokens than this, per token of the fragments.
_MIN_UNMATCHED_RATIO = 2 * WINDOW_SIZE / _LONG_PARTIAL_HIT_TOKENS
# A request stops writing full hits to the table once it has written this many of their tokens.
_REFRESH_BUDGET_TOKENS = 1024

_Mask = NDArray[np.bool_]


class Span(NamedTuple):
    """The prompt range [start, end), which is to be encoded as one chunk."""

    start: int
    end: int
    # The prefix cache served its previous occurrence, so its new prefix will probably recur too.
    was_prefix_cached: bool


class Learner:
    """Holds a 64 MiB table, and a hash of each chunk recently written to it. Not thread-safe."""

    def __init__(self, max_chunk_tokens: int) -> None:
        self._max_chunk_tokens = max_chunk_tokens
        self._table = np.zeros(2**_TABLE_BITS, _ENTRY_DTYPE)
        self._hasher = WindowHasher(np.uint64)
        # Random multipliers, indexed by position modulo their count, for `prefix_hash`.
        self._prefix_hash_key = np.frombuffer(secrets.token_bytes(8 * 2**14), np.uint64)
        self._stream_offset = 0
        self._num_requests = 0
        # From the hash of a chunk to the offset in it from which its windows are in the table.
        self._written_chunks: dict[int, int] = {}
        self._num_written_windows = 0  # since `_written_chunks` was cleared

    def observe_prompt(
        self, tenant: str, token_ids: TokenIds, hits: Sequence[Hit], num_cached_tokens: int = 0
    ) -> list[Span]:
        """Record a prompt and its `hits` in the table. Returns the spans to encode, ascending.

        `num_cached_tokens` is the length of the prompt's hit in the engine's prefix cache.
        """
        self._num_requests += 1
        if len(token_ids) < WINDOW_SIZE:
            return []
        hits, fragments = _separate_fragments(hits, len(token_ids))
        skipped_hits = self._select_skipped_hits(tenant, hits)
        positions, hashes = self._hash_windows(tenant, token_ids, skipped_hits)
        slots, entries = self._make_entries(token_ids, positions, hashes)
        entries["is_prefix_cached"][: positions.searchsorted(num_cached_tokens)] = True
        self._num_written_windows += len(positions)
        self._stream_offset = (self._stream_offset + len(token_ids) + 1) % 2**32

        # Replace each window's entry, but keep its boundaries.
        raw_table = self._table.view(_RAW_ENTRY_DTYPE)
        old_entries = raw_table.take(slots).view(_ENTRY_DTYPE)
        is_known = old_entries["tag"] == entries["tag"]
        entries["boundaries"] = old_entries["boundaries"] * is_known
        raw_table[slots] = entries.view(_RAW_ENTRY_DTYPE)

        has_same_prefix = is_known & (old_entries["prefix_hash"] == entries["prefix_hash"])
        has_new_prefix = is_known & ~has_same_prefix
        # Privacy: of several copies of a window in one prompt, use only the last, which is the one
        # now in the table. Otherwise one prompt could test a different guess after each copy.
        indices = np.flatnonzero(is_known)
        written_offsets = raw_table.take(slots[indices]).view(_ENTRY_DTYPE)["stream_offset"]
        indices = indices[written_offsets == entries["stream_offset"][indices]]
        moved = indices[has_new_prefix[indices]]
        distances = entries["stream_offset"][moved] - old_entries["stream_offset"][moved]
        is_recurring = mark_runs(moved, distances, positions, hashes, entries["boundaries"])
        entries["retry_at"] = np.where(
            is_recurring | has_same_prefix, old_entries["retry_at"], entries["retry_at"]
        )
        ranges = []
        if np.count_nonzero(is_recurring) >= _MIN_SPAN_WINDOWS:
            ranges = self._select_spans(
                entries, positions, is_recurring, hits, fragments, len(token_ids)
            )
        raw_table[slots[indices]] = entries.view(_RAW_ENTRY_DTYPE).take(indices)

        spans = []
        for start, end in trim_spans(token_ids, ranges):
            windows = slice(*positions.searchsorted((start, end - WINDOW_SIZE + 1)))
            flags = old_entries["is_prefix_cached"][windows][is_recurring[windows]]
            was_prefix_cached = 2 * int(flags.sum()) > len(flags)
            for chunk in split_evenly(token_ids[start:end], self._max_chunk_tokens):
                spans.append(Span(start, start + len(chunk), was_prefix_cached))
                start += len(chunk)
                # Its next hit must not be skipped, so that it resets `retry_at`.
                self._written_chunks.pop(hash((tenant, chunk.tobytes())), None)
        return spans

    def finish_span(self, tenant: str, token_ids: TokenIds) -> None:
        """Record that a span is stored, so that a part of it can be proposed at once."""
        hashes = self._hasher(tenant, token_ids)
        slots = _get_slots(hashes)
        is_known = self._table["tag"][slots] == (hashes | 1).astype(np.uint32)
        self._table["retry_at"][slots[is_known]] = self._num_requests % 2**16

    def _select_skipped_hits(self, tenant: str, hits: Sequence[Hit]) -> list[Hit]:
        """The full hits whose windows this request does not write to the table.

        It writes about `_REFRESH_BUDGET_TOKENS` tokens of the full hits that are not in
        `_written_chunks`, and adds them to it.

        Privacy: a client can observe this choice, so it must not depend on a lookup of single
        windows. That would let a client test guesses at one token without recording a boundary.
        """
        if self._num_written_windows >= len(self._table) // 4:
            self._written_chunks.clear()
            self._num_written_windows = 0
        skipped_hits, num_refreshed_tokens = [], 0
        for hit in hits:
            if _count_unmatched_tail_tokens(hit):
                continue
            key = hash((tenant, hit.info.token_bytes))
            is_written = self._written_chunks.get(key, math.inf) <= hit.offset
            if (
                is_written
                or num_refreshed_tokens >= _REFRESH_BUDGET_TOKENS
                or len(hit) < WINDOW_SIZE
            ):
                skipped_hits.append(hit)
            else:
                self._written_chunks[key] = hit.offset
                # This bounds the size of `_written_chunks`, however few windows each hit has.
                self._num_written_windows += WINDOW_SIZE
                num_refreshed_tokens += len(hit)
        return skipped_hits

    def _hash_windows(
        self, tenant: str, token_ids: TokenIds, skipped_hits: Sequence[Hit]
    ) -> tuple[Indices, Hashes]:
        """The position and the hash of each window that overlaps none of `skipped_hits`."""
        if not skipped_hits:
            positions = np.arange(len(token_ids) - WINDOW_SIZE + 1)
            return positions, self._hasher(tenant, token_ids)
        is_kept = np.ones(len(token_ids), np.bool_)
        for hit in skipped_hits:
            is_kept[hit.start : hit.end] = False
        kept_positions = is_kept.nonzero()[0]
        starts = kept_positions[: 1 - WINDOW_SIZE]
        is_contiguous = kept_positions[WINDOW_SIZE - 1 :] - starts == WINDOW_SIZE - 1
        return starts[is_contiguous], self._hasher(tenant, token_ids[kept_positions])[is_contiguous]

    def _make_entries(
        self, token_ids: TokenIds, positions: Indices, hashes: Hashes
    ) -> tuple[Indices, NDArray[np.void]]:
        """The table slot and the new entry of each window. positions, hashes: [num_windows]."""
        terms = (token_ids + 1).astype(np.uint64)  # token id 0 must change the hash too
        for start in range(0, len(token_ids), len(self._prefix_hash_key)):
            block = terms[start : start + len(self._prefix_hash_key)]
            block *= self._prefix_hash_key[: len(block)]
        entries = np.zeros(len(positions), _ENTRY_DTYPE)
        entries["tag"] = hashes | 1  # never 0, which is the tag of an empty slot
        entries["prefix_hash"] = terms.cumsum(out=terms)[WINDOW_SIZE - 1 :][positions] >> 32
        entries["stream_offset"] = positions + self._stream_offset
        entries["retry_at"] = self._num_requests % 2**16
        return _get_slots(hashes), entries

    def _select_spans(
        self,
        entries: NDArray[np.void],
        positions: Indices,
        is_recurring: _Mask,
        hits: Sequence[Hit],
        fragments: Sequence[Hit],
        num_tokens: int,
    ) -> list[tuple[int, int]]:
        """The (start, end) of each span that recurs and is neither stored nor queued for encoding.

        entries, positions, is_recurring: [num_windows]. Updates `retry_at` in `entries`.
        """
        now = self._num_requests % 2**16
        boundaries = np.zeros(num_tokens + 1, np.uint8)  # before each token, and after the last
        marked = entries["boundaries"].nonzero()[0]
        boundaries[positions[marked]] = entries["boundaries"][marked] & START
        boundaries[positions[marked] + WINDOW_SIZE] |= entries["boundaries"][marked] & END
        is_candidate, is_unmatched = np.zeros(num_tokens + 1, bool), np.ones(num_tokens + 1, bool)
        retry_at = np.zeros(len(boundaries), np.uint16)
        is_candidate[positions], retry_at[positions] = is_recurring, entries["retry_at"]
        for hit in hits:
            retry_at[hit.start : hit.end] = now
            is_unmatched[hit.start : hit.end] = False
            # A nearly full or long hit counts as stored. Any other hit is on a chunk that continues
            # into text that was adjacent by chance, so the matched text is learned separately.
            if (
                _count_unmatched_tail_tokens(hit) < 2 * WINDOW_SIZE
                or len(hit) >= _LONG_PARTIAL_HIT_TOKENS
            ):
                is_candidate[hit.start : hit.end] = False
                boundaries[hit.start] = boundaries[hit.end] = START | END
        is_fragment = np.zeros_like(is_unmatched)
        for hit in fragments:
            is_fragment[hit.start : hit.end] = True
        is_unmatched &= ~is_fragment
        # now < retry_at <= now + RETRY_AFTER_NUM_REQUESTS, modulo 2**16
        is_queued = is_candidate & (
            retry_at - np.uint16(now) - np.uint16(1) < RETRY_AFTER_NUM_REQUESTS
        )
        spans = []
        for start, end in list_spans(boundaries):
            if end - start < MIN_LEARNED_TOKENS:
                continue
            min_unmatched_tokens = _MIN_UNMATCHED_RATIO * np.count_nonzero(is_fragment[start:end])
            if np.count_nonzero(is_unmatched[start:end]) > min_unmatched_tokens:
                windows = slice(start, end - WINDOW_SIZE + 1)
                num_candidates = np.count_nonzero(is_candidate[windows])
                if (
                    num_candidates >= _MIN_SPAN_WINDOWS
                    and 2 * np.count_nonzero(is_queued[windows]) < num_candidates
                ):
                    retry_at[windows] = (now + RETRY_AFTER_NUM_REQUESTS) % 2**16
                    spans.append((start, end))
        entries["retry_at"] = retry_at[positions]
        return spans


def _separate_fragments(hits: Sequence[Hit], num_tokens: int) -> tuple[list[Hit], list[Hit]]:
    """The hits that are not fragments, and those that are.

    A group of adjacent hits has no fragments if it is long, or if the gaps around it are short.
    """
    others: list[Hit] = []
    fragments: list[Hit] = []
    first = previous_end = 0  # the current group's first hit, and the end of the group before it
    for stop, last_hit in enumerate(hits, start=1):
        next_start = hits[stop].start if stop < len(hits) else num_tokens
        if next_start == last_hit.end and stop < len(hits):
            continue
        length = last_hit.end - hits[first].start
        num_gap_tokens = next_start - previous_end - length
        if length < _LONG_PARTIAL_HIT_TOKENS and num_gap_tokens > _MIN_UNMATCHED_RATIO * length:
            for hit in hits[first:stop]:
                (fragments if is_excerpt_chunk(hit.info) else others).append(hit)
        else:
            others += hits[first:stop]
        first, previous_end = stop, last_hit.end
    return others, fragments


def _get_slots(hashes: Hashes) -> Indices:
    return (hashes >> (64 - _TABLE_BITS)).astype(np.intp)


def _count_unmatched_tail_tokens(hit: Hit) -> int:
    """How many tokens of the chunk follow those that `hit` covers; 0 for a full hit."""
    return len(hit.info) - hit.offset - len(hit)
