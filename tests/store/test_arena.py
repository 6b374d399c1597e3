"""The host tier's arena. A CPU engine has none, so these tests inject an unpinned one."""

import random
from functools import partial
from itertools import pairwise

import pytest
import torch

from kvblend.chunk import Chunk, ChunkInfo, as_token_ids
from kvblend.config import Settings
from kvblend.store.arena import ALIGNMENT, Arena
from kvblend.store.base import GIB
from kvblend.store.tiered_store import TieredStore
from tests.store.helpers import inject_arena

TOKEN_BYTES = 1024
CAPACITY = 1000 * TOKEN_BYTES


def make_chunk(seed, num_tokens, allocate=lambda shape, dtype: torch.empty(shape, dtype=dtype)):
    info = ChunkInfo("m", "t", "d", as_token_ids([seed] * num_tokens).tobytes())
    return Chunk(info, allocate((2, 2, 2, num_tokens, 32), torch.float32).fill_(seed))


@pytest.fixture
def arena(monkeypatch):
    return inject_arena(monkeypatch, CAPACITY)


@pytest.fixture
def store(arena):
    store = TieredStore(Settings(host_gib=CAPACITY / GIB), torch.device("cpu"))
    yield store
    store.close()


def load_chunk(store, info):
    result = store.load([info])[0].result()
    return result and result.chunk


@pytest.mark.parametrize("seed", range(3))
def test_buffers_never_overlap_and_all_memory_is_freed(seed):
    rng, arena, buffers = random.Random(seed), Arena(2**16), []
    for _ in range(500):
        if buffers and rng.random() < 0.45:
            buffers.pop(rng.randrange(len(buffers)))
        elif (buffer := arena.allocate(rng.randint(1, 5000))) is not None:
            assert arena.contains(buffer) and buffer.data_ptr() % ALIGNMENT == 0
            buffers.append(buffer)
        spans = sorted((live_buffer.data_ptr(), len(live_buffer)) for live_buffer in buffers)
        assert all(start + size <= next_start for (start, size), (next_start, _) in pairwise(spans))
    buffers = buffer = None
    assert len(arena.allocate(2**16)) == 2**16


def test_a_view_keeps_its_buffer_allocated():
    arena = Arena(1024)
    view = arena.allocate(1024).view(torch.float32)[5:7]
    assert arena.allocate(1) is None
    del view
    assert arena.allocate(1) is not None


@pytest.mark.parametrize("seed", range(3))
def test_chunks_of_mixed_sizes_stay_in_the_arena_and_keep_it_mostly_full(store, arena, seed):
    rng, infos, occupancies = random.Random(seed), [], []
    for index in range(300):
        arguments = (store.allocate_on_host,) if index % 2 else ()
        chunk = make_chunk(index, rng.choice([16, 20, 33, 50, 180]), *arguments)
        assert store.save(chunk).result() == {}
        infos.append(chunk.info)
        del chunk
        if cached_chunk := load_chunk(store, rng.choice(infos[-20:])):
            assert arena.contains(cached_chunk.kv)
            assert (cached_chunk.kv == cached_chunk.info.token_ids[0]).all()
        del cached_chunk
        occupancies.append(store.get_stats()["host"].bytes / CAPACITY)
    assert max(occupancies) <= 1
    assert sum(occupancies[100:]) / 200 > 0.7


def test_a_chunk_that_was_allocated_in_the_arena_is_not_copied(store):
    chunk = make_chunk(1, 100, store.allocate_on_host)
    store.save(chunk)
    assert load_chunk(store, chunk.info).kv.data_ptr() == chunk.kv.data_ptr()


def test_an_evicted_chunk_that_is_in_use_is_not_overwritten(store):
    first = make_chunk(1, 600, store.allocate_on_host)
    store.save(first)
    assert "in use" in store.save(make_chunk(2, 600)).result()["host"]
    assert (first.kv == 1).all()
    del first
    assert store.save(make_chunk(2, 600)).result() == {}


def test_a_fragmented_arena_evicts_the_oldest_adjacent_chunks_and_no_used_one(store):
    infos = [make_chunk(seed, 120).info for seed in range(8)]
    for seed in range(8):
        store.save(make_chunk(seed, 120))
    assert all(load_chunk(store, infos[seed]) for seed in (1, 3, 6))
    assert store.save(make_chunk(8, 230)).result() == {}
    assert [seed for seed in range(8) if not load_chunk(store, infos[seed])] == [4, 5]


def test_the_memory_for_a_learned_chunk_is_not_taken_from_a_stored_document(store, arena):
    store.save(make_chunk(1, 600))
    chunk = make_chunk(2, 600, partial(store.allocate_on_host, is_learned=True))
    assert not arena.contains(chunk.kv)
    assert "recently stored" in store.save(chunk, is_learned=True).result()["host"]
    assert load_chunk(store, make_chunk(1, 600).info)
