"""The client of `kvblend serve`. It uses http.client, which can receive into a caller's buffer."""

import re
import select
import ssl
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from itertools import batched
from pathlib import Path
from urllib.parse import quote, urlencode, urlsplit

import msgspec

from kvblend.errors import ConfigError
from kvblend.store.base import CorruptChunkError, TierError, TierFullError, TierUnavailableError
from kvblend.store.entries import (
    MAX_BATCH_SIZE,
    ChunkEntry,
    ChunkFilter,
    Deletion,
    DeletionPage,
    JournalPage,
)
from kvblend.store.format.receiver import DEFAULT_RECEIVER, Receiver, format_range_header
from kvblend.store.format.record import MAX_RECORD_BYTES, ReadInto, Record
from kvblend.store.format.views import split_views
from kvblend.store.tiers.disk import get_relative_path, read_file
from kvblend.store.tiers.service_documents import ServiceDocuments
from kvblend.store.tiers.service_listing import read_frames, read_keys
from kvblend.store.tiers.service_protocol import (
    KEEPALIVE_TIMEOUT_SECONDS,
    TOKEN_PATTERN,
    CountResponse,
    EmptyResponse,
    EntriesResponse,
    ErrorResponse,
    FileResponse,
    KeysRequest,
    KeysResponse,
    PinRequest,
    is_loopback,
)
from kvblend.store.tiers.shared import SharedTier

SOCKET_TIMEOUT_SECONDS = 4  # for each socket operation; the service may first read its disk
_LONG_TIMEOUT_SECONDS = 30  # for the response to a request that makes the service write or scan
_FILE_RETRY_INTERVAL_SECONDS = 10
_SLICE_BYTES = 2**20


class ServiceTier(SharedTier):
    name = "service"

    def __init__(self, url: str, token: str | None = None, *, is_read_only: bool = False) -> None:
        self.is_read_only = is_read_only
        self.documents = ServiceDocuments(self._post_json)
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
            has_valid_characters = re.fullmatch(r"[!-~]+", url) and not re.search("[@?#]", url)
            if parts.scheme not in ("http", "https") or not self._host or not has_valid_characters:
                raise ValueError
        except ValueError:
            raise ConfigError(  # `url` is omitted, because it can contain a password
                "kvblend setting `store_url`: expected http://HOST:PORT or https://HOST:PORT; "
                "pass a token in `store_token`"
            ) from None
        if token and not re.fullmatch(TOKEN_PATTERN, token):
            raise ConfigError("kvblend setting `store_token`: use printable ASCII without spaces")
        self._path_prefix = parts.path.rstrip("/") + "/v1/"
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._ssl_context = ssl.create_default_context() if parts.scheme == "https" else None
        self._idle_connections: deque[tuple[HTTPConnection, float]] = deque()  # with last use
        self._file_retry_time = 0.0

    def read(
        self, key: str, *, is_use: bool = True, receiver: Receiver = DEFAULT_RECEIVER
    ) -> Record | None:
        query = "" if is_use and not self.is_read_only else "?peek=1"
        return self._read_file(key, query, receiver) or self._download_record(key, query, receiver)

    def write(self, record: Record) -> None:
        self._call_api("POST", "write", CountResponse, record, _LONG_TIMEOUT_SECONDS)

    def refresh_ttl(self, key: str) -> bool:
        return self._call_api("POST", "renew", CountResponse, KeysRequest([key])).chunks > 0

    def remove(self, keys: Sequence[str]) -> None:
        for key_batch in batched(keys, MAX_BATCH_SIZE, strict=False):
            body = KeysRequest(list(key_batch))
            self._call_api("POST", "remove", EmptyResponse, body, _LONG_TIMEOUT_SECONDS)

    def pin(self, keys: Sequence[str], pinned: bool) -> None:
        for key_batch in batched(keys, MAX_BATCH_SIZE, strict=False):
            body = PinRequest(list(key_batch), pinned)
            self._call_api("POST", "pin", EmptyResponse, body, _LONG_TIMEOUT_SECONDS)

    def list_keys(self) -> list[str]:
        return self._call_api("GET", "keys", KeysResponse).keys

    def lookup(self, keys: Sequence[str]) -> list[ChunkEntry]:
        return self._call_api("POST", "lookup", EntriesResponse, KeysRequest(list(keys))).chunks

    def stream_keys(self) -> Iterator[list[str]]:
        with self._open_response("GET", "keys", None) as response:
            yield from read_keys(response.read)

    def stream_entries(self, keys: Sequence[str]) -> Iterator[list[ChunkEntry]]:
        with self._open_response("GET", "entries", None) as response:
            yield from read_frames(response.read)

    def select(self, chunk_filter: ChunkFilter) -> Iterator[ChunkEntry]:
        path = "chunks?" + urlencode(msgspec.to_builtins(chunk_filter))
        with self._open_response("GET", path, None, _LONG_TIMEOUT_SECONDS) as response:
            partial_line = b""
            while data := response.read(_SLICE_BYTES):  # unlike readline, it detects truncation
                lines, _, partial_line = (partial_line + data).rpartition(b"\n")
                yield from msgspec.json.Decoder(ChunkEntry).decode_lines(lines)

    def read_capacity(self) -> object:
        """The JSON of a `Capacity`, or None."""
        return self._call_api("GET", "capacity", object)

    def read_journal(self, cursor: str | None) -> JournalPage:
        return self._call_api("GET", "journal" + _format_cursor_query(cursor), JournalPage)

    def read_deletions(self, cursor: str | None) -> DeletionPage:
        query = urlencode({"details": 1} | ({"cursor": cursor} if cursor else {}))
        return self._call_api("GET", f"deletions?{query}", DeletionPage)

    def publish_deletions(self, deletions: Collection[Deletion]) -> None:
        self.documents.apply_deletions(deletions)  # the service applies what it receives

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle_connections.pop()[0].close()

    def _read_file(self, key: str, query: str, receiver: Receiver) -> Record | None:
        """On the service's host, reading its file is twice as fast as reading a socket."""
        if not is_loopback(self._host) or time.monotonic() < self._file_retry_time:
            return None
        path = self._call_api("GET", f"files/{quote(key, safe='')}{query}", FileResponse).path
        if path is None or not path.endswith("/" + get_relative_path(key)):
            return None
        try:
            return read_file(Path(path), key, receiver)
        except CorruptChunkError:
            return None  # the download makes the service detect it and remove the chunk
        except OSError, ValueError:  # the file is another user's, or in another container
            self._file_retry_time = time.monotonic() + _FILE_RETRY_INTERVAL_SECONDS
            return None

    def _download_record(self, key: str, query: str, receiver: Receiver) -> Record | None:
        path = f"chunks/{quote(key, safe='')}"

        @contextmanager
        def open_range(byte_range: range) -> Iterator[ReadInto]:
            with self._open_response("GET", f"{path}?peek=1", None, byte_range=byte_range) as part:
                yield partial(_read_body, part)

        stripe = receiver.get_first_stripe()
        with self._open_response("GET", path + query, None, byte_range=stripe) as response:
            if response.status == HTTPStatus.NO_CONTENT:
                return None
            if response.status != HTTPStatus.PARTIAL_CONTENT:  # the service may ignore a range
                stripe = None
            size = _parse_file_size(response)
            return receiver.read_record(
                key, partial(_read_body, response), size, stripe, open_range
            )

    def _post_json[T](self, path: str, response_type: type[T], body: object) -> T:
        return self._call_api("POST", path, response_type, body, _LONG_TIMEOUT_SECONDS)

    def _call_api[T](
        self,
        method: str,
        path: str,
        response_type: type[T],
        body: object = None,
        timeout: float | None = None,
    ) -> T:
        with self._open_response(method, path, body, timeout) as response:
            return msgspec.json.decode(response.read(), type=response_type)

    @contextmanager
    def _open_response(
        self,
        method: str,
        path: str,
        body: object,
        timeout: float | None = None,
        *,
        byte_range: range | None = None,
    ) -> Iterator[HTTPResponse]:
        """Send a request on a pooled connection, and re-raise failures as `TierError`."""
        connection = self._acquire_connection()
        is_reusable = False
        try:
            self._send_request(connection, method, path, body, byte_range)
            connection.sock.settimeout(timeout or SOCKET_TIMEOUT_SECONDS)
            with connection.getresponse() as response:
                if response.status >= 300:
                    raise _parse_error_response(response)
                yield response
                is_reusable = not response.read(1) and not response.will_close
        except (OSError, HTTPException) as error:
            raise TierUnavailableError(f"the store service is unreachable: {error}") from error
        except msgspec.DecodeError as error:
            raise TierUnavailableError(f"invalid response from `store_url`: {error}") from error
        finally:
            if is_reusable:
                self._idle_connections.append((connection, time.monotonic()))
            else:
                connection.close()

    def _send_request(
        self,
        connection: HTTPConnection,
        method: str,
        path: str,
        body: object,
        byte_range: range | None,
    ) -> None:
        if connection.sock is None:
            connection.connect()
        connection.sock.settimeout(SOCKET_TIMEOUT_SECONDS)
        headers, slices = self._headers, None
        if byte_range:
            headers = headers | {"Range": format_range_header(byte_range)}
        if body is not None:  # sent in slices, because the timeout applies to a whole `sendall`
            views = (
                body.get_views()
                if isinstance(body, Record)
                else [memoryview(msgspec.json.encode(body))]
            )
            headers = headers | {"Content-Length": str(sum(map(len, views)))}
            slices = split_views(views)
        # The service can reject a request before its body is sent. The response is still readable.
        with suppress(BrokenPipeError, ConnectionResetError):
            connection.request(method, self._path_prefix + path, slices, headers)

    def _acquire_connection(self) -> HTTPConnection:
        with suppress(IndexError):
            while True:
                connection, last_used_at = self._idle_connections.pop()
                poller = select.poll()
                poller.register(connection.sock, select.POLLIN)  # readable if the service closed it
                is_recent = time.monotonic() - last_used_at < KEEPALIVE_TIMEOUT_SECONDS / 2
                if is_recent and not poller.poll(0):
                    return connection
                connection.close()
        if self._ssl_context:
            return HTTPSConnection(
                self._host, self._port, timeout=SOCKET_TIMEOUT_SECONDS, context=self._ssl_context
            )
        return HTTPConnection(self._host, self._port, timeout=SOCKET_TIMEOUT_SECONDS)


def _read_body(response: HTTPResponse, view: memoryview) -> int:
    num_bytes = response.readinto(view)
    if not num_bytes and response.length:  # the stored chunk is not corrupt
        raise ConnectionResetError("the connection was lost inside a chunk")
    return num_bytes


def _parse_file_size(response: HTTPResponse) -> int:
    """An upper bound, since a proxy may remove the length."""
    size = response.getheader("Content-Range", f"/{response.length}").rpartition("/")[2]
    return int(size) if size.isdecimal() else MAX_RECORD_BYTES


def _format_cursor_query(cursor: str | None) -> str:
    return f"?{urlencode({'cursor': cursor})}" if cursor else ""


def _parse_error_response(response: HTTPResponse) -> TierError:
    try:
        reason = msgspec.json.decode(response.read(2**12), type=ErrorResponse).error
    except msgspec.DecodeError:
        reason = response.reason
    message = f"the store service returned HTTP {response.status}: {reason}"
    if response.status in (HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.INSUFFICIENT_STORAGE):
        return TierFullError(message)
    return TierError(message)
