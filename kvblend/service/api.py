"""The HTTP API. Handlers run every call that can block on a tier in a thread."""

import time
from asyncio import sleep, to_thread
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from itertools import islice

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

from kvblend.service import http_io
from kvblend.service.document_api import DocumentApi
from kvblend.service.limits import (
    MAX_CONCURRENT_REQUESTS,
    InflightBytesLimiter,
    MinThroughputTimeout,
    RequestRejectedError,
    check_authorization,
)
from kvblend.service.metrics import ServiceMetrics
from kvblend.service.options import ServiceOptions
from kvblend.service.storage import ServiceStorage
from kvblend.store.capacity import get_service_capacity
from kvblend.store.documents.types import DocumentSelector
from kvblend.store.entries import MAX_BATCH_SIZE, ChunkFilter, Deletion, DeletionPage
from kvblend.store.format.record import Record
from kvblend.store.tiers.service_listing import encode_frame
from kvblend.store.tiers.service_protocol import (
    CountResponse,
    DeleteRequest,
    DeletionsRequest,
    EmptyResponse,
    EntriesResponse,
    FileResponse,
    KeysRequest,
    KeysResponse,
    PinRequest,
)

_MAX_INFLIGHT_CHUNKS = 2  # of size `max_chunk_bytes`


class ServiceApi:
    def __init__(self, storage: ServiceStorage, options: ServiceOptions) -> None:
        self._storage = storage
        self._options = options
        self._limiter = InflightBytesLimiter(_MAX_INFLIGHT_CHUNKS * options.max_chunk_bytes)
        self._metrics = ServiceMetrics(storage, self._limiter)
        self._num_active_requests = 0
        self._is_stopping = False

    def build_application(self) -> web.Application:
        app = web.Application(middlewares=[self._handle_request])
        get_routes = {
            "/health": self.get_health,
            "/metrics": self.get_metrics,
            "/v1/chunks": self.list_chunks,
            "/v1/chunks/{key}": self.read_chunk,
            "/v1/files/{key}": self.locate_file,
            "/v1/keys": self.list_keys,
            "/v1/capacity": self.get_capacity,
            "/v1/entries": self.stream_entries,
            "/v1/journal": self.read_journal,
            "/v1/deletions": self.read_deletions,
        }
        post_routes = {
            "/v1/read": self.read_chunks,
            "/v1/write": self.write_chunks,
            "/v1/lookup": self.lookup_chunks,
            "/v1/renew": self.refresh_ttl,
            "/v1/pin": self.pin_chunks,
            "/v1/remove": self.remove_chunks,
            "/v1/delete": self.delete_chunks,
            "/v1/deletions": self.apply_deletions,
            **DocumentApi(self._storage.documents).get_routes(),
        }
        app.add_routes(
            web.get(path, handler, allow_head=False) for path, handler in get_routes.items()
        )
        app.add_routes(web.post(path, handler) for path, handler in post_routes.items())
        return app

    async def drain_requests(self) -> None:
        """Reject new requests and wait for active ones, whose bodies aiohttp's shutdown drops."""
        self._is_stopping = True
        while self._num_active_requests:
            await sleep(0.02)

    async def get_health(self, request: web.Request) -> web.StreamResponse:
        health = self._storage.get_health()
        status = HTTPStatus.OK if health["disk"] else HTTPStatus.SERVICE_UNAVAILABLE
        return http_io.make_json_response(health, status)

    async def get_metrics(self, request: web.Request) -> web.StreamResponse:
        text = await to_thread(self._metrics.render_text)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def get_capacity(self, request: web.Request) -> web.StreamResponse:
        options = self._options
        capacity = await to_thread(
            get_service_capacity, options.disk_path, options.disk_bytes, options.redis_url
        )
        return http_io.make_json_response(capacity)

    async def read_chunk(self, request: web.Request) -> web.StreamResponse:
        key, byte_range = http_io.parse_key(request), http_io.parse_range(request)
        is_continuation = bool(byte_range and byte_range.start)
        async with self._acquire_record(
            key, is_use=_is_use(request), is_continuation=is_continuation
        ) as record:
            if record is None:
                return web.Response(status=HTTPStatus.NO_CONTENT)
            if not is_continuation and not self._storage.peek_ram(key):
                byte_range = None  # each further range would read the whole chunk again
            return await http_io.stream_record(request, record, byte_range)

    async def locate_file(self, request: web.Request) -> web.StreamResponse:
        path = await to_thread(
            self._storage.locate_file, http_io.parse_key(request), is_use=_is_use(request)
        )
        return http_io.make_json_response(FileResponse(path))

    async def read_chunks(self, request: web.Request) -> web.StreamResponse:
        body = await http_io.parse_json(request, KeysRequest)
        response = await http_io.start_response(request, "application/octet-stream")
        timeout = MinThroughputTimeout()
        for key in body.keys:
            async with self._acquire_record(key) as record:
                if record:
                    await http_io.send_bytes(response, record.get_views(), timeout)
        return response

    async def write_chunks(self, request: web.Request) -> web.StreamResponse:
        reader, num_chunks = http_io.BodyReader(request), 0
        while header := await http_io.receive_header(reader):
            if header.record_bytes > self._options.max_chunk_bytes:
                raise RequestRejectedError(
                    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                    f"chunk size ({header.record_bytes} bytes) exceeds --max-chunk-gib "
                    f"({self._options.max_chunk_bytes} bytes)",
                )
            async with self._limiter.reserve_bytes(header.record_bytes):
                await to_thread(self._write_record, await http_io.receive_record(reader, header))
            num_chunks += 1
        return http_io.make_json_response(CountResponse(num_chunks))

    async def list_chunks(self, request: web.Request) -> web.StreamResponse:
        entries = self._storage.select(msgspec.convert(dict(request.query), ChunkFilter))

        def encode_next_lines() -> bytes:
            return msgspec.json.Encoder().encode_lines(islice(entries, MAX_BATCH_SIZE // 10))

        lines = await to_thread(encode_next_lines)
        response = await http_io.start_response(request, "application/x-ndjson")
        timeout = MinThroughputTimeout()
        while lines:
            await http_io.send_bytes(response, [memoryview(lines)], timeout)
            lines = await to_thread(encode_next_lines)
        return response

    async def stream_entries(self, request: web.Request) -> web.StreamResponse:
        frames = map(encode_frame, self._storage.stream_entries())
        response = await http_io.start_response(request, "application/octet-stream")
        while frame := await to_thread(next, frames, None):
            await http_io.send_bytes(response, [memoryview(frame)], MinThroughputTimeout())
        return response

    async def lookup_chunks(self, request: web.Request) -> web.StreamResponse:
        body = await http_io.parse_json(request, KeysRequest)
        entries = await to_thread(self._storage.lookup, body.keys)
        return await http_io.stream_json_response(request, EntriesResponse(entries))

    async def list_keys(self, request: web.Request) -> web.StreamResponse:
        keys = await to_thread(self._storage.list_keys)
        return await http_io.stream_json_response(request, KeysResponse(keys))

    async def read_journal(self, request: web.Request) -> web.StreamResponse:
        cursor = http_io.parse_cursor(request, r"[0-9a-f]{8}-[0-9]{1,18}")
        page = await to_thread(self._storage.read_journal, cursor)
        return await http_io.stream_json_response(request, page)

    async def read_deletions(self, request: web.Request) -> web.StreamResponse:
        cursor = http_io.parse_cursor(request, r"[0-9]{1,18}")
        page = await to_thread(self._storage.read_deletions, cursor)
        if "details" not in request.query:  # version 0.1.0 rejects the field `detail`
            deletions = [Deletion(each.selector, each.time) for each in page.deletions]
            page = DeletionPage(page.cursor, deletions)
        return await http_io.stream_json_response(request, page)

    async def refresh_ttl(self, request: web.Request) -> web.StreamResponse:
        body = await http_io.parse_json(request, KeysRequest)
        num_chunks = await to_thread(sum, map(self._storage.refresh_ttl, body.keys))
        return http_io.make_json_response(CountResponse(num_chunks))

    async def pin_chunks(self, request: web.Request) -> web.StreamResponse:
        body = await http_io.parse_json(request, PinRequest)
        await to_thread(self._storage.pin, body.keys, body.pinned)
        return http_io.make_json_response(EmptyResponse())

    async def remove_chunks(self, request: web.Request) -> web.StreamResponse:
        body = await http_io.parse_json(request, KeysRequest)
        await to_thread(self._storage.remove, body.keys)
        return http_io.make_json_response(EmptyResponse())

    async def delete_chunks(self, request: web.Request) -> web.StreamResponse:
        body = await http_io.parse_json(request, DeleteRequest)
        selector = DocumentSelector(body.model, body.tenant, body.document)
        if body.all != (selector == DocumentSelector()):
            raise RequestRejectedError(
                HTTPStatus.BAD_REQUEST,
                "set either `all`, or at least one of `document`, `tenant` and `model`",
            )
        counts = await to_thread(self._storage.documents.delete, [selector])
        return http_io.make_json_response(CountResponse(counts.chunks))

    async def apply_deletions(self, request: web.Request) -> web.StreamResponse:
        body = await http_io.parse_json(request, DeletionsRequest)
        await to_thread(self._storage.documents.apply_deletions, body.deletions)
        return http_io.make_json_response(EmptyResponse())

    def _write_record(self, record: Record) -> None:
        self._storage.write(record.verify_checksum())

    @asynccontextmanager
    async def _acquire_record(
        self, key: str, *, is_use: bool = True, is_continuation: bool = False
    ) -> AsyncIterator[Record | None]:
        """Read a record, and count its bytes as in flight until the context exits.

        The further ranges of a record in RAM, which are continuations, count as no further hits.
        """
        storage = self._storage
        if (
            record := storage.peek_ram(key)
            if is_continuation
            else storage.read_from_ram(key, is_use=is_use)
        ):
            async with self._limiter.reserve_bytes(record.nbytes, record):  # RAM may evict it
                yield record
        elif entries := await to_thread(self._storage.lookup, [key]):
            async with self._limiter.reserve_bytes(entries[0].nbytes):
                yield await to_thread(self._storage.read, key, is_use=is_use)
        else:
            yield None

    @web.middleware
    async def _handle_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Authorise and admit a request, convert errors to responses, and record the latency."""
        start = time.monotonic()
        self._num_active_requests += 1
        try:
            if request.path != "/health":
                check_authorization(request, self._options.token)
            if self._is_stopping:
                raise RequestRejectedError(
                    HTTPStatus.SERVICE_UNAVAILABLE, "the service is stopping"
                )
            if self._num_active_requests > MAX_CONCURRENT_REQUESTS:
                raise RequestRejectedError(
                    HTTPStatus.SERVICE_UNAVAILABLE,
                    f"more than {MAX_CONCURRENT_REQUESTS} concurrent requests",
                )
            response = await handler(request)
        except http_io.HANDLED_ERRORS as error:
            response = http_io.make_error_response(request, error)
        finally:
            self._num_active_requests -= 1
        resource = request.match_info.route.resource
        route = resource.canonical if resource else "unknown"
        seconds = time.monotonic() - start
        self._metrics.request_seconds.labels(route, response.status).observe(seconds)
        return response


def _is_use(request: web.Request) -> bool:
    """A read with the query parameter `peek` does not delay the chunk's eviction."""
    return "peek" not in request.query
