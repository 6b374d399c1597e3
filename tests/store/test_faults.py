"""A fault in a tier is a miss, and hits resume when the tier recovers."""

import resource
import shutil
import threading
from contextlib import ExitStack, contextmanager

import pytest

from kvblend.config import Settings
from kvblend.store.base import GIB
from kvblend.store.format.codec import encode
from kvblend.store.tiers import disk, redis_client
from kvblend.store.tiers import service as service_tier
from kvblend.store.tiers.factory import check_tiers
from kvblend.store.tiers.redis import get_chunk_name
from tests.store.helpers import (
    assert_next_events,
    has_saved_kv,
    list_codec_cases,
    load_and_get_tier,
)
from tests.utils.samples import make_chunk, make_chunk_info, make_record
from tests.utils.servers import S3, Redis, Service, start_redis_cluster
from tests.utils.wait import wait_until


@contextmanager
def run_traffic(store):
    """Save and load continuously in a thread. Yields the list of outcomes, True for a hit."""
    chunks = [make_chunk(seed, num_tokens=600, codec=store.codec) for seed in range(8)]
    outcomes, corrupt_chunks, stopped = [], [], threading.Event()

    def save_and_load():
        while not stopped.wait(0.002):
            chunk = chunks[len(outcomes) % len(chunks)]
            store.save(chunk).result()
            result = store.load([chunk.info])[0].result()
            if result and not has_saved_kv(result.chunk, chunk, store.codec):
                corrupt_chunks.append(chunk)
            outcomes.append(bool(result))

    thread = threading.Thread(target=save_and_load)
    thread.start()
    try:
        yield outcomes
        assert thread.is_alive()
    finally:
        stopped.set()
        thread.join()
    assert not corrupt_chunks


def wait_for_outcome(outcomes, is_hit):
    start = len(outcomes)
    wait_until(lambda: outcomes[start:][-8:] == [is_hit] * 8)


SERVICE_KINDS = ["service", "remote service"]
SERVERS = {"redis": (Redis, "redis_url"), "s3": (S3, "s3_url")}
SERVERS |= dict.fromkeys(SERVICE_KINDS, (Service, "store_url"))


@pytest.fixture(autouse=True)
def hide_files_of_remote_service(request, monkeypatch):
    if "kind" in request.fixturenames and request.getfixturevalue("kind") == "remote service":
        monkeypatch.setattr(service_tier, "is_loopback", lambda host: False)


@pytest.mark.parametrize(("kind", "codec"), list_codec_cases(*SERVERS, slow=["remote service"]))
def test_stalling_and_killing_a_server_under_load(kind, codec, tmp_path, open_store, monkeypatch):
    server_type, key = SERVERS[kind]
    for module in (redis_client, service_tier):
        monkeypatch.setattr(module, "SOCKET_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(service_tier, "_LONG_TIMEOUT_SECONDS", 0.5)
    if server_type is S3:
        for name in ("SOCKET_TIMEOUT_SECONDS", "LONG_TIMEOUT_SECONDS"):
            monkeypatch.setattr(f"kvblend.store.tiers.s3_client.{name}", 1)
    with server_type(tmp_path) as server:
        settings = {key: server.url}
        store = open_store(host_gib=0, codec=codec, **settings)
        with run_traffic(store) as outcomes:
            wait_for_outcome(outcomes, True)
            with server.suspend():
                wait_for_outcome(outcomes, False)
                # The circuit breaker is open, so the load resolves immediately.
                assert store.load([make_chunk_info(1)])[0].done()
            wait_for_outcome(outcomes, True)
            server.kill()
            wait_for_outcome(outcomes, False)
            assert all(check_tiers(Settings(**settings)).values())
            assert open_store(**settings).save(make_chunk(1)).result()
            server.start()
            wait_for_outcome(outcomes, True)
        assert all(stats.errors and stats.hits for stats in store.get_stats().values())


@pytest.mark.parametrize(("kind", "codec"), list_codec_cases(slow=["cluster"]))
def test_stalling_and_killing_a_cluster_under_load(kind, codec, tmp_path, open_store, monkeypatch):
    monkeypatch.setattr(redis_client, "SOCKET_TIMEOUT_SECONDS", 0.5)
    with start_redis_cluster(tmp_path) as nodes:
        store = open_store(host_gib=0, codec=codec, redis_url=nodes[0].url)
        with run_traffic(store) as outcomes:
            wait_for_outcome(outcomes, True)
            with nodes[1].suspend():
                wait_for_outcome(outcomes, False)
            wait_for_outcome(outcomes, True)
            nodes[1].kill()
            wait_for_outcome(outcomes, False)
            nodes[1].start()
            wait_for_outcome(outcomes, True)


@pytest.mark.parametrize(("kind", "codec"), list_codec_cases("redis"))
def test_filling_and_flushing_redis_under_load(kind, codec, tmp_path, open_store):
    with Redis(tmp_path) as server:
        store = open_store(host_gib=0, codec=codec, redis_url=server.url)
        with run_traffic(store) as outcomes:
            wait_for_outcome(outcomes, True)
            server.admin.config_set("maxmemory", 1)
            server.admin.flushall()
            wait_for_outcome(outcomes, False)
            assert "full" in store.save(make_chunk(9)).result()["redis"]
            server.admin.config_set("maxmemory", 0)
            wait_for_outcome(outcomes, True)


@pytest.mark.parametrize(("kind", "codec"), list_codec_cases("s3"))
def test_removing_the_s3_bucket_under_load(kind, codec, tmp_path, open_store):
    with S3(tmp_path) as server:
        store = open_store(host_gib=0, codec=codec, s3_url=server.url)
        with run_traffic(store) as outcomes:
            wait_for_outcome(outcomes, True)
            server.admin.meta.events.register(
                "before-sign.s3.DeleteBucket",
                lambda request, **_: request.headers.add_header("x-minio-force-delete", "true"),
            )
            server.admin.delete_bucket(Bucket="bucket")
            wait_for_outcome(outcomes, False)
            assert "NoSuchBucket" in store.save(make_chunk(9)).result()["s3"]
            server.admin.create_bucket(Bucket="bucket")
            wait_for_outcome(outcomes, True)


@pytest.mark.parametrize(("kind", "codec"), list_codec_cases("disk"))
def test_filling_and_removing_the_disk_directory_under_load(
    kind, codec, tmp_path, open_store, monkeypatch
):
    store = open_store(host_gib=0, codec=codec, disk_path=str(tmp_path / "store"))
    with run_traffic(store) as outcomes:
        wait_for_outcome(outcomes, True)
        with monkeypatch.context() as patch:
            patch.setattr(disk, "MIN_FREE_BYTES", 2**60)
            shutil.rmtree((tmp_path / "store").rename(tmp_path / "old"), ignore_errors=True)
            wait_for_outcome(outcomes, False)
            assert "the disk is full" in store.save(make_chunk(9)).result()["disk"]
        wait_for_outcome(outcomes, True)


@pytest.mark.parametrize(("kind", "codec"), list_codec_cases(slow=SERVICE_KINDS))
def test_filling_and_emptying_the_services_disk_under_load(
    kind, codec, tmp_path, open_store, open_tier
):
    with Service(tmp_path) as server:
        store, tier = (
            open_store(host_gib=0, codec=codec, store_url=server.url),
            open_tier(store_url=server.url),
        )
        with run_traffic(store) as outcomes:
            wait_for_outcome(outcomes, True)
            tier.remove(tier.list_keys())
            wait_for_outcome(outcomes, True)
            limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (2**16, limits[1]))
            open_tier(disk_path=str(tmp_path)).remove(tier.list_keys())
            wait_for_outcome(outcomes, False)
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
            wait_for_outcome(outcomes, True)


def test_a_catalog_resynchronises_after_a_server_restart(tmp_path, open_tier, open_catalog):
    with Redis(tmp_path) as server:
        tier, catalog = open_tier(redis_url=server.url), open_catalog(redis_url=server.url)
        tier.put(make_record(1))
        assert_next_events(catalog, added=[1])
        server.kill()
        server.start()
        tier.put(make_record(2))
        assert_next_events(catalog, added=[2], evicted=[1])


CORRUPTIONS = {
    "missing": lambda data: None,
    "truncated": lambda data: data[: len(data) // 2],
    "flipped": lambda data: data[:-100] + bytes([data[-100] ^ 4]) + data[-99:],
    "swapped": lambda data: make_record(2).data.tobytes(),
}


@pytest.fixture(scope="module")
def service_without_ram(tmp_path_factory):
    directory = tmp_path_factory.mktemp("service")
    with Service(directory, "--ram-gib", 0) as server:
        yield directory, server.url


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize(("kind", "codec"), list_codec_cases("disk", "cluster", *SERVERS))
def test_a_corrupt_value_is_a_miss_and_can_be_saved_again(
    kind, codec, corruption, request, make_empty_tier_settings, open_store, open_tier, tmp_path
):
    if kind in SERVICE_KINDS:
        directory, url = request.getfixturevalue("service_without_ram")
        settings = {"store_url": url}
    else:
        directory, settings = tmp_path, make_empty_tier_settings(kind)
    store, tier = open_store(host_gib=0, codec=codec, **settings), open_tier(**settings)
    chunk = make_chunk(1, codec=codec)
    tier.remove([chunk.info.key])
    assert store.save(chunk).result() == {}
    record = tier.get(chunk.info.key)
    assert record.header.codec == codec
    corrupt_data = CORRUPTIONS[corruption](record.data.tobytes())
    if "redis_url" in settings:
        name, admin = get_chunk_name(chunk.info.key), tier._client.connect()
        admin.hset(name, "0", corrupt_data) if corrupt_data else admin.hdel(name, "0")
    elif kind == "s3":
        server = request.getfixturevalue("s3_server")
        (name,) = server.list_etags("chunks/")
        server.write_object(name, corrupt_data) if corrupt_data else server.delete_objects(name)
    else:
        (file,) = directory.rglob("*.safetensors")
        file.write_bytes(corrupt_data) if corrupt_data else file.unlink()
    assert load_and_get_tier(store, 1, codec) is None
    assert open_tier(**settings).list_keys() == []
    assert store.save(chunk).result() == {}
    assert load_and_get_tier(store, 1, codec) == tier.name


@pytest.fixture
def make_bounded_tier_settings(tmp_path, make_empty_tier_settings):
    """A function that returns the settings of a tier of `kind` that evicts at `num_bytes`."""

    def make_settings(kind, num_bytes):
        if kind in ("memory", "s3"):  # S3 has no capacity, so only the memory tiers evict
            return make_empty_tier_settings(kind) if kind == "s3" else {}
        if kind == "disk":
            return {"disk_path": str(tmp_path), "disk_gib": num_bytes / GIB}
        if kind in SERVICE_KINDS:
            options = ["--disk-gib", num_bytes / GIB, "--ram-gib", num_bytes / 2 / GIB]
            return {"store_url": stack.enter_context(Service(tmp_path, *options)).url}
        server = stack.enter_context(Redis(tmp_path, "--maxmemory-policy", "volatile-lru"))
        server.admin.config_set("maxmemory", server.admin.info()["used_memory"] + num_bytes)
        return {"redis_url": server.url}

    with ExitStack() as stack:
        yield make_settings


@pytest.mark.parametrize(
    ("kind", "codec"), list_codec_cases("memory", "disk", *SERVERS, slow=SERVICE_KINDS)
)
def test_loads_race_with_eviction_in_a_working_set_of_eight_times_the_capacity(
    kind, codec, make_bounded_tier_settings, open_store, monkeypatch
):
    monkeypatch.setattr("kvblend.store.format.receiver.STRIPE_BYTES", 2**17)
    chunks = [make_chunk(seed, num_tokens=1000, codec=codec) for seed in range(64)]
    settings = make_bounded_tier_settings(kind, 8 * encode(chunks[0], codec == "int8").nbytes)
    host_gib = (2 if settings else 8) * chunks[0].nbytes / GIB
    store = open_store(host_gib=host_gib, codec=codec, **settings)
    tier_names = []
    for index, chunk in enumerate(chunks):
        earlier = [chunks[index - distance] for distance in (1, 2, 8)]
        futures = store.load([each.info for each in earlier])
        assert all("full" in error for error in store.save(chunk).result().values())
        for saved, future in zip(earlier, futures, strict=True):
            result = future.result()
            assert not result or has_saved_kv(result.chunk, saved, codec)
            tier_names.append(result and result.tier)
    stats = store.get_stats()
    assert any(tier_names[-60:])
    assert all(each.hits for each in stats.values())
    assert 0 < stats["host"].bytes <= host_gib * GIB
    num_hits = sum(bool(store.load([chunk.info])[0].result()) for chunk in chunks)
    assert num_hits == 64 if kind == "s3" else 0 < num_hits <= 12
