"""The life cycle of documents in a running engine."""

from contextlib import closing
from itertools import count

import pytest

from kvblend.config import Settings
from kvblend.store.documents.tombstones import is_learned
from kvblend.store.documents.types import DocumentSelector
from kvblend.store.tiers.factory import open_tiers
from tests.connectors.vllm.helpers import RATIO, A, B, C, make_prompt
from tests.utils.engines import make_transfer_config, start_offline_engine
from tests.utils.models import random_token_ids
from tests.utils.samples import save_document
from tests.utils.wait import wait_until

pytestmark = pytest.mark.vllm

SEEDS = count()


def count_matched_tokens(engine, text):
    """Sends `text` in a new context, and lets the engine learn from it."""
    reply = engine.generate(make_prompt(text, seed=next(SEEDS)), max_tokens=1, **RATIO)
    engine.drain_background_jobs()
    return reply.usage["matched_tokens"]


def send_operation(engine, **options):
    return engine.generate([1], max_tokens=1, **options).usage


def test_a_memory_only_engine_replaces_checks_deletes_and_evicts(tiny_model, monkeypatch):
    monkeypatch.setattr("kvblend_vllm.scheduler.documents._EXCERPT_BATCH_SIZE", 4)
    with start_offline_engine(tiny_model, {"learn": True}) as engine:
        long_document = random_token_ids(800, 30)
        engine.store([long_document], name="a.md")
        assert count_matched_tokens(engine, long_document[500:]) > 230
        (first,) = engine.store([A], name="a.md")
        assert count_matched_tokens(engine, long_document[100:400]) == 0
        (second,) = engine.store([B], name="a.md")
        assert (count_matched_tokens(engine, A), count_matched_tokens(engine, B) > 190) == (0, True)
        assert send_operation(engine, check=["a.md", "b.md"])["documents"] == [
            {"document": second.usage["document"], "tiers": ["host"], "missing_tiers": []},
            {"document": None, "tiers": [], "missing_tiers": ["host"]},
        ]
        excerpt = B[20:180]
        assert [count_matched_tokens(engine, excerpt) > 0 for _ in range(3)][-1]
        assert send_operation(engine, delete=["a.md"], salt="other")["deleted_documents"] == 0
        assert send_operation(engine, delete=["a.md"])["deleted_documents"] == 1
        # The first prompt after the deletion must not count as a recurrence.
        assert [count_matched_tokens(engine, excerpt) for _ in range(2)] == [0, 0]

        host_tier = get_worker_store()._local_cache.tiers[0]
        host_tier.capacity_bytes = 5 * first.usage["stored_bytes"]
        engine.store([C], name="used")
        assert count_matched_tokens(engine, C)
        names = [str(seed) for seed in range(8)]
        for name in names:
            engine.store([random_token_ids(200, 10 + int(name))], name=name)
        statuses = send_operation(engine, check=["used", names[0], names[-1]])["documents"]
        assert [status["tiers"] for status in statuses] == [["host"], [], ["host"]]


def get_worker_store():
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    return get_kv_transfer_group()._worker._store


def test_only_stored_text_is_persisted_and_a_consumer_only_reads(tiny_model, tmp_path):
    settings = {"disk_path": str(tmp_path), "learn": True}
    with closing(open_tiers(Settings(**settings))[0]) as disk:
        with start_offline_engine(tiny_model, settings) as engine:
            assert [count_matched_tokens(engine, A) > 0 for _ in range(3)][-1]
            assert disk.list_keys() == []
            learned_infos = get_worker_store()._local_cache.list_infos()
            assert set(map(is_learned, learned_infos)) == {True}
            engine.store([A], name="a.md")
            engine.store([B], name="b.md")
            assert disk.documents.delete([DocumentSelector(name="a.md")]).documents == 1
            wait_until(lambda: get_worker_store().get_stats()["host"].chunks == 1)
            wait_until(lambda: engine.scheduler.connector._scheduler._registry.num_chunks == 1)
            assert [count_matched_tokens(engine, A) for _ in range(2)] == [0, 0]
            for scope, expected_count in (("model", 0), ("all_models", 1)):
                save_document(disk, "c.md", C)  # under another model id
                usage = send_operation(engine, delete=["c.md"], delete_scope=scope)
                assert usage["deleted_documents"] == expected_count
        entries = disk.lookup(disk.list_keys())
        assert len(entries) == 1

        config = make_transfer_config(**settings, share_learned=True) | {"kv_role": "kv_consumer"}
        with start_offline_engine(tiny_model, kv_transfer_config=config) as engine:
            wait_until(lambda: count_matched_tokens(engine, B))
            assert [count_matched_tokens(engine, C) > 0 for _ in range(3)][-1]
            assert "kv_consumer" in engine.generate(B, store=True).usage["error"]
            assert "kv_consumer" in send_operation(engine, delete=["b.md"])["error"]
            assert send_operation(engine, check=["b.md"])["documents"][0]["tiers"] == ["disk"]
        assert disk.lookup(disk.list_keys()) == entries
