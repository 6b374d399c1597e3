"""The runs that a prompt shares with earlier prompts, and the spans between their boundaries.

Items of a list, such as tool definitions, share boilerplate. That at an item's edges makes the
runs of adjacent items overlap, and that inside an item interrupts its run.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from kvblend.chunk import TokenIds
from kvblend.matching.index import WINDOW_SIZE
from kvblend.matching.windows import Hashes, Indices, concatenate_ranges, find_first_occurrences

START, END = 1, 2  # the flags of a boundary: a run started or ended there
MIN_RUN_WINDOWS = WINDOW_SIZE
# Privacy: a wrong guess after this many known tokens forms no run and records no boundary. A span
# that crosses a boundary this near to its edge thus lets a client test no additional guess.
_MAX_CROSSED_TOKENS = MIN_RUN_WINDOWS + WINDOW_SIZE - 2
_SEPARATOR_SEARCH_RADIUS = 2048  # in tokens, around a span's start
_MAX_BOILERPLATE_GAP_TOKENS = 4 * WINDOW_SIZE

type _Boundaries = NDArray[np.uint8]


def mark_runs(
    indices: Indices,
    distances: NDArray[np.uint32],
    positions: Indices,
    hashes: Hashes,
    boundaries: _Boundaries,
) -> NDArray[np.bool_]:
    """Find the runs among the windows at `indices`, and set their flags in `boundaries`.

    indices, distances: [n], ascending windows and the distances from their previous occurrences.
    positions, hashes, boundaries: [num_windows]. Returns whether each window is in a run.
    """
    is_recurring = np.zeros(len(positions), np.bool_)
    if len(indices) < MIN_RUN_WINDOWS:
        return is_recurring
    order = np.argsort(distances, kind="stable")
    indices, distances = indices[order], distances[order]
    # Two windows at most `WINDOW_SIZE` apart cover every token between them, so a run continues
    # across a window whose entry was overwritten.
    is_run_end = (np.diff(distances) != 0) | (np.diff(positions[indices]) > WINDOW_SIZE)
    run_starts = np.concatenate([[0], np.flatnonzero(is_run_end) + 1])
    run_sizes = np.diff(run_starts, append=len(indices))
    is_long = run_sizes >= MIN_RUN_WINDOWS
    is_recurring[indices[np.repeat(is_long, run_sizes)]] = True
    run_starts, run_sizes = run_starts[is_long], run_sizes[is_long]
    firsts, lasts = indices[run_starts], indices[run_starts + run_sizes - 1]

    is_joined = _find_joined_runs(firsts, lasts, distances[run_starts], positions, hashes)
    if is_joined.any():
        gap_starts = lasts[:-1][is_joined] + 1
        is_gap = np.zeros_like(is_recurring)
        is_gap[concatenate_ranges(gap_starts, firsts[1:][is_joined] - gap_starts)] = True
        is_recurring |= is_gap
        firsts, lasts = firsts[np.append(True, ~is_joined)], lasts[np.append(~is_joined, True)]
        # The last copy of the boilerplate forms a run of its own, inside such a gap.
        is_outer = ~(is_gap[firsts] & is_gap[lasts])
        firsts, lasts = firsts[is_outer], lasts[is_outer]
    boundaries[firsts] |= START
    boundaries[lasts] |= END
    return is_recurring


def list_spans(boundaries: _Boundaries) -> Iterator[tuple[int, int]]:
    """The (start, end) of the text between each two consecutive boundaries. [num_tokens + 1].

    Where runs overlap, that text starts at the end of the previous run, or ends at the start of
    the next. It is then extended to the nearest boundary of its own run, so spans can overlap.
    """
    marked = boundaries.nonzero()[0]
    positions, flags = marked.tolist(), boundaries[marked].tolist()

    def find_edge(index: int, step: int, flag: int) -> int:
        for other in range(index, len(positions) if step > 0 else -1, step):
            if abs(positions[other] - positions[index]) > _MAX_CROSSED_TOKENS:
                break
            if flags[other] & flag:
                return positions[other]
        return positions[index]

    for index in range(len(positions) - 1):
        yield find_edge(index, -1, START), find_edge(index + 1, 1, END)


def trim_spans(token_ids: TokenIds, spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Move the edges of ascending `spans` to where they are likely to match in other prompts.

    The text that two adjacent spans have in common is divided between them. Its edges are shared
    by chance, and its middle is the separator of the list.
    """
    trimmed: list[tuple[int, int]] = []
    for start, end in spans:
        previous_start, previous_end = trimmed[-1] if trimmed else (0, None)
        if previous_end is not None and start < previous_end:
            start = (max(start, previous_start) + previous_end + 1) // 2
        elif previous_end is not None and _is_boilerplate(token_ids, previous_end, start):
            start += WINDOW_SIZE // 2
        else:
            trimmed.append((_skip_separator(token_ids, start), end))
            continue
        trimmed[-1:] = (previous_start, start), (start, end)
    return trimmed


def _get_nearby_bytes(token_ids: TokenIds, position: int) -> bytes:
    start = max(0, position - _SEPARATOR_SEARCH_RADIUS)
    return token_ids[start : position + _SEPARATOR_SEARCH_RADIUS].tobytes()


def _is_boilerplate(token_ids: TokenIds, start: int, end: int) -> bool:
    """Whether the windows that cover a short range all occur a second time nearby."""
    if end - start > _MAX_BOILERPLATE_GAP_TOKENS:
        return False
    nearby_bytes, half = _get_nearby_bytes(token_ids, start), WINDOW_SIZE // 2
    return all(
        nearby_bytes.count(token_ids[position - half : position + half].tobytes()) > 1
        for position in (*range(start, end, WINDOW_SIZE), end)
    )


def _skip_separator(token_ids: TokenIds, start: int) -> int:
    """Advance `start` past the leading tokens of a span that occur at least twice more nearby.

    Two prompts often share the full stop and the blank line before a passage. A chunk that began
    with them would not match at all after a passage with a different ending.
    """
    nearby_bytes = _get_nearby_bytes(token_ids, start)
    end = start + 1
    while end < start + WINDOW_SIZE and nearby_bytes.count(token_ids[start:end].tobytes()) > 2:
        end += 1
    return end - 1


def _find_joined_runs(
    firsts: Indices,
    lasts: Indices,
    distances: NDArray[np.uint32],
    positions: Indices,
    hashes: Hashes,
) -> NDArray[np.bool_]:
    """[num_runs - 1]: whether each run continues in the next, across boilerplate.

    Boilerplate is windows that the prompt has more than once. Privacy: that must not depend on the
    table, or a client could test single windows without recording a boundary.
    """
    num_steps = firsts[1:] - lasts[:-1]
    is_joined = (np.diff(distances) == 0) & (
        positions[firsts[1:]] - positions[lasts[:-1]] == num_steps
    )
    if not is_joined.any():
        return is_joined
    representatives = find_first_occurrences(hashes)
    num_unique = (np.bincount(representatives)[representatives] == 1).cumsum()
    return is_joined & (num_unique[firsts[1:] - 1] == num_unique[lasts[:-1]])
