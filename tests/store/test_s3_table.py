"""`S3Table` on a real server, with small pages. Each instance stands for a process."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvblend.store.base import TierError, TierUnavailableError
from kvblend.store.tiers import s3_table
from kvblend.store.tiers.s3_client import S3Client
from kvblend.store.tiers.s3_table import S3Table

pytestmark = pytest.mark.s3

ROWS = {f"key{index}": f"value {index} ".ljust(40, "x") for index in range(40)}


@pytest.fixture
def open_table(make_empty_tier_settings, close_after_test, monkeypatch):
    monkeypatch.setattr(s3_table, "MAX_TAIL_BYTES", 150)
    monkeypatch.setattr(s3_table, "PAGE_BYTES", 400)
    url = make_empty_tier_settings("s3")["s3_url"]
    return lambda on_changed=lambda *_: None: S3Table(
        close_after_test(S3Client(url)), "table", str, on_changed
    )


def write_rows(table, changes):
    return table.update_rows(lambda rows: changes)


def increment_counter(rows):
    count = int(rows.get("count") or 0)
    return {"count": str(count + 1), f"key{count}": "x" * 40}


def test_copies_follow_random_updates_and_no_object_keeps_a_removed_row(open_table, s3_server):
    generator, expected, reported = random.Random(0), {}, {}

    def record_change(key, old_row, new_row):
        assert reported.pop(key, None) == old_row != new_row
        reported.update({key: new_row} if new_row else {})

    writers, reader = [open_table(), open_table()], open_table(record_change)
    for step in range(120):
        keys = generator.sample(list(ROWS), generator.choice([1, 1, 2, 12]))
        changes = {key: f"<{key}> {step:30}" if generator.random() < 0.75 else None for key in keys}
        write_rows(generator.choice(writers), changes)
        expected = {key: row for key, row in (expected | changes).items() if row}
        if generator.random() < 0.4:
            assert reader.read_rows() == reported == expected
        if step % 10 == 0:
            stored = b"".join(map(s3_server.read_object, s3_server.list_etags()))
            assert {key for key in ROWS if f"<{key}>".encode() in stored} == expected.keys()
    assert open_table().read_rows() == expected
    assert 1 < len(s3_server.list_etags("table/pages/")) < 10


def test_concurrent_updates_are_each_applied_once(open_table):
    tables = [open_table() for _ in range(4)]
    with ThreadPoolExecutor(12) as executor:
        results = list(executor.map(lambda t: t.update_rows(increment_counter), tables * 20))
    assert sorted(int(result["count"]) for result in results) == list(range(1, 81))
    assert len(open_table().read_rows()) == 81


def test_a_retry_that_conflicts_with_its_first_attempt_counts_once(open_table, monkeypatch):
    table, swap_object = open_table(), S3Client.swap_object
    monkeypatch.setattr(
        S3Client, "swap_object", lambda *args: swap_object(*args) and swap_object(*args)
    )
    for _ in range(10):
        table.update_rows(increment_counter)
    rows = open_table().read_rows()
    assert (rows["count"], len(rows)) == ("10", 11)


def test_an_update_that_always_conflicts_times_out(open_table, s3_server, monkeypatch):
    monkeypatch.setattr(s3_table, "UPDATE_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(S3Client, "swap_object", lambda *_: None)
    with pytest.raises(TierError, match="other writers"):
        write_rows(open_table(), ROWS)
    assert not s3_server.list_etags()


def test_a_reader_restarts_if_a_writer_replaces_a_page_meanwhile(open_table, monkeypatch, caplog):
    writer, reader = open_table(), open_table()
    write_rows(writer, ROWS)
    download_manifest = reader._download_manifest

    def download_and_remove_row(etag):
        result = download_manifest(etag)
        writer.update_rows(lambda rows: {"key0": None} if rows.get("key0") else {})
        return result

    monkeypatch.setattr(reader, "_download_manifest", download_and_remove_row)
    assert reader.read_rows().keys() == ROWS.keys() - {"key0"}
    assert not caplog.text


def test_only_old_pages_of_a_failed_update_are_removed(open_table, s3_server, monkeypatch):
    def fail_to_swap(*_):
        raise TierUnavailableError("injected")

    table = open_table()
    write_rows(table, ROWS)
    names = s3_server.list_etags()
    with monkeypatch.context() as patch, pytest.raises(TierUnavailableError):
        patch.setattr(S3Client, "swap_object", fail_to_swap)
        write_rows(table, {"key0": None})
    table.remove_orphan_pages()
    assert len(s3_server.list_etags()) > len(names)
    monkeypatch.setattr(s3_table, "ORPHAN_PAGE_AGE_SECONDS", -10)
    table.remove_orphan_pages()
    assert (s3_server.list_etags(), table.read_rows()) == (names, ROWS)


def test_a_corrupt_page_loses_only_its_rows(open_table, s3_server, caplog):
    write_rows(open_table(), ROWS)
    name = min(s3_server.list_etags("table/pages/"))
    data = s3_server.read_object(name)
    s3_server.write_object(name, data.replace(b"value", b"VALUE", 1))
    table = open_table()
    assert table.read_rows() == {key: row for key, row in ROWS.items() if row.encode() not in data}
    assert name in caplog.text
    write_rows(table, ROWS)
    assert name not in s3_server.list_etags()


def test_a_corrupt_manifest_is_an_error_until_it_is_deleted(open_table, s3_server):
    table = open_table()
    write_rows(table, ROWS)
    s3_server.write_object("table/manifest", b"corrupt")
    with pytest.raises(TierError, match="table/manifest is corrupt"):
        write_rows(table, {"a": "b"})
    s3_server.delete_objects("table/manifest")
    write_rows(table, {"a": "b"})
    assert table.read_rows() == {"a": "b"}


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
def test_a_server_that_ignores_conditions_is_refused(header, open_table):
    table = open_table()
    table._client._connect()[False].meta.events.register(
        "before-sign.s3.PutObject", lambda request, **_: request.headers.__delitem__(header)
    )
    with pytest.raises(TierError, match="must support If-Match and If-None-Match"):
        write_rows(table, {"a": "b"})
