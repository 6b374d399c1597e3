"""Parsing requests and sending responses, subject to the limits in `limits.py`."""

import re
from collections.abc import Iterable
from http import HTTPStatus

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from kvblend.service.limits import MAX_JSON_BYTES, MinThroughputTimeout, RequestRejectedError
from kvblend.store.base import CorruptChunkError, TierError, TierFullError
from kvblend.store.entries import Key
from kvblend.store.format.record import (
    PREFIX_BYTES,
    Record,
    RecordHeader,
    parse_header,
    parse_header_size,
)
from kvblend.store.format.views import split_views
from kvblend.store.tiers.service_protocol import ErrorResponse

_READ_BYTES = 2**18  # one socket read of asyncio, so that aiohttp rarely joins several
_WRITE_BYTES = 2**21  # at the minimum throughput, a write must end within the stall timeout
_IS_STREAMING = web.RequestKey("streaming", bool)
_ERROR_STATUSES = {  # the first match applies
    CorruptChunkError: HTTPStatus.BAD_REQUEST,
    TierFullError: HTTPStatus.INSUFFICIENT_STORAGE,
    TierError: HTTPStatus.SERVICE_UNAVAILABLE,
    msgspec.DecodeError: HTTPStatus.BAD_REQUEST,
    UnicodeError: HTTPStatus.BAD_REQUEST,
    HttpProcessingError: HTTPStatus.BAD_REQUEST,
    web.RequestPayloadError: HTTPStatus.BAD_REQUEST,
    ConnectionError: HTTPStatus.BAD_REQUEST,
}
HANDLED_ERRORS: tuple[type[Exception], ...] = (
    RequestRejectedError,
    web.HTTPException,
    *_ERROR_STATUSES,
)


class BodyReader:
    """Reads a request's body under a `MinThroughputTimeout`."""

    def __init__(self, request: web.Request) -> None:
        self._content = request.content
        self._timeout = MinThroughputTimeout()

    async def read_available(self, max_bytes: int) -> bytes:
        """Up to `max_bytes` bytes. Empty only at the end of the body."""
        async with self._timeout.limit_transfer():
            data = await self._content.read(max_bytes)
        self._timeout.extend_deadline(len(data))
        return data

    async def read_bytes(self, num_bytes: int) -> bytes:
        """Fewer than `num_bytes` bytes only at the end of the body."""
        buffer = bytearray()
        while len(buffer) < num_bytes:
            if not (data := await self.read_available(num_bytes - len(buffer))):
                break
            buffer += data
        return bytes(buffer)


async def parse_json[T](request: web.Request, body_type: type[T]) -> T:
    content_length, text = request.content_length or 0, b""
    if content_length <= MAX_JSON_BYTES:
        text = await BodyReader(request).read_bytes(MAX_JSON_BYTES + 1)
    if max(content_length, len(text)) > MAX_JSON_BYTES:
        message = f"the JSON body exceeds {MAX_JSON_BYTES} bytes"
        raise RequestRejectedError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
    return msgspec.json.decode(text, type=body_type)


def parse_key(request: web.Request) -> str:
    key = request.match_info["key"]
    try:
        return msgspec.convert(key, Key)
    except msgspec.ValidationError:
        message = f"key must be 64 hexadecimal digits, got {key!r:.80}"
        raise RequestRejectedError(HTTPStatus.BAD_REQUEST, message) from None


def parse_cursor(request: web.Request, pattern: str) -> str | None:
    cursor = request.query.get("cursor")
    if cursor is not None and not re.fullmatch(pattern, cursor):
        message = f"cursor must be a value that this route returned, got {cursor!r:.80}"
        raise RequestRejectedError(HTTPStatus.BAD_REQUEST, message)
    return cursor


def parse_range(request: web.Request) -> range | None:
    """Of a header `Range: bytes=FIRST-LAST`. Any other form is ignored, as HTTP allows."""
    match = re.fullmatch(r"bytes=([0-9]{1,18})-([0-9]{1,18})", request.headers.get("Range", ""))
    return (range(int(match[1]), int(match[2]) + 1) or None) if match else None


async def receive_header(reader: BodyReader) -> RecordHeader | None:
    """The header of the next record, or None at the end of the body."""
    if not (prefix := await reader.read_bytes(PREFIX_BYTES)):
        return None
    return parse_header(prefix + await reader.read_bytes(parse_header_size(prefix) - len(prefix)))


async def receive_record(reader: BodyReader, header: RecordHeader) -> Record:
    """Read the bytes that follow `header`. The checksum is not verified."""
    record = Record.from_header(header)
    for unfilled in record.get_views(len(header.raw)):
        while unfilled:
            data = await reader.read_available(min(len(unfilled), _READ_BYTES))
            if not data:
                raise CorruptChunkError("the chunk is truncated")
            unfilled[: len(data)] = data
            unfilled = unfilled[len(data) :]
    return record


def make_json_response(content: object, status: HTTPStatus = HTTPStatus.OK) -> web.Response:
    body = msgspec.json.encode(content)
    return web.Response(body=body, status=status, content_type="application/json")


def make_error_response(request: web.Request, error: Exception) -> web.Response:
    """`error` is one of `HANDLED_ERRORS`. Aborts the connection if a response has started."""
    if request.get(_IS_STREAMING) and request.transport:
        request.transport.abort()  # the status is sent, and the body must not appear complete
    if isinstance(error, RequestRejectedError | web.HTTPException):
        status = HTTPStatus(error.status)
    else:
        status = next(
            status
            for error_type, status in _ERROR_STATUSES.items()
            if isinstance(error, error_type)
        )
    response = make_json_response(ErrorResponse(ascii(str(error))[1:-1][:300]), status)
    response.force_close()
    return response


async def stream_json_response(request: web.Request, content: object) -> web.StreamResponse:
    """For a large body: it is sent under a `MinThroughputTimeout`."""
    body = msgspec.json.encode(content)
    response = await start_response(request, "application/json", len(body))
    await send_bytes(response, [memoryview(body)], MinThroughputTimeout())
    return response


async def stream_record(
    request: web.Request, record: Record, byte_range: range | None
) -> web.StreamResponse:
    """With `byte_range`, the status is 206, or 416 if the record ends before that range."""
    start, stop, response = 0, record.nbytes, web.StreamResponse()
    if byte_range:
        start, stop = byte_range.start, min(byte_range.stop, record.nbytes)
        if start >= stop:
            message = f"the range starts at byte {start}, but the chunk has {record.nbytes} bytes"
            raise RequestRejectedError(HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE, message)
        response.set_status(HTTPStatus.PARTIAL_CONTENT)
        response.headers["Content-Range"] = f"bytes {start}-{stop - 1}/{record.nbytes}"
    await start_response(request, "application/octet-stream", stop - start, response)
    await send_bytes(response, record.get_views(start, stop), MinThroughputTimeout())
    return response


async def start_response(
    request: web.Request,
    content_type: str,
    content_length: int | None = None,
    response: web.StreamResponse | None = None,
) -> web.StreamResponse:
    """Send the status and the headers."""
    if response is None:
        response = web.StreamResponse()
    response.content_type, response.content_length = content_type, content_length
    request[_IS_STREAMING] = True
    await response.prepare(request)
    return response


async def send_bytes(
    response: web.StreamResponse, views: Iterable[memoryview], timeout: MinThroughputTimeout
) -> None:
    for view in split_views(views, _WRITE_BYTES):
        async with timeout.limit_transfer(len(view)):
            await response.write(view)
