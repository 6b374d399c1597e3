import random
import textwrap
from itertools import batched, chain
from pathlib import Path
from unittest.mock import Mock

import msgspec
import numpy as np
import pytest

from kvblend.chunk import ChunkInfo, as_token_ids
from kvblend.config import MAX_NAME_LENGTH, Settings
from kvblend.matching.chunking import split_document
from kvblend.matching.excerpts import MAX_PASSAGE_TOKENS, ExcerptSplitter, is_excerpt_chunk
from kvblend.service.limits import MAX_JSON_BYTES
from kvblend.store.documents.overlap import MIN_SAMPLED_TOKENS
from kvblend.store.documents.types import MAX_DOCUMENT_CHUNKS, Document
from tests.matching.test_chunking import CONTEXTS, DOCUMENTS
from tests.matching.test_registry import TENANT, open_registry
from tests.utils.models import random_token_ids
from tests.utils.samples import build_chunk_index
from tests.utils.texts import PASSAGES
from tests.utils.vocabularies import FAMILIES, load_tokenizer

CORPUS_DIRECTORY = Path(__file__).parents[2] / "examples" / "corpus"
PROSE = "\n".join(path.read_text("utf-8") for path in sorted(CORPUS_DIRECTORY.glob("*.md")))
WRAPPED_PROSE = "\n\n".join(textwrap.fill(paragraph, 80) for paragraph in PROSE.split("\n\n"))
SOURCE_CODE = Path(textwrap.__file__).read_text("utf-8")
UNLIMITED = 10**6


@pytest.fixture(params=FAMILIES)
def tokenizer(request):
    return load_tokenizer(request.param)


def split_text(tokenizer, text, max_chunk_tokens=4096):
    """Returns the whole chunks and the excerpt chunks."""
    whole_chunks = split_document(tokenizer.encode(text), tokenizer, max_chunk_tokens)
    return whole_chunks, ExcerptSplitter(tokenizer).split_chunks(whole_chunks, UNLIMITED)


def build_index(*chunk_lists, other_document_chunks=()):
    documents = {"other": other_document_chunks, "d": chain(*chunk_lists)}
    return build_chunk_index(
        ChunkInfo("m", "t", document_id, chunk.tobytes())
        for document_id, chunks in documents.items()
        for chunk in chunks
    )


def find_hits(index, tokenizer, text, prefix="\n\n", suffix="\n\nWhy?"):
    prompt = as_token_ids(tokenizer.encode(f"Passages:{prefix}{text}{suffix}"))
    return index.find_hits("m", "t", prompt)


def get_matched_ratio(index, tokenizer, texts):
    num_matched = sum(len(hit) for text in texts for hit in find_hits(index, tokenizer, text))
    return num_matched / sum(len(tokenizer.encode(text)) for text in texts)


def join_groups(text, separator, group_size):
    return [
        separator.join(each) for each in batched(text.split(separator), group_size, strict=False)
    ]


@pytest.mark.parametrize(
    ("text", "separator", "group_size"),
    [
        (PROSE, "\n\n", 1),
        (PROSE, ". ", 8),
        (" ".join(PROSE.split()), " ", 180),
        (WRAPPED_PROSE, "\n", 12),
        (WRAPPED_PROSE.replace("\n", "\r\n"), "\r\n", 12),
    ],
    ids=["paragraphs", "sentences", "words", "lines", "CRLF lines"],
)
def test_excerpts_match_three_quarters_at_a_bounded_size(tokenizer, text, separator, group_size):
    has_newlines = "\n" in tokenizer.decode(tokenizer.encode("a\nb"))
    if separator == "\n\n" and not has_newlines:
        pytest.skip("the tokenizer removes newlines, so its tokens show no paragraph starts")
    whole_chunks, excerpts = split_text(tokenizer, text)
    texts = join_groups(text, separator, group_size)
    assert get_matched_ratio(build_index(whole_chunks), tokenizer, texts) < 0.2
    min_ratio = 0.7 if separator.endswith("\n") and not has_newlines else 0.75
    assert get_matched_ratio(build_index(whole_chunks, excerpts), tokenizer, texts) >= min_ratio
    assert sum(map(len, excerpts)) < 2.2 * sum(map(len, whole_chunks))


@pytest.mark.parametrize("text", [PROSE, SOURCE_CODE], ids=["prose", "code"])
def test_only_the_first_hit_in_an_excerpt_lacks_preceding_context(text):
    tokenizer = load_tokenizer("byte-level")
    (whole_chunk,), excerpts = split_text(tokenizer, text[:6000], UNLIMITED)
    hits = build_index([whole_chunk], excerpts).find_hits("m", "t", whole_chunk[100:])
    assert len(hits) > 10
    assert sum(map(len, hits)) == hits[-1].end - hits[0].start
    assert min(hit.offset for hit in hits[1:]) >= 32
    assert all(is_excerpt_chunk(hit.info) for hit in hits)


@pytest.mark.parametrize(("num_words", "is_one_hit"), [(100, True), (220, True), (600, False)])
def test_a_paragraph_is_one_hit_unless_it_is_long(num_words, is_one_hit):
    tokenizer = load_tokenizer("byte-level")
    paragraph = " ".join(PROSE.split()[:num_words])
    index = build_index(*split_text(tokenizer, "\n\n".join([PASSAGES[2], paragraph, PASSAGES[3]])))
    hits = find_hits(index, tokenizer, paragraph)
    assert (len(hits) == 1) == is_one_hit
    assert all(is_excerpt_chunk(hit.info) for hit in hits)


@pytest.mark.parametrize("text", [PROSE, SOURCE_CODE], ids=["prose", "code"])
def test_an_edited_document_matches_four_fifths(tokenizer, text):
    index, lines = build_index(*split_text(tokenizer, text)), text.split("\n")
    for line_index in (1, len(lines) // 2):
        edited_text = "\n".join([*lines[:line_index], "An inserted line.", *lines[line_index:]])
        assert get_matched_ratio(index, tokenizer, [edited_text]) >= 0.8


@pytest.mark.parametrize("tokenizer", ["byte-level", "byte-fallback"], indirect=True)
@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_paragraph_matches_except_for_its_edges_in_every_context(tokenizer, name):
    paragraph = DOCUMENTS[name].strip().replace("\n\n", "\n")
    index = build_index(*split_text(tokenizer, "\n\n".join([PASSAGES[2], paragraph, PASSAGES[3]])))
    counts = {sum(map(len, find_hits(index, tokenizer, paragraph, *each))) for each in CONTEXTS}
    # Each edge loses up to 4 tokens that depend on the context, and up to 15 to window alignment.
    assert min(counts) >= len(tokenizer.encode(paragraph)) - 2 * (4 + 15)


def test_text_without_spaces_matches_from_any_sentence(tokenizer):
    rng, characters = random.Random(0), sorted(set(DOCUMENTS["chinese"]) - {"。"})
    text = "".join(
        "".join(rng.choices(characters, k=rng.randint(8, 24))) + "。" for _ in range(150)
    )
    index = build_index(*split_text(tokenizer, text))
    assert get_matched_ratio(index, tokenizer, join_groups(text, "。", 20)[1:]) >= 0.75


def test_a_whole_document_hits_only_its_whole_chunks():
    tokenizer = load_tokenizer("byte-level")
    whole_chunks, excerpts = split_text(tokenizer, PROSE, 300)
    _, other_excerpts = split_text(tokenizer, PROSE, 4096)  # some span two of `whole_chunks`
    index = build_index(excerpts, whole_chunks, other_document_chunks=other_excerpts)
    hits = find_hits(index, tokenizer, PROSE)
    assert [(hit.info.token_bytes, len(hit)) for hit in hits] == [
        (chunk.tobytes(), len(chunk)) for chunk in whole_chunks
    ]


def test_an_edit_keeps_the_excerpt_chunks_before_its_paragraph():
    tokenizer = load_tokenizer("byte-level")
    edit_index = PROSE.index("\n\n", len(PROSE) // 5)
    edited_text = f"{PROSE[:edit_index]} It was edited.{PROSE[edit_index:]}"
    original, edited = (
        [excerpt.tolist() for excerpt in split_text(tokenizer, text, UNLIMITED)[1]]
        for text in (PROSE, edited_text)
    )
    assert original[:3] == edited[:3]
    assert original != edited


@pytest.mark.parametrize("max_excerpts", [5, UNLIMITED])
@pytest.mark.parametrize("seed", range(4))
def test_no_two_hits_on_a_document_end_within_a_window_of_each_other(seed, max_excerpts):
    rng, tokenizer = random.Random(seed), load_tokenizer("byte-level")
    words = sorted(set(PROSE.split()))
    text = "".join(
        " ".join(rng.choices(words, k=rng.choice([1, 4, 12, 30, 70]))) + rng.choice(["\n", "\n\n"])
        for _ in range(30)
    )
    whole_chunks = split_document(tokenizer.encode(text)[: rng.randint(300, 400)], tokenizer, 200)
    excerpts = ExcerptSplitter(tokenizer).split_chunks(whole_chunks, max_excerpts)
    index, document = build_index(whole_chunks, excerpts), np.concatenate(whole_chunks)
    hit_ends, hit_chunks = set(), set()
    chunk_starts = [
        document.tobytes().index(each.tobytes()) // 4 for each in whole_chunks + excerpts
    ]
    for start in {*chunk_starts, *rng.sample(range(len(document)), 8)}:
        for end in range(start, len(document) + 1):
            for hit in index.find_hits("m", "t", document[start:end]):
                hit_ends.add(start + hit.end)
                hit_chunks.add(hit.info.token_bytes)
    assert len(hit_chunks) == len(index) > len(whole_chunks)
    assert min(np.diff(sorted(hit_ends))) >= 16


def test_the_excerpts_of_arbitrary_token_ids_are_slices_within_the_limit(tokenizer):
    rng, splitter, num_excerpts = random.Random(0), ExcerptSplitter(tokenizer), 0
    common_ids = tokenizer.encode("a b.\n\n c\n \n。", add_special_tokens=False)
    for _ in range(200):
        pool = rng.sample(common_ids, rng.randint(1, 3)) + rng.sample(range(len(tokenizer) + 9), 3)
        pool = pool[: rng.randint(1, len(pool))]
        chunks = [as_token_ids(rng.choices(pool, k=rng.randint(16, 400))) for _ in range(3)]
        max_excerpts = rng.choice([-1, 2, 3, 7, UNLIMITED])
        excerpts = splitter.split_chunks(chunks, max_excerpts)
        assert len(excerpts) <= max(0, max_excerpts)
        for excerpt in excerpts:
            assert len(excerpt) >= MIN_SAMPLED_TOKENS
            assert any(excerpt.tobytes() in chunk.tobytes() for chunk in chunks)
        num_excerpts += len(excerpts)
    assert num_excerpts > 200  # the assertions above hold trivially without excerpts


def test_the_tokenizer_is_called_once_for_each_distinct_token():
    tokenizer = Mock(wraps=load_tokenizer("byte-level"))
    token_ids, splitter = as_token_ids(tokenizer.encode(PROSE)), ExcerptSplitter(tokenizer)
    tokenizer.reset_mock()
    assert splitter.split_chunks([token_ids] * 10, UNLIMITED)
    assert len(tokenizer.mock_calls) == len(set(token_ids))


@pytest.mark.parametrize(
    ("num_tokens", "option", "is_expected"),
    [
        (MAX_PASSAGE_TOKENS, None, False),
        (MAX_PASSAGE_TOKENS + 20, None, True),
        (200, True, True),
        (2000, False, False),
    ],
)
def test_the_default_depends_on_the_documents_length(num_tokens, option, is_expected):
    with open_registry(Settings(), []) as registry:
        infos = registry.chunk_document(random_token_ids(num_tokens, 0), TENANT, "passage")
        excerpt_infos = registry.chunk_excerpts(infos, option, 1)
    assert {info.document for info in excerpt_infos} == (
        {infos[0].document} if is_expected else set()
    )


def test_the_record_of_the_largest_document_fits_in_a_request_to_the_service():
    token_ids = as_token_ids(
        random.Random(0).choices(range(1000, 2000), k=MAX_DOCUMENT_CHUNKS * 4096)
    )
    infos = [
        ChunkInfo(TENANT, TENANT, TENANT, chunk.tobytes()) for chunk in token_ids.reshape(-1, 4096)
    ]
    with open_registry(Settings(), []) as registry:
        excerpt_infos = registry.chunk_excerpts(infos, None, 8)
    document = Document.from_chunks(infos, "🐝" * MAX_NAME_LENGTH, 8, 0, excerpt_infos)
    assert sum(map(len, excerpt_infos)) > 0.9 * len(token_ids)
    assert len(msgspec.json.encode(document)) <= MAX_JSON_BYTES
