import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvblend.store.base import TierError, TierFullError
from kvblend.store.documents.types import DocumentSelector
from kvblend.store.tiers import disk
from kvblend.store.tiers.disk import STORE_DIRECTORY_NAME, DiskTier
from kvblend.store.tiers.shared import ChunkFilter
from tests.utils.samples import make_chunk_info, make_record, save_document
from tests.utils.wait import wait_until

WRITER_SCRIPT = """
import sys
from kvblend.chunk import ChunkInfo
from kvblend.store.base import TierError
from kvblend.store.documents.types import DocumentSelector
from kvblend.store.tiers.disk import DiskTier
from kvblend.store.format.record import Record, make_header

tier = DiskTier(sys.argv[1], 200_000)
for seed in range(40):
    info = ChunkInfo("model", "tenant", "document", bytes([seed]) * 64)
    try:
        header = make_header(info, "BF16", {"kv": (2, 2, 2, 16, 64)})
        tier.put(Record.from_header(header).write_checksum())
    except TierError as error:  # 12 chunks fit, so another process can evict it during the write
        assert "removed while it was being written" in str(error)
    tier.get(info.key)
"""


def test_processes_share_one_directory_and_its_capacity(tmp_path, open_tier):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, tmp_path]) for _ in range(3)]
    assert [writer.wait() for writer in writers] == [0] * 3
    tier, files = open_tier(disk_path=str(tmp_path)), list(tmp_path.rglob("*.safetensors"))
    assert {file.stem for file in files} == set(tier.list_keys())
    assert tier.get_usage() == (len(files), sum(file.stat().st_size for file in files))
    assert 150_000 < tier.get_usage()[1] <= 200_000


@pytest.mark.parametrize("failure", ["removed", "overwritten"])
def test_a_lost_index_is_rebuilt_from_the_files(failure, tmp_path, open_tier):
    tier = open_tier(disk_path=str(tmp_path))
    tier.put(make_record(1))
    tier.close()
    index = tmp_path / STORE_DIRECTORY_NAME / "index.sqlite"
    if failure == "removed":
        index.unlink()
    else:
        index.write_bytes(b"invalid" * 1000)
        with pytest.raises(TierError, match="index"):
            tier.get(make_chunk_info(1).key)
    assert tier.get(make_chunk_info(1).key).info == make_chunk_info(1)
    assert tier.get_usage() == (1, make_record(1).nbytes)


def test_a_crashed_write_is_unlisted_and_then_removed(tmp_path, open_tier, monkeypatch):
    tier = open_tier(disk_path=str(tmp_path))
    tier.put(make_record(1))
    temporary_file = tmp_path / STORE_DIRECTORY_NAME / "incoming" / "partial"
    monkeypatch.setattr(DiskTier, "_write_file", lambda *_: temporary_file.write_bytes(b"partial"))
    tier.put(make_record(2))
    assert tier.list_keys() == [make_chunk_info(1).key]
    assert tier.get(make_chunk_info(2).key) is None
    expired_time = time.time() + disk.WRITE_TIMEOUT_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: expired_time)
    tier.remove_expired()
    assert not temporary_file.exists()
    assert tier.get_usage() == (1, make_record(1).nbytes)


def test_concurrent_writes_share_a_commit_and_fail_separately(tmp_path, open_tier):
    tier = open_tier(disk_path=str(tmp_path), disk_gib=2**-12)
    records = [make_record(seed, num_tokens=512 if seed == 2 else 16) for seed in range(4)]
    with ThreadPoolExecutor(4) as executor:
        with tier._write_batcher._run_lock:  # as during a slow commit
            futures = [executor.submit(tier.write, record) for record in records]
            wait_until(lambda: len(tier._write_batcher._queued_calls) == 4)
        errors = [future.exception() for future in futures]
    assert [error and type(error) for error in errors] == [None, None, TierFullError, None]
    assert [bool(tier.get(record.info.key)) for record in records] == [True, True, False, True]


def test_a_deleted_documents_tokens_are_in_no_file(tmp_path, open_tier):
    tier = open_tier(disk_path=str(tmp_path))
    tier.put(make_record(1, num_tokens=2000))
    token_bytes = make_chunk_info(1).token_bytes

    def has_token_bytes():
        # Read in another process: closing a file here would release SQLite's locks on it.
        files = [file for file in tmp_path.rglob("*") if file.is_file()]
        return token_bytes in subprocess.run(["cat", *files], capture_output=True).stdout

    assert has_token_bytes()
    tier.delete(ChunkFilter(document=make_chunk_info(1).document))
    assert not has_token_bytes()
    assert not list(tmp_path.rglob("*.safetensors"))


def test_only_the_owner_can_access_the_directory(tmp_path, open_tier):
    open_tier(disk_path=str(tmp_path))
    assert (tmp_path / STORE_DIRECTORY_NAME).stat().st_mode & 0o077 == 0


def test_deleting_everything_includes_expired_and_unindexed_chunks(tmp_path, open_tier):
    other = open_tier(disk_path=str(tmp_path / "other"))
    other.put(make_record(2))
    writer = open_tier(disk_path=str(tmp_path / "store"), ttl_seconds=0.01)
    writer.put(make_record(1))
    time.sleep(0.02)
    unindexed_path = writer.get_path(make_chunk_info(2).key)
    unindexed_path.parent.mkdir()
    other.get_path(make_chunk_info(2).key).rename(unindexed_path)
    unindexed_path.with_stem("misnamed").write_bytes(make_record(3).data)
    tier = open_tier(disk_path=str(tmp_path / "store"))
    tier.delete(ChunkFilter())
    assert tier.get_usage() == (0, 0)
    assert not list((tmp_path / "store").glob("*/??/*"))


def test_expiry_names_and_pins_survive_a_rebuild_by_a_process_without_a_ttl(
    tmp_path, open_tier, monkeypatch
):
    writer = open_tier(disk_path=str(tmp_path), ttl_seconds=100)
    writer.put(make_record(1))
    document = save_document(writer, "a", range(100))
    writer.documents.pin([DocumentSelector(name="a")], True)
    writer.close()
    (tmp_path / STORE_DIRECTORY_NAME / "index.sqlite").unlink()
    tier = open_tier(disk_path=str(tmp_path))
    assert len(tier.list_keys()) == 2
    expired_time = time.time() + 101
    monkeypatch.setattr(time, "time", lambda: expired_time)
    tier.remove_expired()
    assert tier.list_keys() == list(document.chunk_keys)
    assert [entry.name for entry in tier.documents.select(DocumentSelector())] == ["a"]
