"""Detects look-alike documents, whose stored KV must not be reused in the same prompt.

A model distinguishes the records of similar lists by their preceding context. Lists that were
encoded separately lack that context, and recomputing a part of them does not help: the recomputed
records then get most of the attention, whether or not they are relevant. Such documents are
therefore computed in full. There are two tests, on the prompt's *spans* (its hits and gaps):

- Similar lists: a span shares two list markers with another span. See `list_markers.py`.
- Templated text: at least 60% of a span's tokens are in 3-grams that occur in two other spans, not
  counting copies of 16 tokens or more. Below that share, as in tool definitions and numbered
  source lines, a larger budget restores the accuracy. See `planning/staleness.py`.

Enough prose contains most 3-grams of any passage, so the second test is limited to a *batch* of
spans. A short prompt is one batch. In a long one, sketches estimate how much each hit shares with
its nearest spans (see `sketches.py`). That decides most hits. The others are tested in batches
with their nearest spans.

Both tests use token ids alone, so they are the same for every model.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvblend.chunk import TokenIds
from kvblend.matching.feature_cache import compute_cache_key
from kvblend.matching.index import Hit
from kvblend.matching.list_markers import MIN_LIST_TOKENS, find_similar_lists
from kvblend.matching.sketches import (
    COPY_NGRAM_LENGTH,
    MIN_TEMPLATE_SPANS,
    TEMPLATE_NGRAM_LENGTH,
    find_neighbors,
)
from kvblend.matching.windows import (
    Indices,
    compute_ngram_hashes,
    concatenate_ranges,
    find_first_occurrences,
    sum_windows,
)

type _Mask = NDArray[np.bool_]

_MIN_TEMPLATE_RATIO = 0.6  # of a span's tokens
# The estimated fractions of shared 3-grams between which a hit is tested in a batch. Isolated
# 3-grams reach `_MIN_TEMPLATE_RATIO` at 0.2, and runs of 8 tokens at 0.45.
_MIN_UNCERTAIN_RATIO, _MAX_UNCERTAIN_RATIO = 0.15, 0.45
_BATCH_TOKENS = 8192  # a batch is complete when it reaches this size
_MAX_GAP_TOKENS = 2048  # a longer gap is split, so that a batch gets only the similar part of it


def find_same_template_hits(prompt_token_ids: TokenIds, hits: Sequence[Hit]) -> list[bool]:
    """For each hit, whether it has the list format or the template of other spans of the prompt."""
    if not hits:
        return []
    starts, ends = [hit.start for hit in hits], [hit.end for hit in hits]
    boundaries = np.array(sorted({0, len(prompt_token_ids), *starts, *ends}))
    spans = np.stack([boundaries[:-1], boundaries[1:]], axis=1)  # [num_spans, 2 (start, end)]
    sizes, hit_indices = np.diff(boundaries), boundaries.searchsorted(starts)
    long_indices = (sizes >= MIN_LIST_TOKENS).nonzero()[0]
    texts = _slice_spans(prompt_token_ids, spans[long_indices])
    keys = [compute_cache_key(hits[0].info.tenant, text) for text in texts]
    is_similar = np.zeros(len(spans), bool)
    is_similar[long_indices[find_similar_lists(keys, texts)]] = True
    if is_similar[hit_indices].all():
        return [True] * len(hits)
    if len(prompt_token_ids) <= _BATCH_TOKENS:
        is_similar |= _find_templated_spans(prompt_token_ids, sizes)
    elif len(sketched := hit_indices[sizes[hit_indices] >= COPY_NGRAM_LENGTH]):
        gaps = _split_gaps(np.delete(spans, hit_indices, axis=0))
        text_indices = long_indices.searchsorted(sketched).tolist()
        neighbors, ratios = find_neighbors(
            [keys[index] for index in text_indices],
            [texts[index] for index in text_indices],
            _slice_spans(prompt_token_ids, gaps),
        )
        is_similar[sketched] |= ratios >= _MAX_UNCERTAIN_RATIO
        is_uncertain = ~is_similar[sketched] & (ratios >= _MIN_UNCERTAIN_RATIO)
        is_similar[sketched] |= _find_templated_hits(
            prompt_token_ids, np.concatenate([spans[sketched], gaps]), neighbors, is_uncertain
        )
    return is_similar[hit_indices].tolist()


def _slice_spans(token_ids: TokenIds, spans: Indices) -> list[TokenIds]:
    """The tokens of each of `spans`: [num_spans, 2]."""
    return [token_ids[start:end] for start, end in zip(*spans.T.tolist(), strict=True)]


def _split_gaps(gaps: Indices) -> Indices:
    """[num_gaps, 2] -> [num_pieces, 2], without the pieces shorter than `COPY_NGRAM_LENGTH`."""
    pieces = [
        (start, min(start + _MAX_GAP_TOKENS, gap_end))
        for gap_start, gap_end in gaps[gaps[:, 1] - gaps[:, 0] >= COPY_NGRAM_LENGTH].tolist()
        for start in range(gap_start, gap_end - COPY_NGRAM_LENGTH + 1, _MAX_GAP_TOKENS)
    ]
    return np.array(pieces, np.intp).reshape(-1, 2)


def _find_templated_hits(
    token_ids: TokenIds, spans: Indices, neighbors: Indices, is_uncertain: _Mask
) -> _Mask:
    """[num_hits]: test the hits in `is_uncertain`, each in a batch that contains its `neighbors`.

    spans: [num_spans, 2], the hits first. neighbors: [num_hits, num_neighbors], indices of `spans`.
    """
    sizes = (spans[:, 1] - spans[:, 0]).tolist()
    is_templated = np.zeros(len(spans), bool)
    pending = is_uncertain.nonzero()[0].tolist()
    while pending:
        batch: set[int] = set()
        num_tokens = 0
        while pending and num_tokens < _BATCH_TOKENS:
            if not is_templated[index := pending.pop()]:
                added = {index, *neighbors[index].tolist()} - batch
                batch |= added
                num_tokens += sum(sizes[other] for other in added)
        if indices := sorted(batch):
            is_templated[indices] |= _find_templated_in_batch(token_ids, spans[indices])
    return is_templated[: len(neighbors)]


def _find_templated_in_batch(token_ids: TokenIds, spans: Indices) -> _Mask:
    """[num_spans, 2] -> [num_spans]: whether each is templated, among these spans alone."""
    # A margin on each side, which is a span of its own, keeps the 3-grams that cross the edges.
    margin, sizes = TEMPLATE_NGRAM_LENGTH - 1, spans[:, 1] - spans[:, 0]
    positions = concatenate_ranges(spans[:, 0] - margin, sizes + 2 * margin)
    padded_sizes = np.full(3 * len(spans), margin)
    padded_sizes[1::3] = sizes
    return _find_templated_spans(token_ids.take(positions, mode="clip"), padded_sizes)[1::3]


def _find_templated_spans(token_ids: TokenIds, sizes: Indices) -> _Mask:
    """[num_spans]: whether each is templated. `token_ids` are consecutive spans of `sizes`."""
    starts, span_indices = sizes.cumsum() - sizes, np.arange(len(sizes)).repeat(sizes)

    def has_template_ratio(mask: _Mask) -> _Mask:
        return np.add.reduceat(mask, starts, dtype=np.int32) >= _MIN_TEMPLATE_RATIO * sizes

    is_shared = _mark_shared_ngrams(
        token_ids, span_indices, TEMPLATE_NGRAM_LENGTH, MIN_TEMPLATE_SPANS
    )
    if not has_template_ratio(is_shared)[sizes > COPY_NGRAM_LENGTH].any():
        return np.zeros(len(sizes), bool)
    is_copied = _mark_shared_ngrams(token_ids, span_indices, COPY_NGRAM_LENGTH, 2)
    return has_template_ratio(is_shared & ~is_copied)


def _mark_shared_ngrams(
    token_ids: TokenIds, span_indices: Indices, length: int, min_spans: int
) -> _Mask:
    """[num_tokens]: whether each is in an n-gram of `length` that starts in `min_spans` spans.

    span_indices: [num_tokens], the span that each token is in.
    """
    ngram_ids = find_first_occurrences(compute_ngram_hashes(token_ids, length))
    remaining_ids, remaining_spans = ngram_ids, span_indices[: len(ngram_ids)]
    # Each pass removes the occurrences of every n-gram in one of its spans.
    removed_spans = np.empty_like(ngram_ids)
    for _ in range(min_spans - 1):
        removed_spans[remaining_ids] = remaining_spans
        kept = (removed_spans.take(remaining_ids) != remaining_spans).nonzero()[0]
        remaining_ids, remaining_spans = remaining_ids.take(kept), remaining_spans.take(kept)
    is_shared = np.zeros(len(ngram_ids), bool)
    is_shared[remaining_ids] = True
    # Extend the mark at the start of each shared n-gram over its `length` tokens.
    padded_mask = np.zeros(len(token_ids) + length - 1, bool)
    padded_mask[length - 1 :][: len(ngram_ids)] = is_shared.take(ngram_ids)
    return sum_windows(padded_mask, length)
