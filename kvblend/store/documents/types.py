"""A document's record, how documents are selected, and the operations that every tier offers."""

from collections.abc import Collection, Sequence
from typing import Annotated, Protocol

import msgspec

from kvblend.chunk import ChunkInfo, TokenIds, compute_digest
from kvblend.config import DocumentName
from kvblend.errors import ConfigError
from kvblend.store.documents.overlap import get_max_sample_bytes, sample_windows
from kvblend.store.entries import ChunkFilter, Deletion, Key
from kvblend.store.format.record import Label

MAX_DOCUMENT_CHUNKS = 128  # on each TP rank; the record then fits in a JSON body of 1 MiB
_MAX_RECORD_BYTES = 2**20 - 2**13  # of that body, for the keys and the windows
_KEY_BYTES = 67  # in JSON, with quotes and a comma


def get_name_id(name: str) -> str:
    """Stands for a name in keys and in deletion logs."""
    return compute_digest("name", name)


def get_record_key(model: str, tenant: str, reference: str) -> str:
    """`reference` is the id of the document's name, or its own id if it has no name."""
    return compute_digest("record", model, tenant, reference)


class Document(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The stored record of one document under one model id. It contains no text but `name`."""

    model: Label
    tenant: Label
    document: Label  # the id
    name: DocumentName | None
    # Of the whole chunks, by TP rank and then position.
    chunk_keys: Annotated[tuple[Key, ...], msgspec.Meta(min_length=1)]
    windows: bytes  # the result of `sample_windows`
    tokens: Annotated[int, msgspec.Meta(ge=0)]
    stored: float  # the Unix time of the last save
    pinned: bool = False
    # Chunks that the document owns, but is complete without: its excerpt chunks, and those of
    # incomplete replacements. They share a stored field, as a reader drops a record with a new one.
    optional_keys: tuple[Key, ...] = msgspec.field(default=(), name="pending_keys")
    # The tier sets the remaining fields.
    pending_windows: bytes = b""  # of incomplete replacements
    is_inferred: bool = False  # built from unowned chunks that another document shares

    @classmethod
    def from_chunks(
        cls,
        infos: Sequence[ChunkInfo],
        name: str | None,
        tp_size: int,
        stored: float,
        excerpt_infos: Sequence[ChunkInfo] = (),
    ) -> Document:
        """`infos` are the document's whole chunks in order. Both lists are of TP rank 0."""
        check_num_chunks(len(infos))
        first = infos[0]
        keys, excerpt_keys = (
            tuple(info.with_tp_rank(rank).key for rank in range(tp_size) for info in each)
            for each in (infos, excerpt_infos)
        )
        windows = sample_windows(first.tenant, (info.token_ids for info in infos))
        labels = (first.model, first.tenant, first.document)
        num_tokens = sum(map(len, infos))
        return cls(*labels, name, keys, windows, num_tokens, stored, optional_keys=excerpt_keys)

    @property
    def owned_keys(self) -> set[str]:
        return {*self.chunk_keys, *self.optional_keys}

    @property
    def owned_windows(self) -> bytes:
        return self.windows + self.pending_windows

    @property
    def reference(self) -> str:
        return self.document if self.name is None else get_name_id(self.name)

    @property
    def key(self) -> str:
        return get_record_key(self.model, self.tenant, self.reference)


def check_num_chunks(num_chunks: int) -> None:
    if num_chunks > MAX_DOCUMENT_CHUNKS:
        raise ConfigError(
            f"a document must have at most {MAX_DOCUMENT_CHUNKS} chunks, got {num_chunks}"
        )


def get_max_excerpt_chunks(whole_chunks: Sequence[TokenIds], tp_size: int) -> int:
    """How many fit in the document's record, on each TP rank."""
    num_window_bytes = get_max_sample_bytes(whole_chunks) * 4 // 3  # in base64
    return (_MAX_RECORD_BYTES - num_window_bytes) // (_KEY_BYTES * tp_size) - len(whole_chunks)


class DocumentSelector(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Matches the documents that have all of the fields that are not None."""

    model: Label | None = None
    tenant: Label | None = None
    document: Label | None = None
    name: DocumentName | None = None

    def to_filter(self) -> ChunkFilter:
        """For a deletion log, where `document` is a document's id or a name's."""
        reference = self.document if self.name is None else get_name_id(self.name)
        return ChunkFilter(self.model, self.tenant, reference)

    def matches(self, document: Document) -> bool:
        return (
            self.model in (None, document.model)
            and self.tenant in (None, document.tenant)
            and self.document in (None, document.document)
            and self.name in (None, document.name)
        )


class DocumentEntry(msgspec.Struct, frozen=True):
    """A document's state in one tier. The fields are JSON keys."""

    model: str
    tenant: str
    document: str  # the id
    name: str | None
    tokens: int
    chunks: int  # those that the tier has, on all TP ranks
    missing_chunks: int  # whole chunks that were evicted or have expired
    bytes: int  # a chunk counts towards every document that contains it
    stored: float
    pinned: bool
    excerpt_chunks: int = 0  # of `chunks`
    missing_excerpt_chunks: int = 0


class DocumentCounts(msgspec.Struct, frozen=True):
    documents: int  # that matched
    chunks: int  # that were removed, or that belong to the documents that were pinned or unpinned


class DocumentStore(Protocol):
    """The documents of one tier. Every method is thread-safe, and raises `TierError` on failure.

    Chunks that no record contains are listed, pinned and deleted as documents without a name.
    """

    def save(self, document: Document) -> bool:
        """Record a document whose chunks were written, and replace its name's earlier version.

        Returns whether the tier has all whole chunks. If not, an earlier version stays, and
        the new chunks are deleted or replaced with it.
        """

    def lookup(self, record_keys: Sequence[str]) -> list[DocumentEntry | None]:
        """For each of at most `MAX_BATCH_SIZE` results of `get_record_key`."""

    def select(self, selector: DocumentSelector) -> list[DocumentEntry]: ...

    def pin(self, selectors: Sequence[DocumentSelector], pinned: bool) -> DocumentCounts:
        """A chunk is pinned while any document that contains it is."""

    def delete(self, selectors: Sequence[DocumentSelector]) -> DocumentCounts:
        """Remove the documents and the learned chunks that overlap them, and log the deletion.

        A chunk that another document contains stays.
        """

    def remove_unowned(self, keys: Sequence[str]) -> None:
        """Remove those of at most `MAX_BATCH_SIZE` chunks that no record contains. Logs nothing."""

    def apply_deletions(self, deletions: Collection[Deletion]) -> None:
        """Remove what another tier's `deletions` cover, and log them."""
