from itertools import pairwise

import pytest

from kvblend.chunk import MAX_CHUNK_TOKENS
from kvblend.matching.index import Hit
from kvblend.planning.segments import get_segment_bounds, list_covered_segments
from tests.utils.samples import make_chunk_info


@pytest.mark.parametrize(
    ("num_tokens", "expected"),
    [
        (0, ()),
        (48, ()),
        (49, (8, 48)),
        (256, (8, 240)),
        (272, (8, 256)),
        (273, (8, 144, 272)),
        (512, (8, 256, 496)),
        (1000, (8, 256, 496, 752, 992)),
    ],
)
def test_bounds_of_the_stored_format(num_tokens, expected):
    assert get_segment_bounds(num_tokens) == expected


def test_segments_are_aligned_few_and_even():
    for num_tokens in range(49, MAX_CHUNK_TOKENS + 1):
        bounds = get_segment_bounds(num_tokens)
        lengths = [end - start for start, end in pairwise(bounds)]
        assert bounds[0] == 8
        assert all(bound % 16 == 0 for bound in bounds[1:])
        assert 0 < num_tokens - bounds[-1] <= 16
        assert 32 <= min(lengths) <= max(lengths) <= min(256, min(lengths) + 16)
        assert bounds[-1] > 256 * (len(lengths) - 1)


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [
        (100, 612, [(0, 108, 356), (1, 356, 596)]),
        (108, 596, [(0, 108, 356), (1, 356, 596)]),
        (109, 612, [(1, 356, 596)]),
        (100, 595, [(0, 108, 356)]),
        (109, 595, []),
    ],
)
def test_a_hit_covers_only_whole_segments(start, end, expected):
    hit = Hit(make_chunk_info(0, 512), 100, 612).clip(start, end)
    assert list_covered_segments(hit) == expected
