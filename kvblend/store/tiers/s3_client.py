"""The requests that the S3 tier sends. A `name` is an object's key without the store's prefix."""

import io
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from http import HTTPStatus
from itertools import batched
from typing import Any, NamedTuple

from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from botocore.session import Session
from urllib3.exceptions import HTTPError

from kvblend.store.base import TierError, TierFullError, TierUnavailableError
from kvblend.store.entries import MAX_BATCH_SIZE
from kvblend.store.format.receiver import format_range_header
from kvblend.store.format.views import slice_views
from kvblend.store.tiers.s3_url import parse_s3_url

SOCKET_TIMEOUT_SECONDS = 4  # for each socket operation
LONG_TIMEOUT_SECONDS = 14  # for the response to a chunk's upload, a listing or a batch deletion
MAX_ATTEMPTS = 2  # of one request; S3 answers a small share of requests with HTTP 500 or 503
NUM_PARALLEL_REQUESTS = 8  # of one operation, because one connection to S3 is slow
_STORE_PREFIX = "kvblend-1/"
_PROBE_NAME = "probe"
_MAX_IDLE_CONNECTIONS = 64
_CONFLICT_CODES = {"PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"}
_FULL_CODES = {"QuotaExceeded", "EntityTooLarge", "XMinioAdminBucketQuotaExceeded"}


class S3Object(NamedTuple):
    body: Any  # a stream of the requested range
    etag: str
    size: int  # of the whole object
    metadata: Mapping[str, str]

    def read_into(self, view: memoryview) -> int:
        """botocore has no read into a caller's buffer that does not copy."""
        data = self.body.read(len(view))
        view[: len(data)] = data
        return len(data)


class ObjectNotModifiedError(Exception):
    """The object still has the ETag that the caller knows."""


class _ViewReader(io.RawIOBase):
    """A request body that is not copied as a whole, and that a retry can rewind."""

    def __init__(self, views: Sequence[memoryview]) -> None:
        self._views, self._size, self._position = views, sum(map(len, views)), 0

    def read(self, size: int = -1) -> bytes:
        stop = self._size if size < 0 else self._position + size
        data = b"".join(slice_views(self._views, self._position, stop))
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def seekable(self) -> bool:
        return True


class S3Client:
    """Looks for credentials and connects on first use. Every failure is a `TierError`."""

    def __init__(self, url: str) -> None:
        self._location = parse_s3_url(url)
        self._prefix = self._location.prefix + _STORE_PREFIX
        self._lock = threading.Lock()  # guards the next attribute
        self._clients: dict[bool, Any] = {}  # by whether they have the long timeout
        self._has_conditional_writes = False

    @contextmanager
    def open_object(
        self, name: str, byte_range: range | None = None, *, if_none_match: str | None = None
    ) -> Iterator[S3Object | None]:
        """Yields None if it is absent. Raises `ObjectNotModifiedError`."""
        headers = {
            "Range": byte_range and format_range_header(byte_range),
            "IfNoneMatch": if_none_match,
        }
        arguments = {header: value for header, value in headers.items() if value}
        with self._translate_errors() as client:
            if (stored := _request_object(client, self._locate(name) | arguments)) is None:
                yield None
                return
            with closing(stored.body):
                yield stored

    def has_object(self, name: str) -> bool:
        """It sends a GET, because the response to a HEAD has no error code."""
        with self.open_object(name, range(1)) as stored:
            if stored:
                stored.body.read()  # so that the connection is reused
            return stored is not None

    def put_object(
        self, name: str, views: Sequence[memoryview], metadata: Mapping[str, str] | None = None
    ) -> None:
        with self._translate_errors(is_slow=True) as client:
            client.put_object(
                **self._locate(name), Body=_ViewReader(views), Metadata=metadata or {}
            )

    def swap_object(self, name: str, etag: str | None, data: bytes) -> str | None:
        """Write if the object has `etag`, or with None is absent. Returns its new ETag, or None.

        A retry can conflict with its own first attempt, so None does not prove that it failed.
        """
        if not self._has_conditional_writes:
            self._check_conditional_writes()
        return self._put_conditionally(name, etag, data)

    def delete_objects(self, names: Iterable[str]) -> None:
        for name_batch in batched(names, MAX_BATCH_SIZE, strict=False):
            body = {"Objects": [{"Key": self._prefix + name} for name in name_batch], "Quiet": True}
            with self._translate_errors(is_slow=True) as client:
                response = client.delete_objects(Bucket=self._location.bucket, Delete=body)
            for failure in response.get("Errors", ()):
                raise TierError(f"S3: cannot delete {failure.get('Key')}: {failure.get('Code')}")

    def list_objects(self, name_prefix: str) -> Iterator[tuple[str, float]]:
        """The rest of each name that starts with `name_prefix`, and the Unix time of its write."""
        prefix = self._prefix + name_prefix
        with self._translate_errors(is_slow=True) as client:
            paginator = client.get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=self._location.bucket, Prefix=prefix):
                for item in page.get("Contents", ()):
                    modified_at = datetime.fromisoformat(item["LastModified"]).timestamp()
                    yield item["Key"].removeprefix(prefix), modified_at

    def close(self) -> None:
        with self._lock:
            clients, self._clients = self._clients, {}
        for client in clients.values():
            client.close()

    def _locate(self, name: str) -> dict[str, str]:
        return {"Bucket": self._location.bucket, "Key": self._prefix + name}

    def _put_conditionally(self, name: str, etag: str | None, data: bytes) -> str | None:
        condition = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}
        with self._translate_errors() as client:
            try:
                return client.put_object(**self._locate(name), Body=data, **condition)["ETag"]
            except ClientError as error:
                if _get_code(error) in _CONFLICT_CODES:
                    return None
                raise

    def _check_conditional_writes(self) -> None:
        """Some servers ignore the conditions, and would silently lose concurrent changes."""
        self._put_conditionally(_PROBE_NAME, None, b"probe")
        for etag in (None, f'"{0:032}"'):
            if self._put_conditionally(_PROBE_NAME, etag, b"probe"):
                raise TierError("S3: the server must support If-Match and If-None-Match on PUT")
        self._has_conditional_writes = True

    @contextmanager
    def _translate_errors(self, *, is_slow: bool = False) -> Iterator[Any]:
        """Yields the botocore client, and re-raises its errors as `TierError`."""
        try:
            yield self._connect()[is_slow]
        except ClientError as error:
            status, message = _get_status(error), f"S3: {error}"
            if status == HTTPStatus.INSUFFICIENT_STORAGE or _get_code(error) in _FULL_CODES:
                raise TierFullError(f"S3 is full: {error}") from error
            if status >= 500 or status == HTTPStatus.TOO_MANY_REQUESTS:
                raise TierUnavailableError(message) from error
            raise TierError(message) from error
        except (BotoCoreError, HTTPError, OSError) as error:
            raise TierUnavailableError(f"S3: {error}") from error
        except (KeyError, ValueError) as error:
            raise TierUnavailableError(f"S3: invalid endpoint or response: {error!r}") from error

    def _connect(self) -> dict[bool, Any]:
        with self._lock:
            self._clients = self._clients or self._create_clients()
            return self._clients

    def _create_clients(self) -> dict[bool, Any]:
        location, options, session = self._location, self._location.options, Session()
        if location.access_key:
            session.set_credentials(location.access_key, location.secret_key)
        elif session.get_credentials() is None:  # a client would never look for them again
            raise NoCredentialsError
        # The default parser of timestamps takes most of the time of a listing.
        session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
        # Every object that kvblend writes has its own checksum, so the SDK need not hash it.
        s3_config: dict[str, object] = {"payload_signing_enabled": False}
        if options.addressing_style:
            s3_config["addressing_style"] = options.addressing_style
        return {
            is_slow: session.create_client(
                "s3",
                region_name=options.region,
                endpoint_url=options.endpoint_url,
                verify=options.ca_bundle,
                config=Config(
                    connect_timeout=SOCKET_TIMEOUT_SECONDS,
                    read_timeout=LONG_TIMEOUT_SECONDS if is_slow else SOCKET_TIMEOUT_SECONDS,
                    retries={"mode": "standard", "total_max_attempts": MAX_ATTEMPTS},
                    max_pool_connections=_MAX_IDLE_CONNECTIONS,
                    request_checksum_calculation="when_required",
                    response_checksum_validation="when_required",
                    s3=s3_config,
                ),
            )
            for is_slow in (False, True)
        }


def _request_object(client: Any, arguments: Mapping[str, object]) -> S3Object | None:
    try:
        response = client.get_object(**arguments)
    except ClientError as error:
        if _get_status(error) == HTTPStatus.NOT_MODIFIED:
            raise ObjectNotModifiedError from None
        if _get_status(error) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return S3Object(io.BytesIO(), "", 0, {})  # the object ends before the range
        if _get_code(error) == "NoSuchKey":
            return None
        raise
    _, _, size = response.get("ContentRange", "").rpartition("/")
    metadata = {key.lower(): value for key, value in response["Metadata"].items()}
    return S3Object(
        response["Body"], response["ETag"], int(size or response["ContentLength"]), metadata
    )


def _get_status(error: Any) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _get_code(error: Any) -> str:
    return error.response.get("Error", {}).get("Code", "")
