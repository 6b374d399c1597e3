"""Splits a document's tokens into the chunks that are stored.

A chunk matches by exact token ids, but the tokens at a document's edges can merge with adjacent
text in a prompt. Those tokens are trimmed. The constants here decide chunk boundaries, so changing
their values changes the keys of stored documents.
"""

from collections.abc import Sequence
from functools import cache
from itertools import dropwhile

import numpy as np

from kvblend.chunk import MIN_CHUNK_TOKENS, ChunkInfo, TokenIds, as_token_ids, get_document_id
from kvblend.matching.namespace import Namespace, Tokenizer
from kvblend.store.documents.overlap import get_learned_id
from kvblend.utils import cdiv

TOO_SHORT_MESSAGE = (
    f"the document is too short: it needs {MIN_CHUNK_TOKENS} tokens besides its first and last word"
)

# Text that often precedes or follows a document, and can merge with its first or last word.
_PREFIXES = ("", " ", "\n", "\n\n", "a", ": ", '"', ">", "] ", "- ", "(", "1")
_SUFFIXES = ("", " a", "\n", "\n\n", "\n\nA", "a", '"', '",', "</", ".", " \n", ").", "0", "7")
_BLANK_LENGTHS = (1, 2, 3)  # a wide space or a byte-order mark can be one token per byte
_NUM_EDGE_TOKENS = 24  # the tokens at each edge that are tested for merges
_NUM_FALLBACK_TRIM_TOKENS = 4  # trimmed from an edge if the test finds no stable tokens


def chunk_document(
    token_ids: Sequence[int], tokenizer: Tokenizer, namespace: Namespace, tenant: str
) -> list[ChunkInfo]:
    chunks = split_document(token_ids, tokenizer, namespace.max_chunk_tokens)
    return make_chunk_infos(chunks, namespace, tenant)


def make_chunk_infos(chunks: list[TokenIds], namespace: Namespace, tenant: str) -> list[ChunkInfo]:
    """The `ChunkInfo` of each of a document's `chunks`. The document id hashes all their tokens."""
    chunk_bytes = [chunk.tobytes() for chunk in chunks]
    document_id = get_document_id(tenant, b"".join(chunk_bytes))
    return [
        ChunkInfo(namespace.model_id, tenant, document_id, token_bytes)
        for token_bytes in chunk_bytes
    ]


def make_learned_info(span: TokenIds, namespace: Namespace, tenant: str) -> ChunkInfo:
    """Its label lets a deletion distinguish it from a document of one chunk."""
    token_bytes = span.tobytes()
    return ChunkInfo(namespace.model_id, tenant, get_learned_id(tenant, token_bytes), token_bytes)


def split_document(
    token_ids: Sequence[int], tokenizer: Tokenizer, max_chunk_tokens: int
) -> list[TokenIds]:
    """The chunks of a document, without the edge tokens that depend on adjacent text.

    Empty if fewer than `MIN_CHUNK_TOKENS` tokens remain.
    """
    special_ids = set(tokenizer.all_special_ids)
    body = list(dropwhile(special_ids.__contains__, token_ids))
    while body and body[-1] in special_ids:
        body.pop()
    body = _strip_blank_tokens(body, tokenizer)
    if len(body) < MIN_CHUNK_TOKENS:
        return []
    num_head_tokens = _count_unstable_head_tokens(body[:_NUM_EDGE_TOKENS], tokenizer)
    num_tail_tokens = _count_unstable_tail_tokens(body[-_NUM_EDGE_TOKENS:], tokenizer)
    return split_evenly(
        as_token_ids(body[num_head_tokens : len(body) - num_tail_tokens]), max_chunk_tokens
    )


def split_evenly(token_ids: TokenIds, max_chunk_tokens: int) -> list[TokenIds]:
    """Chunks of at most `max_chunk_tokens`, of equal length so that no short remainder is left."""
    num_chunks = max(1, cdiv(len(token_ids), max_chunk_tokens))
    return [
        chunk for chunk in np.array_split(token_ids, num_chunks) if len(chunk) >= MIN_CHUNK_TOKENS
    ]


def _strip_blank_tokens(token_ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """Strip whitespace and byte-order marks from both ends, because a prompt may omit them."""

    @cache
    def is_blank(*group: int) -> bool:
        return not tokenizer.decode(list(group)).replace("\ufeff", "").strip()

    start, end = 0, len(token_ids)
    while size := next((n for n in _BLANK_LENGTHS if is_blank(*token_ids[start : start + n])), 0):
        if (start := start + size) >= end:
            return []
    while size := next(
        (n for n in _BLANK_LENGTHS if is_blank(*token_ids[max(0, end - n) : end])), 0
    ):
        if (end := end - size) <= start:
            return []
    return token_ids[start:end]


def _count_unstable_head_tokens(head: list[int], tokenizer: Tokenizer) -> int:
    """How many leading tokens some preceding text would change."""
    text = tokenizer.decode(head)
    tokenizations = [
        tokenizer.encode(prefix + variant, add_special_tokens=False)[::-1]
        for prefix in _PREFIXES
        for variant in {text, text.lstrip("\ufeff").lstrip()}
    ]
    return _count_unstable_tokens(head[::-1], tokenizations)


def _count_unstable_tail_tokens(tail: list[int], tokenizer: Tokenizer) -> int:
    """How many trailing tokens some following text would change."""
    text = tokenizer.decode(tail).rstrip()
    tokenizations = [
        tokenizer.encode(text + suffix, add_special_tokens=False) for suffix in _SUFFIXES
    ]
    return _count_unstable_tokens(tail, tokenizations)


def _count_unstable_tokens(edge: list[int], tokenizations: list[list[int]]) -> int:
    """How many trailing tokens to trim from `edge` so that all `tokenizations` contain the rest."""
    # The start of `edge` can split a word or a character, so its first third is not compared.
    compared = edge[len(edge) // 3 :]
    tokenization_bytes = [as_token_ids(token_ids).tobytes() for token_ids in tokenizations]
    for num_trimmed in range(len(compared) - 3):
        kept_bytes = as_token_ids(compared[: len(compared) - num_trimmed]).tobytes()
        if all(kept_bytes in token_bytes for token_bytes in tokenization_bytes):
            return num_trimmed
    return _NUM_FALLBACK_TRIM_TOKENS
