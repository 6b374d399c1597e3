"""A tier in a local directory, with one file per chunk. Any number of processes may share it."""

import math
import os
import re
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import batched
from pathlib import Path

from msgspec.structs import replace

from kvblend.errors import ConfigError
from kvblend.store.base import CorruptChunkError, TierError, TierFullError
from kvblend.store.batching import CallBatcher, Calls, detach_error
from kvblend.store.database import Database, translate_disk_errors
from kvblend.store.documents.manager import DocumentManager
from kvblend.store.documents.sqlite_table import SqliteDocumentTable
from kvblend.store.documents.tombstones import is_learned
from kvblend.store.entries import (
    KEY_PATTERN,
    MAX_BATCH_SIZE,
    ChunkEntry,
    ChunkFilter,
    Deletion,
    DeletionPage,
    JournalPage,
)
from kvblend.store.format.receiver import DEFAULT_RECEIVER, Receiver
from kvblend.store.format.record import ReadInto, Record, read_header
from kvblend.store.threads import try_set_result
from kvblend.store.tiers.disk_index import DiskIndex
from kvblend.store.tiers.eviction import RETENTION_SECONDS
from kvblend.store.tiers.shared import SharedTier

STORE_DIRECTORY_NAME = "kvblend-1"
MIN_FREE_BYTES = 64 * 2**20  # on the file system, so that the index can always record a removal
WRITE_TIMEOUT_SECONDS = 120  # after this, the process of an unfinished write is presumed dead

# A step of a write. It returns the directory that must be synced before the commit, if any.
type _WriteStep = Callable[[DiskIndex], Path | None]


def get_relative_path(key: str) -> str:
    """The path of a chunk's file, relative to `disk_path`."""
    if not re.match(KEY_PATTERN, key):
        raise TierError(f"key must be 64 hexadecimal digits, got {key!r:.80}")
    return f"{STORE_DIRECTORY_NAME}/{key[:2]}/{key}.safetensors"


def read_file(path: Path, key: str, receiver: Receiver) -> Record:
    @contextmanager
    def open_range(byte_range: range) -> Iterator[ReadInto]:
        with path.open("rb", buffering=0) as file:
            file.seek(byte_range.start)
            yield file.readinto

    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        return receiver.read_record(
            key, file.readinto, size, receiver.get_first_stripe(), open_range
        )


class DiskTier(SharedTier):
    """A chunk's row is inserted before its file and deleted after it, so no file is unindexed."""

    name = "disk"

    def __init__(
        self,
        path: str,
        capacity_bytes: int,
        ttl: float | None = None,
        tenant_quota_bytes: int | None = None,
        *,
        is_read_only: bool = False,
    ) -> None:
        self.is_read_only = is_read_only
        self._capacity_bytes = capacity_bytes
        self._tenant_quota_bytes = tenant_quota_bytes
        self._ttl = ttl or math.inf
        try:
            self._root = Path(path).expanduser().absolute() / STORE_DIRECTORY_NAME
            self._incoming_directory = self._root / "incoming"
            if not is_read_only:
                self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
                if not os.access(self._root, os.R_OK | os.W_OK | os.X_OK):
                    raise PermissionError(f"{self._root} is not readable and writable")
        except (OSError, ValueError, RuntimeError) as error:
            raise ConfigError(
                f"kvblend setting `disk_path`: cannot use {path!r}: {error}"
            ) from None
        self._database = Database(
            self._root / "index.sqlite", self._create_index, is_read_only=is_read_only
        )
        self._write_batcher = CallBatcher(self._commit_steps)
        # In a file of their own, because the index can be rebuilt and they cannot.
        self._records = SqliteDocumentTable(
            self._root / "documents.sqlite", is_read_only=is_read_only
        )
        self.documents: DocumentManager = DocumentManager(self, self._records)

    def read(
        self, key: str, *, is_use: bool = True, receiver: Receiver = DEFAULT_RECEIVER
    ) -> Record | None:
        if not self.lookup([key]):
            return None
        with translate_disk_errors():
            try:
                record = read_file(self.get_path(key), key, receiver)
            except FileNotFoundError:
                if self.lookup([key]):
                    raise CorruptChunkError(f"the file of chunk {key} is missing") from None
                return None
        if is_use:
            with suppress(TierError):  # a disk that cannot be written can still be read
                self.mark_read([key])
        return record

    def mark_read(self, keys: Sequence[str]) -> None:
        """Record a read of these chunks, which delays their eviction."""
        with self._begin_write() as index:
            index.mark_read(keys)

    def write(self, record: Record) -> None:
        key = record.info.key
        self.remove_expired()
        self._write_batcher.run_call(partial(self._reserve_row, record))
        try:
            with translate_disk_errors():
                self._write_file(record)
        except TierError:
            with suppress(TierError), self._begin_write() as index:
                self._remove_chunks(index, index.filter_reserved_keys([key]))
            raise

    def refresh_ttl(self, key: str) -> bool:
        with self._begin_write() as index:
            if not (index.is_live(key) and self.get_path(key).exists()):
                return False
            self._write_times(key)
            return index.mark_saved(key, self._ttl)

    def remove(self, keys: Sequence[str]) -> None:
        for key_batch in batched(keys, MAX_BATCH_SIZE, strict=False):
            with self._begin_write() as index:
                self._remove_chunks(index, index.filter_keys(key_batch))

    def pin(self, keys: Sequence[str], pinned: bool) -> None:
        with self._begin_write(durable=True) as index:
            index.set_pinned(keys, pinned)

    def list_keys(self) -> list[str]:
        with self._open_index() as index:
            return index.list_ready_keys()

    def lookup(self, keys: Sequence[str]) -> list[ChunkEntry]:
        with self._open_index() as index:
            return index.lookup(keys)

    def stream_keys(self) -> Iterator[list[str]]:
        keys = [""]
        while keys:
            with self._open_index() as index:
                keys = index.list_ready_keys_after(max(keys))
            yield keys

    def stream_entries(self, keys: Sequence[str]) -> Iterator[list[ChunkEntry]]:
        row_id: int | None = 0
        while row_id is not None:
            with self._open_index() as index:
                entries, row_id = index.list_entries_after(row_id)
            yield entries

    def select(self, chunk_filter: ChunkFilter) -> Iterator[ChunkEntry]:
        with self._open_index() as index:
            keys = index.list_matching_keys(chunk_filter)
        for key_batch in batched(keys, MAX_BATCH_SIZE, strict=False):
            yield from self.lookup(key_batch)

    def read_journal(self, cursor: str | None) -> JournalPage:
        if not self.is_read_only:
            with suppress(TierError):
                self.remove_expired()
        with self._open_index() as index:
            return index.read_journal(cursor)

    def read_deletions(self, cursor: str | None) -> DeletionPage:
        with self._open_index() as index:
            return index.read_deletions(cursor)

    def publish_deletions(self, deletions: Collection[Deletion]) -> None:
        with self._begin_write(durable=True) as index:
            index.append_deletions(deletions)
        self._database.truncate_wal()  # it still contains the deleted rows' token ids

    def prepare_deletion(self) -> None:
        self._records.release_reserve()
        while self.remove_expired():
            pass
        with translate_disk_errors():
            paths = list(self._root.glob("??/*.safetensors"))
        with self._open_index() as index:
            keys = set(index.list_all_keys())
        if paths := [path for path in paths if path.stem not in keys]:
            with self._begin_write() as index:
                self._index_files(index, paths)
            while self.remove_expired():
                pass

    def get_path(self, key: str) -> Path:
        return self._root.parent / get_relative_path(key)

    def get_usage(self) -> tuple[int, int]:
        """(num_chunks, used_bytes)"""
        with self._open_index() as index:
            return index.get_usage()

    def remove_expired(self) -> bool:
        """Remove a batch of expired chunks, and the rows and temporary files of crashed writers.

        Returns whether any chunk had expired.
        """
        with self._open_index() as index:
            for path in self._incoming_directory.glob("*"):
                with suppress(FileNotFoundError):
                    if path.stat().st_mtime < time.time() - WRITE_TIMEOUT_SECONDS:
                        path.unlink()
            if not index.list_expired_keys():
                return False
        with self._begin_write() as index:
            self._remove_chunks(index, index.list_expired_keys())
        return True

    def close(self) -> None:
        self._database.close()
        self._records.database.close()

    @contextmanager
    def _open_index(self) -> Iterator[DiskIndex]:
        with self._database.connect() as connection:
            yield DiskIndex(connection)

    @contextmanager
    def _begin_write(self, durable: bool = False) -> Iterator[DiskIndex]:
        with self._database.begin_write(durable) as connection:
            yield DiskIndex(connection)

    def _write_times(self, key: str) -> None:
        """Keep the save time and the expiry outside the index, as modification times."""
        path, now = self.get_path(key), time.time()
        os.utime(path, (now, now))
        expiry_path = path.with_suffix(".expires")
        if self._ttl == math.inf:
            expiry_path.unlink(missing_ok=True)
        else:
            expiry_path.touch()
            os.utime(expiry_path, (now, now + self._ttl))

    def _write_file(self, record: Record) -> None:
        """Write a temporary file, then rename it in the transaction that marks its row ready."""
        for directory in (self._incoming_directory, self.get_path(record.info.key).parent):
            directory.mkdir(exist_ok=True)
        descriptor, temporary_path = tempfile.mkstemp(dir=self._incoming_directory)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.writelines(record.get_views())
                file.flush()
                os.fsync(descriptor)
            self._write_batcher.run_call(partial(self._publish_file, record, Path(temporary_path)))
        finally:
            Path(temporary_path).unlink(missing_ok=True)

    def _reserve_row(self, record: Record, index: DiskIndex) -> None:
        if not index.filter_keys([record.info.key]):
            entry = ChunkEntry.from_info(record.info, record.nbytes, time.time())
            self._evict_to_fit(index, entry)
            index.insert_entry(entry, entry.stored + WRITE_TIMEOUT_SECONDS, is_ready=False)

    def _publish_file(self, record: Record, temporary_path: Path, index: DiskIndex) -> Path:
        key = record.info.key
        if not index.mark_saved(key, self._ttl, record.nbytes):
            raise TierError(f"chunk {key} was removed while it was being written")
        final_path = temporary_path.replace(self.get_path(key))
        self._write_times(key)
        return final_path.parent

    def _commit_steps(self, calls: Calls[_WriteStep, None]) -> None:
        """In one synced transaction. A step that raises `TierError` fails alone."""
        directories = set()
        with self._begin_write(durable=True) as index:
            for step, future in calls:
                try:
                    directories.add(step(index))
                except TierError as error:
                    future.set_exception(detach_error(error))
            for directory in filter(None, directories):
                _fsync_directory(directory)
        for _, future in calls:
            try_set_result(future, None)

    def _evict_to_fit(self, index: DiskIndex, entry: ChunkEntry) -> None:
        """Evict until `entry` fits its tenant's quota, the capacity and the file system."""
        if (quota_bytes := self._tenant_quota_bytes) is not None:
            free_bytes = quota_bytes - index.get_tenant_bytes(entry.tenant)
            limit_name = f"the tenant's quota ({quota_bytes} bytes)"
            self._evict_chunks(index, entry, free_bytes, limit_name, entry.tenant)
        free_bytes = self._capacity_bytes - index.get_usage()[1]
        limit_name = f"the disk tier's capacity ({self._capacity_bytes} bytes)"
        disk_free_bytes = shutil.disk_usage(self._root).free - MIN_FREE_BYTES
        if disk_free_bytes < free_bytes:
            free_bytes, limit_name = disk_free_bytes, "the disk"
        self._evict_chunks(index, entry, free_bytes, limit_name, tenant=None)

    def _evict_chunks(
        self,
        index: DiskIndex,
        entry: ChunkEntry,
        free_bytes: int,
        limit_name: str,
        tenant: str | None,
    ) -> None:
        if (num_bytes := entry.nbytes) <= free_bytes:
            return
        victims = index.select_victims(num_bytes, free_bytes, tenant)
        if victims is None:
            raise TierFullError(f"{limit_name} is full: cannot free {num_bytes} bytes for a chunk")
        if is_learned(entry) and any(
            victim.stored > entry.stored - RETENTION_SECONDS and not is_learned(victim)
            for victim in index.lookup(victims)
        ):
            raise TierFullError(f"{limit_name} is full of recently stored documents")
        self._remove_chunks(index, victims)

    def _remove_chunks(self, index: DiskIndex, keys: Sequence[str]) -> None:
        for key in keys:
            path = self.get_path(key)
            path.unlink(missing_ok=True)
            path.with_suffix(".expires").unlink(missing_ok=True)
        index.delete_entries(keys)

    def _create_index(self, connection: sqlite3.Connection) -> None:
        index = DiskIndex(connection)
        index.create_schema()
        if not self.is_read_only:
            self._index_files(index, list(self._root.glob("??/*.safetensors")))

    def _index_files(self, index: DiskIndex, paths: Sequence[Path]) -> None:
        """Insert the files that the index lacks, and unlink the corrupt or misnamed ones."""
        pinned_keys = self.documents.get_pinned_keys([path.stem for path in paths])
        for path in paths:
            with suppress(CorruptChunkError, FileNotFoundError), path.open("rb") as file:
                header, stored_at = read_header(file.readinto), path.stat().st_mtime
                if path == self.get_path(key := header.info.key):
                    expires_at = stored_at + self._ttl
                    with suppress(FileNotFoundError):
                        expires_at = path.with_suffix(".expires").stat().st_mtime
                    entry = ChunkEntry.from_info(header.info, header.record_bytes, stored_at)
                    if not index.filter_keys([key]):
                        entry = replace(entry, pinned=key in pinned_keys)
                        index.insert_entry(entry, expires_at, is_ready=True)
                    continue
            path.unlink(missing_ok=True)


def _fsync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
