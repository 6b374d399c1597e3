"""Receiving a chunk into its final buffer, over one or several connections."""

import gc
import io
import threading
from contextlib import nullcontext
from dataclasses import replace
from typing import get_args

import pytest
import torch

from kvblend.chunk import Chunk
from kvblend.codecs import CodecName
from kvblend.store.base import GIB, CorruptChunkError
from kvblend.store.format import codec, receiver
from kvblend.store.format.receiver import Receiver
from kvblend.store.format.record import Record, allocate_payload
from kvblend.store.local_cache import LocalCache
from kvblend.store.tiers import eviction
from kvblend.store.tiers import redis as redis_tier
from tests.store.helpers import has_saved_kv, inject_arena, load_and_get_tier
from tests.utils.samples import is_bitwise_equal, make_chunk, make_chunk_info, make_record
from tests.utils.wait import wait_until

STRIPE_BYTES = 70_000
CAPACITY = 2**20


@pytest.fixture(autouse=True)
def small_stripes_and_no_retention(monkeypatch):
    monkeypatch.setattr(eviction, "RETENTION_SECONDS", 0)
    monkeypatch.setattr(receiver, "STRIPE_BYTES", STRIPE_BYTES)
    monkeypatch.setattr(redis_tier, "PART_BYTES", 30_000)


@pytest.fixture
def arena(monkeypatch):
    return inject_arena(monkeypatch, CAPACITY)


@pytest.fixture
def received_addresses(monkeypatch):
    """Of the buffers into which a store receives records."""
    addresses, allocate = [], LocalCache.allocate_payload

    def allocate_and_record(*arguments):
        addresses.append((buffer := allocate(*arguments)).ctypes.data)
        return buffer

    monkeypatch.setattr(LocalCache, "allocate_payload", allocate_and_record)
    return addresses


@pytest.fixture
def stripe_counts(monkeypatch):
    """Of the reads that use several connections."""
    counts, map_parallel = [], receiver.map_parallel

    def map_and_record(function, starts, num_threads):
        counts.append(len(starts))
        return map_parallel(function, starts, num_threads)

    monkeypatch.setattr(receiver, "map_parallel", map_and_record)
    return counts


def read_stripes(data, key, on_open=lambda: None, allocate=allocate_payload, size=STRIPE_BYTES):
    def open_range(byte_range):
        on_open()
        return nullcontext(io.BytesIO(data[byte_range.start : byte_range.stop]).readinto)

    stripe = range(size)
    first = io.BytesIO(data[: stripe.stop]).readinto
    return Receiver(allocate, 4).read_record(key, first, len(data), stripe, open_range)


def test_stripes_are_read_concurrently():
    record, barrier = make_record(1, num_tokens=250), threading.Barrier(3, timeout=30)
    data = record.data.tobytes()
    assert read_stripes(data, record.info.key, barrier.wait).data.tobytes() == data


@pytest.mark.parametrize("num_last_bytes", [1, 15, 16, 17])
def test_the_checksum_may_span_two_stripes(num_last_bytes):
    record = make_record(1, num_tokens=100)
    data, size = record.data.tobytes(), record.nbytes - num_last_bytes
    assert read_stripes(data, record.info.key, size=size).data.tobytes() == data
    with pytest.raises(CorruptChunkError, match="checksum"):
        read_stripes(data[:-1] + bytes([data[-1] ^ 1]), record.info.key, size=size)


def test_nothing_is_allocated_for_a_header_that_exceeds_the_stored_size():
    record = make_record(1, num_tokens=100)
    with pytest.raises(CorruptChunkError, match=f"declares {record.nbytes} bytes"):
        read_stripes(record.data[:-1].tobytes(), record.info.key, allocate=pytest.fail)


@pytest.mark.parametrize("has_arena", [False, True])
def test_the_host_tier_keeps_the_buffer_that_received_the_stripes(
    has_arena, shared_tier_settings, open_store, received_addresses, stripe_counts, request
):
    chunks = [make_chunk(seed, num_tokens=400) for seed in range(4)]
    writer = open_store(host_gib=0, **shared_tier_settings)
    assert [writer.save(chunk).result() for chunk in chunks] == [{}] * 4
    arena = has_arena and request.getfixturevalue("arena")
    store = open_store(host_gib=CAPACITY / GIB, **shared_tier_settings)
    for chunk in chunks:  # two fit, so the others evict
        assert store.load([chunk.info])[0].result().tier != "host"
        result = store.load([chunk.info], is_use=False)[0].result()
        assert (result.tier, result.chunk.kv.data_ptr()) == ("host", received_addresses[-1])
        assert is_bitwise_equal(result.chunk.kv, chunk.kv)
        assert not arena or arena.contains(result.chunk.kv)
        del result
    assert len(stripe_counts) == len(received_addresses) == 4
    assert min(stripe_counts) >= 6


@pytest.mark.parametrize("codec_name", get_args(CodecName))
def test_no_codec_is_copied_into_the_arena(codec_name, arena, tmp_path, open_store, monkeypatch):
    chunk, settings = (
        make_chunk(1, 100, codec=codec_name),
        {"codec": codec_name, "disk_path": str(tmp_path)},
    )
    assert open_store(host_gib=0, **settings).save(chunk).result() == {}
    monkeypatch.setattr(LocalCache, "copy_for_tier", lambda _, tier, chunk, origin: chunk)
    loaded = open_store(**settings).load([chunk.info])[0].result().chunk
    assert arena.contains(loaded.kv)
    assert has_saved_kv(loaded, chunk, codec_name)


def test_many_pending_loads_use_one_connection_each(
    make_empty_tier_settings, open_store, stripe_counts, monkeypatch
):
    store = open_store(host_gib=0, **make_empty_tier_settings("redis"))
    chunks, barrier = [make_chunk(seed, 100) for seed in range(8)], threading.Barrier(8, timeout=30)
    assert [store.save(chunk).result() for chunk in chunks] == [{}] * 8

    def allocate_together(_, header):
        barrier.wait()
        return allocate_payload(header)

    monkeypatch.setattr(LocalCache, "allocate_payload", allocate_together)
    assert all(future.result() for future in store.load([chunk.info for chunk in chunks]))
    assert stripe_counts == []


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_chunk_that_changes_between_stripes_is_not_corrupt(
    is_replaced, shared_tier_settings, open_tier
):
    tier, key = open_tier(**shared_tier_settings), make_chunk_info(1, 400).key
    tier.put(make_record(1, num_tokens=400))
    pending = [make_record(1, num_tokens=400, document="b")]

    def change_and_allocate(header):
        if pending:
            tier.remove([key])
            record = pending.pop()
            if is_replaced:
                tier.put(record)
        return allocate_payload(header)

    record = tier.get(key, receiver=Receiver(change_and_allocate, 4))
    assert (record and record.info.document) == ("b" if is_replaced else None)


@pytest.mark.parametrize("size_ratio", [1, 7, 100])
@pytest.mark.parametrize("is_truncated", [False, True])
def test_a_corrupt_record_evicts_no_more_than_a_valid_chunk_and_leaks_nothing(
    size_ratio, is_truncated, arena, tmp_path, open_store, open_tier, request
):
    gc.disable()
    request.addfinalizer(gc.enable)
    chunks = [make_chunk(seed, num_tokens=120) for seed in range(9)]
    store = open_store(host_gib=CAPACITY / GIB, disk_path=str(tmp_path))
    assert [store.save(chunk).result() for chunk in chunks[:8]] == [{}] * 8
    record = codec.encode(replace(chunks[8], kv=chunks[8].kv.repeat(size_ratio, 1, 1, 1, 1)))
    (tier := open_tier(disk_path=str(tmp_path))).put(Record(record.header, record.payload))
    if is_truncated:
        tier.get_path(record.info.key).write_bytes(record.data[:100_000])
    assert load_and_get_tier(store, 8, num_tokens=120) is None
    assert store.get_stats()["host"].chunks == (7 if size_ratio == 1 and not is_truncated else 8)
    store.clear()
    wait_until(lambda: arena.allocate(CAPACITY) is not None)


def test_a_tp_rank_receives_only_its_own_heads(make_empty_tier_settings, open_store, redis_server):
    settings, whole = make_empty_tier_settings("redis"), make_chunk(1, num_tokens=1000)
    shards = [
        Chunk(whole.info.with_tp_rank(rank), heads.contiguous())
        for rank, heads in enumerate(whole.kv.chunk(2, dim=2))
    ]
    stores = [open_store(host_gib=0, **settings) for _ in shards]
    for store, shard in zip(stores, shards, strict=True):
        assert store.save(shard).result() == {}
    for store, shard in zip(stores, shards, strict=True):
        redis_server.admin.config_resetstat()
        assert torch.equal(store.load([shard.info])[0].result().chunk.kv, shard.kv)
        assert 0.5 < redis_server.admin.info()["total_net_output_bytes"] / whole.nbytes < 0.55


@pytest.mark.parametrize("codec_name", ["lossless", "compact"])
def test_a_record_views_the_chunk_that_it_saves(codec_name):
    chunk = make_chunk(1, codec=codec_name)
    assert codec.encode(chunk).payload.ctypes.data == chunk.kv.data_ptr()
