"""Workloads of single questions about retrieved passages or files."""

import json
from collections.abc import Callable, Sequence
from itertools import batched
from random import Random

from benchmarks.workloads.workload import (
    Files,
    Request,
    Texts,
    Workload,
    add_line_numbers,
    make_message,
    make_question,
)

type Splitter = Callable[[str], list[str]]

_TOP_K = 4
_MAX_SPLITTER_REQUESTS = 12
_NUM_TRACE_REQUESTS = 200


def make_langchain_splitter(chunk_size: int, chunk_overlap: int) -> Splitter:
    """The sizes are in characters."""
    from langchain_text_splitters import RecursiveCharacterTextSplitter

    splitter = RecursiveCharacterTextSplitter(chunk_size=chunk_size, chunk_overlap=chunk_overlap)
    return splitter.split_text


def make_llamaindex_splitter(chunk_size: int, chunk_overlap: int) -> Splitter:
    """The sizes are in tokens."""
    from llama_index.core.node_parser import SentenceSplitter

    return SentenceSplitter(chunk_size=chunk_size, chunk_overlap=chunk_overlap).split_text


def _make_request(context: str, rng: Random, *, is_measured: bool = True) -> Request:
    system = make_message("system", "Answer the question from the context.")
    question = make_question(context, rng)
    user = make_message("user", f"Context:\n{context}\n\nQuestion: {question}")
    return Request([system, user], is_measured)


def _split_files(files: Files, split: Splitter, rng: Random) -> list[str]:
    """The distinct passages, in random order."""
    passages = list(dict.fromkeys(passage for text in files.values() for passage in split(text)))
    return rng.sample(passages, len(passages))


def make_splitter_workload(files: Files, split: Splitter, rng: Random) -> Workload:
    """No passage is sent twice, so each request is the first for all of its passages."""
    groups = list(batched(_split_files(files, split, rng), _TOP_K, strict=False))
    contexts = ["\n\n".join(group) for group in groups if len(group) == _TOP_K]
    requests = [_make_request(context, rng) for context in contexts[:_MAX_SPLITTER_REQUESTS]]
    return Workload(requests, files)


def make_rag_trace(texts: Texts, rng: Random, *, is_warmed: bool) -> Workload:
    """Passages are retrieved with a Zipf distribution of exponent 1."""
    passages = _split_files(texts.long_files, make_langchain_splitter(1000, 200), rng)
    weights = [1 / rank for rank in range(1, len(passages) + 1)]
    requests = []
    for _ in range(_NUM_TRACE_REQUESTS):
        retrieved: dict[str, None] = {}
        while len(retrieved) < _TOP_K:
            retrieved[rng.choices(passages, weights)[0]] = None
        requests.append(_make_request("\n\n".join(retrieved), rng))
    return Workload(requests, texts.long_files if is_warmed else {})


def format_as_json(files: Files) -> str:
    return json.dumps([{"source": name, "text": text} for name, text in files.items()])


def format_as_lines(files: Files) -> str:
    return "\n".join(text.replace("\n", " ") for text in files.values())


def format_with_names(files: Files) -> str:
    return "\n".join(f"File {name}:\n{text}" for name, text in files.items())


def _make_reordered_requests(
    files: Files, group_size: int, format_files: Callable[[Files], str], rng: Random
) -> list[list[Request]]:
    """For each group of files, one request that starts with each. The first is not measured."""

    def make_request(names: Sequence[str], index: int) -> Request:
        others = rng.sample([*names[:index], *names[index + 1 :]], len(names) - 1)
        context = format_files({name: files[name] for name in (names[index], *others)})
        return _make_request(context, rng, is_measured=index > 0)

    groups = batched(files, group_size, strict=False)
    return [[make_request(names, index) for index in range(len(names))] for names in groups]


def make_reformatted_workload(
    texts: Texts, rng: Random, format_files: Callable[[Files], str]
) -> Workload:
    groups = _make_reordered_requests(texts.corpus, 5, format_files, rng)
    return Workload([request for group in groups for request in group], texts.corpus)


def make_numbered_workload(texts: Texts, rng: Random, *, is_warmed: bool) -> Workload:
    files = {name: add_line_numbers(text) for name, text in texts.source_files.items()}
    groups = _make_reordered_requests(files, 4, format_with_names, rng)
    return Workload([request for group in groups for request in group], files if is_warmed else {})


def insert_line(text: str, line: str) -> str:
    """After the first line, or after the first 80 characters if that line is longer."""
    index = min(text.index("\n"), text.index(" ", 80))
    return f"{text[:index]}\n{line}\n{text[index + 1 :]}"


def edit_midway(text: str, phrase: str) -> str:
    """Replace the word after the middle of `text` by `phrase`."""
    start = text.index(" ", len(text) // 2) + 1
    word = text[start:].split(maxsplit=1)[0]
    return text[:start] + text[start:].replace(word, phrase, 1)


def make_edit_workload(files: Files, edit: Callable[[str], str], rng: Random) -> Workload:
    """Each of eight stored files is sent once, after an edit."""
    files = dict(list(files.items())[:8])
    contexts = [format_with_names({name: edit(text)}) for name, text in files.items()]
    return Workload([_make_request(context, rng) for context in contexts], files)
