import os
import subprocess
import sys
import threading

import pytest
import torch

from kvblend.config import Settings
from kvblend.errors import ConfigError
from kvblend.store import tiered_store
from kvblend.store.base import GIB, CacheEvent
from kvblend.store.catalog import Catalog
from kvblend.store.format import codec
from kvblend.store.tiered_store import TieredStore
from kvblend.store.tiers.disk import DiskTier
from kvblend.store.tiers.factory import check_tiers
from kvblend.store.tiers.shared import ChunkFilter
from tests.store.helpers import load_and_get_tier
from tests.utils.samples import (
    CPU,
    MODEL,
    is_bitwise_equal,
    make_chunk,
    make_chunk_info,
    make_record,
)
from tests.utils.wait import wait_until

CHUNK_GIB = make_chunk(0).nbytes / GIB


@pytest.fixture
def hanging_disk(monkeypatch):
    """Reads and writes block until the event is set."""
    released = threading.Event()
    for name in ("read", "write"):

        def call_when_released(*arguments, method=getattr(DiskTier, name), **options):  # noqa: B008
            released.wait()
            return method(*arguments, **options)

        monkeypatch.setattr(DiskTier, name, call_when_released)
    yield released
    released.set()


def test_a_memory_only_store_resolves_immediately_and_starts_no_thread(open_store, open_catalog):
    initial_threads = set(threading.enumerate())
    store = open_store()
    assert open_catalog().take_events() == []
    assert store.save(make_chunk(1)).result(0) == {}
    hit, miss = (
        future.result(0) for future in store.load([make_chunk_info(1), make_chunk_info(2)])
    )
    assert (hit.tier, miss) == ("host", None)
    assert set(threading.enumerate()) <= initial_threads
    stats = store.get_stats()["host"]
    assert (stats.chunks, stats.bytes, stats.hits) == (1, make_chunk(1).nbytes, 1)


def test_events_describe_the_union_of_the_memory_tiers(open_store):
    store = open_store(device_gib=CHUNK_GIB, host_gib=2 * CHUNK_GIB)
    for seed in (1, 2, 2):
        store.save(make_chunk(seed))
    assert [load_and_get_tier(store, 1), load_and_get_tier(store, 1)] == ["host", "device"]
    store.save(make_chunk(3))
    store.invalidate([make_chunk_info(1), make_chunk_info(9)])
    store.clear()
    expected = [(1, "added"), (2, "added"), (3, "added"), (2, "evicted")]
    expected += [(1, "evicted"), (3, "evicted")]
    assert store.take_events() == [
        CacheEvent(make_chunk_info(seed), kind) for seed, kind in expected
    ]
    assert store.take_events() == []


def test_a_save_fails_if_the_chunk_fits_no_tier(open_store, make_empty_tier_settings):
    assert "capacity" in open_store(host_gib=CHUNK_GIB / 2).save(make_chunk(1)).result()["host"]
    assert open_store(host_gib=0).save(make_chunk(1)).result()
    assert open_store(device_gib=CHUNK_GIB / 2).save(make_chunk(1)).result() == {}
    store = open_store(host_gib=CHUNK_GIB / 2, **make_empty_tier_settings("disk"))
    assert store.save(make_chunk(1)).result() == {}


def test_another_worker_loads_and_promotes_a_saved_chunk(
    shared_tier_settings, open_store, monkeypatch
):
    with torch.inference_mode():
        chunk = make_chunk(1)
    assert open_store(**shared_tier_settings).save(chunk).result() == {}
    other_store = open_store(**shared_tier_settings)
    name = list(other_store.get_stats())[-1]
    assert [load_and_get_tier(other_store, 1), load_and_get_tier(other_store, 2)] == [name, None]
    assert other_store.get_stats()[name].hit_bytes == chunk.nbytes
    wait_until(lambda: load_and_get_tier(other_store, 1) == "host")
    monkeypatch.delattr(codec, "encode")  # a chunk that the tier has is not encoded again
    assert other_store.save(chunk).result() == {}


def test_keys_are_the_same_in_another_process(make_empty_tier_settings, open_store):
    settings = (
        make_empty_tier_settings("disk")
        | make_empty_tier_settings("redis")
        | make_empty_tier_settings("service")
    )
    assert open_store(**settings).save(make_chunk(1, tp_rank=1)).result() == {}
    script = f"""
import sys
from kvblend.chunk import ChunkInfo
from kvblend.config import Settings
from kvblend.store.tiers.factory import open_tiers
import kvblend.store.catalog, kvblend.service.server
key = {make_chunk_info(1, tp_rank=1)}.key
assert all(tier.get(key) for tier in open_tiers(Settings(**{settings})))
assert "torch" not in sys.modules
"""
    environment = os.environ | {"PYTHONHASHSEED": "12345"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


def test_int8_halves_the_stored_bytes_and_leaves_memory_tiers_lossless(
    make_empty_tier_settings, open_store, open_tier
):
    settings, original = make_empty_tier_settings("redis"), make_chunk(1, num_tokens=256)
    store = open_store(codec="int8", **settings)
    assert store.save(original).result() == {}
    assert is_bitwise_equal(store.load([original.info])[0].result().chunk.kv, original.kv)
    assert open_tier(**settings).get(original.info.key).nbytes < 0.52 * original.nbytes
    result = open_store(**settings).load([original.info])[0].result()
    torch.testing.assert_close(result.chunk.kv, original.kv, atol=0.04, rtol=0)


@pytest.mark.parametrize("kind", [None, "disk"])
def test_a_working_set_of_eight_times_the_capacity(kind, make_empty_tier_settings, open_store):
    tier_settings = make_empty_tier_settings(kind) | {"disk_gib": 4.2 * CHUNK_GIB} if kind else {}
    store = open_store(device_gib=CHUNK_GIB, host_gib=2 * CHUNK_GIB, **tier_settings)
    for seed in range(32):
        assert store.save(make_chunk(seed)).result() == {}
        assert load_and_get_tier(store, seed)
        load_and_get_tier(store, seed * 7 % 32)
    resident = set()
    for event in store.take_events():
        assert (event.info in resident) == (event.kind == "evicted")
        resident ^= {event.info}
    assert 2 <= len(resident) <= 3
    assert 2 <= sum(bool(load_and_get_tier(store, seed)) for seed in range(32)) <= 7


def test_a_deletion_propagates_to_an_idle_workers_memory_and_disk(
    make_empty_tier_settings, open_store, open_tier
):
    disk_settings = make_empty_tier_settings("disk")
    redis_settings = make_empty_tier_settings("redis")
    store = open_store(**disk_settings, **redis_settings)
    for seed in (1, 2):
        store.save(make_chunk(seed)).result()
    open_tier(**redis_settings).delete(ChunkFilter(document=make_chunk_info(1).document))
    wait_until(lambda: open_tier(**disk_settings).read_deletions(None).deletions)
    assert store.get_stats()["host"].chunks == 1
    assert open_tier(**disk_settings).list_keys() == [make_chunk_info(2).key]


def test_a_new_worker_applies_earlier_deletions_but_keeps_later_saves(
    make_empty_tier_settings, open_store, open_tier
):
    settings = make_empty_tier_settings("disk"), make_empty_tier_settings("redis")
    disk, redis = (open_tier(**tier_settings) for tier_settings in settings)
    disk.put(make_record(1))
    disk.put(make_record(2))
    redis.delete(ChunkFilter(model=MODEL))
    disk.put(make_record(2))
    open_store(**settings[0], **settings[1])
    wait_until(lambda: disk.list_keys() == [make_chunk_info(2).key])


def test_invalidate_cancels_the_promotion_of_a_pending_load(
    make_empty_tier_settings, open_store, open_tier, request
):
    settings = make_empty_tier_settings("disk")
    open_tier(**settings).put(make_record(1))
    released = request.getfixturevalue("hanging_disk")
    store = open_store(**settings)
    first, second = store.load([make_chunk_info(1), make_chunk_info(1)])
    assert first is second
    assert not first.cancel()
    store.invalidate([make_chunk_info(1)])
    released.set()
    assert first.result().tier == "disk"
    assert store.take_events() == []


def test_a_hung_disk_times_out_and_is_then_skipped(
    make_empty_tier_settings, open_store, hanging_disk, monkeypatch
):
    monkeypatch.setattr(tiered_store, "LOAD_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(tiered_store, "SAVE_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(tiered_store, "MAX_PENDING_WRITE_BYTES", 2 * make_chunk(0).nbytes)
    store = open_store(
        host_gib=0, **make_empty_tier_settings("disk"), **make_empty_tier_settings("redis")
    )
    save_futures = [store.save(make_chunk(0)), store.save(make_chunk(1))]
    load_futures = store.load([make_chunk_info(seed) for seed in range(10)])
    assert [future.result() for future in save_futures] == [
        {"disk": f"write of chunk {make_chunk_info(seed).key} timed out after 1 s"}
        for seed in (0, 1)
    ]
    assert [future.result() for future in load_futures] == [None] * 10
    expected_message = f"the write queue is full ({2 * make_chunk(0).nbytes} bytes)"
    assert store.save(make_chunk(2)).result() == {"disk": expected_message}
    assert load_and_get_tier(store, 1) == "redis"
    hanging_disk.set()
    wait_until(lambda: load_and_get_tier(store, 1) == "disk")


def test_closing_resolves_every_future(make_empty_tier_settings, hanging_disk, monkeypatch):
    monkeypatch.setattr(tiered_store, "CLOSE_TIMEOUT_SECONDS", 0.1)
    store = TieredStore(Settings(**make_empty_tier_settings("disk")), CPU)
    save_future, load_future = store.save(make_chunk(1)), store.load([make_chunk_info(2)])[0]
    store.close()
    assert list(save_future.result(0)) == ["disk"]
    assert load_future.result(0) is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("redis_url", "http://user:hunter2@127.0.0.1"),
        ("redis_url", "redis://user:hunter2/x@127.0.0.1"),
        ("redis_url", "redis://:hunter2@127.0.0.1?no_such_option=1"),
        ("redis_url", "redis://:hunter2@127.0.0.1/zero"),
        ("store_url", "127.0.0.1:8470"),
        ("store_url", "http://user:hunter2@127.0.0.1"),
        ("store_url", "http://127.0.0.1:hunter2"),
        ("disk_path", f"{__file__}/below-a-file"),
    ],
)
def test_the_error_for_an_invalid_setting_names_it_and_omits_the_password(name, value):
    settings = Settings(**{name: value})
    for build in (lambda: TieredStore(settings, CPU), lambda: Catalog(settings, [MODEL])):
        with pytest.raises(ConfigError, match=name) as error:
            build()
        assert "hunter2" not in str(error.value)


def test_the_error_for_a_missing_extra_names_it(monkeypatch, make_empty_tier_settings):
    settings = Settings(**make_empty_tier_settings("redis"))
    monkeypatch.setitem(sys.modules, "kvblend.store.tiers.redis", None)
    with pytest.raises(ConfigError, match=r"redis_url.*kvblend\[redis\]"):
        TieredStore(settings, CPU)


def test_check_tiers_reports_every_tier(make_empty_tier_settings):
    settings = Settings(
        **make_empty_tier_settings("disk"),
        **make_empty_tier_settings("cluster"),
        **make_empty_tier_settings("service"),
    )
    assert check_tiers(settings) == {"disk": None, "redis": None, "service": None}
