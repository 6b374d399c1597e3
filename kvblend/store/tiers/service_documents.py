"""The documents of `kvblend serve`, which runs each operation on its own tiers."""

from collections.abc import Collection, Sequence
from itertools import batched
from typing import Protocol

from kvblend.store.documents.types import Document, DocumentCounts, DocumentEntry, DocumentSelector
from kvblend.store.entries import Deletion
from kvblend.store.tiers.service_protocol import (
    DeletionsRequest,
    DocumentsResponse,
    EmptyResponse,
    KeysRequest,
    PinDocumentsRequest,
    SaveResponse,
    SelectorsRequest,
)

_BATCH_SIZE = 100  # of selectors or deletions, so that the largest fit in a JSON body of 1 MiB


class PostJson(Protocol):
    def __call__[T](self, path: str, response_type: type[T], body: object) -> T: ...


class ServiceDocuments:
    """Implements `DocumentStore`."""

    def __init__(self, post_json: PostJson) -> None:
        self._post_json = post_json

    def save(self, document: Document) -> bool:
        return self._post_json("documents/save", SaveResponse, document).complete

    def lookup(self, record_keys: Sequence[str]) -> list[DocumentEntry | None]:
        body = KeysRequest(list(record_keys))
        return self._post_json("documents/lookup", DocumentsResponse, body).documents

    def select(self, selector: DocumentSelector) -> list[DocumentEntry]:
        response = self._post_json("documents/list", DocumentsResponse, selector)
        return list(filter(None, response.documents))

    def pin(self, selectors: Sequence[DocumentSelector], pinned: bool) -> DocumentCounts:
        return self._post_selectors("documents/pin", PinDocumentsRequest, selectors, pinned)

    def delete(self, selectors: Sequence[DocumentSelector]) -> DocumentCounts:
        return self._post_selectors("documents/delete", SelectorsRequest, selectors)

    def remove_unowned(self, keys: Sequence[str]) -> None:
        self._post_json("documents/remove-unowned", EmptyResponse, KeysRequest(list(keys)))

    def apply_deletions(self, deletions: Collection[Deletion]) -> None:
        for batch in batched(deletions, _BATCH_SIZE, strict=False):
            self._post_json("deletions", EmptyResponse, DeletionsRequest(list(batch)))

    def _post_selectors(
        self,
        path: str,
        body_type: type[SelectorsRequest],
        selectors: Sequence[DocumentSelector],
        *fields: bool,
    ) -> DocumentCounts:
        num_documents = num_chunks = 0
        for batch in batched(selectors, _BATCH_SIZE, strict=False):
            body = body_type(list(batch), DocumentSelector() in batch, *fields)
            counts = self._post_json(path, DocumentCounts, body)
            num_documents += counts.documents
            num_chunks += counts.chunks
        return DocumentCounts(num_documents, num_chunks)
