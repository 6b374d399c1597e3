"""The behaviour common to all tiers, and the contract of `SharedTier`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kvblend.chunk import compute_digest, get_tenant_id
from kvblend.store.tiers.memory import MemoryTier
from kvblend.store.tiers.shared import ChunkFilter
from tests.store.helpers import S3_KIND
from tests.utils.samples import MODEL, make_chunk_info, make_record
from tests.utils.wait import wait_until


@pytest.fixture(params=["memory", "disk", "redis", "cluster", "service", "remote service", S3_KIND])
def any_tier(request, make_empty_tier_settings, open_tier):
    if request.param == "memory":
        return MemoryTier("host", 2**30)
    return open_tier(**make_empty_tier_settings(request.param))


@pytest.fixture
def tier(shared_tier_settings, open_tier):
    return open_tier(**shared_tier_settings)


def test_a_chunk_is_readable_until_it_is_removed(any_tier):
    large, other = make_record(1, num_tokens=4096), make_record(2)
    assert any_tier.get(large.info.key) is None
    for record in (large, other, large):
        any_tier.put(record)
    actual = any_tier.get(large.info.key)
    assert actual.info == large.info
    assert actual.data.tobytes() == large.data.tobytes()
    any_tier.remove([large.info.key, make_chunk_info(3).key])
    any_tier.remove([])
    assert any_tier.get(large.info.key) is None
    assert any_tier.get(other.info.key).info == other.info


def test_another_tenant_model_or_tp_rank_misses(any_tier):
    any_tier.put(make_record(1))
    for label in (
        {"tenant": get_tenant_id("other")},
        {"model": compute_digest("other")},
        {"tp_rank": 1},
    ):
        assert any_tier.get(make_chunk_info(1, **label).key) is None


def test_concurrent_writes_of_the_same_chunks_are_atomic(any_tier):
    records = [make_record(seed, num_tokens=1024) for seed in range(3)]

    def put_and_verify(record):
        any_tier.put(record)
        return any_tier.get(record.info.key).data.tobytes() == record.data.tobytes()

    with ThreadPoolExecutor(6) as executor:
        assert all(executor.map(put_and_verify, records * 6))


def test_entries_describe_chunks(tier):
    record = make_record(1, tp_rank=3)
    assert not tier.refresh_ttl(record.info.key)
    tier.put(record)
    (first,) = tier.lookup([record.info.key, make_chunk_info(2).key])
    assert (first.to_info(), first.nbytes, first.pinned) == (record.info, record.nbytes, False)
    assert tier.list_keys() == [record.info.key]
    assert tier.refresh_ttl(record.info.key)
    tier.pin([record.info.key, make_chunk_info(2).key], True)
    (second,) = tier.select(ChunkFilter())
    assert second.pinned
    assert second.stored > first.stored
    tier.pin([record.info.key], False)
    assert not tier.lookup([record.info.key])[0].pinned


def test_the_journal_lists_saved_and_removed_keys(tier):
    tier.put(make_record(1))
    first_page = tier.read_journal(None)
    assert first_page.changes == {}
    tier.put(make_record(2))
    tier.remove([make_chunk_info(1).key])
    page = tier.read_journal(first_page.cursor)
    assert page.changes == {make_chunk_info(2).key: True, make_chunk_info(1).key: False}
    assert tier.read_journal(page.cursor).changes == {}


def test_delete_by_document_tenant_or_model(tier):
    tenant, model = get_tenant_id("acme"), compute_digest("other")
    other_record = make_record(4)
    for record in (
        make_record(1),
        make_record(1, tp_rank=1),
        make_record(2, tenant=tenant),
        make_record(3, model=model),
    ):
        tier.put(record)
        tier.pin([record.info.key], True)
    tier.put(other_record)
    cursor = tier.read_deletions(None).cursor
    filters = [
        ChunkFilter(document=make_chunk_info(1).document),
        ChunkFilter(tenant=tenant, model=MODEL),
        ChunkFilter(tenant=tenant),
        ChunkFilter(model=model),
    ]
    assert [tier.delete(chunk_filter) for chunk_filter in filters] == [2, 1, 0, 1]
    assert tier.list_keys() == [other_record.info.key]
    assert tier.get(make_chunk_info(1).key) is None
    page = tier.read_deletions(cursor)
    assert [deletion.selector for deletion in page.deletions] == filters
    assert tier.read_deletions(page.cursor).deletions == []


@pytest.mark.parametrize("kind", ["disk", "redis", S3_KIND])
def test_only_unpinned_chunks_expire(kind, make_empty_tier_settings, open_tier):
    tier = open_tier(**make_empty_tier_settings(kind), ttl_seconds=1)
    pinned_key, unpinned_key = make_chunk_info(1).key, make_chunk_info(2).key
    tier.put(make_record(1))
    tier.pin([pinned_key], True)
    tier.put(make_record(1))
    tier.put(make_record(2))
    wait_until(lambda: tier.get(unpinned_key) is None)
    assert tier.get(pinned_key)
    tier.pin([pinned_key], False)

    def is_empty():
        tier.read_journal(tier.read_journal(None).cursor)  # a poll removes expired chunks
        return tier.list_keys() == []

    wait_until(is_empty)
