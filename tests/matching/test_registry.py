from contextlib import closing

import pytest
import torch

from kvblend.chunk import Chunk, ChunkInfo, as_token_ids, get_tenant_id
from kvblend.config import Settings
from kvblend.matching.index import Hit
from kvblend.matching.registry import ChunkRegistry
from kvblend.store.base import CacheEvent
from kvblend.store.format import codec
from kvblend.store.tiers.factory import open_tiers
from kvblend.store.tiers.shared import ChunkFilter
from tests.utils.models import load_smol_tokenizer, random_token_ids
from tests.utils.wait import wait_until

TENANT = get_tenant_id(None)
DOCUMENT = random_token_ids(100, 0)


def open_registry(settings, fingerprints):
    return closing(ChunkRegistry(settings, load_smol_tokenizer(), fingerprints, 1024))


def make_info(fingerprint, token_ids):
    with open_registry(Settings(), [fingerprint]) as registry:
        model_id = registry.namespaces["passage"].model_id
    return ChunkInfo(model_id, TENANT, "0" * 64, as_token_ids(token_ids).tobytes())


@pytest.fixture
def settings(tmp_path):
    return Settings(disk_path=str(tmp_path))


@pytest.fixture
def registry(settings):
    with open_registry(settings, ["current", "legacy"]) as registry:
        yield registry


@pytest.fixture
def info(registry):
    (info,) = registry.chunk_document(DOCUMENT, TENANT, "passage")
    return info


def find_infos(registry, preamble="passage"):
    return [hit.info for hit in registry.find_hits(as_token_ids(DOCUMENT), TENANT, preamble)]


def test_a_chunk_matches_in_its_namespace_while_it_is_in_memory(registry, info):
    assert find_infos(registry) == []
    registry.apply_worker_events([CacheEvent(info, "added")])
    assert (find_infos(registry), registry.is_in_memory(info)) == ([info], True)
    assert find_infos(registry, "bos") == []
    registry.apply_worker_events([CacheEvent(info, "evicted")])
    assert (registry.num_chunks, registry.is_in_memory(info)) == (0, False)


def test_a_shared_chunk_survives_eviction_from_memory_but_not_deletion(registry, info, settings):
    with closing(open_tiers(settings)[0]) as disk:
        disk.write(codec.encode(Chunk(info, torch.zeros(1, 2, 1, len(info), 8))))
        wait_until(lambda: registry.apply_shared_tier_events() or find_infos(registry))
        registry.apply_worker_events([CacheEvent(info, "added"), CacheEvent(info, "evicted")])
        assert (find_infos(registry), registry.is_in_memory(info)) == ([info], False)
        registry.apply_worker_events([CacheEvent(info, "added")])
        disk.delete(ChunkFilter(document=info.document))
        assert wait_until(registry.apply_shared_tier_events) == [info]
    assert (find_infos(registry), registry.is_in_memory(info)) == ([], False)


def test_a_chunk_in_memory_survives_eviction_from_the_shared_tier(registry, info, settings):
    with closing(open_tiers(settings)[0]) as disk:
        registry.apply_worker_events([CacheEvent(info, "added")])
        disk.write(codec.encode(Chunk(info, torch.zeros(1, 2, 1, len(info), 8))))
        registry._catalog.poll_tier("disk")
        disk.remove([info.key])
        registry._catalog.poll_tier("disk")
    assert find_infos(registry) == [info]
    registry.apply_worker_events([CacheEvent(info, "evicted")])
    assert registry.num_chunks == 0


def test_after_a_reset_no_earlier_chunk_matches_even_if_it_is_reported_late(registry, info):
    registry.apply_worker_events([CacheEvent(info, "added")])
    registry.reset()
    registry.apply_worker_events([CacheEvent(info, "added")])
    assert (registry.num_chunks, find_infos(registry)) == (0, [])
    assert registry.chunk_document(DOCUMENT, TENANT, "passage")[0].key != info.key


def test_new_chunks_get_the_first_fingerprint(info):
    assert info.model == make_info("current", DOCUMENT).model != make_info("legacy", DOCUMENT).model


def test_a_shared_chunk_of_a_later_fingerprint_matches_until_a_reset(registry, settings):
    legacy = make_info("legacy", DOCUMENT)
    with closing(open_tiers(settings)[0]) as disk:
        disk.write(codec.encode(Chunk(legacy, torch.zeros(1, 2, 1, len(legacy), 8))))
    assert wait_until(lambda: registry.apply_shared_tier_events() or find_infos(registry)) == [
        legacy
    ]
    registry.reset()
    registry.apply_worker_events([CacheEvent(legacy, "added")])
    assert find_infos(registry) == []


def test_hits_of_several_fingerprints_are_merged_without_overlap(registry):
    prompt = random_token_ids(400, 1)
    infos = [
        make_info("legacy", prompt[:100]),
        make_info("current", prompt[:100]),
        make_info("legacy", prompt[60:200]),
        make_info("current", prompt[200:300]),
        make_info("another model", prompt[300:]),
    ]
    registry.apply_worker_events([CacheEvent(info, "added") for info in infos])
    assert registry.find_hits(as_token_ids(prompt), TENANT, "passage") == [
        Hit(infos[1], 0, 100),
        Hit(infos[2], 100, 200, offset=40),
        Hit(infos[3], 200, 300),
    ]


def test_an_idle_registry_indexes_new_chunks_and_drops_copies_of_deleted_ones(
    registry, info, settings
):
    excerpt = make_info("current", DOCUMENT[20:80])
    with closing(open_tiers(settings)[0]) as disk:
        disk.write(codec.encode(Chunk(info, torch.zeros(1, 2, 1, len(info), 8))))
        registry.apply_worker_events([CacheEvent(excerpt, "added")])
        wait_until(lambda: registry.num_chunks == 2)
        disk.delete(ChunkFilter(document=info.document))
        wait_until(lambda: registry.num_chunks == 0)
    assert registry.apply_shared_tier_events() == [excerpt]
    assert registry.get_deletion_epoch(TENANT) == 1
