"""Finds the excerpt chunks of a document: overlapping slices of each of its whole chunks.

A hit starts at a chunk's first token, so an excerpt of a document, or the text after an edit, needs
a chunk that starts nearby. Excerpt chunks start just after paragraphs do, where text splitters cut.
A chunk's first tokens lack their context, so the previous chunk extends over them. A prompt that
contains both chunks then uses those tokens only from the earlier one. A paragraph's first chunk
extends over the paragraph, whose later sentences depend on its first ones.

Privacy: every boundary is a multiple of `WINDOW_SIZE` from the start of the whole chunk, and at
least `WINDOW_SIZE` before its end. A hit on an excerpt chunk therefore ends only where a hit on the
whole chunk can, and a client cannot combine them to confirm fewer tokens at a time.

Changing a constant here changes which chunks new documents get. Stored chunks still match.
"""

from collections.abc import Sequence
from itertools import batched, pairwise
from typing import NamedTuple

import numpy as np

from kvblend.chunk import ChunkInfo, TokenIds, get_document_id
from kvblend.matching.index import WINDOW_SIZE
from kvblend.matching.namespace import Tokenizer
from kvblend.store.documents.overlap import MIN_SAMPLED_TOKENS
from kvblend.store.documents.tombstones import is_learned
from kvblend.store.documents.types import get_max_excerpt_chunks
from kvblend.utils import cdiv

MAX_PASSAGE_TOKENS = 768  # a longer document is presumably split before it is sent

# Longer chunks keep more context, but a cut inside one loses more of its tokens.
_MAX_STRIDE_TOKENS = 5 * WINDOW_SIZE  # between two starts; a longer paragraph is divided evenly
_NUM_OVERLAP_TOKENS = 2 * WINDOW_SIZE
_MAX_PARAGRAPH_STRIDES = 4  # that a paragraph's first chunk extends over
_MAX_EXCERPT_TOKENS = (
    _MAX_PARAGRAPH_STRIDES * _MAX_STRIDE_TOKENS + _NUM_OVERLAP_TOKENS + WINDOW_SIZE - 1
)
_MIN_EXCERPT_TOKENS = MIN_SAMPLED_TOKENS  # so that a deletion's windows identify each chunk
_MAX_LINE_TOKENS = 68  # a longer line counts as a paragraph
_MAX_WORD_TOKENS = 4  # in text without spaces, such as Chinese or a URL


class _TokenFeatures(NamedTuple):
    num_newlines: int
    is_blank: bool
    has_leading_space: bool


def is_excerpt_chunk(info: ChunkInfo) -> bool:
    """Whether the chunk is short, and only a part of its document. False for joined excerpts."""
    return (
        len(info) <= _MAX_EXCERPT_TOKENS
        and info.document != get_document_id(info.tenant, info.token_bytes)
        and not is_learned(info)
    )


class ExcerptSplitter:
    """Decodes each distinct token id once, and never encodes a document's text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._features_by_token_id: dict[int, _TokenFeatures] = {}
        # SentencePiece drops the leading space of a text, so each token is decoded after these.
        self._prefix_token_ids = tokenizer.encode("a", add_special_tokens=False)
        self._prefix_length = len(tokenizer.decode(self._prefix_token_ids))

    def list_excerpts(
        self,
        whole_chunks: Sequence[TokenIds],
        option: bool | None,
        tp_size: int,
        *,
        is_recurrent: bool,
    ) -> list[TokenIds]:
        """The distinct excerpt chunks that a document is stored with.

        `option` is the request option `excerpts`. A model with recurrent layers gets none, because
        their state is too large to store for each excerpt chunk.
        """
        if option is None:
            option = sum(map(len, whole_chunks)) > MAX_PASSAGE_TOKENS
        if is_recurrent or not option:
            return []
        excerpts = self.split_chunks(whole_chunks, get_max_excerpt_chunks(whole_chunks, tp_size))
        return list({excerpt.tobytes(): excerpt for excerpt in excerpts}.values())

    def split_chunks(self, whole_chunks: Sequence[TokenIds], max_excerpts: int) -> list[TokenIds]:
        """Slices of `whole_chunks`, in order. Adjacent ones are joined to meet `max_excerpts`."""
        if max_excerpts < len(whole_chunks):
            return []
        span_lists = [self._find_excerpt_spans(chunk) for chunk in whole_chunks]
        num_spans = sum(map(len, span_lists))
        # The last group of each whole chunk may be incomplete.
        max_groups = max_excerpts - len(whole_chunks) + 1
        group_size = 1 if num_spans <= max_excerpts else cdiv(num_spans, max_groups)
        return [
            chunk[group[0][0] : _get_excerpt_end(max(end for _, end in group), len(chunk))]
            for chunk, spans in zip(whole_chunks, span_lists, strict=True)
            for group in batched(spans, group_size, strict=False)
        ]

    def _find_excerpt_spans(self, token_ids: TokenIds) -> list[tuple[int, int]]:
        """Each excerpt chunk's start, and its end without the overlap.

        The starts are ascending multiples of `WINDOW_SIZE`. They omit 0, because a prefix of the
        whole chunk matches.
        """
        boundaries = [0]
        for index in self._find_paragraph_starts(token_ids):
            boundary = WINDOW_SIZE * cdiv(index, WINDOW_SIZE)
            # The first span is not stored, so it has no minimum length.
            min_boundary = boundaries[-1] + _MIN_EXCERPT_TOKENS if boundaries[-1] else 0
            if min_boundary <= boundary <= len(token_ids) - _MIN_EXCERPT_TOKENS:
                boundaries.append(boundary)
        spans: list[tuple[int, int]] = []
        for start, end in pairwise([*boundaries, len(token_ids)]):
            num_windows = cdiv(end - start, WINDOW_SIZE)
            num_parts = cdiv(end - start, _MAX_STRIDE_TOKENS)
            cuts = [start + WINDOW_SIZE * (num_windows * i // num_parts) for i in range(num_parts)]
            cuts.append(end)
            spans += [(start, cuts[min(num_parts, _MAX_PARAGRAPH_STRIDES)]), *pairwise(cuts[1:])]
        return spans[1:]

    def _find_paragraph_starts(self, token_ids: TokenIds) -> list[int]:
        """The index of each paragraph's second word, except the first paragraph's.

        The tokens of the first word depend on the preceding text.
        """
        distinct_ids, indices = np.unique(token_ids, return_inverse=True)
        table = np.array([self._get_features(each) for each in distinct_ids.tolist()], np.int32)
        newlines, is_blank, has_leading_space = table[indices].T
        positions = np.flatnonzero(is_blank == 0)
        previous, current = positions[:-1], positions[1:]
        newline_counts = np.cumsum(newlines) - newlines  # before each token
        num_newlines = newline_counts[current] - newline_counts[previous]
        line_starts = current[num_newlines > 0]
        # A splitter separates a long line from its neighbours, such as its title.
        is_long = np.diff(line_starts, prepend=0, append=len(token_ids)) > _MAX_LINE_TOKENS
        starts = line_starts[(num_newlines[num_newlines > 0] > 1) | is_long[:-1] | is_long[1:]]
        follows_space = (current - previous > 1) | (has_leading_space[current] > 0)
        word_starts = np.append(current[follows_space], len(token_ids))
        second_words = word_starts[word_starts.searchsorted(starts, "right")]
        return np.minimum(second_words, starts + _MAX_WORD_TOKENS).tolist()

    def _get_features(self, token_id: int) -> _TokenFeatures:
        if (features := self._features_by_token_id.get(token_id)) is None:
            text = self._decode_token(token_id)
            features = self._features_by_token_id[token_id] = _TokenFeatures(
                num_newlines=text.count("\n"),
                is_blank=not text.strip(),
                has_leading_space=text[:1].isspace(),
            )
        return features

    def _decode_token(self, token_id: int) -> str:
        """Empty for an id that only the model's padded vocabulary has, if the tokenizer raises."""
        try:
            return self._tokenizer.decode([*self._prefix_token_ids, token_id])[
                self._prefix_length :
            ]
        except LookupError, ValueError:
            return ""


def _get_excerpt_end(span_end: int, num_whole_chunk_tokens: int) -> int:
    end = span_end + _NUM_OVERLAP_TOKENS
    return end if end + WINDOW_SIZE <= num_whole_chunk_tokens else num_whole_chunk_tokens
