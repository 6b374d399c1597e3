"""How much of a stored file matches after a text splitter or an edit, with and without excerpts.

It needs the splitters (`make frameworks`), but no engine. From the repository's root:
python -m benchmarks.splitters CASES.jsonl
"""

import sys
from itertools import batched
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.workloads.retrieval import (
    Splitter,
    make_langchain_splitter,
    make_llamaindex_splitter,
)
from kvblend.bench.cases import list_distinct_passages, read_cases
from kvblend.bench.table import format_table
from kvblend.chunk import MAX_CHUNK_TOKENS, ChunkInfo, TokenIds, as_token_ids
from kvblend.matching.chunking import split_document
from kvblend.matching.excerpts import ExcerptSplitter
from kvblend.matching.namespace import Tokenizer
from tests.utils.models import SMOL
from tests.utils.samples import build_chunk_index

ROOT = Path(__file__).parents[1]
NUM_PASSAGES_PER_FILE = 8
FIRST_COLUMN = "Text in the prompt"


def insert_second_line(text: str) -> list[str]:
    return [text.replace("\n", "\nAn inserted line.\n", 1)]


def insert_words_midway(text: str) -> list[str]:
    index = text.index(" ", len(text) // 2)
    return [f"{text[:index]} three more words{text[index:]}"]


def make_splitters() -> dict[str, Splitter]:
    return {
        "LangChain, 400 characters": make_langchain_splitter(400, 0),
        "LangChain, 500 characters, overlap 100": make_langchain_splitter(500, 100),
        "LangChain, 1,000 characters, overlap 200": make_langchain_splitter(1000, 200),
        "LlamaIndex, 128 tokens, overlap 20": make_llamaindex_splitter(128, 20),
        "LlamaIndex, 256 tokens, overlap 20": make_llamaindex_splitter(256, 20),
        "LlamaIndex, 1,024 tokens, overlap 200": make_llamaindex_splitter(1024, 200),
        "The file, with a second line inserted": insert_second_line,
        "The file, with three words inserted midway": insert_words_midway,
    }


def read_corpora(case_path: Path) -> dict[str, list[str]]:
    def read_files(pattern: str) -> list[str]:
        return [path.read_text("utf-8") for path in sorted(ROOT.glob(pattern))]

    passages = list_distinct_passages(read_cases(case_path))
    groups = batched(passages, NUM_PASSAGES_PER_FILE, strict=False)
    return {
        "`examples/corpus`": read_files("examples/corpus/*.md"),
        "Hard-wrapped Markdown": read_files("docs/*.md"),
        "One-line paragraphs": ["\n\n".join(group) for group in groups],
        "Python": read_files("kvblend/matching/[a-z]*.py"),
    }


def measure_corpus(tokenizer: Tokenizer, texts: list[str]) -> dict[str, str]:
    """The table's column for `texts`, by row."""

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    def split_text(text: str) -> tuple[list[TokenIds], list[TokenIds]]:
        """The whole chunks and the excerpt chunks."""
        chunks = split_document(encode(text), tokenizer, MAX_CHUNK_TOKENS)
        return chunks, splitter.list_excerpts(chunks, True, 1, is_recurrent=False)

    whole_chunks, excerpts, splitter = [], [], ExcerptSplitter(tokenizer)
    for text_chunks, text_excerpts in map(split_text, texts):
        whole_chunks += text_chunks
        excerpts += text_excerpts
    indexes = [
        build_chunk_index(ChunkInfo("model", "tenant", "file", each.tobytes()) for each in chunks)
        for chunks in (whole_chunks + excerpts, whole_chunks)
    ]
    cells = {}
    for name, split in make_splitters().items():
        passages = [passage for text in texts for passage in split(text)]
        prompts = [as_token_ids(encode(f"Passages:\n\n{each}\n\nWhy?")) for each in passages]
        num_tokens = sum(len(encode(passage)) for passage in passages)
        with_excerpts, without_excerpts = (
            sum(len(hit) for each in prompts for hit in index.find_hits("model", "tenant", each))
            / num_tokens
            for index in indexes
        )
        cells[name] = f"{100 * with_excerpts:.0f} ({100 * without_excerpts:.0f})"
    num_excerpt_tokens = sum(map(len, excerpts))
    stored = {chunk.tobytes() for chunk in excerpts}
    edited = [each for text in texts for each in split_text(insert_words_midway(text)[0])[1]]
    num_changed_tokens = sum(len(chunk) for chunk in edited if chunk.tobytes() not in stored)
    size_ratio = 1 + num_excerpt_tokens / sum(map(len, whole_chunks))
    return cells | {
        "Stored tokens, relative to whole chunks": f"{size_ratio:.1f}",
        "Mean tokens per excerpt chunk": f"{num_excerpt_tokens / len(excerpts):.0f}",
        "Excerpt tokens encoded again after that edit midway": (
            f"{num_changed_tokens / sum(map(len, edited)):.0%}"
        ),
    }


def main(case_path: Path) -> None:
    tokenizer, rows = AutoTokenizer.from_pretrained(SMOL), {}
    for corpus_name, texts in read_corpora(case_path).items():
        for name, cell in measure_corpus(tokenizer, texts).items():
            rows.setdefault(name, {FIRST_COLUMN: name})[corpus_name] = cell
    print(format_table(list(rows.values())))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
