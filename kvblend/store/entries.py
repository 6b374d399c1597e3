"""The metadata that shared tiers store and exchange: entries, journals and deletions."""

from typing import Annotated

import msgspec

from kvblend.chunk import ChunkInfo
from kvblend.store.format.record import Label

MAX_BATCH_SIZE = 1000  # keys or deletions in one call to a server
MAX_JOURNAL_LENGTH = 20_000
# A deletion log keeps its last `MIN_DELETION_LOG_LENGTH` records. So that readers can catch up with
# a large deletion, it also keeps those within the retention time, up to the maximum length.
MIN_DELETION_LOG_LENGTH = 10_000
MAX_DELETION_LOG_LENGTH = 100_000
DELETION_RETENTION_SECONDS = 3600
# In one record of a deletion log. A large deletion takes several records.
MAX_DELETION_KEYS = 64
MAX_DELETION_WINDOW_BYTES = 4096
POLL_INTERVAL_SECONDS = 0.5
DOCUMENT_TIMEOUT_SECONDS = 30.0  # for an engine's operation on documents

KEY_PATTERN = r"\A[0-9a-f]{64}\Z"
Key = Annotated[str, msgspec.Meta(pattern=KEY_PATTERN)]


class ChunkEntry(msgspec.Struct, frozen=True, gc=False):
    """A chunk's metadata in a tier. The fields are SQLite columns, and msgpack and JSON keys."""

    key: str
    model: str
    tenant: str
    document: str
    shard: int  # the TP rank
    token_bytes: bytes
    nbytes: int
    stored: float  # the Unix time of the last save
    pinned: bool = False  # `DiskIndex.lookup` requires that this field is last

    @classmethod
    def from_info(cls, info: ChunkInfo, nbytes: int, stored: float) -> ChunkEntry:
        labels = (info.model, info.tenant, info.document)
        return cls(info.key, *labels, info.tp_rank, info.token_bytes, nbytes, stored)

    def to_info(self) -> ChunkInfo:
        return ChunkInfo(self.model, self.tenant, self.document, self.token_bytes, self.shard)


class ChunkFilter(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Matches the chunks that have all of the labels that are not None."""

    model: Label | None = None
    tenant: Label | None = None
    document: Label | None = None

    def matches(self, chunk: ChunkInfo | ChunkEntry) -> bool:
        return (
            self.model in (None, chunk.model)
            and self.tenant in (None, chunk.tenant)
            and self.document in (None, chunk.document)
        )


class DeletionDetail(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    keys: Annotated[tuple[Key, ...], msgspec.Meta(max_length=MAX_DELETION_KEYS)]  # removed chunks
    windows: Annotated[bytes, msgspec.Meta(max_length=MAX_DELETION_WINDOW_BYTES)]  # deleted text
    replaced: bool = False  # a new version of the name was saved


class Deletion(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A user's request to delete what matches `selector` and was saved up to `time`.

    Without `detail`, every matching chunk was removed. With it, `selector.document` is the id of a
    document or of a name, and chunks that other documents contain remain.
    """

    selector: ChunkFilter
    time: float
    detail: DeletionDetail | None = None


class JournalPage(msgspec.Struct, frozen=True):
    """The keys that were saved or removed since a cursor. It may have gaps: see `KeyTracker`."""

    cursor: str
    changes: dict[Key, bool]  # True if saved, False if removed
    count: int  # the number of chunks plus an offset; it also reflects changes not in the journal


class DeletionPage(msgspec.Struct, frozen=True):
    """The deletions that were logged since a cursor."""

    cursor: str
    deletions: list[Deletion]
