"""A deletion removes every copy of its documents and nothing else, at a bounded cost."""

import time

import pytest

from kvblend.chunk import compute_digest
from kvblend.store.base import TierError
from kvblend.store.documents import deleter, tombstones
from kvblend.store.documents.tombstones import Tombstones
from kvblend.store.documents.types import Document, DocumentSelector
from kvblend.store.format import codec
from kvblend.store.sync import deletions
from kvblend.store.tiers import disk_index, redis
from tests.store.helpers import S3_KIND
from tests.utils.samples import (
    MODEL,
    make_document_chunks,
    make_learned_chunk,
    save_document,
    write_chunks,
)
from tests.utils.wait import wait_until

A, B, C, D = (range(start, start + 100) for start in (1000, 2000, 3000, 4000))
HEADER = range(30)
OTHER_MODEL = compute_digest("other")


@pytest.fixture(params=["disk", S3_KIND])
def tier_settings(request, make_empty_tier_settings):
    return make_empty_tier_settings(request.param)


@pytest.fixture
def tier(tier_settings, open_tier):
    return open_tier(**tier_settings)


@pytest.fixture
def other_tier(tmp_path, open_tier):
    return open_tier(disk_path=str(tmp_path / "second"))


def delete_names(tier, *names):
    return tier.documents.delete([DocumentSelector(name=name) for name in names])


def list_names(tier):
    return sorted(entry.name or "" for entry in tier.documents.select(DocumentSelector()))


def read_log(tier):
    return tier.read_deletions(None).deletions


def replicate_deletions(source, target):
    target.documents.apply_deletions(read_log(source))
    source.documents.apply_deletions(read_log(target))


def get_keys(infos):
    return {info.key for info in infos}


def test_replicated_replacements_do_not_delete_the_new_versions(tier, other_tier):
    texts = {"a": A, "b": B, "c": C}
    for name, token_ids in texts.items():
        save_document(tier, name, token_ids)
        save_document(other_tier, name, token_ids)
    for name, token_ids in texts.items():
        save_document(tier, name, [*token_ids[:-1], 7])
    replicate_deletions(tier, other_tier)
    assert (list_names(tier), len(tier.list_keys())) == (["a", "b", "c"], 3)
    assert other_tier.list_keys() == []


def test_a_replicated_deletion_logs_copies_with_its_own_time(tier, other_tier):
    stale = save_document(other_tier, "a", A)
    (excerpt,) = write_chunks(other_tier, A[10:70])
    delete_names(tier, "a")
    save_document(tier, "a", B)
    delete_names(tier, "z")
    deleted_at = read_log(tier)[0].time
    replicate_deletions(tier, other_tier)
    assert list_names(tier) == ["a"]
    times = {key: each.time for each in read_log(other_tier) for key in each.detail.keys}
    assert times == dict.fromkeys([*stale.chunk_keys, excerpt.key], deleted_at)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_common_header_removes_only_learned_chunks(tier, is_replaced):
    (unrelated,) = write_chunks(tier, [*HEADER, *B])
    (excerpt,) = write_chunks(tier, [*HEADER, *A[:60]])
    learned = make_learned_chunk([*HEADER, *C])
    tier.put(codec.encode(learned))
    save_document(tier, "a", [*HEADER, *A])
    if is_replaced:
        save_document(tier, "a", [*HEADER[:12], 777, *HEADER[13:], *A])
    else:
        delete_names(tier, "a")
    assert get_keys([unrelated, excerpt, learned.info]) & set(tier.list_keys()) == {unrelated.key}
    in_memory = [unrelated, excerpt, learned.info, make_learned_chunk([*HEADER, *D]).info]
    assert list(map(Tombstones(read_log(tier)).is_affected, in_memory)) == [False, True, True, True]


def test_a_deletion_for_one_model_keeps_another_models_unrecorded_document(tier):
    infos = write_chunks(tier, A, model=OTHER_MODEL)
    save_document(tier, "a", A)
    tier.documents.delete([DocumentSelector(MODEL, name="a")])
    assert set(tier.list_keys()) == get_keys(infos)


@pytest.mark.parametrize("is_pinned", [False, True])
@pytest.mark.parametrize("token_ranges", [[A], [A, B], [A, C]])
def test_an_unrecorded_document_keeps_shared_chunks_and_its_pin(tier, token_ranges, is_pinned):
    keys = get_keys(write_chunks(tier, *token_ranges))
    tier.pin(list(keys), is_pinned)
    save_document(tier, "new", A, C, D)
    tier.documents.pin([DocumentSelector(name="new")], True)
    delete_names(tier, "new")
    pins = {entry.key: entry.pinned for entry in tier.lookup(tier.list_keys())}
    assert pins == dict.fromkeys(keys, is_pinned)


def test_interleaved_saves_that_share_a_chunk_leave_no_unnamed_record(tier):
    write_chunks(tier, A, B)
    save_document(tier, "second", A, C)
    save_document(tier, "first", A, B)
    assert list_names(tier) == ["first", "second"]
    delete_names(tier, "first", "second")
    assert tier.list_keys() == []


@pytest.mark.parametrize("is_replaced", [False, True])
def test_the_chunks_of_incomplete_replacements_are_removed_with_their_name(tier, is_replaced):
    save_document(tier, "a", A)
    for token_ids in (B, C):
        infos = write_chunks(tier, token_ids, D)
        tier.remove([infos[1].key])
        assert not tier.documents.save(Document.from_chunks(infos, "a", 1, time.time()))
    if is_replaced:
        expected_keys = save_document(tier, "a", HEADER).chunk_keys
    else:
        expected_keys = ()
        delete_names(tier, "a")
    assert tuple(tier.list_keys()) == expected_keys
    assert all(map(Tombstones(read_log(tier)).is_affected, infos))


def test_a_deletion_does_not_compare_each_name_with_each_document(tier, monkeypatch):
    names = list("abcdefgh")
    for index, name in enumerate(names):
        save_document(tier, name, A[index:])
    comparisons, matches = [], DocumentSelector.matches
    monkeypatch.setattr(
        DocumentSelector, "matches", lambda *args: comparisons.append(args) or matches(*args)
    )
    assert delete_names(tier, *names).documents == len(names)
    assert len(comparisons) <= len(names)


def test_a_replacement_does_not_hash_other_tenants_chunks(tier, monkeypatch):
    write_chunks(tier, A, salt="other")
    save_document(tier, "a", A)
    monkeypatch.setattr(tombstones, "hash_windows", lambda *_: pytest.fail("a chunk was hashed"))
    save_document(tier, "a", B)


def test_the_catalog_does_not_index_windows(tier, tier_settings, open_catalog, monkeypatch):
    save_document(tier, "a", A)
    save_document(tier, "a", B)
    monkeypatch.setattr(tombstones, "decode_windows", lambda _: 1 / 0)
    catalog = open_catalog(**tier_settings)
    (previous,) = make_document_chunks(A)
    wait_until(lambda: catalog._tombstones.is_deleted(previous.info))


@pytest.mark.parametrize("kind", ["disk", "redis", S3_KIND])
def test_a_log_keeps_recent_deletions_beyond_its_minimum_length(
    kind, make_empty_tier_settings, open_tier, monkeypatch
):
    modules = (disk_index, redis, deletions)
    for module in modules:
        monkeypatch.setattr(module, "MIN_DELETION_LOG_LENGTH", 3)
    tier, feed = open_tier(**make_empty_tier_settings(kind)), deletions.DeletionFeed()
    delete_names(tier, *"abcde")
    assert len(feed.poll(tier)) == len(feed.deletions) == 5
    for module in modules:
        monkeypatch.setattr(module, "DELETION_RETENTION_SECONDS", -1)
    delete_names(tier, "f")
    feed.poll(tier)
    assert len(read_log(tier)) == len(feed.deletions) == 3


def test_a_deletion_that_exceeds_the_log_is_refused(tier, monkeypatch):
    monkeypatch.setattr(deleter, "MAX_DELETION_LOG_LENGTH", 2)
    save_document(tier, "a", A)
    with pytest.raises(TierError, match="needs 3 log records"):
        delete_names(tier, *"abc")
    assert (list_names(tier), len(tier.list_keys())) == (["a"], 1)
