"""The segments of a chunk: the token ranges for which recurrent layers store a state transition.

The bounds are part of the stored format. A chunk's tensors do not record them.
"""

from itertools import pairwise

from kvblend.matching.index import Hit
from kvblend.utils import cdiv

_FIRST_BOUND = 8  # the tokens before it depend most on the preceding text, and are recomputed
_ALIGNMENT_TOKENS = 16  # a hit on a chunk's prefix has a multiple of this many tokens
_MIN_SEGMENT_TOKENS = 32
_MAX_SEGMENT_TOKENS = 256


def get_segment_bounds(num_tokens: int) -> tuple[int, ...]:
    """The ascending offsets between which a chunk's segments lie. Empty if it has no segment."""
    num_units = (num_tokens - 1) // _ALIGNMENT_TOKENS
    end = num_units * _ALIGNMENT_TOKENS
    if end - _FIRST_BOUND < _MIN_SEGMENT_TOKENS:
        return ()
    num_segments = cdiv(end, _MAX_SEGMENT_TOKENS)
    # Rounding up gives a spare unit to the first segment, which `_FIRST_BOUND` shortens.
    ends = (cdiv(count * num_units, num_segments) for count in range(1, num_segments + 1))
    return _FIRST_BOUND, *(units * _ALIGNMENT_TOKENS for units in ends)


def list_covered_segments(hit: Hit) -> list[tuple[int, int, int]]:
    """(segment index, prompt start, prompt end) of each segment that is wholly inside `hit`."""
    bounds = (hit.start - hit.offset + bound for bound in get_segment_bounds(len(hit.info)))
    return [
        (index, start, end)
        for index, (start, end) in enumerate(pairwise(bounds))
        if hit.start <= start and end <= hit.end
    ]


def clip_to_segments(hit: Hit) -> Hit:
    """The part of `hit` that whole segments cover, which may be empty."""
    segments = list_covered_segments(hit)
    return hit.clip(segments[0][1], segments[-1][2]) if segments else hit.clip(hit.end, hit.end)
