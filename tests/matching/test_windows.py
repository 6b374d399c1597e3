import numpy as np
import pytest

from kvblend.chunk import as_token_ids
from kvblend.matching.windows import (
    compute_ngram_hashes,
    concatenate_ranges,
    find_first_occurrences,
    find_long_groups,
    find_possible_members,
    find_runs,
    sum_windows,
)


@pytest.mark.parametrize("length", [1, 2, 3, 5, 16, 28])
@pytest.mark.parametrize("size", [0, 1, 4, 27, 28, 100])
def test_window_sums_and_hashes_equal_the_reference(size, length):
    values = np.random.default_rng(size).integers(9, size=size, dtype=np.int32)
    windows = [values[start : start + length].tolist() for start in range(size - length + 1)]
    assert sum_windows(values, length).tolist() == [sum(window) for window in windows]
    assert sum_windows(values == 0, length).tolist() == [0 in window for window in windows]
    assert compute_ngram_hashes(values, length).tolist() == [
        sum(token * 0x9E3779B97F4A7C15**power for power, token in enumerate(window, 1)) % 2**64
        for window in windows
    ]


@pytest.mark.parametrize("num_members", [0, 1, 100, 5000])
def test_possible_members_include_all_members_and_few_others(num_members):
    hashes = compute_ngram_hashes(as_token_ids(range(10_000)), 2)
    indices = find_possible_members(hashes, hashes[:num_members]).tolist()
    assert indices[:num_members] == list(range(num_members))
    assert len(indices) < num_members + 300


@pytest.mark.parametrize("min_size", [2, 3, 4])
@pytest.mark.parametrize("num_groups", [0, 1, 2, 50])
def test_long_groups_equal_the_reference(num_groups, min_size):
    sizes = np.random.default_rng(num_groups).integers(1, 7, size=num_groups).tolist()
    continues_group, expected = [], []
    for size in sizes:
        if size >= min_size:
            expected.append((len(continues_group), len(continues_group) + size - 1))
        continues_group += [False] + [True] * (size - 1)
    first, last = find_long_groups(np.array([*continues_group, False]), min_size)
    assert list(zip(first, last, strict=True)) == expected


@pytest.mark.parametrize("size", [0, 1, 5000])
@pytest.mark.parametrize("num_bits", [8, 64])  # with 8 bits, all hashes have the same slot
def test_each_hash_gets_the_index_of_its_first_occurrence(size, num_bits):
    rng = np.random.default_rng(size)
    hashes = rng.choice(rng.integers(2**num_bits, size=2000, dtype=np.uint64), size)
    values = hashes.tolist()
    assert find_first_occurrences(hashes).tolist() == list(map(values.index, values))


@pytest.mark.parametrize("sizes", [[], [1], [3, 1, 2]])
def test_runs_and_ranges_cover_every_element(sizes):
    starts, counts = find_runs(np.arange(len(sizes)).repeat(sizes))
    assert counts.tolist() == sizes
    assert concatenate_ranges(starts, counts).tolist() == list(range(sum(sizes)))
