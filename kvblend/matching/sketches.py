"""Estimates how many 3-grams each hit shares with its nearest spans, from cached sketches.

A *sketch* is a sample of the hashes of a text's 3-grams. The hash decides whether a 3-gram is
sampled, so similar texts sample the same ones. The probability is proportional to the 3-gram's
count, because a template may be a few 3-grams that recur. Each sample has two int64 values:

- An *entry*. From the high bits down: the 3-gram's hash, the index of its span, and its weight,
  which is the number of 3-grams that it represents.
- A *context*, which is a hash of the 16-grams that start with the 3-gram. Copies have equal ones.
"""

from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray

from kvblend.chunk import TokenIds
from kvblend.matching.feature_cache import FeatureCache
from kvblend.matching.windows import (
    Indices,
    compute_ngram_hashes,
    concatenate_ranges,
    find_possible_members,
    find_runs,
)

type _Int64s = NDArray[np.int64]

TEMPLATE_NGRAM_LENGTH = 3
COPY_NGRAM_LENGTH = 16  # a shared n-gram this long is a verbatim copy, which is harmless
MIN_TEMPLATE_SPANS = 3  # the spans in which a template's n-gram occurs

_MIN_SAMPLES = 32  # the expected size of a short text's sketch
_MAX_SAMPLING_INTERVAL = 8
_NUM_NEIGHBORS = 8
# A hit gets no more neighbors once their tokens reach the base plus a multiple of its own tokens.
_BASE_NEIGHBOR_TOKENS, _NEIGHBOR_TOKENS_PER_TOKEN = 4096, 4
_MIN_NEIGHBOR_RATIO = 0.05  # the fraction of a span's 3-grams that a neighbor shares

_SPAN_BITS, _WEIGHT_BITS = 22, 10
_SPAN_MASK, _WEIGHT_MASK = 2**_SPAN_BITS - 1, 2**_WEIGHT_BITS - 1
_HASH_SHIFT = _SPAN_BITS + _WEIGHT_BITS
_LOW_MASK = 2**_HASH_SHIFT - 1


def find_neighbors(
    keys: Sequence[int], hits: Sequence[TokenIds], gaps: Sequence[TokenIds]
) -> tuple[Indices, NDArray[np.float64]]:
    """For each hit, its nearest spans and an estimate of the fraction of its 3-grams in two.

    Returns [num_hits, _NUM_NEIGHBORS], which indexes `hits + gaps` and is padded with the hit's own
    index, and [num_hits], which does not count copies. `keys` are the cache keys of `hits`. Every
    text must have `COPY_NGRAM_LENGTH` tokens or more.
    """
    sizes = np.array([len(text) for text in chain(hits, gaps)])
    votes = _collect_votes(_gather_entries(keys, hits, gaps))
    votes = votes[: votes.searchsorted(len(hits) << _HASH_SHIFT)]
    starts, _ = find_runs(votes >> _WEIGHT_BITS)
    pairs = votes[starts]  # one vote for each hit and other span
    hit_indices = pairs >> _HASH_SHIFT
    ratios = np.add.reduceat(votes & _WEIGHT_MASK, starts) / sizes[hit_indices]
    # Rank the other spans of each hit by descending ratio.
    order = (ratios >= _MIN_NEIGHBOR_RATIO).nonzero()[0]
    order = order[np.lexsort((-ratios[order], hit_indices[order]))]
    hit_indices, ratios = hit_indices[order], ratios[order]
    other_indices = (pairs[order] >> _WEIGHT_BITS) & _SPAN_MASK
    first = np.repeat(*find_runs(hit_indices))
    ranks, offsets = np.arange(len(order)) - first, sizes[other_indices].cumsum()
    offsets -= sizes[other_indices]
    max_tokens = _BASE_NEIGHBOR_TOKENS + _NEIGHBOR_TOKENS_PER_TOKEN * sizes[hit_indices]
    is_kept = (ranks < _NUM_NEIGHBORS) & (offsets - offsets[first] < max_tokens)
    neighbors = np.arange(len(hits))[:, None].repeat(_NUM_NEIGHBORS, axis=1)
    neighbors[hit_indices[is_kept], ranks[is_kept]] = other_indices[is_kept]
    return neighbors, np.bincount(hit_indices, ratios * is_kept, len(hits)) / 2


def _gather_entries(
    keys: Sequence[int], hits: Sequence[TokenIds], gaps: Sequence[TokenIds]
) -> _Int64s:
    """[num_entries], sorted: the entries of `hits + gaps`. Those in a copy have a weight of 0."""
    sketches = _cache.get_features(keys, hits)
    samples = np.frombuffer(b"".join(sketches), np.int64).reshape(-1, 2)
    span_bits = np.arange(len(hits)) << _WEIGHT_BITS
    entries = samples[:, 0] | span_bits.repeat([len(sketch) // 16 for sketch in sketches])
    contexts = samples[:, 1]
    if gaps:
        # All 3-grams of a gap are compared, since the similar text may be a small part of it.
        samples, gap_indices = _sample_ngrams(gaps, members=entries)
        entries = np.append(entries, samples[:, 0] | (gap_indices + len(hits)) << _WEIGHT_BITS)
        contexts = np.append(contexts, samples[:, 1])
    contexts, order = _sort_hashes(contexts)
    repeats = (contexts[1:] == contexts[:-1]).nonzero()[0]
    entries[order[np.concatenate([repeats, repeats + 1])]] &= ~_WEIGHT_MASK
    entries.sort()
    return entries


def _collect_votes(entries: _Int64s) -> _Int64s:
    """[num_entries] -> [num_votes], both sorted. A vote is a span, another span and a weight.

    Each entry of a 3-gram in `MIN_TEMPLATE_SPANS` spans or more votes for the previous and the next
    of those spans, cyclically. Voting for all of them would take quadratic time.
    """
    _, counts = find_runs(entries >> _HASH_SHIFT)
    is_shared = counts >= MIN_TEMPLATE_SPANS
    entries, counts = entries.compress(is_shared.repeat(counts)), counts.compress(is_shared)
    span_bits = entries & (_SPAN_MASK << _WEIGHT_BITS)
    last = counts.cumsum() - 1
    first = last - counts + 1
    votes = np.empty((2, len(entries)), np.int64)
    votes[0, 1:], votes[1, :-1] = span_bits[:-1], span_bits[1:]
    votes[0, first], votes[1, last] = span_bits[last], span_bits[first]
    votes |= span_bits << _SPAN_BITS | entries & _WEIGHT_MASK
    return np.sort(votes, axis=None)


def _compute_sketches(texts: Sequence[TokenIds]) -> list[bytes]:
    """The samples of each text, as the bytes of [num_samples, 2 (entry, context)]."""
    samples, text_indices = _sample_ngrams(texts)
    text_indices, order = _sort_hashes(text_indices << _HASH_SHIFT)
    samples = samples.take(order, axis=0)
    offsets = text_indices.searchsorted(np.arange(len(texts) + 1)).tolist()
    return [samples[start:end].tobytes() for start, end in pairwise(offsets)]


def _sample_ngrams(
    texts: Sequence[TokenIds], members: _Int64s | None = None
) -> tuple[_Int64s, Indices]:
    """[num_samples, 2], with a span index of 0, and [num_samples], the text that each is from.

    If `members` ([num_entries]) is given, the sample is every 3-gram that may be one of them.
    """
    token_ids, sizes = np.concatenate(texts), np.array([len(text) for text in texts])
    ends = sizes.cumsum()
    all_hashes = compute_ngram_hashes(token_ids, TEMPLATE_NGRAM_LENGTH)
    if members is None:
        max_interval = _MAX_SAMPLING_INTERVAL
        hashes, positions = _sort_hashes(all_hashes.view(np.int64))
    else:
        max_interval, positions = 1, find_possible_members(all_hashes, members.view(np.uint64))
        hashes, order = _sort_hashes(all_hashes[positions].view(np.int64))
        positions = positions[order]
    text_indices = np.arange(len(texts)).repeat(sizes).take(positions)
    # An n-gram must not cross the end of its text, or a sketch would depend on the other `texts`.
    is_inside = positions <= (ends - TEMPLATE_NGRAM_LENGTH).take(text_indices)
    hashes, positions = hashes[is_inside], positions[is_inside]
    text_indices = text_indices[is_inside]
    # A run is the occurrences of one 3-gram in one text.
    starts, counts = find_runs(hashes << _HASH_SHIFT | text_indices)
    intervals = (sizes // _MIN_SAMPLES).clip(1, max_interval).take(text_indices.take(starts))
    # The low byte of the hash is the uniform variate.
    sampled = ((hashes.take(starts) & 255) * intervals < 256 * counts).nonzero()[0]
    starts, counts, intervals = starts[sampled], counts[sampled], intervals[sampled]
    hashes, text_indices = hashes[starts], text_indices[starts]
    entries = hashes << _HASH_SHIFT | np.maximum(counts, intervals).clip(max=_WEIGHT_MASK)
    positions = positions[concatenate_ranges(starts, counts)]
    # Near the end of a text, the context is its last 16-gram.
    positions = positions.clip(max=(ends[text_indices] - COPY_NGRAM_LENGTH).repeat(counts))
    long_hashes = compute_ngram_hashes(token_ids, COPY_NGRAM_LENGTH).view(np.int64)[positions]
    contexts = np.add.reduceat(long_hashes, counts.cumsum() - counts) + (hashes << _HASH_SHIFT)
    return np.stack([entries, contexts], axis=1), text_indices


def _sort_hashes(hashes: _Int64s) -> tuple[_Int64s, Indices]:
    """[n] -> [n], [n]: the high halves of `hashes`, sorted stably, and their original indices."""
    # The index replaces the low half, as a sort is much faster than an argsort.
    keys = hashes & ~_LOW_MASK
    keys |= np.arange(len(keys))
    keys.sort()
    return keys >> _HASH_SHIFT, keys & _LOW_MASK


_cache = FeatureCache(_compute_sketches)
