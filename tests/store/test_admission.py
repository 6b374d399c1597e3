"""The host tier's hit rates on seeded traces, with and without an arena."""

import random
from itertools import count

import pytest
import torch

from kvblend.chunk import Chunk
from kvblend.store.arena import Arena
from kvblend.store.base import GIB
from kvblend.store.format import codec
from kvblend.store.tiers import eviction
from tests.utils.samples import make_chunk_info

TOKEN_BYTES = 256
CAPACITY_TOKENS = 1000  # about 30 chunks


def make_chunk(seed):
    num_tokens = random.Random(seed).randint(16, 48)
    return Chunk(make_chunk_info(seed, num_tokens), torch.zeros(1, 2, 1, num_tokens, 32))


class Engine:
    """The store's side of an engine. Redis has every document, and no learned span."""

    def __init__(self, store, tier):
        self._store, self._tier = store, tier
        self._new_seeds = count(1000)

    def store_documents(self, seeds):
        for seed in seeds:
            assert self._store.save(make_chunk(seed)).result() == {}

    def publish_documents(self, seeds):
        """As another engine does."""
        for seed in seeds:
            self._tier.put(codec.encode(make_chunk(seed)))

    def load_chunk(self, seed, **options):
        """Returns whether the host tier had it."""
        result = self._store.load([make_chunk(seed).info], **options)[0].result()
        return bool(result) and result.tier == "host"

    def learn_span(self, seed):
        if self._store.can_keep_learned((chunk := make_chunk(seed)).nbytes):
            self._store.save(chunk, is_learned=True).result()

    def add_one_off(self, kind):
        seed = next(self._new_seeds)
        if kind == "learned":
            return self.learn_span(seed)
        self.publish_documents([seed])
        if kind == "prefetched":
            self.load_chunk(seed, is_use=False)
        return self.load_chunk(seed)

    def measure_hit_rate(self, seeds, num_requests, rng):
        """Each request has one of `seeds`, and a one-off chunk."""
        num_hits = 0
        for _ in range(num_requests):
            self.add_one_off(rng.choice(["learned", "loaded", "prefetched"]))
            num_hits += self.load_chunk(rng.choice(seeds))
        return num_hits / num_requests


@pytest.fixture(params=["arena", pytest.param("heap", marks=pytest.mark.matrix)])
def engine(request, monkeypatch, make_empty_tier_settings, open_store, open_tier):
    capacity_bytes = CAPACITY_TOKENS * TOKEN_BYTES
    if request.param == "arena":
        arena = Arena(capacity_bytes)
        monkeypatch.setattr("kvblend.store.local_cache.create_arena", lambda *_: arena)
    settings = make_empty_tier_settings("redis")
    return Engine(open_store(host_gib=capacity_bytes / GIB, **settings), open_tier(**settings))


def fill_share(share, first_seed=0):
    """The seeds of consecutive chunks that take up to `share` of the capacity."""
    seeds, free_bytes = [], share * CAPACITY_TOKENS * TOKEN_BYTES
    while (free_bytes := free_bytes - make_chunk(first_seed + len(seeds)).nbytes) >= 0:
        seeds.append(first_seed + len(seeds))
    return seeds


def test_one_off_chunks_evict_no_document_that_was_just_stored_or_is_in_use(engine):
    engine.store_documents(seeds := fill_share(0.95))
    assert engine.measure_hit_rate(seeds, 250, random.Random(0)) == 1


def test_the_tier_follows_a_working_set_that_moves(engine):
    rng = random.Random(1)
    engine.store_documents(fill_share(1))
    for first_seed in (100, 200):
        engine.publish_documents(seeds := fill_share(0.8, first_seed))
        engine.measure_hit_rate(seeds, 5 * len(seeds), rng)
        assert engine.measure_hit_rate(seeds, 50, rng) >= 0.9


def test_a_loop_over_twice_the_capacity_keeps_a_part_resident(engine):
    engine.publish_documents(seeds := fill_share(2))
    hits = [engine.load_chunk(seed) for _ in range(4) for seed in seeds]
    assert sum(hits[-len(seeds) :]) / len(seeds) > 0.3  # 0 with LRU, and at best 0.5


def test_learned_spans_replace_idle_documents_and_each_other(engine, monkeypatch):
    def measure_hit_rate(seeds):
        for seed in seeds:
            engine.learn_span(seed)
            engine.load_chunk(seed)
        return sum(map(engine.load_chunk, seeds)) / len(seeds)

    engine.store_documents(fill_share(1))
    assert measure_hit_rate(fill_share(0.6, 100)) < 0.2
    with monkeypatch.context() as patch:
        patch.setattr(eviction, "RETENTION_SECONDS", 0)
        assert measure_hit_rate(fill_share(1, 200)) > 0.7
    assert measure_hit_rate(fill_share(0.6, 300)) > 0.7
