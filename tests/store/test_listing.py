"""`stream_keys` and `stream_entries`, with which an engine lists a large store."""

import io
from http.client import IncompleteRead
from itertools import chain

import msgspec
import pytest

from kvblend.chunk import compute_digest
from kvblend.store.tiers import disk_index, redis, service_listing, shared
from kvblend.store.tiers.service_protocol import KeysResponse
from tests.utils.samples import make_record


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    for module in (disk_index, redis, shared):
        monkeypatch.setattr(module, "MAX_BATCH_SIZE", 2)
    monkeypatch.setattr(service_listing, "_KEYS_SLICE_BYTES", 50)


def test_the_streams_equal_list_keys_and_lookup(shared_tier_settings, open_tier):
    tier = open_tier(**shared_tier_settings)
    assert not any(tier.stream_keys()) and not any(tier.stream_entries([]))
    keys = []
    for record in map(make_record, range(9)):
        tier.put(record)
        keys.append(record.info.key)
    tier.remove(keys[2:6])
    tier.pin(keys[:1], True)
    assert set(chain(*tier.stream_keys())) == set(tier.list_keys()) == {*keys[:2], *keys[6:]}
    assert set(chain(*tier.stream_entries(keys))) == set(tier.lookup(keys))
    next(tier.stream_entries(keys))  # the connection of an abandoned stream is not reused
    assert len(tier.lookup(keys)) == 5


def test_redis_streams_past_entries_that_it_cannot_read(
    make_empty_tier_settings, open_tier, redis_server
):
    tier = open_tier(**make_empty_tier_settings("redis"))
    tier.put(record := make_record(1))
    keys = [compute_digest(1), compute_digest(2), record.info.key]
    redis_server.admin.set(redis.get_chunk_name(keys[0]), "not a hash")
    redis_server.admin.hset(redis.get_chunk_name(keys[1]), "entry", "corrupt")
    assert [entry.key for entry in chain(*tier.stream_entries(keys))] == keys[2:]


def test_a_truncated_list_of_keys_is_an_error():
    body = msgspec.json.encode(KeysResponse([compute_digest(seed) for seed in range(3)]))
    for length in (0, 76, len(body) - 1):
        with pytest.raises(IncompleteRead):
            list(service_listing.read_keys(io.BytesIO(body[:length]).read))
