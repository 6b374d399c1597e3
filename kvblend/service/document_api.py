"""The HTTP routes under /v1/documents. Names travel only in JSON bodies."""

from asyncio import to_thread

from aiohttp import web
from aiohttp.typedefs import Handler

from kvblend.service import http_io
from kvblend.store.documents.types import Document, DocumentSelector, DocumentStore
from kvblend.store.tiers.service_protocol import (
    DocumentsResponse,
    EmptyResponse,
    KeysRequest,
    PinDocumentsRequest,
    SaveResponse,
    SelectorsRequest,
)


class DocumentApi:
    def __init__(self, documents: DocumentStore) -> None:
        self._documents = documents

    def get_routes(self) -> dict[str, Handler]:
        """All are POST routes."""
        return {
            "/v1/documents/save": self.save_document,
            "/v1/documents/lookup": self.lookup_documents,
            "/v1/documents/list": self.list_documents,
            "/v1/documents/pin": self.pin_documents,
            "/v1/documents/delete": self.delete_documents,
            "/v1/documents/remove-unowned": self.remove_unowned_chunks,
        }

    async def save_document(self, request: web.Request) -> web.StreamResponse:
        document = await http_io.parse_json(request, Document)
        is_complete = await to_thread(self._documents.save, document)
        return http_io.make_json_response(SaveResponse(is_complete))

    async def lookup_documents(self, request: web.Request) -> web.StreamResponse:
        body = await http_io.parse_json(request, KeysRequest)
        entries = await to_thread(self._documents.lookup, body.keys)
        return await http_io.stream_json_response(request, DocumentsResponse(entries))

    async def list_documents(self, request: web.Request) -> web.StreamResponse:
        selector = await http_io.parse_json(request, DocumentSelector)
        entries = await to_thread(self._documents.select, selector)
        return await http_io.stream_json_response(request, DocumentsResponse(list(entries)))

    async def pin_documents(self, request: web.Request) -> web.StreamResponse:
        body = await http_io.parse_json(request, PinDocumentsRequest)
        counts = await to_thread(self._documents.pin, body.selectors, body.pinned)
        return http_io.make_json_response(counts)

    async def delete_documents(self, request: web.Request) -> web.StreamResponse:
        body = await http_io.parse_json(request, SelectorsRequest)
        return http_io.make_json_response(await to_thread(self._documents.delete, body.selectors))

    async def remove_unowned_chunks(self, request: web.Request) -> web.StreamResponse:
        body = await http_io.parse_json(request, KeysRequest)
        await to_thread(self._documents.remove_unowned, body.keys)
        return http_io.make_json_response(EmptyResponse())
