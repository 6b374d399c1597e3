"""The contract of `DocumentStore` on every shared tier, and deletion across tiers and workers."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import msgspec
import pytest

from kvblend.chunk import as_token_ids, compute_digest, get_tenant_id
from kvblend.config import MAX_NAME_LENGTH, Options, parse_config
from kvblend.errors import ConfigError
from kvblend.store.base import TierError
from kvblend.store.documents import client, manager
from kvblend.store.documents.manager import DocumentManager
from kvblend.store.documents.overlap import sample_windows
from kvblend.store.documents.tombstones import Tombstones, build_deletions
from kvblend.store.documents.types import (
    MAX_DOCUMENT_CHUNKS,
    Document,
    DocumentCounts,
    DocumentSelector,
    get_name_id,
)
from kvblend.store.entries import ChunkFilter
from kvblend.store.format import codec
from kvblend.store.sync.learned import LearnedChunkWriter
from tests.store.helpers import S3_KIND, load_and_get_tier
from tests.utils.samples import (
    MODEL,
    make_chunk,
    make_document_chunks,
    make_learned_chunk,
    make_record,
    save_document,
    write_chunks,
)
from tests.utils.wait import wait_until

A, B, C = (range(start, start + 100) for start in (1000, 2000, 3000))
ALL = DocumentSelector()
OTHER_MODEL = compute_digest("other")


@pytest.fixture(params=["disk", "redis", "cluster", "service", S3_KIND])
def tier(request, make_empty_tier_settings, open_tier):
    return open_tier(**make_empty_tier_settings(request.param))


def get_pins(tier):
    return {entry.key: entry.pinned for entry in tier.lookup(tier.list_keys())}


def delete_name(tier, name):
    return tier.documents.delete([DocumentSelector(name=name)])


def test_a_document_is_listed_with_its_name_size_and_missing_chunks(tier):
    name = "'; DROP TABLE documents; -- {a} */é 文\\%s".ljust(MAX_NAME_LENGTH, "x")
    document = save_document(tier, name, A, B)
    save_document(tier, name, A, salt="other")
    (entry,) = tier.documents.select(DocumentSelector(tenant=get_tenant_id(None), name=name))
    assert (entry.document, entry.name, entry.tokens) == (document.document, name, 200)
    assert entry.bytes == sum(each.nbytes for each in tier.lookup(document.chunk_keys))
    assert (entry.chunks, entry.missing_chunks, entry.pinned) == (2, 0, False)
    tier.remove(document.chunk_keys[:1])
    entry, unknown = tier.documents.lookup([document.key, "0" * 64])
    assert (entry.chunks, entry.missing_chunks, unknown) == (1, 1, None)


def test_a_chunk_belongs_to_every_document_that_contains_it(tier):
    first, second = save_document(tier, "v1", A, B), save_document(tier, "v2", A, C)
    save_document(tier, "copy", A)
    selectors = [DocumentSelector(name="v2"), DocumentSelector(document=first.document)]
    assert tier.documents.pin(selectors, True) == DocumentCounts(2, 3)
    assert tier.documents.delete(selectors[1:]) == DocumentCounts(1, 1)
    assert get_pins(tier) == dict.fromkeys(second.chunk_keys, True)
    assert delete_name(tier, "v2") == DocumentCounts(1, 1)
    assert get_pins(tier) == {first.chunk_keys[0]: False}
    assert delete_name(tier, "v2") == DocumentCounts(0, 0)
    assert [entry.name for entry in tier.documents.select(ALL)] == ["copy"]


def save_with_excerpts(tier, name, token_ids, *excerpt_ranges):
    """Returns the keys of the excerpt chunks."""
    (info,) = write_chunks(tier, token_ids)
    excerpts = [
        replace(chunk, info=replace(chunk.info, document=info.document))
        for chunk in make_document_chunks(*excerpt_ranges)
    ]
    for chunk in excerpts:
        tier.put(codec.encode(chunk))
    document = Document.from_chunks([info], name, 1, time.time(), [each.info for each in excerpts])
    assert tier.documents.save(document)
    return document.optional_keys


def test_excerpt_chunks_belong_to_a_document_that_is_complete_without_them(tier):
    shared_key, own_key, evicted_key = save_with_excerpts(tier, "a", A, A[10:40], A[40:70], A[70:])
    tier.remove([evicted_key])
    (entry,) = tier.documents.select(ALL)
    assert (entry.tokens, entry.chunks, entry.missing_chunks) == (100, 3, 0)
    assert (entry.excerpt_chunks, entry.missing_excerpt_chunks) == (2, 1)
    assert entry.bytes == sum(each.nbytes for each in tier.lookup(tier.list_keys()))
    assert tier.documents.pin([DocumentSelector(name="a")], True) == DocumentCounts(1, 3)
    assert get_pins(tier)[own_key]
    save_with_excerpts(tier, "b", [*B, *A[:50]], A[10:40])
    assert delete_name(tier, "a") == DocumentCounts(1, 2)
    assert (len(tier.list_keys()), get_pins(tier)[shared_key]) == (2, False)
    assert delete_name(tier, "b") == DocumentCounts(1, 2)
    assert tier.list_keys() == []


@pytest.mark.parametrize("name", ["a", None])
def test_saving_a_document_again_adds_or_removes_its_excerpt_chunks(tier, name):
    document = save_document(tier, name, A)
    tier.documents.pin([ALL], True)
    excerpt_keys = save_with_excerpts(tier, name, A, A[10:40], A[40:70])
    assert get_pins(tier) == dict.fromkeys([*document.chunk_keys, *excerpt_keys], True)
    save_document(tier, name, A)
    assert get_pins(tier) == dict.fromkeys(document.chunk_keys, True)
    (entry,) = tier.documents.select(ALL)
    assert (entry.chunks, entry.missing_excerpt_chunks) == (1, 0)


def test_a_new_version_keeps_only_its_own_excerpt_chunks(tier):
    old_keys = save_with_excerpts(tier, "a", A, A[10:40], A[40:70])
    infos = [chunk.info for chunk in make_document_chunks(C)]
    assert not tier.documents.save(Document.from_chunks(infos, "a", 1, time.time()))
    assert len(tier.lookup(old_keys)) == 2
    new_keys = save_with_excerpts(tier, "a", [*A[:45], *B], A[10:40], B[10:40])
    assert (len(tier.list_keys()), len(tier.lookup(new_keys))) == (3, 2)


def test_a_name_is_replaced_only_by_a_complete_version_which_keeps_its_pin(tier):
    first = save_document(tier, "a", A, B)
    tier.documents.pin([DocumentSelector(name="a")], True)
    infos = [chunk.info for chunk in make_document_chunks(A, C)]
    assert not tier.documents.save(Document.from_chunks(infos, "a", 1, time.time()))
    assert get_pins(tier) == dict.fromkeys(first.chunk_keys, True)
    (retained_excerpt,), _ = write_chunks(tier, A[10:70]), write_chunks(tier, B[10:70])
    second = save_document(tier, "a", A, C)
    assert get_pins(tier) == dict.fromkeys(second.chunk_keys, True) | {retained_excerpt.key: False}
    (entry,) = tier.documents.select(DocumentSelector(name="a"))
    assert (entry.document, entry.pinned) == (second.document, True)


def test_concurrent_versions_of_a_name_leave_only_the_last_ones_chunks(tier):
    with ThreadPoolExecutor(4) as executor:
        ranges = [range(start, start + 20) for start in range(0, 800, 100)]
        list(executor.map(lambda token_ids: save_document(tier, "a", token_ids), ranges))
    (entry,) = tier.documents.select(ALL)
    assert (entry.name, entry.chunks, len(tier.list_keys())) == ("a", 1, 1)


def test_a_deletion_removes_overlapping_chunks_that_no_document_contains(tier):
    document = save_document(tier, "a", A, B)
    tier.put(codec.encode(make_learned_chunk([*range(30), *A[41:64], *range(50, 80)])))
    write_chunks(tier, B[5:], model=OTHER_MODEL)
    write_chunks(tier, A, B, model=OTHER_MODEL)  # the same document without a record
    remaining = [
        *write_chunks(tier, [*range(30), *A[40:55], *range(50, 80)]),
        *write_chunks(tier, A, salt="other"),
        *write_chunks(tier, A[3:], C),  # several chunks, so it was not learned
    ]
    other = save_document(tier, None, A[1:])
    tier.remove(document.chunk_keys)  # the record alone must identify the copies
    cursor = tier.read_deletions(None).cursor
    assert delete_name(tier, "a") == DocumentCounts(1, 4)
    assert set(tier.list_keys()) == {*(info.key for info in remaining), *other.chunk_keys}
    (deletion,) = tier.read_deletions(cursor).deletions
    assert len(msgspec.json.encode(deletion)) < 1000


def test_a_deletion_by_tenant_or_model_removes_records_and_chunks(tier):
    save_document(tier, "a", A, salt="other")
    save_document(tier, "a", A, model=OTHER_MODEL)
    write_chunks(tier, B, salt="other")
    document = save_document(tier, "a", A)
    selectors = [DocumentSelector(tenant=get_tenant_id("other")), DocumentSelector(OTHER_MODEL)]
    assert tier.documents.delete(selectors) == DocumentCounts(3, 3)
    assert [entry.model for entry in tier.documents.select(ALL)] == [MODEL]
    assert tier.list_keys() == list(document.chunk_keys)


@pytest.mark.parametrize("kind", ["redis", S3_KIND])
def test_a_deletion_on_one_tier_reaches_another_tier_and_an_idle_workers_memory(
    kind, make_empty_tier_settings, open_store, open_tier
):
    settings = make_empty_tier_settings("disk"), make_empty_tier_settings(kind)
    disk, remote = (open_tier(**each) for each in settings)
    store = open_store(**settings[0], **settings[1])
    shared, own = make_document_chunks(A, B)
    (learned,), (unrelated,) = make_document_chunks(B[20:80]), make_document_chunks(C)
    for chunk in (shared, own, learned, unrelated):
        assert store.save(chunk, is_learned=chunk is learned or chunk is unrelated).result() == {}
    assert set(disk.list_keys()) == set(remote.list_keys()) == {shared.info.key, own.info.key}
    for tier in (disk, remote):
        save_document(tier, "copy", A)
    save_document(disk, "a", A, B)
    remote.remove([own.info.key])
    store.take_events()
    assert delete_name(remote, "a").documents == 0
    wait_until(lambda: store.get_stats()["host"].chunks == 2)
    assert {event.info for event in store.take_events()} == {own.info, learned.info}
    wait_until(lambda: [entry.name for entry in disk.documents.select(ALL)] == ["copy"])
    assert disk.list_keys() == [shared.info.key]


def test_a_replacement_reaches_another_tier_after_its_writer_had_time_to_save_there(
    make_empty_tier_settings, open_store, open_tier, monkeypatch
):
    settings = make_empty_tier_settings("disk"), make_empty_tier_settings("redis")
    disk, redis = (open_tier(**each) for each in settings)
    for tier in (disk, redis):
        save_document(tier, "a", A)
    save_document(disk, "a", B)
    disk.documents.delete([DocumentSelector(name="marker")])
    open_store(**settings[0], **settings[1])
    wait_until(lambda: redis.read_deletions(None).deletions)
    assert len(redis.list_keys()) == 1
    monkeypatch.setattr("kvblend.store.sync.deletions.DOCUMENT_TIMEOUT_SECONDS", 0)
    wait_until(lambda: not redis.documents.select(ALL))
    assert len(disk.documents.select(ALL)) == 1


@pytest.mark.parametrize("kind", ["redis", S3_KIND])
def test_a_shared_learned_chunk_does_not_restore_deleted_text(
    kind, make_empty_tier_settings, open_store, open_tier
):
    settings = make_empty_tier_settings(kind)
    tier, store = open_tier(**settings), open_store(share_learned=True, **settings)
    (excerpt,), (unrelated,) = make_document_chunks(A[20:80]), make_document_chunks(C)
    save_document(tier, "a", A)
    delete_name(tier, "a")
    # The first save may precede the worker's poll, and the second follows it.
    store.save(excerpt, is_learned=True).result()
    wait_until(lambda: store._replicator.deletions and not tier.list_keys())
    for chunk in (excerpt, unrelated):
        assert store.save(chunk, is_learned=True).result() == {}
    assert tier.list_keys() == [unrelated.info.key]


def test_undoing_a_learned_write_keeps_a_chunk_that_a_document_contains(tier):
    writer = LearnedChunkWriter(set)
    save_document(tier, "a", A)
    for token_ids in (B, C):
        writer.write_record(tier, codec.encode(make_learned_chunk([*A[:30], *token_ids])))
    document = save_document(tier, "b", [*A[:30], *B])
    chunk_filter = ChunkFilter(MODEL, document.tenant, get_name_id("a"))
    windows = sample_windows(document.tenant, [as_token_ids(A)])
    writer.remove_deleted(tier, Tombstones(build_deletions({chunk_filter: windows}, (), 0)))
    assert len(tier.list_keys()) == 2
    assert tier.lookup(document.chunk_keys)


def test_a_tier_is_not_used_until_it_has_applied_a_deletion(
    make_empty_tier_settings, open_store, open_tier, monkeypatch
):
    settings = make_empty_tier_settings("disk"), make_empty_tier_settings("redis")
    disk, redis = (open_tier(**each) for each in settings)
    disk.put(make_record(1))
    redis.documents.delete([ALL])
    disk.put(make_record(2))
    attempts = []

    def fail_to_apply(*_):
        attempts.append(None)
        raise TierError("injected")

    with monkeypatch.context() as patch:
        patch.setattr(DocumentManager, "apply_deletions", fail_to_apply)
        store = open_store(host_gib=0, **settings[0], **settings[1])
        wait_until(lambda: len(attempts) > 1)
        assert load_and_get_tier(store, 1) is None
    wait_until(lambda: load_and_get_tier(store, 2) == "disk")
    assert load_and_get_tier(store, 1) is None


def test_a_load_that_is_not_a_use_does_not_displace_a_used_chunk(open_store):
    store = open_store(host_gib=4.5 * make_chunk(0).nbytes / 2**30)
    store.save(make_chunk(0))
    assert load_and_get_tier(store, 0)
    for chunk in map(make_chunk, range(1, 12)):
        store.save(chunk)
        assert store.load([chunk.info], is_use=False)[0].result()
    assert load_and_get_tier(store, 0)


def test_an_operation_times_out_on_a_hung_tier_but_not_in_the_queue_of_a_slow_one(
    close_after_test, monkeypatch
):
    monkeypatch.setattr(client, "DOCUMENT_TIMEOUT_SECONDS", 0.7)
    released = threading.Event()
    stores = {
        "slow": SimpleNamespace(delete=lambda _: time.sleep(0.1) or DocumentCounts(1, 1)),
        "hung": SimpleNamespace(delete=lambda _: released.wait()),
    }
    documents = close_after_test(client.DocumentClient(stores, lambda tier_name: None))
    last = [documents.delete("tenant", ["a"]) for _ in range(14)][-1].wait()
    released.set()
    assert (last.get_results(), last.get_error()) == ({"slow": 1}, "hung: timed out after 0.7 s")


def test_a_replacement_under_another_model_keeps_the_pin_of_a_slower_tier(
    tmp_path, open_tier, close_after_test
):
    """The fast tier's deletions are replicated at once. Only the slow tier has the pin."""
    fast, slow = (open_tier(disk_path=str(tmp_path / name)) for name in ("fast", "slow"))
    for tier in (fast, slow):
        save_document(tier, "a", A, model=OTHER_MODEL)
        infos = write_chunks(tier, B)
    slow.documents.pin([DocumentSelector(name="a")], True)
    is_replicated = threading.Event()

    def replicate_deletions(tier_name):
        if tier_name == "fast" and (deletions := fast.read_deletions(None).deletions):
            slow.documents.apply_deletions(deletions)
            is_replicated.set()

    def look_up_with_delay(record_keys):
        is_replicated.wait(timeout=0.3)
        return slow.documents.lookup(record_keys)

    slow_store = Mock(wraps=slow.documents, lookup=look_up_with_delay)
    stores = {"fast": fast.documents, "slow": slow_store}
    documents = close_after_test(client.DocumentClient(stores, replicate_deletions))
    assert documents.save(infos, "a", 1, [MODEL, OTHER_MODEL]).wait().get_error() is None
    assert (get_pins(fast), get_pins(slow)) == ({infos[0].key: False}, {infos[0].key: True})


def test_records_of_evicted_documents_are_bounded(tmp_path, open_tier, monkeypatch):
    monkeypatch.setattr(manager, "MAX_SURPLUS_RECORDS", 4)
    tier = open_tier(disk_path=str(tmp_path))
    save_document(tier, "live", A)
    for index in range(12):
        tier.remove(save_document(tier, str(index), B[index:]).chunk_keys)
    names = {entry.name for entry in tier.documents.select(ALL)}
    assert {"live", "11"} <= names
    assert len(names) <= 6


@pytest.mark.parametrize(
    "options",
    [
        *({"store": True, "name": name} for name in ("", "a\n", "a\0", "\ud800", "a" * 1025, 1)),
        {"name": "a"},
        {"excerpts": True},
        {"delete": []},
        {"delete_scope": "model"},
        {"delete": [""]},
        {"check": ["a"] * 257},
        {"store": True, "delete": ["a"]},
    ],
)
def test_invalid_document_options_are_refused(options):
    with pytest.raises(ConfigError):
        parse_config(Options, options)


def test_a_document_with_too_many_chunks_is_refused():
    infos = [make_document_chunks(A)[0].info] * (MAX_DOCUMENT_CHUNKS + 1)
    with pytest.raises(ConfigError, match=f"at most {MAX_DOCUMENT_CHUNKS} chunks"):
        Document.from_chunks(infos, None, 1, 0)
