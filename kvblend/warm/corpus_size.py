"""The chunks that `kvblend warm` would store for a corpus. A large one is sampled."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from kvblend.chunk import TokenIds, compute_digest
from kvblend.errors import ConfigError
from kvblend.matching.chunking import split_document
from kvblend.matching.excerpts import ExcerptSplitter
from kvblend.matching.namespace import Tokenizer
from kvblend.warm.corpus import Corpus
from kvblend.warm.line_ends import LineEnds, get_line_end_variants
from kvblend.warm.sources import SkippedDocument

MAX_SAMPLE_TEXTS = 1000
MAX_SAMPLE_CHARACTERS = 4_000_000


@dataclass(frozen=True)
class CorpusSize:
    num_texts: int  # distinct ones; a CRLF file may have two
    num_sampled_texts: int
    sample_chunks: list[TokenIds]  # the whole chunks
    sample_excerpts: list[TokenIds]
    scale: float  # the corpus's characters, divided by the sample's
    skipped: Counter[str]  # by `SkippedDocument.reason`

    @property
    def num_chunks(self) -> int:
        return round(self.scale * len(self.sample_chunks))

    @property
    def num_excerpt_chunks(self) -> int:
        return round(self.scale * len(self.sample_excerpts))

    @property
    def num_tokens(self) -> int:
        return round(self.scale * sum(map(len, self.sample_chunks)))


def measure_corpus(
    corpus: Corpus,
    line_ends: LineEnds,
    tokenizer: Tokenizer,
    max_chunk_tokens: int,
    *,
    tp_size: int = 1,
    is_recurrent: bool = False,
) -> CorpusSize:
    """Reads every document, and tokenizes the sample. Raises `ConfigError` if it has no chunk."""
    skipped: list[SkippedDocument] = []
    seen_hashes: set[int] = set()
    # The texts with the highest hashes, which are a uniform sample that is the same in each run.
    sample: list[tuple[int, str, bool | None]] = []
    min_hash, num_characters, num_sample_characters = -math.inf, 0, 0
    for text, excerpts_option in _read_texts(corpus, line_ends, skipped):
        if (text_hash := int(compute_digest(text)[:15], 16)) in seen_hashes:
            continue
        seen_hashes.add(text_hash)
        num_characters += len(text)
        if text_hash > min_hash:
            heapq.heappush(sample, (text_hash, text, excerpts_option))
            num_sample_characters += len(text)
        while len(sample) > (
            MAX_SAMPLE_TEXTS if num_sample_characters <= MAX_SAMPLE_CHARACTERS else 1
        ):
            min_hash, dropped_text, _ = heapq.heappop(sample)
            num_sample_characters -= len(dropped_text)
    chunks: list[TokenIds] = []
    excerpts: list[TokenIds] = []
    splitter = ExcerptSplitter(tokenizer)
    for _, text, excerpts_option in sample:
        token_ids = tokenizer.encode(text, add_special_tokens=False)
        chunks += (whole_chunks := split_document(token_ids, tokenizer, max_chunk_tokens))
        excerpts += splitter.list_excerpts(
            whole_chunks, excerpts_option, tp_size, is_recurrent=is_recurrent
        )
    if not chunks:
        errors = [
            f"{each.location}: {each.error_message}" for each in skipped if each.error_message
        ]
        raise ConfigError(next(iter(errors), "the corpus has no document that is long enough"))
    reasons = Counter(each.reason for each in skipped)
    scale = num_characters / num_sample_characters
    return CorpusSize(len(seen_hashes), len(sample), chunks, excerpts, scale, reasons)


def _read_texts(
    corpus: Corpus, line_ends: LineEnds, skipped: list[SkippedDocument]
) -> Iterator[tuple[str, bool | None]]:
    """Each text, with the request option `excerpts` that `warm` sends for it."""
    for entry in corpus:
        if isinstance(entry, SkippedDocument):
            skipped.append(entry)
        elif entry.text.strip():
            texts = get_line_end_variants(entry.text, line_ends if entry.is_whole_file else "keep")
            yield from ((text, entry.default_excerpts) for text in texts)
