"""The interface of a tier that several processes share."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import batched

from kvblend.store.base import CorruptChunkError, TierError
from kvblend.store.documents.types import DocumentSelector, DocumentStore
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
from kvblend.store.format.record import Record

# The types of `SharedTier`'s methods can be imported with it.
__all__ = ["KEY_PATTERN", "ChunkEntry", "ChunkFilter", "SharedTier"]


class SharedTier(ABC):
    """Stores records by `ChunkInfo.key`.

    The constructor validates its arguments and contacts no server. Every method is thread-safe,
    may block on I/O and raises `TierError` on failure. Cursors are opaque.
    """

    name: str
    documents: DocumentStore
    is_read_only = False  # if set, reads change nothing; callers must not write
    min_connections = 1  # over which `get` reads a large chunk

    @abstractmethod
    def read(
        self, key: str, *, is_use: bool = True, receiver: Receiver = DEFAULT_RECEIVER
    ) -> Record | None:
        """The verified record, or None if it is absent or expired. A use delays its eviction.

        Raises `CorruptChunkError` if verification fails.
        """

    @abstractmethod
    def write(self, record: Record) -> None:
        """Store `record` atomically. It may evict other chunks."""

    @abstractmethod
    def refresh_ttl(self, key: str) -> bool:
        """Set the chunk's save time to now and restart its TTL. Returns False if it is absent."""

    @abstractmethod
    def remove(self, keys: Sequence[str]) -> None:
        """Remove chunks from this tier only, without logging a deletion. Ignores absent keys."""

    @abstractmethod
    def pin(self, keys: Sequence[str], pinned: bool) -> None:
        """Set whether chunks are exempt from eviction and expiry. Ignores absent keys."""

    @abstractmethod
    def list_keys(self) -> list[str]:
        """The keys of all chunks."""

    @abstractmethod
    def lookup(self, keys: Sequence[str]) -> list[ChunkEntry]:
        """The entries of those `keys` that are present. It may remove a corrupt entry.

        `keys` has at most `MAX_BATCH_SIZE` elements.
        """

    @abstractmethod
    def read_journal(self, cursor: str | None) -> JournalPage:
        """The changes after `cursor`; with None, no changes and a cursor at the journal's end.

        It may remove expired chunks.
        """

    @abstractmethod
    def read_deletions(self, cursor: str | None) -> DeletionPage:
        """The deletions after `cursor`; with None, the whole deletion log."""

    @abstractmethod
    def publish_deletions(self, deletions: Collection[Deletion]) -> None:
        """Append to the deletion log, which other processes poll to invalidate their copies."""

    @abstractmethod
    def close(self) -> None:
        """Close the connections."""

    def get(
        self, key: str, *, is_use: bool = True, receiver: Receiver = DEFAULT_RECEIVER
    ) -> Record | None:
        """Like `read`, but it removes a corrupt chunk before it raises `CorruptChunkError`."""
        if (num_connections := max(receiver.num_connections, self.min_connections)) > 1:
            # A chunk that is removed or replaced between two of its stripes only appears corrupt.
            with suppress(CorruptChunkError):
                return self.read(
                    key, is_use=is_use, receiver=replace(receiver, num_connections=num_connections)
                )
        try:
            return self.read(key, is_use=is_use, receiver=replace(receiver, num_connections=1))
        except CorruptChunkError:
            if not self.is_read_only:
                with suppress(TierError):  # otherwise it would stay listed, and never be rewritten
                    self.remove([key])
            raise

    def put(self, record: Record) -> None:
        """Write `record`, or only refresh its TTL if it is present."""
        if not self.refresh_ttl(record.info.key):
            self.write(record)

    def stream_keys(self) -> Iterator[Sequence[str]]:
        """`list_keys` in batches. A key may repeat, and is omitted only if it changed meanwhile."""
        return batched(self.list_keys(), MAX_BATCH_SIZE, strict=False)

    def stream_entries(self, keys: Sequence[str]) -> Iterator[list[ChunkEntry]]:
        """A faster `lookup` for most of the tier's keys. It may omit entries, and yield others."""
        return map(self.lookup, batched(keys, MAX_BATCH_SIZE, strict=False))

    def select(self, chunk_filter: ChunkFilter) -> Iterator[ChunkEntry]:
        for key_batch in batched(self.list_keys(), MAX_BATCH_SIZE, strict=False):
            yield from filter(chunk_filter.matches, self.lookup(key_batch))

    def delete(self, chunk_filter: ChunkFilter) -> int:
        """Delete the matching documents. Returns the number of chunks that were removed."""
        labels = (chunk_filter.model, chunk_filter.tenant, chunk_filter.document)
        return self.documents.delete([DocumentSelector(*labels)]).chunks

    def count_chunks(self) -> int:
        """An upper bound."""
        return self.read_journal(None).count

    def check_connection(self) -> None:
        """Raises `TierError` unless the tier responds to a read."""
        self.read_journal(None)

    def prepare_deletion(self) -> None:  # noqa: B027
        """Make `list_keys` cover all that the tier holds, and make room to log a deletion."""
