"""Hashes of token windows, which identify copies of a document's text without containing it."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from kvblend.chunk import MIN_CHUNK_TOKENS, TokenIds, compute_digest

type Hashes = NDArray[np.uint64]

# The hashes are stored, so these three are part of the stored format.
HASH_DTYPE = np.dtype("<u8")
_WINDOW_SIZE = MIN_CHUNK_TOKENS
# With a stride of 1, the hashes would reveal the text one guessed token at a time.
_STRIDE = 8
MIN_SAMPLED_TOKENS = _WINDOW_SIZE + _STRIDE - 1  # any span this long has a sampled window


def hash_windows(tenant: str, token_ids: TokenIds) -> Hashes:
    """The hash of the window at each position. Each tenant has its own hash function."""
    if len(token_ids) < _WINDOW_SIZE:
        return np.empty(0, HASH_DTYPE)
    return np.correlate(token_ids.astype(np.uint64) + np.uint64(1), _get_weights(tenant))


@lru_cache(maxsize=1024)
def _get_weights(tenant: str) -> Hashes:
    seed = blake3(tenant.encode()).digest(_WINDOW_SIZE * HASH_DTYPE.itemsize)
    return np.frombuffer(seed, HASH_DTYPE) | np.uint64(1)


def is_mostly_covered(is_match: NDArray[np.bool_]) -> bool:
    """Whether the matching windows of a chunk, by position, contain over half of its tokens."""
    counts = np.convolve(is_match, np.ones(_WINDOW_SIZE, int))
    return 2 * int(np.count_nonzero(counts)) > len(counts)


def get_learned_id(tenant: str, token_bytes: bytes) -> str:
    """The `document` label of a learned chunk. Version 0.1.0 used `get_document_id` instead."""
    return compute_digest("learned", tenant, token_bytes)


def sample_windows(tenant: str, chunk_token_ids: Iterable[TokenIds]) -> bytes:
    """Sorted hashes that include a window of any 23 consecutive tokens of a chunk."""
    samples = [np.empty(0, HASH_DTYPE)]
    for token_ids in chunk_token_ids:
        hashes = hash_windows(tenant, token_ids)
        samples += [hashes[::_STRIDE], hashes[-1:]]
    return np.unique(np.concatenate(samples)).astype(HASH_DTYPE).tobytes()


def get_max_sample_bytes(chunk_token_ids: Iterable[TokenIds]) -> int:
    """An upper bound of the length of `sample_windows`."""
    return sum(len(token_ids) // _STRIDE for token_ids in chunk_token_ids) * HASH_DTYPE.itemsize


def subtract_windows(windows: bytes, tenant: str, token_ids: TokenIds) -> bytes:
    """Those of `windows` that do not occur in `token_ids`."""
    hashes = decode_windows(windows)
    return hashes[~np.isin(hashes, hash_windows(tenant, token_ids))].tobytes()


def decode_windows(windows: bytes) -> Hashes:
    return np.frombuffer(windows, HASH_DTYPE, len(windows) // HASH_DTYPE.itemsize)
