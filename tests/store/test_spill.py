import os
import resource
import tempfile

import pytest

from kvblend.store import spill
from kvblend.store.base import TierError
from kvblend.store.entries import ChunkEntry
from tests.utils.samples import make_chunk_info

INFOS = [make_chunk_info(seed) for seed in range(6)]


def add_chunks(spill_file, infos):
    return spill_file.add_chunks([ChunkEntry.from_info(info, 0, 0) for info in infos])


def read_file(spill_file):
    return os.pread(spill_file._descriptor, 2**20, 0)


@pytest.fixture
def spill_file(monkeypatch, tmp_path):
    monkeypatch.setattr(spill, "MAX_RESIDENT_BYTES", 0)
    monkeypatch.setattr(spill, "MAX_CACHED_CHUNKS", 2)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return spill.SpillFile()


def test_a_small_store_needs_no_file():
    spill_file = spill.SpillFile()
    assert [chunk.info for chunk in add_chunks(spill_file, INFOS)] == INFOS
    assert "_descriptor" not in vars(spill_file)


def test_the_file_has_no_name_and_the_cache_is_bounded(spill_file, tmp_path):
    chunks = add_chunks(spill_file, INFOS)
    assert [chunk.info for chunk in chunks * 2] == INFOS * 2
    assert sum(chunk.cached_info is not None for chunk in chunks) == 2
    assert list(tmp_path.iterdir()) == []


def test_a_released_slot_is_zeroed_and_reused(spill_file):
    released, kept = add_chunks(spill_file, INFOS[:2])
    num_bytes = len(read_file(spill_file))
    spill_file.release_chunk(released)
    spill_file.erase_released_slots()
    assert not any(read_file(spill_file)[: num_bytes // 2])
    (added,) = add_chunks(spill_file, INFOS[2:3])
    assert [released.info, kept.info, added.info] == INFOS[:3]
    assert len(read_file(spill_file)) == num_bytes


def test_token_ids_stay_in_the_heap_without_a_temporary_directory(spill_file, tmp_path, caplog):
    tmp_path.rmdir()
    assert [chunk.info for chunk in add_chunks(spill_file, INFOS)] == INFOS
    assert "set TMPDIR" in caplog.text


def test_a_failed_write_leaves_no_token_ids_in_the_file(spill_file):
    chunks = add_chunks(spill_file, INFOS[:2])
    content, limits = read_file(spill_file), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(content) + 50, limits[1]))
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(spill.logger, "disabled", True)  # the limit applies to captured output
            chunks += add_chunks(spill_file, INFOS[2:4])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_file(spill_file) == content
    chunks += add_chunks(spill_file, INFOS[4:])
    assert [chunk.info for chunk in chunks] == INFOS


def test_closing_empties_the_file(spill_file):
    (chunk,) = add_chunks(spill_file, INFOS[:1])
    spill_file.close()
    assert read_file(spill_file) == b""
    with pytest.raises(TierError, match="cannot read"):
        _ = chunk.info
