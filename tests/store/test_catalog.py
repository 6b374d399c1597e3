import shutil
import threading
from concurrent.futures import wait

import pytest

from kvblend.chunk import compute_digest
from kvblend.store import spill
from kvblend.store.base import TierError
from kvblend.store.sync.key_tracker import KeyTracker
from kvblend.store.tiers import disk_index
from kvblend.store.tiers.disk import DiskTier
from kvblend.store.tiers.shared import ChunkFilter
from tests.store.helpers import S3_KIND, assert_next_events, poll_until_keys_equal
from tests.store.test_spill import read_file
from tests.utils.samples import make_chunk_info, make_record
from tests.utils.wait import wait_until


@pytest.fixture(autouse=True)
def spill_all_chunks(monkeypatch):
    monkeypatch.setattr(spill, "MAX_RESIDENT_BYTES", 0)


def test_existing_chunks_and_later_changes_emit_events(
    shared_tier_settings, open_tier, open_catalog
):
    tier = open_tier(**shared_tier_settings)
    for record in (
        make_record(1),
        make_record(1, tp_rank=1),
        make_record(1, model=compute_digest("other")),
    ):
        tier.put(record)
    catalog = open_catalog(**shared_tier_settings)
    assert_next_events(catalog, added=[1])
    tier.put(make_record(2))
    assert_next_events(catalog, added=[2])
    tier.remove([make_chunk_info(1).key])
    assert_next_events(catalog, evicted=[1])
    tier.delete(ChunkFilter(document=make_chunk_info(2).document))
    (event,) = wait_until(catalog.take_events)
    # A poll can read the journal between the chunk's removal and the deletion's record.
    assert (event.info, event.kind in ("deleted", "evicted")) == (make_chunk_info(2), True)
    tier.put(make_record(1))
    assert_next_events(catalog, added=[1])


@pytest.fixture
def stream_in_small_batches(monkeypatch):
    monkeypatch.setattr("kvblend.store.catalog.MIN_STREAMED_CHANGES", 4)
    monkeypatch.setattr(disk_index, "MAX_BATCH_SIZE", 2)


@pytest.mark.usefixtures("stream_in_small_batches")
@pytest.mark.parametrize("kind", ["disk", "redis", "service"])
def test_a_streamed_listing_finds_the_tracked_chunks(
    kind, make_empty_tier_settings, open_tier, open_catalog
):
    settings = make_empty_tier_settings(kind)
    tier, other_model = open_tier(**settings), compute_digest("other")
    for seed in range(5):
        tier.put(make_record(seed))
    tier.put(make_record(5, tp_rank=1))
    tier.put(make_record(6, model=other_model))
    catalog = open_catalog(**settings)
    assert_next_events(catalog, added=range(5))
    wait(catalog.set_models([other_model]))
    assert {(event.info, event.kind) for event in wait_until(catalog.take_events)} == {
        (make_chunk_info(6, model=other_model), "added"),
        *((make_chunk_info(seed), "evicted") for seed in range(5)),
    }


@pytest.mark.usefixtures("stream_in_small_batches")
@pytest.mark.parametrize("has_error", [False, True])
def test_changes_during_a_listing_take_precedence_over_its_stream(
    has_error, make_empty_tier_settings, open_tier, open_catalog, monkeypatch
):
    settings = make_empty_tier_settings("disk")
    tier, can_continue = open_tier(**settings), threading.Event()
    for seed in range(5):
        tier.put(make_record(seed))
    stale_entries = tier.lookup([make_chunk_info(seed).key for seed in range(4)])

    def stream_entries(tier, keys):
        yield [entry for entry in stale_entries if entry.key == make_chunk_info(0).key]
        while not can_continue.wait(0.01):
            yield []
        if has_error:
            raise TierError("the connection was lost")
        yield stale_entries

    monkeypatch.setattr(DiskTier, "stream_entries", stream_entries)
    catalog = open_catalog(**settings)
    assert_next_events(catalog, added=[0])
    tier.remove([make_chunk_info(1).key])
    tier.put(make_record(7))
    assert_next_events(catalog, added=[7])
    can_continue.set()
    assert_next_events(catalog, added=[2, 3, 4])


def test_a_deleted_document_is_erased_from_the_spill_file(
    make_empty_tier_settings, open_tier, open_catalog
):
    settings = make_empty_tier_settings("disk")
    tier, info = open_tier(**settings), make_chunk_info(1)
    tier.put(make_record(1))
    catalog = open_catalog(**settings)
    assert_next_events(catalog, added=[1])
    assert info.token_bytes in read_file(catalog._spill_file)
    tier.delete(ChunkFilter(document=info.document))
    wait_until(catalog.take_events)
    wait_until(lambda: not any(read_file(catalog._spill_file)))


def test_a_chunk_is_evicted_when_no_tier_has_it(make_empty_tier_settings, open_tier, open_catalog):
    settings = make_empty_tier_settings("disk"), make_empty_tier_settings("redis")
    tiers = [open_tier(**tier_settings) for tier_settings in settings]
    for seed, tier in enumerate(tiers):
        tier.put(make_record(seed))
        tier.put(make_record(9))
    catalog = open_catalog(**settings[0], **settings[1])
    assert_next_events(catalog, added=[0, 1, 9])
    tiers[0].remove([make_chunk_info(9).key, make_chunk_info(0).key])
    assert_next_events(catalog, evicted=[0])
    tiers[1].remove([make_chunk_info(9).key])
    assert_next_events(catalog, evicted=[9])


def test_a_deletion_on_one_tier_hides_the_copy_on_another(
    make_empty_tier_settings, open_tier, open_catalog
):
    settings = make_empty_tier_settings("disk"), make_empty_tier_settings("redis")
    open_tier(**settings[0]).put(make_record(1))
    catalog = open_catalog(**settings[0], **settings[1])
    assert_next_events(catalog, added=[1])
    open_tier(**settings[1]).delete(ChunkFilter(document=make_chunk_info(1).document))
    assert_next_events(catalog, deleted=[1])


@pytest.mark.parametrize("kind", ["disk", "redis", "cluster", S3_KIND])
def test_the_catalog_resynchronises_after_a_flush(
    kind, make_empty_tier_settings, open_tier, open_catalog
):
    settings = make_empty_tier_settings(kind)
    tier = open_tier(**settings)
    tier.put(make_record(1))
    catalog = open_catalog(**settings)
    assert_next_events(catalog, added=[1])
    if kind == "disk":
        shutil.rmtree(shutil.move(settings["disk_path"], settings["disk_path"] + "-old"))
    make_empty_tier_settings(kind)
    tier.put(make_record(2))
    assert_next_events(catalog, added=[2], evicted=[1])


def test_a_key_tracker_resynchronises_after_the_journal_is_trimmed(
    make_empty_tier_settings, open_tier, monkeypatch
):
    monkeypatch.setattr(disk_index, "MAX_JOURNAL_LENGTH", 2)
    tier = open_tier(**make_empty_tier_settings("disk"))
    tier.put(make_record(0))
    key_tracker = KeyTracker(tier)
    assert key_tracker.poll() == {make_chunk_info(0).key: True}
    tier.remove([make_chunk_info(0).key])
    for seed in range(1, 6):
        tier.put(make_record(seed))
    poll_until_keys_equal(key_tracker, set(tier.list_keys()))
    assert len(key_tracker.keys) == 5


def test_events_are_taken_in_bounded_batches_with_deletions_first(
    make_empty_tier_settings, open_tier, open_catalog, monkeypatch
):
    monkeypatch.setattr("kvblend.store.catalog.MAX_EVENTS_PER_CALL", 4)
    settings = make_empty_tier_settings("redis")
    tier, catalog = open_tier(**settings), open_catalog(**settings)
    tier.put(make_record(0))
    assert_next_events(catalog, added=[0])
    for seed in range(1, 11):
        tier.put(make_record(seed))
    catalog.poll_tier("redis")
    tier.delete(ChunkFilter(document=make_chunk_info(0).document))
    catalog.poll_tier("redis")
    events = wait_until(catalog.take_events)
    assert (len(events), events[0].info) == (4, make_chunk_info(0))
