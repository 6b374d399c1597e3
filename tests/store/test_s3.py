"""What is particular to the S3 tier. The contract, document and fault tests also run on it."""

import time
from collections import Counter
from contextlib import closing

import pytest

from kvblend.config import Settings
from kvblend.store.documents.types import DocumentSelector
from kvblend.store.format.record import MAX_HEADER_BYTES
from kvblend.store.tiers import s3
from kvblend.store.tiers.factory import check_tiers
from kvblend.store.tiers.s3 import get_object_name
from kvblend.store.tiers.service import ServiceTier
from kvblend.store.tiers.shared import ChunkFilter
from tests.cli.helpers import run_doctor, run_kvblend
from tests.store.helpers import assert_next_events, load_and_get_tier
from tests.utils.samples import make_chunk, make_chunk_info, make_record, save_document
from tests.utils.servers import S3, Service, make_s3_url
from tests.utils.wait import wait_until

pytestmark = pytest.mark.s3

A, B = range(1000, 1100), range(2000, 2100)


@pytest.fixture
def settings(make_empty_tier_settings):
    return make_empty_tier_settings("s3")


@pytest.fixture
def tier(settings, open_tier):
    return open_tier(**settings)


def record_requests(tier):
    """A list that receives the operation and the parameters of each of the tier's requests."""
    requests = []
    for client in tier._client._connect().values():
        client.meta.events.register(
            "provide-client-params.s3",
            lambda model, params, **_: requests.append((model.name, params)),
        )
    return requests


def count_operations(requests):
    return Counter(operation for operation, _ in requests)


def test_listing_reads_no_chunk_and_a_poll_is_one_get(tier, settings, open_tier):
    for seed in range(40):
        tier.put(make_record(seed, num_tokens=600))
    reader = open_tier(**settings, read_only=True)
    requests = record_requests(reader)
    assert len(list(reader.select(ChunkFilter()))) == 40
    assert count_operations(requests) == {"GetObject": 3}  # the manifest, a page and a poll
    assert all("/index/" in parameters["Key"] for _, parameters in requests)
    requests.clear()
    reader.read_journal(reader.read_journal(None).cursor)
    reader.read_deletions(None)
    assert count_operations(requests) == {"GetObject": 3}


def test_the_requests_of_a_save_and_a_load(tier, settings, open_tier):
    tier.put(make_record(0))
    requests = record_requests(tier)
    tier.put(make_record(1))
    assert count_operations(requests) == {"GetObject": 2, "PutObject": 2}
    reader = open_tier(**settings)
    requests = record_requests(reader)
    assert reader.get(make_chunk_info(1).key)
    assert count_operations(requests) == {"GetObject": 1}


def test_pinning_and_deleting_many_documents_takes_few_requests(tier):
    for index in range(30):
        save_document(tier, str(index), A[index:])
    requests = record_requests(tier)
    assert tier.documents.pin([DocumentSelector()], True).documents == 30
    assert tier.documents.delete([DocumentSelector()]).chunks == 30
    assert len(requests) < 30


def test_a_large_chunk_is_read_in_ranges(tier, monkeypatch):
    monkeypatch.setattr("kvblend.store.format.receiver.STRIPE_BYTES", 50_000)
    record = make_record(1, num_tokens=1000)
    tier.put(record)
    requests = record_requests(tier)
    assert tier.get(record.info.key).data.tobytes() == record.data.tobytes()
    assert len(requests) == record.nbytes // 50_000 + 1


def test_a_deletion_leaves_no_token_ids_and_no_name_in_the_bucket(tier, s3_server, monkeypatch):
    monkeypatch.setattr("kvblend.store.tiers.s3_table.MAX_TAIL_BYTES", 0)
    document = save_document(tier, "a private name", A)
    save_document(tier, "other", B)
    needles = [b"a private name", tier.lookup(document.chunk_keys)[0].token_bytes]

    def find_needles():
        stored = b"".join(map(s3_server.read_object, s3_server.list_etags()))
        return [needle for needle in needles if needle in stored]

    assert find_needles() == needles
    tier.documents.delete([DocumentSelector(name="a private name")])
    assert find_needles() == []


def test_a_deletion_covers_the_object_of_a_writer_that_crashed(tier, s3_server):
    for seed in (1, 2):
        record = make_record(seed)
        s3_server.write_object(get_object_name(record.info.key), record.data.tobytes())
    s3_server.write_object(get_object_name(make_chunk_info(3).key), b"")
    s3_server.write_object("chunks/notes.txt", b"not kvblend's")
    assert tier.delete(ChunkFilter(document=make_chunk_info(1).document)) == 1
    expected_names = {get_object_name(make_chunk_info(2).key), "chunks/notes.txt"}
    assert s3_server.list_etags("chunks/").keys() == expected_names


def test_a_lost_index_is_rebuilt_from_headers_with_its_pins(tier, settings, s3_server, open_tier):
    pinned_keys = save_document(tier, "a", A).chunk_keys
    tier.documents.pin([DocumentSelector(name="a")], True)
    tier.put(record := make_record(1, num_tokens=600))
    s3_server.delete_objects("index/")
    other = open_tier(**settings)
    requests = record_requests(other)
    other.reconcile_index(time.time() + 10)
    pins = {entry.key: entry.pinned for entry in tier.select(ChunkFilter())}
    assert pins == {pinned_keys[0]: True, record.info.key: False}
    ranges = [each.get("Range") for _, each in requests if "/chunks/" in each.get("Key", "")]
    assert ranges == [f"bytes=0-{MAX_HEADER_BYTES - 1}"] * 2


def test_a_catalog_notices_objects_that_others_add_and_remove(
    tier, settings, s3_server, open_catalog, monkeypatch
):
    monkeypatch.setattr(s3, "EXPIRY_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(s3, "RECONCILE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(s3, "ORPHAN_CHUNK_AGE_SECONDS", 0)
    tier.put(make_record(1))
    catalog = open_catalog(**settings)
    assert_next_events(catalog, added=[1])
    s3_server.delete_objects("chunks/")  # as a lifecycle rule does
    s3_server.write_object(get_object_name(make_chunk_info(2).key), make_record(2).data.tobytes())
    assert_next_events(catalog, added=[2], evicted=[1])


def test_a_save_restarts_the_ttl_and_an_expired_object_is_deleted(
    tier, settings, s3_server, open_tier, open_catalog, monkeypatch
):
    monkeypatch.setattr(s3, "EXPIRY_INTERVAL_SECONDS", 0.05)
    writer = open_tier(**settings, ttl_seconds=2)
    writer.put(make_record(1))
    tier.put(make_record(1))
    writer.put(make_record(2))
    open_catalog(**settings)
    wait_until(lambda: len(s3_server.list_etags("chunks/")) == 1)
    assert writer.get(make_chunk_info(1).key)


def test_a_reader_sends_only_get_requests(tier, settings, s3_server, open_store, open_catalog):
    for seed in (1, 2, 3):
        tier.put(make_record(seed))
    s3_server.write_object(get_object_name(make_chunk_info(2).key), b"corrupt")
    s3_server.delete_objects(get_object_name(make_chunk_info(3).key))
    etags = s3_server.list_etags()
    settings |= {"read_only": True, "share_learned": True}
    store, catalog = open_store(**settings), open_catalog(**settings)
    logs = [record_requests(each) for each in (store._executors[0].breaker.tier, *catalog.tiers)]
    assert_next_events(catalog, added=[1, 2, 3])
    assert [load_and_get_tier(store, seed) for seed in (1, 2, 3)] == ["s3", None, None]
    store.save(make_chunk(4), is_learned=True).result()
    store.save(make_chunk(5)).result()
    wait_until(lambda: min(map(len, logs)) > 10)
    assert count_operations(logs[0] + logs[1]).keys() == {"GetObject"}
    assert s3_server.list_etags() == etags


def test_a_wrong_key_or_bucket_is_reported(settings, s3_server):
    def get_error(**arguments):
        return check_tiers(Settings(s3_url=make_s3_url(s3_server.endpoint_url, **arguments)))["s3"]

    assert get_error() is None
    assert "NoSuchBucket" in get_error(bucket="other")
    assert "SignatureDoesNotMatch" in (message := get_error(secret_key="aXb"))
    assert "aXb" not in message
    assert not s3_server.list_etags()


def test_doctor_checks_the_bucket(s3_server):
    exit_code, rows = run_doctor("--s3-url", s3_server.url)
    assert (exit_code, rows["s3"]) == (0, "reachable")
    exit_code, rows = run_doctor("--s3-url", make_s3_url(s3_server.endpoint_url, bucket="other"))
    assert (exit_code, "NoSuchBucket" in rows["s3"]) == (1, True)


def test_tls_needs_a_trusted_certificate(tmp_path, open_tier):
    with S3(tmp_path, has_tls=True) as server:
        assert "CERTIFICATE_VERIFY_FAILED" in check_tiers(Settings(s3_url=server.url))["s3"]
        tier = open_tier(s3_url=f"{server.url}&ca_bundle={server.ca_bundle}")
        document = save_document(tier, "a", A)
        assert tier.get(document.chunk_keys[0])
        assert tier.documents.delete([DocumentSelector(name="a")]).chunks == 1


def test_the_store_commands(tier, settings):
    def run_command(*arguments):
        return run_kvblend("store", *arguments, "--s3-url", settings["s3_url"]).stdout

    save_document(tier, "first", A)
    save_document(tier, "second", B)
    assert run_command("pin", "--name", "first") == "s3: pinned 1 documents, 1 chunks\n"
    assert "1 pinned  first" in run_command("list")
    assert run_command("delete", "--name", "first") == "s3: deleted 1 documents, 1 chunks\n"
    assert run_command("stats").startswith("s3: 1 chunks, 100 tokens")


def test_s3_as_secondary_tier_of_the_service(tmp_path, open_tier):
    with S3(tmp_path) as server:
        bucket = open_tier(s3_url=server.url)
        with Service(tmp_path / "first", "--s3-url", server.url) as service:
            document = save_document(open_tier(store_url=service.url), "a", A)
        with (
            Service(tmp_path / "second", "--s3-url", server.url) as service,
            closing(ServiceTier(service.url)) as tier,
        ):
            wait_until(lambda: tier.list_keys() == list(document.chunk_keys))
            assert tier.get(document.chunk_keys[0])
            assert [entry.name for entry in tier.documents.select(DocumentSelector())] == ["a"]
            bucket.documents.delete([DocumentSelector(name="a")])
            wait_until(lambda: tier.get(document.chunk_keys[0]) is None)
            server.kill()
            tier.put(make_record(1))
            assert tier.get(make_chunk_info(1).key)
