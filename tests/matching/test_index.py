import random
import zlib
from itertools import permutations

import numpy as np
import pytest
from msgspec.structs import replace

from kvblend.chunk import ChunkInfo, as_token_ids
from kvblend.matching.index import LEARNED_STEP_TOKENS, WINDOW_SIZE, ChunkIndex, Hit, WindowHasher
from kvblend.store import spill
from kvblend.store.documents.overlap import get_learned_id
from kvblend.store.entries import ChunkEntry
from tests.utils.samples import build_chunk_index


def make_chunk_info(token_ids, model="m", tenant="t"):
    return ChunkInfo(model, tenant, "d", as_token_ids(token_ids).tobytes())


def random_token_ids(seed, length):
    return random.Random(seed).choices(range(50_000), k=length)


def build_index(*documents):
    return build_chunk_index(map(make_chunk_info, documents))


def find_hit_ranges(index, prompt):
    return [(hit.start, hit.end) for hit in index.find_hits("m", "t", as_token_ids(prompt))]


def get_reference_hit_length(chunk_token_ids, prompt_suffix):
    """The full chunk, or the matching windows that end at least one window before its end."""
    num_equal = 0
    while (
        num_equal < min(len(chunk_token_ids), len(prompt_suffix))
        and chunk_token_ids[num_equal] == prompt_suffix[num_equal]
    ):
        num_equal += 1
    if num_equal == len(chunk_token_ids):
        return num_equal
    return min(num_equal, len(chunk_token_ids) - WINDOW_SIZE) // WINDOW_SIZE * WINDOW_SIZE


def get_reference_hit_ends(stored, prompt):
    """The end of the longest hit at each position."""
    return [
        start
        + max(
            (get_reference_hit_length(document, prompt[start:]) for document in stored), default=0
        )
        for start in range(len(prompt))
    ]


def generate_overlapping_documents(rng, vocabulary):
    """Sequences that share prefixes of every length, so that the trie branches."""
    documents = [tuple(rng.choices(vocabulary, k=rng.randint(WINDOW_SIZE, 70)))]
    for _ in range(12):
        parent = rng.choice(documents)
        child = parent[: rng.randint(0, len(parent))]
        child += tuple(rng.choices(vocabulary, k=rng.choice([0, 1, 5, WINDOW_SIZE, 40])))
        documents += [child] if len(child) >= WINDOW_SIZE else []
    return documents


@pytest.mark.parametrize("vocabulary", [[7], [7] * 30 + [8], range(3), range(50_000)], ids=len)
def test_hits_equal_brute_force_while_chunks_are_added_and_removed(vocabulary):
    for seed in range(8):
        rng = random.Random(seed)
        documents = generate_overlapping_documents(rng, vocabulary)
        index, stored = ChunkIndex(), set()
        for _ in range(25):
            token_ids = rng.choice(documents)
            if rng.random() < 0.65:
                index.add(make_chunk_info(token_ids))
                stored.add(token_ids)
            else:
                index.remove(make_chunk_info(token_ids))
                stored.discard(token_ids)
            assert len(index) == len(stored)
            assert {
                document for document in documents if make_chunk_info(document) in index
            } == stored

            parts = [
                document[: rng.choice([None, rng.randint(1, 80)])]
                for document in rng.choices(documents, k=3)
            ]
            prompt = sum(parts, ())
            ends, covered_end = get_reference_hit_ends(stored, prompt), 0
            hits = index.find_hits("m", "t", as_token_ids(prompt))
            for hit in hits:
                chunk_start = hit.start - hit.offset
                assert covered_end <= hit.start < hit.end == ends[chunk_start]
                # All that the stored KV depends on is in the prompt, from the chunk's first token.
                assert (
                    tuple(hit.info.token_ids[: hit.end - chunk_start])
                    == prompt[chunk_start : hit.end]
                )
                assert tuple(hit.info.token_ids) in stored
                covered_end = hit.end
            for start, end in enumerate(ends):
                assert end == start or any(hit.start <= start < hit.end for hit in hits)


@pytest.mark.parametrize("num_root_hashes", [2, 2**60])
@pytest.mark.parametrize("vocabulary", [[7] * 30 + [8], range(50_000)], ids=len)
def test_spilled_chunks_give_the_same_hits_as_chunks_in_the_heap(
    vocabulary, num_root_hashes, monkeypatch
):
    monkeypatch.setattr(spill, "MAX_RESIDENT_BYTES", 1000)
    monkeypatch.setattr(spill, "MAX_CACHED_CHUNKS", 2)
    for seed in range(8):
        rng, spill_file, chunks = random.Random(seed), spill.SpillFile(), {}
        documents = generate_overlapping_documents(rng, vocabulary)
        documents += generate_overlapping_documents(rng, vocabulary)
        expected_index, index = ChunkIndex(), ChunkIndex()
        for _ in range(60):
            info = make_chunk_info(rng.choice(documents))
            prompt = as_token_ids(
                sum((each[: rng.randint(1, 150)] for each in rng.choices(documents, k=3)), ())
            )
            (expected_index.remove if info in chunks else expected_index.add)(info)
            expected_hits = expected_index.find_hits("m", "t", prompt)
            with monkeypatch.context() as patch:
                patch.setattr(
                    "kvblend.matching.index.hash_compactly",
                    lambda window: zlib.crc32(window) % num_root_hashes,
                )
                if chunk := chunks.pop(info, None):
                    spill_file.release_chunk(chunk)
                    spill_file.erase_released_slots()
                    index.remove(chunk)
                else:
                    (chunks[info],) = spill_file.add_chunks([ChunkEntry.from_info(info, 0, 0)])
                    index.add_leaves([(chunks[info], info.token_bytes)])
                assert index.find_hits("m", "t", prompt) == expected_hits
            assert len(index) == len(chunks)


@pytest.mark.parametrize("order", [1, -1])
def test_a_corrupt_entry_neither_hits_nor_displaces_the_chunk_that_it_copies(order):
    info, other_info = (make_chunk_info(random_token_ids(seed, 40)) for seed in (1, 2))
    entry = ChunkEntry.from_info(info, 0, 0)
    altered_entry = replace(ChunkEntry.from_info(other_info, 0, 0), key="1" * 64)
    entries = [entry, altered_entry, replace(entry, key="2" * 64)]
    index, chunks = ChunkIndex(), spill.SpillFile().add_chunks(entries)
    index.add_leaves([(chunk, chunk.info.token_bytes) for chunk in chunks[::order]])
    index.remove(chunks[2])
    assert find_hit_ranges(index, [*info.token_ids, *other_info.token_ids]) == [(0, 40)]


def test_removing_every_chunk_empties_the_trie_and_the_filter():
    documents = generate_overlapping_documents(random.Random(0), range(3))
    index = build_index(*documents)
    for token_ids in documents:
        index.remove(make_chunk_info(token_ids))
    assert find_hit_ranges(index, documents[0]) == []
    assert not (
        len(index) or index._roots or index._num_extra_chunks_by_bit or index._filter.strip(b"\0")
    )


def test_removing_a_chunk_keeps_those_that_share_its_filter_block():
    documents = [random_token_ids(seed, WINDOW_SIZE) for seed in range(4000)]
    index = build_index(*documents)
    for token_ids in documents[::2]:
        index.remove(make_chunk_info(token_ids))
    expected = [
        (WINDOW_SIZE * chunk_index, WINDOW_SIZE * (chunk_index + 1))
        for chunk_index in range(1, len(documents), 2)
    ]
    assert find_hit_ranges(index, np.concatenate(documents)) == expected


def test_lookup_continues_after_a_miss():
    a, b, c = random_token_ids(1, 40), random_token_ids(2, 50), random_token_ids(3, 60)
    assert find_hit_ranges(build_index(a, b, c), random_token_ids(4, 33) + c + b + a) == [
        (33, 93),
        (93, 143),
        (143, 183),
    ]


def test_empty_short_and_repeated_inputs():
    a = random_token_ids(1, 40)
    index = build_index(a, [], [5])
    assert len(index) == 1
    assert (
        find_hit_ranges(index, [])
        == find_hit_ranges(index, [5])
        == find_hit_ranges(index, [7] * 5000)
        == []
    )
    assert find_hit_ranges(index, a) == [(0, 40)]
    assert find_hit_ranges(index, a + a) == [(0, 40), (40, 80)]


def test_identical_tokens_are_covered_by_few_hits():
    hit_ranges = find_hit_ranges(build_index([7] * 100), [7] * 5000)
    assert sum(end - start for start, end in hit_ranges) > 5000 - 2 * WINDOW_SIZE
    assert len(hit_ranges) <= 60


def test_every_order_hits_in_full():
    documents = [random_token_ids(seed, 30 + seed) for seed in range(20)]
    index, rng = build_index(*documents), random.Random(0)
    for _ in range(1000):
        selected_documents = rng.sample(documents, 4)
        hit_ranges = find_hit_ranges(
            index, [token for document in selected_documents for token in [*document, 1]]
        )
        assert [end - start for start, end in hit_ranges] == [
            len(document) for document in selected_documents
        ]


def test_chunks_that_overlap_both_hit():
    shared = random_token_ids(0, 3)
    a, b = random_token_ids(1, 40) + shared, shared + random_token_ids(2, 40)
    hits = build_index(a, b).find_hits("m", "t", as_token_ids(a + b[3:]))
    assert [(hit.start, hit.end, hit.offset) for hit in hits] == [(0, 43, 0), (43, 83, 3)]


def test_the_middle_of_a_chunk_never_hits():
    """Its KV depends on a prefix that the prompt does not contain."""
    prefix, passage = random_token_ids(1, 20), random_token_ids(2, 100)
    assert find_hit_ranges(build_index(prefix + passage), random_token_ids(3, 20) + passage) == []


@pytest.mark.parametrize("length", [16, 17, 31, 32, 33, 47, 48, 100])
def test_a_hit_grows_by_at_least_one_window(length):
    secret = random_token_ids(1, length)
    index = build_index(secret)
    lengths = {
        sum(
            end - start
            for start, end in find_hit_ranges(index, secret[:num_known_tokens] + [0] * 20)
        )
        for num_known_tokens in range(length + 1)
    }
    assert max(lengths) == length
    assert min(np.diff(sorted(lengths))) >= WINDOW_SIZE


def make_learned_info(token_ids):
    token_bytes = as_token_ids(token_ids).tobytes()
    return ChunkInfo("m", "t", get_learned_id("t", token_bytes), token_bytes)


def list_hit_lengths(infos, token_ids):
    """The distinct lengths of the hits on all prefixes of `token_ids`."""
    index = ChunkIndex()
    for info in infos:
        index.add(info)
    prefixes = (token_ids[:length] for length in range(len(token_ids) + 1))
    return sorted({end for prefix in prefixes for _, end in find_hit_ranges(index, prefix)})


@pytest.mark.parametrize("num_shared_tokens", [0, 20, 300, 595])
def test_a_learned_chunk_hits_in_long_steps_and_near_its_end(num_shared_tokens):
    token_ids = random_token_ids(1, 600)
    sibling = token_ids[:num_shared_tokens] + random_token_ids(2, 600 - num_shared_tokens)
    lengths = list_hit_lengths(map(make_learned_info, (token_ids, sibling)), token_ids)
    assert lengths == [LEARNED_STEP_TOKENS, 2 * LEARNED_STEP_TOKENS, 576, 600]


@pytest.mark.parametrize("num_shared_tokens", [20, 100, 200])
def test_learned_chunks_remove_no_hit_on_a_document(num_shared_tokens):
    document = random_token_ids(1, 200)
    infos = [make_chunk_info(document)]
    expected = list_hit_lengths(infos, document)
    for seed in (2, 3):
        infos.append(make_learned_info(document[:num_shared_tokens] + random_token_ids(seed, 60)))
    for ordered_infos in permutations(infos):
        assert set(list_hit_lengths(ordered_infos, document)) >= set(expected)


def test_models_and_tenants_are_isolated():
    token_ids = as_token_ids(random_token_ids(1, 40))
    index = build_index(token_ids)
    index.add(make_chunk_info(random_token_ids(2, 40), tenant="other"))
    index.remove(make_chunk_info(token_ids, tenant="other"))
    assert (
        index.find_hits("m", "other", token_ids) == index.find_hits("other", "t", token_ids) == []
    )
    assert len(index.find_hits("m", "t", token_ids)) == 1


def test_clipping_updates_the_offset():
    info = make_chunk_info(random_token_ids(1, 40))
    assert Hit(info, 10, 50).clip(15, 45) == Hit(info, 15, 45, 5)
    assert len(Hit(info, 10, 50).clip(60, 70)) == len(Hit(info, 10, 50).clip(0, 5)) == 0


def test_a_window_hash_depends_on_its_tokens_and_scope_alone():
    hasher, token_ids = WindowHasher(np.uint64), as_token_ids(random_token_ids(1, 60))
    hashes = hasher("a", token_ids)
    assert (hasher("a", token_ids[7:]) == hashes[7:]).all()
    assert not (hasher("b", token_ids) == hashes).any()
    assert hasher.hash_windows(
        "aa", [token_ids[:16].tobytes(), token_ids[7:23].tobytes()]
    ).tolist() == [hashes[0], hashes[7]]
    token_ids[30] += 1
    assert np.flatnonzero(hasher("a", token_ids) != hashes).tolist() == list(
        range(31 - WINDOW_SIZE, 31)
    )
