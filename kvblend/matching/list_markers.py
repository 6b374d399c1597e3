"""Detects texts that are lists with the same record format.

A *marker* is a token that recurs at nearly equal intervals through at least half of a text, such
as a delimiter that occurs once per record. Two texts are similar lists if they share two markers.
"""

from array import array
from collections import Counter
from collections.abc import Sequence
from itertools import chain, combinations

import numpy as np
from numpy.typing import NDArray

from kvblend.chunk import TokenIds
from kvblend.matching.feature_cache import FeatureCache
from kvblend.matching.windows import find_long_groups

_MIN_RECORDS = 4
_MAX_RECORD_TOKENS = 128
_MAX_INTERVAL_STD_RATIO = 0.25  # the intervals' standard deviation over their mean
_MAX_COMPARED_MARKERS = 8
MIN_LIST_TOKENS = 2 * _MIN_RECORDS  # a shorter text cannot have a pair of markers


def find_similar_lists(keys: Sequence[int], texts: Sequence[TokenIds]) -> list[int]:
    """The indices of the `texts` that share two markers with another one.

    `keys` are their results of `compute_cache_key`. No text may be empty.
    """
    pair_hashes = {
        index: memoryview(data).cast("q")
        for index, data in enumerate(_cache.get_features(keys, texts))
        if data
    }
    num_texts_by_pair = Counter(chain.from_iterable(pair_hashes.values()))
    return [
        index
        for index, hashes in pair_hashes.items()
        if any(num_texts_by_pair[pair] > 1 for pair in hashes)
    ]


def _hash_marker_pairs(texts: Sequence[TokenIds]) -> list[bytes]:
    """For each text, an int64 hash of each pair of its markers."""
    # Hash bytes, because Python hashes them under a random key and integers without one.
    pairs = (combinations(markers[:_MAX_COMPARED_MARKERS], 2) for markers in _find_markers(texts))
    return [array("q", [hash(b"%d %d" % pair) for pair in each]).tobytes() for each in pairs]


def _find_markers(texts: Sequence[TokenIds]) -> list[list[int]]:
    """The markers of each text, in ascending order. No text may be empty."""
    sizes = np.array([len(text) for text in texts])
    ends = sizes.cumsum()
    starts = ends - sizes
    # A sort key has the token id in its high bits and the offset in the text in its low bits.
    # 32-bit keys sort twice as fast, but the dtype must also hold the square of an offset.
    all_token_ids = np.concatenate(texts)
    offset_bits = int(sizes.max()).bit_length()
    token_bits = max(int(all_token_ids.max()), -int(all_token_ids.min())).bit_length()
    dtype: type[np.signedinteger] = (
        np.int32 if max(token_bits, offset_bits) + offset_bits < 32 else np.int64
    )
    keys: NDArray[np.signedinteger] = np.arange(len(all_token_ids), dtype=dtype)
    keys -= starts.astype(dtype).repeat(sizes)
    keys |= all_token_ids.astype(dtype, copy=False) << offset_bits
    for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
        keys[start:end].sort()
    # A group is the occurrences of one token in one text.
    token_ids = keys >> offset_bits
    continues_group = np.zeros(len(keys) + 1, bool)
    np.equal(token_ids[1:], token_ids[:-1], out=continues_group[1:-1])
    continues_group[starts] = False
    first, last = find_long_groups(continues_group, _MIN_RECORDS)
    text_indices, num_records = ends.searchsorted(first, side="right"), last - first + 1
    # Within a group, the difference of two keys is the interval between two occurrences.
    mean_interval = (keys[last] - keys[first]) / (num_records - 1)
    # The cumulative sum may wrap, which leaves its differences within a group exact.
    squared_intervals = np.zeros_like(keys)
    np.subtract(keys[1:], keys[:-1], out=squared_intervals[1:])
    squared_intervals *= squared_intervals
    squared_intervals.cumsum(dtype=dtype, out=squared_intervals)
    mean_square = (squared_intervals[last] - squared_intervals[first]) / (num_records - 1)
    variance = mean_square - mean_interval**2
    is_marker = (
        (mean_interval <= _MAX_RECORD_TOKENS)
        & (variance <= (_MAX_INTERVAL_STD_RATIO * mean_interval) ** 2)
        & (2 * num_records * mean_interval >= sizes[text_indices])
    )
    markers: list[list[int]] = [[] for _ in texts]
    for text_index, token_id in zip(
        text_indices[is_marker].tolist(), token_ids[first[is_marker]].tolist(), strict=True
    ):
        markers[text_index].append(token_id)
    return markers


_cache = FeatureCache(_hash_marker_pairs)
