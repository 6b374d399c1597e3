"""An S3 bucket. A chunk is one object, and all metadata is in three instances of `S3Table`.

A write uploads the object and then adds its entry. If a crash, a race or a lifecycle rule leaves
one without the other, `reconcile_index` repairs the index from a listing of the objects.
"""

import io
import math
import re
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import batched

from msgspec.structs import replace

from kvblend.store.base import CorruptChunkError
from kvblend.store.documents.manager import DocumentManager
from kvblend.store.entries import (
    KEY_PATTERN,
    MAX_BATCH_SIZE,
    ChunkEntry,
    Deletion,
    DeletionPage,
    JournalPage,
)
from kvblend.store.format.receiver import DEFAULT_RECEIVER, Receiver
from kvblend.store.format.record import MAX_HEADER_BYTES, ReadInto, Record, read_header
from kvblend.store.threads import PeriodicTask, map_parallel
from kvblend.store.tiers.s3_client import NUM_PARALLEL_REQUESTS, S3Client, S3Object
from kvblend.store.tiers.s3_deletions import S3DeletionLog
from kvblend.store.tiers.s3_documents import S3DocumentTable
from kvblend.store.tiers.s3_index import IndexRow, S3Index
from kvblend.store.tiers.shared import SharedTier

EXPIRY_INTERVAL_SECONDS = 5
RECONCILE_INTERVAL_SECONDS = 3600
ORPHAN_CHUNK_AGE_SECONDS = 120  # the writer of a newer object may be about to add its entry
_CHUNK_PREFIX = "chunks/"
_CHUNK_SUFFIX = ".safetensors"


def get_object_name(key: str) -> str:
    return f"{_CHUNK_PREFIX}{key}{_CHUNK_SUFFIX}"


class S3Tier(SharedTier):
    name = "s3"
    min_connections = NUM_PARALLEL_REQUESTS

    def __init__(self, url: str, ttl: float | None = None, *, is_read_only: bool = False) -> None:
        self.is_read_only = is_read_only
        self._ttl = ttl or math.inf
        self._client = S3Client(url)
        self._index = S3Index(self._client)
        self._deletion_log = S3DeletionLog(self._client)
        self._document_table = S3DocumentTable(self._client)
        self.documents: DocumentManager = DocumentManager(self, self._document_table)
        self._lock = threading.Lock()  # guards the next two attributes
        self._can_start_maintenance = not is_read_only
        self._maintenance_task: PeriodicTask | None = None
        self._reconcile_time = 0.0

    def read(
        self, key: str, *, is_use: bool = True, receiver: Receiver = DEFAULT_RECEIVER
    ) -> Record | None:
        name, stripe = get_object_name(key), receiver.get_first_stripe()

        @contextmanager
        def open_range(byte_range: range) -> Iterator[ReadInto]:
            with self._client.open_object(name, byte_range) as part:
                yield part.read_into if part else io.BytesIO().readinto

        with self._client.open_object(name, stripe) as stored:
            if stored is None:
                self._remove_missing(key)
                return None
            # Until its first TTL ends, a chunk is read without the index.
            if time.time() >= _parse_time(stored, "expires") and not self._index.lookup([key]):
                return None
            return receiver.read_record(key, stored.read_into, stored.size, stripe, open_range)

    def write(self, record: Record) -> None:
        metadata = {"ttl": str(self._ttl), "expires": str(time.time() + self._ttl)}
        self._client.put_object(get_object_name(record.info.key), record.get_views(), metadata)
        entry = ChunkEntry.from_info(record.info, record.nbytes, time.time())
        self._index.save_entry(entry, self._ttl)

    def refresh_ttl(self, key: str) -> bool:
        is_stored = self._client.has_object(get_object_name(key))
        return is_stored and self._index.refresh_ttl(key, self._ttl)

    def remove(self, keys: Sequence[str]) -> None:
        self._client.delete_objects(map(get_object_name, keys))
        self._index.remove(keys)

    def pin(self, keys: Sequence[str], pinned: bool) -> None:
        self._index.pin(keys, pinned)

    def list_keys(self) -> list[str]:
        return list(self._index.table.read_rows())

    def lookup(self, keys: Sequence[str]) -> list[ChunkEntry]:
        return self._index.lookup(keys)

    def read_journal(self, cursor: str | None) -> JournalPage:
        page = self._index.read_journal(cursor)
        with self._lock:
            # A cursor shows that this process follows the tier, as a scheduler or a service does.
            if cursor and self._can_start_maintenance:
                self._can_start_maintenance = False
                self._maintenance_task = PeriodicTask(
                    "kvblend-maintenance-s3", EXPIRY_INTERVAL_SECONDS, self._run_maintenance
                )
        return page

    def read_deletions(self, cursor: str | None) -> DeletionPage:
        return self._deletion_log.read_page(cursor)

    def publish_deletions(self, deletions: Collection[Deletion]) -> None:
        self._deletion_log.append_deletions(deletions)

    def check_connection(self) -> None:
        self.read_deletions(None)  # the index can be large

    def prepare_deletion(self) -> None:
        self.reconcile_index(math.inf)
        self._remove_expired()  # `lookup` hides them from the deletion

    def reconcile_index(self, written_before: float) -> None:
        """Remove the entries that have no object, and index the objects `written_before`."""
        rows = self._index.table.read_rows().copy()
        write_times = {
            key: modified_at
            for name, modified_at in self._client.list_objects(_CHUNK_PREFIX)
            if re.match(KEY_PATTERN, key := name.removesuffix(_CHUNK_SUFFIX))
        }
        self._index.remove_unchanged({key: rows[key] for key in rows.keys() - write_times.keys()})
        indexed_keys = rows.keys() | set(self.list_keys())
        orphans = [
            (key, modified_at)
            for key, modified_at in write_times.items()
            if modified_at < written_before and key not in indexed_keys
        ]
        for batch in batched(orphans, MAX_BATCH_SIZE, strict=False):
            found = list(filter(None, map_parallel(self._read_entry, batch, NUM_PARALLEL_REQUESTS)))
            pinned_keys = self.documents.get_pinned_keys([entry.key for entry, _ in found])
            self._index.add_absent(
                {
                    entry.key: IndexRow.from_entry(
                        replace(entry, pinned=entry.key in pinned_keys), ttl, entry.stored
                    )
                    for entry, ttl in found
                }
            )

    def close(self) -> None:
        with self._lock:
            self._can_start_maintenance = False
        if self._maintenance_task:
            self._maintenance_task.close()
        self._client.close()

    def _read_entry(self, orphan: tuple[str, float]) -> tuple[ChunkEntry, float] | None:
        """The entry and the TTL, from the object's header. It deletes a corrupt object."""
        key, modified_at = orphan
        with self._client.open_object(get_object_name(key), range(MAX_HEADER_BYTES)) as part:
            if part is None:
                return None
            data = part.body.read()
        with suppress(CorruptChunkError):
            header = read_header(io.BytesIO(data).readinto, key)
            if header.record_bytes == part.size:
                entry = ChunkEntry.from_info(header.info, part.size, modified_at)
                return entry, _parse_time(part, "ttl")
        self._client.delete_objects([get_object_name(key)])
        return None

    def _remove_missing(self, key: str) -> None:
        """The object is requested again, because a writer may have just saved the chunk."""
        row = None if self.is_read_only else self._index.table.read_rows().get(key)
        if row and not self._client.has_object(get_object_name(key)):
            self._index.remove_unchanged({key: row})

    def _remove_expired(self) -> None:
        """The entry is removed first, so that a concurrent pin or save keeps its chunk."""
        self._client.delete_objects(map(get_object_name, self._index.remove_expired()))

    def _run_maintenance(self) -> None:
        self._remove_expired()
        if time.monotonic() >= self._reconcile_time:
            # Also after a failure, because a listing has a price.
            self._reconcile_time = time.monotonic() + RECONCILE_INTERVAL_SECONDS
            self.reconcile_index(time.time() - ORPHAN_CHUNK_AGE_SECONDS)
            for owner in (self._index, self._deletion_log, self._document_table):
                owner.table.remove_orphan_pages()


def _parse_time(stored: S3Object, field: str) -> float:
    """In seconds. It is infinite for an object that was copied without its metadata."""
    try:
        return float(stored.metadata[field])
    except KeyError, ValueError:
        return math.inf
