"""Scores for the positions near quotes: n-grams of the question that occur in a hit."""

import numpy as np
from numpy.typing import NDArray

from kvblend.blend.engine import Float32Array
from kvblend.blend.state import BlendState
from kvblend.chunk import TokenIds
from kvblend.matching.windows import (
    Hashes,
    Indices,
    compute_ngram_hashes,
    find_possible_members,
    sum_windows,
)
from kvblend.planning.plan import MAX_QUESTION_TOKENS
from kvblend.utils import cdiv

_NGRAM_SIZES = (2, 3, 5)
# The window around a quote's start, which covers the record or sentence that contains it.
_NUM_TOKENS_BEFORE, _NUM_TOKENS_AFTER = 4, 24
_MIN_QUOTE_THRESHOLD = 2.0  # the score of two n-grams that each occur once in the hits
_OFFSETS = np.arange(max(_NGRAM_SIZES))[:, None]  # [max_ngram_size, 1]
_SIZES = np.array(_NGRAM_SIZES)[:, None]  # [num_sizes, 1]
# [num_sizes, max_ngram_size]. `compute_ngram_hashes` is linear, so one matrix product hashes the
# n-grams of all sizes.
_HASH_WEIGHTS = np.array(
    [compute_ngram_hashes(np.eye(len(_OFFSETS), dtype=np.int32), size)[0] for size in _NGRAM_SIZES]
)


def score_quotes(state: BlendState) -> Float32Array:
    """[plan.end]: the sum of 1 / num_occurrences**2 over the quotes near each position.

    In key-value text the question attends to the key. The value is attended to only during
    decoding, so its attention score is low.
    """
    plan = state.plan
    # The question may also precede the documents.
    prefix_token_ids = plan.token_ids[: state.stored_mask.argmax()][-MAX_QUESTION_TOKENS:]
    question_token_ids = np.concatenate([prefix_token_ids, plan.question_token_ids])
    # Every quote starts with a quote of `min_size`, so only that size needs a scan of the prompt.
    min_size = min(_NGRAM_SIZES)
    starts = find_possible_members(
        compute_ngram_hashes(plan.token_ids, min_size),
        compute_ngram_hashes(question_token_ids, min_size),
    )
    starts = starts[state.stored_mask[starts]]
    question_hashes, is_complete = _hash_ngrams_at(
        question_token_ids, np.arange(len(question_token_ids))
    )
    question_hashes = np.sort(question_hashes[is_complete])
    prompt_hashes, is_complete = _hash_ngrams_at(plan.token_ids, starts)
    hash_indices = question_hashes[:-1].searchsorted(prompt_hashes)
    is_quote = (question_hashes[hash_indices] == prompt_hashes) & is_complete
    num_occurrences = np.bincount(hash_indices[is_quote], minlength=len(question_hashes))
    start_scores = ((1 / np.maximum(num_occurrences, 1) ** 2)[hash_indices] * is_quote).sum(axis=0)
    window_size = _NUM_TOKENS_BEFORE + _NUM_TOKENS_AFTER
    padded_scores = np.zeros(plan.end + window_size - 1, np.float32)
    padded_scores[starts + _NUM_TOKENS_AFTER - 1] = start_scores
    return sum_windows(padded_scores, window_size)


def _hash_ngrams_at(token_ids: TokenIds, starts: Indices) -> tuple[Hashes, NDArray[np.bool_]]:
    """Both [num_sizes, num_starts]: each n-gram's hash, and whether it ends within `token_ids`."""
    hashes = _HASH_WEIGHTS @ token_ids.take(starts + _OFFSETS, mode="clip").astype(np.uint64)
    hashes += _SIZES.view(np.uint64)  # otherwise trailing tokens with id 0 would not change a hash
    return hashes, starts + _SIZES <= len(token_ids)


def add_quote_scores(
    state: BlendState,
    attention_scores: Float32Array,
    quote_scores: Float32Array,
    num_recompute_tokens: int,
) -> Float32Array:
    """Combine the two kinds of scores, each [plan.end], in a new array.

    A quote score of `quote_threshold` adds just enough to reach the top `num_recompute_tokens`.
    At most about half that many positions have such a score.
    """
    k, half_k = num_recompute_tokens, cdiv(num_recompute_tokens, 2)
    attention_threshold = np.partition(attention_scores[state.stored_mask], -k)[-k]
    high_scores = quote_scores[quote_scores > _MIN_QUOTE_THRESHOLD]
    quote_threshold = (
        np.partition(high_scores, -half_k)[-half_k]
        if len(high_scores) >= half_k
        else _MIN_QUOTE_THRESHOLD
    )
    return attention_scores + attention_threshold * np.minimum(quote_scores / quote_threshold, 1.5)
