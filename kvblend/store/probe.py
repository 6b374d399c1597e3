"""Measures a tier's load rate through `TieredStore`, with chunks that it removes again."""

import os
import secrets
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from msgspec.structs import replace

from kvblend.chunk import Chunk, ChunkInfo
from kvblend.codecs import CodecName, Shapes, count_memory_bytes
from kvblend.config import Settings
from kvblend.device import synchronize
from kvblend.store.base import GIB, TierError
from kvblend.store.database import translate_disk_errors
from kvblend.store.format.record import make_header
from kvblend.store.tiered_store import TieredStore
from kvblend.store.tiers.factory import open_tiers

MAX_PROBE_BYTES = 2**28
_MAX_PROBE_CHUNKS = 16
_NUM_ROUNDS = 3  # after one that warms up
_TTL_SECONDS = 600  # for the chunks of a killed process; the service applies its own TTL
_FREE_BYTES_PER_BYTE = 2  # a server's allocator and reply buffers take more than a chunk's size


@dataclass(frozen=True)
class ChunkFormat:
    """What determines the size of one TP rank's chunk."""

    num_tokens: int
    shapes: Shapes
    dtype: torch.dtype  # of 16 bits
    codec: CodecName

    @property
    def memory_bytes(self) -> int:
        kv_bytes = count_memory_bytes(self.shapes, self.dtype.itemsize, self.codec)
        return kv_bytes + 4 * self.num_tokens

    @property
    def record_bytes(self) -> int:
        """In a shared tier. Raises `CorruptChunkError` if no tier accepts such a chunk."""
        return make_header(self._make_info(), "BF16", self.shapes, self.codec).record_bytes

    def make_chunk(self) -> Chunk:
        """Random KV under a random model id, which no engine matches."""
        num_values = count_memory_bytes(self.shapes, self.dtype.itemsize, self.codec) // 2
        buffer = torch.rand(num_values, dtype=self.dtype).view(torch.uint8)
        return Chunk.from_buffer(self._make_info(), buffer, self.shapes, self.dtype, self.codec)

    def _make_info(self) -> ChunkInfo:
        label = secrets.token_hex(32)
        return ChunkInfo(label, label, label, bytes(4 * self.num_tokens))


def count_probe_chunks(chunk_format: ChunkFormat, free_bytes: float) -> int:
    """How many chunks to measure with, so that a tier evicts nothing. It may be 0."""
    num_bytes = chunk_format.record_bytes
    num_chunks = min(max(1, MAX_PROBE_BYTES // num_bytes), _MAX_PROBE_CHUNKS)
    return int(min(num_chunks, free_bytes / _FREE_BYTES_PER_BYTE / num_bytes))


def measure_load_rate(
    settings: Settings, chunk_format: ChunkFormat, num_chunks: int, device: torch.device
) -> float:
    """Tokens per second of one rank's chunks, in the median round. Raises `TierError`.

    If `settings` has a shared tier, it must be the only one, and the rate is from there to host
    memory. Otherwise the rate is from host memory to `device`.
    """
    chunks = [chunk_format.make_chunk() for _ in range(num_chunks)]
    infos = [chunk.info for chunk in chunks]
    host_gib = (2 * num_chunks * chunk_format.memory_bytes + 2**26) / GIB
    settings = replace(settings, host_gib=host_gib, device_gib=0, ttl_seconds=_TTL_SECONDS)
    durations = []
    with (
        _isolate_chunks(settings, infos) as settings,
        closing(TieredStore(settings, device)) as store,
    ):
        for errors in [future.result() for future in list(map(store.save, chunks))]:
            if errors:
                raise TierError(f"a save failed: {'; '.join(errors.values())}")
        for _ in range(1 + _NUM_ROUNDS):
            if settings.has_shared_tier:
                store.clear()
            if settings.disk_path:
                _drop_cached_pages(Path(settings.disk_path))
            durations.append(_time_loads(store, infos, device))
    return num_chunks * chunk_format.num_tokens / statistics.median(durations[1:])


def _time_loads(store: TieredStore, infos: list[ChunkInfo], device: torch.device) -> float:
    start = time.perf_counter()
    for future in store.load(infos):
        if (result := future.result()) is None:
            raise TierError("a load missed or timed out")
        if result.tier == "host":
            result.chunk.kv.to(device, non_blocking=True, copy=True)
    synchronize(device)
    return time.perf_counter() - start


@contextmanager
def _isolate_chunks(settings: Settings, infos: list[ChunkInfo]) -> Iterator[Settings]:
    """Settings under which to save these chunks, which are removed on exit.

    On disk they get a store of their own, so that the user's index is not changed.
    """
    if settings.disk_path:
        parent = Path(settings.disk_path).expanduser()
        with (
            translate_disk_errors(),
            tempfile.TemporaryDirectory(prefix="kvblend-probe-", dir=parent) as directory,
        ):
            yield replace(settings, disk_path=directory, disk_gib=settings.host_gib)
        return
    try:
        yield settings
    finally:
        for tier in open_tiers(settings):
            with closing(tier):
                tier.remove([info.key for info in infos])


def _drop_cached_pages(directory: Path) -> None:
    """So that loads read the device, as they do for a corpus that exceeds the page cache."""
    for path in directory.rglob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
