"""The token ids of listed chunks, of which a large store has too many for the heap.

The first chunks stay in the heap. The others are written to an unlinked temporary file, in slots
that are zeroed and reused after a chunk is released.
"""

import os
import struct
import sys
import tempfile
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import cached_property

import msgspec

from kvblend.chunk import ChunkInfo
from kvblend.store.base import TierError
from kvblend.store.entries import ChunkEntry
from kvblend.store.threads import logger
from kvblend.utils import cdiv

MAX_RESIDENT_BYTES = 32 * 2**20
MAX_CACHED_CHUNKS = 4096
_INFO_BYTES = 512  # of a `ChunkInfo`, without its token ids
_BLOCK_BYTES = 128  # a slot's size is a multiple of this
# A slot has this header, the token ids and the document label.
_HEADER = struct.Struct("<II")  # their sizes in bytes


class ListedChunk(msgspec.Struct, gc=False, eq=False):
    """A chunk of TP rank 0 in the shared tiers. Its size does not depend on its length.

    If the tier's entry is corrupt, `key` differs from `info.key`. A listing does not test that,
    because hashing all token ids would take a fifth of its time.
    """

    key: str
    model: str
    tenant: str
    document_hash: int  # `hash_compactly(info.document)`
    stored_at: float
    spill_file: SpillFile
    tier_mask: int = 0  # one bit for each tier that has the chunk
    # Only `SpillFile` sets these.
    cached_info: ChunkInfo | None = None
    offset: int = 0
    num_blocks: int = 0  # 0 if the chunk has no slot, and keeps `cached_info`

    @property
    def info(self) -> ChunkInfo:
        """Raises `TierError` if the file cannot be read."""
        info = self.cached_info
        return self.spill_file.read_info(self) if info is None else info


def hash_compactly(value: str | bytes) -> int:
    """A hash of 60 bits, because a larger `int` takes 16 more bytes."""
    return hash(value) >> 4


class SpillFile:
    """`read_info` and `release_chunk` are thread-safe. The owner serialises the other calls."""

    def __init__(self) -> None:
        self._size = 0
        self._free_offsets: defaultdict[int, list[int]] = defaultdict(list)  # by `num_blocks`
        self._has_warned = False
        self._lock = threading.Lock()  # guards the next three attributes, and is held during reads
        self._resident_bytes = 0
        self._cached_chunks: deque[ListedChunk] = deque()
        self._released_slots: list[tuple[int, int]] = []  # (offset, num_blocks), not zeroed yet

    def add_chunks(self, entries: Sequence[ChunkEntry]) -> list[ListedChunk]:
        """If the file cannot be written, the token ids stay in the heap."""
        intern = sys.intern
        chunks = [
            ListedChunk(
                intern(entry.key),
                intern(entry.model),
                intern(entry.tenant),
                hash_compactly(entry.document),
                entry.stored,
                self,
            )
            for entry in entries
        ]
        num_resident = 0
        while num_resident < len(chunks) and self._resident_bytes < MAX_RESIDENT_BYTES:
            self._make_resident(chunks[num_resident], entries[num_resident])
            num_resident += 1
        try:
            self._write_slots(chunks[num_resident:], entries[num_resident:])
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("kvblend: token ids stay in memory; set TMPDIR: %s", error)
            for chunk, entry in zip(chunks[num_resident:], entries[num_resident:], strict=True):
                chunk.num_blocks = 0
                self._make_resident(chunk, entry)
        return chunks

    def read_info(self, chunk: ListedChunk) -> ChunkInfo:
        with self._lock:
            if chunk.cached_info is None:
                if len(self._cached_chunks) >= MAX_CACHED_CHUNKS:
                    oldest = self._cached_chunks.popleft()
                    if oldest.num_blocks:
                        oldest.cached_info = None
                chunk.cached_info = self._read_slot(chunk)
                self._cached_chunks.append(chunk)
            return chunk.cached_info

    def release_chunk(self, chunk: ListedChunk) -> None:
        """Give up the chunk's slot. Its `info` stays valid."""
        with self._lock:
            if not chunk.num_blocks:
                self._resident_bytes -= len(chunk.info.token_bytes) + _INFO_BYTES
                return
            if chunk.cached_info is None:
                chunk.cached_info = self._read_slot(chunk)
            self._released_slots.append((chunk.offset, chunk.num_blocks))
            chunk.num_blocks = 0

    def erase_released_slots(self) -> None:
        """Zero them, because token ids reveal the text of a deleted document."""
        with self._lock:
            slots, self._released_slots = self._released_slots, []
        for offset, num_blocks in slots:
            try:
                self._write_bytes(bytes(num_blocks * _BLOCK_BYTES), offset)
            except OSError:
                continue  # a slot that cannot be written is not reused
            self._free_offsets[num_blocks].append(offset)

    def close(self) -> None:
        """Frees the file's space. The descriptor stays open while a thread can still use it."""
        with self._lock:
            self._cached_chunks.clear()  # the garbage collector cannot see these cycles
        if "_descriptor" in vars(self):
            os.ftruncate(self._descriptor, 0)

    @cached_property
    def _descriptor(self) -> int:
        file = tempfile.TemporaryFile(buffering=0, prefix="kvblend-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        return file.fileno()

    def _make_resident(self, chunk: ListedChunk, entry: ChunkEntry) -> None:
        chunk.cached_info = ChunkInfo(chunk.model, chunk.tenant, entry.document, entry.token_bytes)
        with self._lock:
            self._resident_bytes += len(entry.token_bytes) + _INFO_BYTES

    def _write_slots(self, chunks: Sequence[ListedChunk], entries: Sequence[ChunkEntry]) -> None:
        """The slots that extend the file take one system call. A failure leaves no token ids."""
        appended_parts: list[bytes] = []
        end, reused_slots = self._size, []
        for chunk, entry in zip(chunks, entries, strict=True):
            token_bytes, document = entry.token_bytes, entry.document.encode()
            num_bytes = _HEADER.size + len(token_bytes) + len(document)
            header = _HEADER.pack(len(token_bytes), len(document))
            parts = (header, token_bytes, document, bytes(-num_bytes % _BLOCK_BYTES))
            chunk.num_blocks = num_blocks = cdiv(num_bytes, _BLOCK_BYTES)
            if free_offsets := self._free_offsets[num_blocks]:
                chunk.offset = free_offsets.pop()
                reused_slots.append((chunk, b"".join(parts)))
            else:
                chunk.offset = end
                end += num_blocks * _BLOCK_BYTES
                appended_parts += parts
        try:
            for chunk, data in reused_slots:
                self._write_bytes(data, chunk.offset)
            self._write_bytes(b"".join(appended_parts), self._size)
        except OSError:
            with self._lock:
                self._released_slots += [(each.offset, each.num_blocks) for each, _ in reused_slots]
            os.ftruncate(self._descriptor, self._size)
            raise
        self._size = end

    def _write_bytes(self, data: bytes, offset: int) -> None:
        remaining = memoryview(data)
        while remaining:
            num_bytes = os.pwrite(self._descriptor, remaining, offset)
            remaining, offset = remaining[num_bytes:], offset + num_bytes

    def _read_slot(self, chunk: ListedChunk) -> ChunkInfo:
        try:
            data = os.pread(self._descriptor, chunk.num_blocks * _BLOCK_BYTES, chunk.offset)
            num_token_bytes, num_document_bytes = _HEADER.unpack_from(data)
        except (OSError, struct.error) as error:
            raise TierError(f"cannot read the temporary file of token ids: {error}") from error
        end = _HEADER.size + num_token_bytes
        document = data[end : end + num_document_bytes].decode()
        return ChunkInfo(chunk.model, chunk.tenant, document, data[_HEADER.size : end])
