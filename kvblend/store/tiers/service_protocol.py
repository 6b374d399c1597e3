"""The constants and JSON bodies that the store service and its client share."""

import ipaddress
from typing import Annotated

from msgspec import Meta, Struct

from kvblend.store.documents.types import DocumentEntry, DocumentSelector
from kvblend.store.entries import MAX_BATCH_SIZE, ChunkEntry, Deletion, Key
from kvblend.store.format.record import Label

TOKEN_VARIABLE = "KVBLEND_STORE_TOKEN"
TOKEN_PATTERN = r"[!-~]{1,1024}"
KEEPALIVE_TIMEOUT_SECONDS = 10  # the service closes a connection that is idle for this long


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class KeysRequest(Struct, forbid_unknown_fields=True):
    keys: Annotated[list[Key], Meta(max_length=MAX_BATCH_SIZE)]


class PinRequest(KeysRequest):
    pinned: bool = True


class DeleteRequest(Struct, forbid_unknown_fields=True):
    model: Label | None = None
    tenant: Label | None = None
    document: Label | None = None
    all: bool = False  # required without a label, so that an empty body deletes nothing


class DeletionsRequest(Struct, forbid_unknown_fields=True):
    deletions: Annotated[list[Deletion], Meta(max_length=MAX_BATCH_SIZE)]


class SelectorsRequest(Struct, forbid_unknown_fields=True):
    selectors: Annotated[list[DocumentSelector], Meta(min_length=1, max_length=MAX_BATCH_SIZE)]
    all: bool = False  # required with an empty selector, so that a missing field selects nothing

    def __post_init__(self) -> None:
        if self.all != (DocumentSelector() in self.selectors):
            raise ValueError("`all` must be set if and only if a selector is empty")


class PinDocumentsRequest(SelectorsRequest):
    pinned: bool = True


class DocumentsResponse(Struct):
    documents: list[DocumentEntry | None]


class SaveResponse(Struct):
    complete: bool


class KeysResponse(Struct):
    keys: list[Key]


class EntriesResponse(Struct):
    chunks: list[ChunkEntry]


class FileResponse(Struct):
    path: str | None  # None if the chunk is not on the service's disk


class CountResponse(Struct):
    chunks: int


class EmptyResponse(Struct):
    pass


class ErrorResponse(Struct):
    error: str
