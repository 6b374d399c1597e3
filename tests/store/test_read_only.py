"""With `read_only`, an engine loads chunks and changes nothing."""

import time

import pytest

from kvblend.store.tiers.shared import ChunkFilter
from tests.store.helpers import assert_next_events, load_and_get_tier
from tests.utils.samples import make_chunk, make_chunk_info, make_record
from tests.utils.wait import wait_until


def stat_files(directory):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in directory.rglob("*")}


def test_a_reader_changes_neither_the_disk_nor_redis(
    make_empty_tier_settings, open_tier, open_store, open_catalog, redis_server, tmp_path
):
    disk_settings, redis_settings = map(make_empty_tier_settings, ("disk", "redis"))
    disk, redis = open_tier(**disk_settings), open_tier(**redis_settings)
    for seed in (1, 2, 3):
        disk.put(make_record(seed))
    disk.get_path(make_chunk_info(3).key).write_bytes(b"corrupt")
    disk.close()
    redis.put(make_record(2))
    redis.put(make_record(4))
    redis.delete(ChunkFilter(document=make_chunk_info(2).document))
    files = stat_files(tmp_path)
    num_changes = redis_server.admin.info()["rdb_changes_since_last_save"]

    settings = disk_settings | redis_settings | {"read_only": True, "share_learned": True}
    store, catalog, keys = open_store(**settings), open_catalog(**settings), set()

    def lists_the_undeleted_chunks():
        for event in catalog.take_events():
            (keys.add if event.kind == "added" else keys.discard)(event.info.key)
        return keys == {make_chunk_info(seed).key for seed in (1, 3, 4)}

    wait_until(lists_the_undeleted_chunks)
    assert [load_and_get_tier(store, seed) for seed in (1, 3, 4)] == ["disk", None, "redis"]
    for seed in (1, 5):
        store.save(make_chunk(seed), is_learned=True).result()
        store.save(make_chunk(seed)).result()
    time.sleep(0.2)  # several polls
    assert stat_files(tmp_path) == files
    assert redis_server.admin.info()["rdb_changes_since_last_save"] == num_changes


@pytest.mark.parametrize("is_writer_open", [False, True])
def test_a_reader_finds_a_directory_that_is_created_later(
    is_writer_open, open_tier, open_catalog, tmp_path
):
    settings = {"disk_path": str(tmp_path / "store?#%")}
    catalog = open_catalog(**settings, read_only=True)
    catalog.poll_tier("disk")
    assert not list(tmp_path.iterdir())
    writer = open_tier(**settings)
    for seed in (1, 2):
        writer.put(make_record(seed))
        if not is_writer_open:
            writer.close()
        assert_next_events(catalog, added=[seed])
