"""Estimates each matched token's *staleness*: the error that its stored KV causes per attention.

The squared error of a token's values in the later layers, relative to their variance, is
predictable from the token ids:

- The first tokens of a chunk depend most on the text before it, and more so if that text is
  the preceding part of the same document.
- A token that continues a phrase from earlier in the prompt attends to that phrase, which it could
  not do when its chunk was encoded. Revisions, copies and templates consist of such tokens.

Staleness is the root of that error. It is larger in a hit that mixes repeated and new phrases, as
an instance of a template does: a model confuses such hits until most of each is recomputed.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvblend.chunk import TokenIds
from kvblend.matching.excerpts import is_excerpt_chunk
from kvblend.matching.index import Hit
from kvblend.matching.windows import compute_ngram_hashes, find_first_occurrences, sum_windows

# [num_tokens]; 0 for a token of a gap, and negated once a matched token has been recomputed
type Staleness = NDArray[np.float32]

# A computed token that follows stale ones is approximate too. This ranks it among them.
GAP_STALENESS = 0.25
_MIN_SQUARED_ERROR = 0.015
_HEAD_TOKENS = 2  # the offset in a chunk at which the squared error has halved
_CONTINUATION_FACTOR = 4  # on that squared error, if the chunk starts within its document
_NGRAM_SIZE = 4
# Repeated n-grams are counted in this window around each token.
_NUM_TOKENS_BEFORE, _WINDOW_SIZE = 11, 16
_SQUARED_ERROR_PER_REPEAT, _MAX_REPEAT_SQUARED_ERROR = 0.125, 0.6
# The factor on a hit's staleness, interpolated by the fraction of its n-grams that are repeats.
_REPEAT_RATIOS, _TEMPLATE_FACTORS = (0.2, 0.35, 0.7, 0.9), (1, 3.5, 3.5, 1)


def estimate_staleness(token_ids: TokenIds, hits: Sequence[Hit]) -> Staleness:
    """[len(token_ids)], positive within `hits`."""
    if not hits:
        return np.zeros(len(token_ids), np.float32)
    # Gaps and hits alternate. A gap may be empty, and has the factor 0.
    bounds = np.array([0, *(end for hit in hits for end in (hit.start, hit.end)), len(token_ids)])
    sizes = np.diff(bounds)
    chunk_starts = np.zeros(len(sizes), np.int32)
    chunk_starts[1::2] = [hit.start - hit.offset for hit in hits]
    chunk_starts = chunk_starts.repeat(sizes)
    is_repeat = _find_repeats(token_ids, chunk_starts)
    factors = np.zeros(len(sizes), np.float32)
    num_repeats = np.add.reduceat(is_repeat, bounds[1:-1:2], dtype=np.int32)
    factors[1::2] = np.interp(num_repeats / sizes[1::2], _REPEAT_RATIOS, _TEMPLATE_FACTORS)

    padded = np.zeros(len(token_ids) + _WINDOW_SIZE - 1, np.uint8)
    padded[_NUM_TOKENS_BEFORE:][: len(token_ids)] = is_repeat
    errors = sum_windows(padded, _WINDOW_SIZE) * np.float32(_SQUARED_ERROR_PER_REPEAT)
    np.minimum(errors, _MAX_REPEAT_SQUARED_ERROR, out=errors)
    offsets = (np.arange(len(token_ids), dtype=np.int32) - chunk_starts).astype(np.float32)
    head_errors = np.full(len(sizes), _HEAD_TOKENS, np.float32)
    previous_documents = [None, *(hit.info.document for hit in hits[:-1])]
    head_errors[1::2] *= [
        _CONTINUATION_FACTOR if hit.info.document == document or is_excerpt_chunk(hit.info) else 1
        for hit, document in zip(hits, previous_documents, strict=True)
    ]
    errors += _MIN_SQUARED_ERROR + head_errors.repeat(sizes) / (offsets + _HEAD_TOKENS)
    return np.sqrt(errors, out=errors) * factors.repeat(sizes)


def _find_repeats(token_ids: TokenIds, chunk_starts: NDArray[np.int32]) -> NDArray[np.bool_]:
    """All [num_tokens]. Whether the n-gram that ends at a position also ends before its chunk."""
    first_starts = find_first_occurrences(compute_ngram_hashes(token_ids, _NGRAM_SIZE))
    is_repeat = np.zeros(len(token_ids), np.bool_)
    is_repeat[_NGRAM_SIZE - 1 :] = first_starts + _NGRAM_SIZE <= chunk_starts[_NGRAM_SIZE - 1 :]
    return is_repeat
