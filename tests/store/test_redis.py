import io
import socket
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import redis
from hypothesis import given, settings
from hypothesis import strategies as st

from kvblend.config import Settings
from kvblend.store.base import TierError, TierFullError, TierUnavailableError
from kvblend.store.documents.types import DocumentSelector
from kvblend.store.sync.key_tracker import KeyTracker
from kvblend.store.tiers.factory import check_tiers
from kvblend.store.tiers.redis import get_chunk_name
from kvblend.store.tiers.redis_client import SOCKET_TIMEOUT_SECONDS, PartStream, RedisClient
from kvblend.store.tiers.shared import ChunkFilter
from tests.store.helpers import poll_until_keys_equal
from tests.utils.samples import make_chunk_info, make_record, save_document
from tests.utils.servers import Redis, create_certificate, find_free_port
from tests.utils.wait import wait_until

ACL = "~kvblend:* +@read +@write -@dangerous +eval +select +command +cluster|slots"


def test_tls_and_a_user_with_the_documented_acl(tmp_path, open_tier):
    cert, key = create_certificate(tmp_path)
    port = find_free_port()
    tls_options = ["--tls-port", port, "--tls-cert-file", cert, "--tls-key-file", key]
    with Redis(tmp_path, *tls_options, "--tls-auth-clients", "no") as server:
        server.admin.execute_command("ACL", "SETUSER", "kv", "on", ">p@ss", *ACL.split())
        url = f"rediss://kv:p%40ss@127.0.0.1:{port}/2?ssl_ca_certs={cert}"
        tier, record = open_tier(redis_url=url), make_record(1, num_tokens=4096)
        tier.put(record)
        tier.pin([record.info.key], True)
        assert tier.get(record.info.key).data.tobytes() == record.data.tobytes()
        assert KeyTracker(tier).poll() == {record.info.key: True}
        assert tier.delete(ChunkFilter()) == len(tier.read_deletions(None).deletions) == 1
        error_message = check_tiers(Settings(redis_url=url.replace("p%40ss", "hunter2")))["redis"]
        assert "password" in error_message
        assert "hunter2" not in error_message
        assert "certificate" in check_tiers(Settings(redis_url=url.partition("?")[0]))["redis"]


def test_a_unix_socket(tmp_path, open_tier):
    with Redis(tmp_path, "--unixsocket", tmp_path / "s"):
        tier = open_tier(redis_url=f"unix://{tmp_path}/s")
        tier.put(make_record(1))
        assert tier.get(make_chunk_info(1).key).info == make_chunk_info(1)


def test_redis_evicts_whole_unpinned_chunks_and_a_key_tracker_detects_it(tmp_path, open_tier):
    with Redis(tmp_path, "--maxmemory", "6mb", "--maxmemory-policy", "volatile-lru") as server:
        tier = open_tier(redis_url=server.url)
        key_tracker = KeyTracker(tier)
        records = [make_record(seed, num_tokens=100) for seed in range(400)]
        tier.put(records[0])
        tier.pin([records[0].info.key], True)
        for record in records[1:]:
            try:
                tier.put(record)
            except TierError as error:
                assert "full" in str(error)
            key_tracker.poll()
        server.admin.config_set("maxmemory", 0)
        keys = set(tier.list_keys())
        assert 10 < len(keys) < 60
        assert records[0].info.key in keys
        assert all(tier.get(key) for key in keys)
        poll_until_keys_equal(key_tracker, keys)


def test_a_chunk_takes_about_its_size_in_redis(make_empty_tier_settings, open_tier, redis_server):
    open_tier(**make_empty_tier_settings("redis")).put(record := make_record(1, num_tokens=4096))
    used_bytes = redis_server.admin.memory_usage(get_chunk_name(record.info.key), samples=0)
    assert used_bytes < 1.03 * record.nbytes


def test_a_corrupt_entry_is_removed(make_empty_tier_settings, open_tier, redis_server):
    tier = open_tier(**make_empty_tier_settings("redis"))
    tier.put(make_record(1))
    redis_server.admin.hset(get_chunk_name(make_chunk_info(1).key), "entry", b"\xc1")
    assert tier.lookup([make_chunk_info(1).key]) == []
    assert tier.list_keys() == []


def test_a_cluster_distributes_chunks_and_a_slot_can_migrate(
    make_empty_tier_settings, open_tier, cluster
):
    url = make_empty_tier_settings("cluster")["redis_url"].replace("//", "//kv:pass@")
    for node in cluster:
        node.admin.execute_command("ACL", "SETUSER", "kv", "on", ">pass", *ACL.split())
    tier, listing_tier = open_tier(redis_url=url), open_tier(redis_url=url)
    for seed in range(24):
        tier.put(make_record(seed))
    assert len(listing_tier.list_keys()) == 24
    names = [node.admin.keys(get_chunk_name("*")) for node in cluster]
    assert all(names)
    source, target, name = cluster[0].admin, cluster[1].admin, names[0][0]
    slot = source.execute_command("CLUSTER", "KEYSLOT", name)
    source_id, target_id = (node.execute_command("CLUSTER", "MYID") for node in (source, target))
    target.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    source.migrate("127.0.0.1", cluster[1].port, name, 0, 5000)
    for node in (target, source, cluster[2].admin):
        node.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target_id)
    assert all(tier.get(make_chunk_info(seed).key) for seed in range(24))
    assert len(list(listing_tier.select(ChunkFilter()))) == 24


def test_a_cluster_recovers_from_a_node_failure(make_empty_tier_settings, open_tier, cluster):
    tier = open_tier(**make_empty_tier_settings("cluster"))
    records = [make_record(seed) for seed in range(12)]

    def count_failures():
        num_failures = 0
        for record in records:
            try:
                tier.put(record)
                assert tier.get(record.info.key)
            except TierError:
                num_failures += 1
        return num_failures

    assert count_failures() == 0
    cluster[2].kill()
    assert 0 < count_failures() < 12
    cluster[2].start()
    wait_until(lambda: count_failures() == 0)


def test_redis_py_exposes_the_socket_of_a_pooled_connection(redis_server, close_after_test):
    """`PartStream` reads RESP2 replies from redis-py's private `_sock`."""
    pool = close_after_test(RedisClient(redis_server.url)).get_node("name").connection_pool
    connection = pool.get_connection()
    assert isinstance(connection._sock, socket.socket)
    assert connection._sock.gettimeout() == SOCKET_TIMEOUT_SECONDS
    commands = connection.pack_commands([("ECHO", "abc"), ("HGET", "missing", 0)])
    connection.send_packed_command(commands, check_health=False)
    with connection._sock.makefile("rb") as replies:
        assert [replies.readline() for _ in range(3)] == [b"$3\r\n", b"abc\r\n", b"$-1\r\n"]
    pool.release(connection)
    assert pool.get_connection() is connection


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.binary(min_size=1, max_size=12), max_size=12),
    st.integers(0, 200),
    st.none() | st.binary(max_size=8) | st.sampled_from([b"$-1\r\n", b"-ERR x\r\n", b"$00\r\n"]),
)
def test_replies_are_read_exactly_and_corrupt_ones_end_the_stream_or_raise(
    parts, truncate_at, suffix
):
    replies = b"".join(b"$%d\r\n%b\r\n" % (len(part), part) for part in parts)
    replies = replies if suffix is None else replies[:truncate_at] + suffix
    connection = Mock()
    connection._sock.makefile.return_value = io.BytesIO(replies)
    pool = SimpleNamespace(get_connection=lambda: connection, release=Mock())
    received, buffer = b"", memoryview(bytearray(5))
    try:
        with PartStream(SimpleNamespace(connection_pool=pool), "name", range(len(parts))) as stream:
            while num_bytes := stream.read_into(buffer):
                received += buffer[:num_bytes]
    except redis.RedisError:
        assert suffix is not None
        connection.disconnect.assert_called_once()
    pool.release.assert_called_once()
    if suffix is None:
        assert received == b"".join(parts)
        connection.disconnect.assert_not_called()


def test_a_full_redis_frees_a_deleted_document_and_logs_the_deletion(tmp_path, open_tier):
    with Redis(tmp_path, "--maxmemory-policy", "noeviction") as server:
        tier = open_tier(redis_url=server.url)
        save_document(tier, "a", range(100), range(100, 200))
        other = save_document(tier, "b", range(100))
        tier.documents.pin([DocumentSelector(name="a")], True)
        server.admin.config_set("maxmemory", 1)
        with pytest.raises(TierFullError):
            tier.put(make_record(1))
        assert tier.documents.delete([DocumentSelector(name="a")]).chunks == 1
        assert tier.list_keys() == list(other.chunk_keys)
        assert [entry.name for entry in tier.documents.select(DocumentSelector())] == ["b"]
        assert len(tier.read_deletions(None).deletions) == 1
        server.admin.config_set("maxmemory", 0)
        tier.documents.pin([DocumentSelector(name="b")], True)
        server.admin.config_set("maxmemory", 1)
        assert tier.refresh_ttl(other.chunk_keys[0])


def test_writes_reach_the_new_primary_after_a_failover(tmp_path, open_tier):
    """The symbolic link stands for a DNS name, whose change leaves connections open."""
    address = tmp_path / "primary"
    with (
        Redis(tmp_path, "--unixsocket", tmp_path / "old") as old,
        Redis(tmp_path, "--unixsocket", tmp_path / "new") as new,
    ):
        address.symlink_to("old")
        tier = open_tier(redis_url=f"unix://{address}")
        tier.put(make_record(1))
        old.admin.replicaof("127.0.0.1", new.port)
        address.unlink()
        address.symlink_to("new")
        with pytest.raises(TierUnavailableError):
            tier.put(make_record(2))
        tier.put(make_record(2))
        assert new.admin.exists(get_chunk_name(make_chunk_info(2).key))


def test_logs_are_read_without_the_exclusive_bounds_that_redis_6_0_lacks(tmp_path, open_tier):
    with Redis(tmp_path, "--slowlog-log-slower-than", 0) as server:
        tier = open_tier(redis_url=server.url)
        tier.read_journal(tier.read_journal(None).cursor)
        tier.read_deletions(None)
        commands = [row["command"] for row in server.admin.slowlog_get(128)]
    assert [b"(" in command for command in commands if command.startswith(b"XRANGE")] == [False] * 2


def test_a_server_older_than_6_0_is_refused_with_the_reason(tmp_path):
    with Redis(tmp_path, "--rename-command", "HELLO", "") as server:
        assert "Redis 6.0" in check_tiers(Settings(redis_url=server.url))["redis"]
