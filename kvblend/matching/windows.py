"""Vectorised operations on every window of consecutive elements of an array."""

import numpy as np
from numpy.typing import NDArray

from kvblend.chunk import TokenIds

type Hashes = NDArray[np.uint64]
type Indices = NDArray[np.intp]

_FILTER_EXTRA_BITS = 6  # about 1 non-member in 64 passes the filter, at most
_MAX_FILTER_BITS = 20
_TABLE_EXTRA_BITS = 3  # the load factor is under 1/8
_HASH_BASE = 0x9E3779B97F4A7C15


def sum_windows[Value: np.generic](
    values: NDArray[Value], length: int, base: int = 1
) -> NDArray[Value]:
    """[n, ...] -> [n - length + 1, ...]: the sum of `values[i + j] * base**j` for j < `length`.

    Takes O(log(length)) passes. Booleans are ORed. A `base` other than 1 requires uint64.
    With `length` 1 the result is `values` itself.
    """
    if length == 1:
        return values
    if length % 2:
        left, right = sum_windows(values, length - 1, base), values[length - 1 :]
        weight = base ** (length - 1)
    else:
        left = sum_windows(values, length // 2, base)
        right, weight = left[length // 2 :], base ** (length // 2)
    if base == 1:
        return np.add(left[: len(right)], right)
    sums = np.multiply(right, weight % 2**64)
    sums += left[: len(right)]
    return sums


def compute_ngram_hashes(token_ids: TokenIds, length: int) -> Hashes:
    """[n, ...] -> [n - length + 1, ...]: a hash of the `length` tokens from each position on.

    The high bits are the well-mixed ones.
    """
    terms = token_ids.astype(np.uint64)
    terms *= np.uint64(_HASH_BASE)
    return sum_windows(terms, length, _HASH_BASE)


def find_possible_members(hashes: Hashes, members: Hashes) -> Indices:
    """The ascending indices of all `hashes` that are in `members`, and a few false positives."""
    num_bits = min(len(members).bit_length() + _FILTER_EXTRA_BITS, _MAX_FILTER_BITS)
    shift = np.uint64(64 - num_bits)
    bitmap = np.zeros(2**num_bits, np.bool_)
    bitmap[(members >> shift).view(np.int64)] = True
    return bitmap.take((hashes >> shift).view(np.int64)).nonzero()[0]


def find_first_occurrences(hashes: Hashes) -> Indices:
    """[n] -> [n]: for each hash, the first index at which it occurs."""
    num_bits = len(hashes).bit_length() + _TABLE_EXTRA_BITS
    slots = (hashes >> np.uint64(64 - num_bits)).view(np.int64)
    table = np.empty(2**num_bits, np.int32)
    table[slots] = len(hashes)
    np.minimum.at(table, slots, np.arange(len(hashes), dtype=np.int32))
    indices = table.take(slots).astype(np.intp)
    # Sort only the hashes whose slot was taken by a different one.
    collided = (hashes.take(indices) != hashes).nonzero()[0]
    collided = collided[hashes[collided].argsort(kind="stable")]
    indices[collided] = collided[hashes[collided].searchsorted(hashes[collided])]
    return indices


def concatenate_ranges(starts: Indices, sizes: Indices) -> Indices:
    """[n], [n] -> [sum(sizes)]: `sizes[i]` consecutive integers from each `starts[i]`."""
    return np.arange(sizes.sum()) + (starts + sizes - sizes.cumsum()).repeat(sizes)


def find_runs(values: NDArray[np.integer]) -> tuple[Indices, Indices]:
    """[n] -> [num_runs], [num_runs]: the start and the length of each run of equal values."""
    is_boundary = np.ones(len(values) + 1, bool)
    np.not_equal(values[1:], values[:-1], out=is_boundary[1:-1])
    boundaries = is_boundary.nonzero()[0]
    return boundaries[:-1], boundaries[1:] - boundaries[:-1]


def find_long_groups(continues_group: NDArray[np.bool_], min_size: int) -> tuple[Indices, Indices]:
    """The first and last index of each group that has `min_size` elements or more.

    continues_group: [num_elements + 1], whether each element is in the same group as the previous
    one. It is false at both ends.
    """
    starts_group = ~continues_group
    # Whether the group at each index ends before it reaches `min_size` elements from there.
    is_short = sum_windows(starts_group[1:], min_size - 1)
    first = (starts_group[: len(is_short)] & ~is_short).nonzero()[0]
    last = (starts_group[min_size:] & ~is_short[:-1]).nonzero()[0] + (min_size - 1)
    return first, last
