"""Capacity and eviction in the memory and disk tiers. Redis applies its own policy."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvblend.chunk import get_tenant_id
from kvblend.store.base import TierFullError
from kvblend.store.format import codec
from kvblend.store.tiers import disk
from kvblend.store.tiers.disk import DiskTier
from kvblend.store.tiers.memory import MemoryTier
from tests.utils.samples import make_chunk_info, make_learned_chunk, make_record
from tests.utils.wait import wait_until

RECORD_BYTES = make_record(0).nbytes


@pytest.fixture(params=["memory", "disk"])
def eight_chunk_tier(request, tmp_path, close_after_test):
    if request.param == "memory":
        return MemoryTier("host", 8 * RECORD_BYTES)
    return close_after_test(DiskTier(str(tmp_path), 8 * RECORD_BYTES))


def get_cached_seeds(tier, seeds, **labels):
    return [seed for seed in seeds if tier.get(make_chunk_info(seed, **labels).key)]


def test_a_scan_evicts_only_its_own_chunks(eight_chunk_tier):
    for seed in range(64):
        eight_chunk_tier.put(make_record(seed))
        if seed < 4:
            assert get_cached_seeds(eight_chunk_tier, [seed])
    assert get_cached_seeds(eight_chunk_tier, range(64)) == [0, 1, 2, 3, 60, 61, 62, 63]


def test_a_new_working_set_evicts_the_old_one(eight_chunk_tier):
    for seed in range(0, 24, 2):
        eight_chunk_tier.put(make_record(seed))
        eight_chunk_tier.put(make_record(seed + 1))
        assert len(get_cached_seeds(eight_chunk_tier, [seed, seed + 1])) == 2
    assert get_cached_seeds(eight_chunk_tier, range(24)) == list(range(16, 24))


def test_an_oversized_chunk_evicts_nothing(eight_chunk_tier):
    eight_chunk_tier.put(make_record(1))
    with pytest.raises(TierFullError, match="capacity"):
        eight_chunk_tier.put(make_record(2, num_tokens=512))
    assert get_cached_seeds(eight_chunk_tier, [1])


def test_pinned_chunks_are_not_evicted_and_can_fill_the_disk(tmp_path, close_after_test):
    tier = close_after_test(DiskTier(str(tmp_path), 2 * RECORD_BYTES))
    for seed in range(5):
        tier.put(make_record(seed))
        tier.pin([make_chunk_info(0).key, make_chunk_info(4).key], True)
    with pytest.raises(TierFullError):
        tier.put(make_record(5))
    assert get_cached_seeds(tier, range(6)) == [0, 4]
    assert len(list(tmp_path.rglob("*.safetensors"))) == 2


def test_a_tenant_over_its_quota_evicts_only_its_own_chunks(tmp_path, close_after_test):
    tier = close_after_test(
        DiskTier(str(tmp_path), 8 * RECORD_BYTES, tenant_quota_bytes=2 * RECORD_BYTES)
    )
    tier.put(make_record(0))
    for seed in range(12):
        tier.put(make_record(seed, tenant=get_tenant_id("over-quota")))
    assert get_cached_seeds(tier, range(12), tenant=get_tenant_id("over-quota")) == [10, 11]
    assert get_cached_seeds(tier, [0])


def test_a_learned_chunk_evicts_no_recently_stored_document_from_the_disk(
    tmp_path, close_after_test, monkeypatch
):
    tier = close_after_test(DiskTier(str(tmp_path), 8 * RECORD_BYTES))
    first, second = (codec.encode(make_learned_chunk(range(each, each + 30))) for each in (0, 1))
    tier.put(first)
    for seed in range(7):
        tier.put(make_record(seed))
    tier.put(second)  # it evicts `first`
    with pytest.raises(TierFullError, match="recently stored"):
        tier.put(first)
    assert tier.get_usage()[0] == 8
    monkeypatch.setattr(disk, "RETENTION_SECONDS", 0)
    tier.put(first)
    assert get_cached_seeds(tier, range(7)) == list(range(1, 7))


def test_a_chunk_in_memory_expires():
    removed_infos = []
    tier = MemoryTier("host", 8 * RECORD_BYTES, ttl=0.1, on_removed=removed_infos.append)
    tier.put(make_record(1))
    wait_until(lambda: not get_cached_seeds(tier, [1]))
    assert (removed_infos, tier.used_bytes) == ([make_chunk_info(1)], 0)


RECORDS = [make_record(seed, num_tokens=16 * (1 + seed % 3)) for seed in range(10)]
OPERATIONS = ["stored", "loaded", "learned", "get", "remove"]


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from(OPERATIONS), st.sampled_from(RECORDS))))
def test_used_bytes_is_exact_and_within_the_capacity(operations):
    expected = set()
    tier = MemoryTier("host", 6 * RECORD_BYTES, on_removed=lambda info: expected.remove(info.key))
    for operation, record in operations:
        key = record.info.key
        if operation == "get":
            assert tier.get(key) is (record if key in expected else None)
        elif operation == "remove":
            tier.remove([key])
        else:
            with suppress(TierFullError):
                tier.put(record, operation)
                expected.add(key)
        assert {cached.info.key for cached in tier.items()} == expected
        assert (
            tier.used_bytes == sum(cached.nbytes for cached in tier.items()) <= tier.capacity_bytes
        )
