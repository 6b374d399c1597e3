import json
import os
import random
import statistics
import subprocess
import sys
import uuid
from collections import Counter, defaultdict
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
import pytest

from kvblend.bench.recall import TASKS, generate_case
from kvblend.chunk import ChunkInfo, as_token_ids
from kvblend.matching import feature_cache, list_markers, sketches
from kvblend.matching.index import Hit
from kvblend.matching.similarity import find_same_template_hits
from tests.utils.models import load_smol_tokenizer
from tests.utils.texts import PASSAGES

WORDS = sorted({word for passage in PASSAGES for word in passage.split() if word.isalpha()})


def random_code(rng, length=8):
    return "".join(rng.choices("ABCDEFGHJKLMNPQRSTUVWXYZ23456789", k=length))


RECORD_GENERATORS = {
    "sentences": lambda rng: f"The code for {rng.choice(WORDS)} is {rng.randrange(10**5)}.",
    "json": lambda rng: f'"{uuid.UUID(int=rng.getrandbits(128))}": "{random_code(rng)}",',
    "csv": lambda rng: f"{rng.randrange(10**5)},{rng.choice(WORDS)},{rng.random() * 100:.2f}",
    "pairs": lambda rng: f"{rng.choice(WORDS)}: {random_code(rng)}",
    "variables": lambda rng: f"VAR {random_code(rng, 5)} = {random_code(rng, 5)}",
}


def detect_same_template(documents, stored_indices=None):
    token_ids, hits = [], []
    for index, document in enumerate(documents):
        start = len(token_ids)
        token_ids += load_smol_tokenizer().encode(document + "\n\n", add_special_tokens=False)
        if stored_indices is None or index in stored_indices:
            hits.append(Hit(ChunkInfo("m", "t", "d", b""), start + 1, len(token_ids) - 2))
    return find_same_template_hits(as_token_ids(token_ids), hits)


def generate_lists(kind, num_lists, seed=0):
    rng = random.Random(seed)
    return ["\n".join(RECORD_GENERATORS[kind](rng) for _ in range(8)) for _ in range(num_lists)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", RECORD_GENERATORS)
def test_similar_lists_are_detected_among_prose(kind, seed):
    assert (
        detect_same_template(PASSAGES[:2] + generate_lists(kind, 3, seed))
        == [False] * 2 + [True] * 3
    )


def test_templated_documents_with_one_record_each_are_detected():
    rng = random.Random(0)
    template = "The customer called {} has the account {} and was last seen at the branch in {}."
    documents = [
        template.format(rng.choice(WORDS), random_code(rng, 5), rng.choice(WORDS)) for _ in range(6)
    ]
    assert all(detect_same_template(documents))


def test_a_stored_list_is_detected_beside_an_unstored_one():
    assert detect_same_template(generate_lists("csv", 2), stored_indices={1}) == [True]


def test_prose_copies_and_a_single_list_are_not_detected():
    assert not any(detect_same_template(PASSAGES + PASSAGES[:1] * 2 + generate_lists("csv", 1)))


def test_tool_definitions_are_left_to_the_budget():
    tools = json.loads((Path(__file__).parents[2] / "examples/inputs/tools.json").read_bytes())
    assert not any(detect_same_template(list(map(json.dumps, tools))))


def find_reference_pairs(text):
    markers = []
    for token in sorted(token for token, count in Counter(text).items() if count >= 4):
        positions = [position for position, other in enumerate(text) if other == token]
        intervals = [right - left for left, right in pairwise(positions)]
        mean = statistics.fmean(intervals)
        is_even = statistics.pstdev(intervals) <= mean / 4
        if mean <= 128 and is_even and 2 * len(positions) * mean >= len(text):
            markers.append(token)
    return set(combinations(markers[:8], 2))


def find_shared_positions(token_ids, parts, length, min_parts):
    ngrams = [
        tuple(token_ids[start : start + length]) for start in range(len(token_ids) - length + 1)
    ]
    parts_by_ngram = defaultdict(set)
    for index, part in enumerate(parts):
        for ngram in ngrams[part.start : part.stop]:
            parts_by_ngram[ngram].add(index)
    starts = [
        start for start, ngram in enumerate(ngrams) if len(parts_by_ngram[ngram]) >= min_parts
    ]
    return {start + offset for start in starts for offset in range(length)}


def detect_same_template_reference(token_ids, hits):
    boundaries = sorted(
        {0, len(token_ids), *(boundary for hit in hits for boundary in (hit.start, hit.end))}
    )
    parts = [range(start, end) for start, end in pairwise(boundaries)]
    pairs = {part: find_reference_pairs(token_ids[part.start : part.stop]) for part in parts}
    shared_positions = find_shared_positions(token_ids, parts, 3, 3)
    copied_positions = find_shared_positions(token_ids, parts, 16, 2)

    def has_template_ratio(positions, part):
        return len(positions.intersection(part)) >= 0.6 * len(part)

    has_templated_part = any(
        has_template_ratio(shared_positions, part) for part in parts if len(part) > 16
    )
    return [
        any(pairs[part] & pairs[other] for other in parts if other != part)
        or (has_templated_part and has_template_ratio(shared_positions - copied_positions, part))
        for part in (range(hit.start, hit.end) for hit in hits)
    ]


def generate_prompt(rng):
    """Lists, templated texts, copies and noise, with token ids of a random width."""
    scale = rng.choice([1, 1, 2**21, -1])
    template = rng.choices(range(1000), k=rng.randint(3, 40))
    documents, token_ids, hits = [], [], []
    for _ in range(rng.randint(1, 8)):
        keep_ratio = rng.choice([0.3, 0.7, 0.9])
        filled = [
            token if rng.random() < keep_ratio else rng.randrange(1000)
            for token in template * rng.choice([1, 1, 4, 6])
        ]
        noise = rng.choices(range(rng.choice([1, 4, 1000])), k=rng.randint(1, 80))
        documents.append(rng.choice([filled, filled + noise, noise, *documents[-1:]]))
        start = len(token_ids)
        token_ids += [token * scale for token in documents[-1]]
        if rng.random() < 0.8:
            hits.append(Hit(ChunkInfo("m", "t", "d", b""), start, len(token_ids)))
        token_ids += [5] * rng.choice([0, 0, 2])
    return token_ids, hits


@pytest.fixture
def caches(monkeypatch):
    """Empty caches for the list markers and the sketches."""
    for module in (list_markers, sketches):
        empty_cache = feature_cache.FeatureCache(module._cache._compute_features)
        monkeypatch.setattr(module, "_cache", empty_cache)
    return list_markers._cache, sketches._cache


@pytest.mark.parametrize("max_cache_entries", [3, 10_000])
def test_results_equal_the_reference_with_and_without_cached_markers(
    monkeypatch, caches, max_cache_entries
):
    max_bytes = max_cache_entries * feature_cache._ENTRY_OVERHEAD_BYTES
    monkeypatch.setattr(feature_cache, "_MAX_CACHE_BYTES", max_bytes)
    result_counts = Counter()
    for seed in range(300):
        token_ids, hits = generate_prompt(random.Random(seed))
        expected = detect_same_template_reference(token_ids, hits)
        for _ in range(2):
            assert find_same_template_hits(as_token_ids(token_ids), hits) == expected, seed
        assert len(list_markers._cache._features) <= max_cache_entries
        result_counts.update(expected)
    assert min(result_counts[True], result_counts[False]) > 100


def test_a_new_list_is_compared_with_a_cached_one():
    documents = generate_lists("csv", 2, seed=7)
    assert detect_same_template([documents[0], PASSAGES[0]]) == [False, False]
    assert detect_same_template(documents) == [True, True]


def generate_prose(rng, num_documents, num_tokens=200):
    """Documents of 3-token phrases from one pool, so that a long prompt has each many times."""
    phrases = np.random.default_rng(12345).integers(1000, 50_000, size=(4000, 3))
    indices = rng.integers(len(phrases), size=(num_documents, num_tokens // 3))
    return list(phrases[indices].reshape(num_documents, -1))


def generate_templated(rng, num_documents, num_tokens, run_tokens=6, field_tokens=3):
    is_fixed = np.arange(num_tokens) % (run_tokens + field_tokens) < run_tokens
    template, *fields = rng.integers(1000, 50_000, size=(num_documents + 1, num_tokens))
    return list(np.where(is_fixed, template, fields))


def detect_among_prose(documents, num_prose_documents, stored_indices=None, tenant="t"):
    """The results for the stored `documents`, and for the prose that they are spread through."""
    prose = generate_prose(np.random.default_rng(1), num_prose_documents)
    step = num_prose_documents // max(len(documents), 1)
    texts, hits, is_document, start = [], [], [], 0
    for prose_index, passage in enumerate(prose):
        entries = [(passage, None)]
        if prose_index % step == 0 and (index := prose_index // step) < len(documents):
            entries.append((documents[index], index))
        for text, index in entries:
            # With `stored_indices`, most prose is not stored either, which makes the gaps long.
            if stored_indices is None or (
                prose_index % 40 == 1 if index is None else index in stored_indices
            ):
                hits.append(Hit(ChunkInfo("m", tenant, "d", b""), start, start + len(text)))
                is_document.append(index is not None)
            texts += [text, [5, 5]]
            start += len(text) + 2
    results = np.array(find_same_template_hits(as_token_ids(np.concatenate(texts)), hits))
    return results[is_document].tolist(), results[np.logical_not(is_document)].tolist()


@pytest.mark.parametrize("num_documents", [80, 640, 5000])
def test_prose_is_not_detected_at_any_prompt_length(num_documents):
    assert not any(detect_among_prose([], num_documents)[1])


@pytest.mark.parametrize("stored_indices", [None, {1}])
@pytest.mark.parametrize(("run_tokens", "field_tokens"), [(10, 3), (4, 2)])
@pytest.mark.parametrize("num_tokens", [24, 100, 1000])
def test_three_templated_documents_are_detected_in_a_long_prompt(
    num_tokens, run_tokens, field_tokens, stored_indices
):
    rng = np.random.default_rng(num_tokens)
    documents = generate_templated(rng, 3, num_tokens, run_tokens, field_tokens)
    results, prose_results = detect_among_prose(documents, 640, stored_indices)
    assert results == [True] * (3 if stored_indices is None else 1)
    assert not any(prose_results)


def test_a_template_of_one_recurring_3gram_is_detected_in_a_long_prompt():
    rng = np.random.default_rng(0)
    for first_token in range(10, 100, 10):
        # The records have very different lengths, so the documents have no list markers.
        records = [
            [*range(first_token, first_token + 3), *rng.integers(1000, 50_000, size=num_tokens)]
            for num_tokens in [1, 1, 3] * 90
        ]
        documents = list(np.concatenate(records).reshape(3, -1))
        assert detect_among_prose(documents, 80)[0] == [True] * 3


@pytest.mark.parametrize("stored_indices", [None, {1}])
def test_copies_and_a_templated_pair_are_not_detected_in_a_long_prompt(stored_indices):
    rng = np.random.default_rng(0)
    pair = generate_templated(rng, 2, 300)
    overlapping = [pair[0][start : start + 200] for start in (0, 30, 60, 90)]
    for documents in (pair, pair[:1] * 4, overlapping):
        assert not any(detect_among_prose(documents, 640, stored_indices)[0])


@pytest.mark.parametrize("num_tokens", [800, 16_000])
@pytest.mark.parametrize("task", TASKS)
def test_recall_cases_are_detected_in_a_long_prompt(task, num_tokens):
    case = generate_case([task], 0, 0, num_tokens, lambda text: len(text) // 3)
    documents = load_smol_tokenizer()(list(case.passages), add_special_tokens=False)["input_ids"]
    assert detect_among_prose(documents, 640)[0] == [True] * len(documents)


def detect_borderline_documents():
    """Templates that cover about 60% of a document, so that sampling errors affect the results."""
    rng = np.random.default_rng(0)
    documents = [text for _ in range(30) for text in generate_templated(rng, 3, 300, 15, 10)]
    return detect_among_prose(documents, 90)[0]


def test_results_do_not_depend_on_the_cache(monkeypatch, caches):
    expected = detect_borderline_documents()
    assert set(expected) == {False, True}
    assert detect_borderline_documents() == expected
    monkeypatch.setattr(feature_cache, "_MAX_CACHE_BYTES", 50_000)
    for _ in range(2):
        assert detect_borderline_documents() == expected
        assert 0 < sum(map(len, sketches._cache._features.values())) <= 50_000


def test_results_are_the_same_in_another_process():
    code = f"import {__name__} as module; print(module.detect_borderline_documents())"
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.splitlines()[-1] == str(detect_borderline_documents())


def test_a_sketch_does_not_depend_on_the_other_texts():
    texts = [as_token_ids(np.random.default_rng(size).integers(9, size=size)) for size in (16, 900)]
    expected = [sketches._compute_sketches([text])[0] for text in texts]
    assert sketches._compute_sketches(texts * 2) == expected * 2


def test_features_are_computed_once_for_each_tenant(monkeypatch, caches):
    num_texts_by_cache = Counter()
    for cache in caches:

        def count_texts(texts, cache=cache, compute_features=cache._compute_features):
            num_texts_by_cache[cache] += len(texts)
            return compute_features(texts)

        monkeypatch.setattr(cache, "_compute_features", count_texts)
    for tenant, expected in [("a", 80), ("a", 80), ("b", 160)]:
        detect_among_prose([], 80, tenant=tenant)
        assert [num_texts_by_cache[cache] for cache in caches] == [expected] * 2


def test_tenants_share_no_cached_markers(caches):
    texts = [as_token_ids([1, 2, token] * 5) for token in (3, 4)]
    for tenant in "aab":
        keys = [feature_cache.compute_cache_key(tenant, text) for text in texts]
        assert list_markers.find_similar_lists(keys, texts) == [0, 1]
    assert len(list_markers._cache._features) == 4


@pytest.mark.parametrize("hit_tokens", [1, 15, 16, 9000])
@pytest.mark.parametrize("vocabulary_size", [1, 2**31])
def test_a_single_hit_in_a_long_prompt_is_not_detected(hit_tokens, vocabulary_size):
    token_ids = as_token_ids(np.random.default_rng(0).integers(vocabulary_size, size=9000))
    hits = [Hit(ChunkInfo("m", "t", "d", b""), 0, hit_tokens)]
    assert find_same_template_hits(token_ids, hits) == [False]
