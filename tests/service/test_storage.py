import asyncio
from contextlib import closing

from kvblend.chunk import compute_digest
from kvblend.service.limits import InflightBytesLimiter
from kvblend.service.storage import ServiceStorage
from kvblend.store.tiers.disk import DiskTier
from tests.utils.samples import make_record


def test_ram_and_disk_agree_on_the_document_of_a_chunk_that_is_written_twice(tmp_path):
    disk, first = DiskTier(str(tmp_path), 2**20), make_record(1)
    disk.put(first)
    with closing(ServiceStorage(2**20, disk, [])) as storage:
        storage.write(make_record(1, document=compute_digest("other")))
        assert storage.read_from_ram(first.info.key).info == first.info


def test_a_chunk_that_two_secondary_tiers_have_is_looked_up_once(tmp_path):
    disk, *secondaries = (DiskTier(str(tmp_path / name), 2**20) for name in "abc")
    for tier in secondaries:
        tier.put(record := make_record(1))
    with closing(ServiceStorage(2**20, disk, secondaries)) as storage:
        assert [entry.key for entry in storage.lookup([record.info.key])] == [record.info.key]


def test_concurrent_transfers_of_one_record_count_once():
    async def reserve_twice():
        limiter, record = InflightBytesLimiter(100), make_record(1)
        async with limiter.reserve_bytes(80, record):
            async with limiter.reserve_bytes(80, record), limiter.reserve_bytes(10):
                assert limiter.used_bytes == 90
            assert limiter.used_bytes == 80
        assert limiter.used_bytes == 0

    asyncio.run(reserve_twice())
