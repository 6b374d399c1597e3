"""The registry's namespaces of LoRA adapters, which open and close while the engine runs."""

from contextlib import closing

import pytest
import torch

from kvblend.chunk import Chunk, as_token_ids
from kvblend.config import Settings
from kvblend.store.base import CacheEvent
from kvblend.store.format import codec
from kvblend.store.tiers.factory import open_tiers
from tests.matching.test_registry import DOCUMENT, TENANT, open_registry
from tests.utils.wait import wait_until


@pytest.fixture(autouse=True)
def limit_namespaces(monkeypatch):
    monkeypatch.setattr("kvblend.matching.registry.MAX_LORA_NAMESPACES", 2)
    monkeypatch.setattr("kvblend.matching.registry._LORA_INDEX_TIMEOUT_SECONDS", 60)


def open_and_match(registry, lora_digest):
    wait_until(lambda: registry.open_lora(lora_digest))
    return bool(registry.find_hits(as_token_ids(DOCUMENT), TENANT, "passage", lora_digest))


def test_shared_chunks_are_indexed_only_while_their_adapter_is_open(tmp_path):
    settings = Settings(disk_path=str(tmp_path))
    with open_registry(settings, ["model"]) as registry, closing(open_tiers(settings)[0]) as disk:
        for lora_digest in (None, "a"):
            (info,) = registry.chunk_document(DOCUMENT, TENANT, "passage", lora_digest)
            disk.write(codec.encode(Chunk(info, torch.zeros(1, 2, 1, len(info), 8))))
        wait_until(lambda: registry.num_chunks == 1)
        assert [open_and_match(registry, each) for each in "abc"] == [True, False, False]
        assert registry.num_chunks == 1
        assert open_and_match(registry, "a")


def test_closing_an_adapter_invalidates_its_chunks_in_memory():
    with open_registry(Settings(), []) as registry:
        (info,) = registry.chunk_document(DOCUMENT, TENANT, "passage", "a")
        registry.open_lora("a")
        registry.apply_worker_events([CacheEvent(info, "added")])
        assert [open_and_match(registry, each) for each in "baca"] == [False, True, False, True]
        assert registry.apply_shared_tier_events() == []
        assert not any(open_and_match(registry, each) for each in "bc")
        assert registry.apply_shared_tier_events() == [info]
        registry.apply_worker_events([CacheEvent(info, "added")])  # of a job that was running
        assert registry.apply_shared_tier_events() == [info]
        assert not open_and_match(registry, "a")
