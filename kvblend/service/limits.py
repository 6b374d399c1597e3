"""Authorisation, and the limits on request size, concurrency and throughput."""

import asyncio
import hmac
import time
from collections import Counter
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager
from http import HTTPStatus

from aiohttp import web

from kvblend.errors import KVBlendError
from kvblend.store.tiers.service_protocol import is_loopback

MAX_JSON_BYTES = 2**20
MAX_CONCURRENT_REQUESTS = 512
STALL_TIMEOUT_SECONDS = 3.0  # for a body that transfers no bytes
MIN_BYTES_PER_SECOND = 2**20
_RESERVATION_TIMEOUT_SECONDS = 3.0


class RequestRejectedError(KVBlendError):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


def check_authorization(request: web.Request, token: str | None) -> None:
    """Require `token`, or without one a local client that is not a browser."""
    if token:
        header = request.headers.get("Authorization", "").encode(errors="surrogateescape")
        if not hmac.compare_digest(header, f"Bearer {token}".encode()):
            raise RequestRejectedError(
                HTTPStatus.UNAUTHORIZED, "the bearer token is missing or invalid"
            )
        return
    # A web page can make a browser send a request to loopback, also through DNS rebinding.
    host = request.headers.get("Host", "localhost")
    hostname = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if "Origin" in request.headers or not is_loopback(hostname):
        raise RequestRejectedError(
            HTTPStatus.FORBIDDEN,
            "without a token, a request must have a loopback Host header and no Origin header",
        )


class MinThroughputTimeout:
    """Times out a transfer slower than `MIN_BYTES_PER_SECOND`.

    Each byte extends the deadline by 1 / `MIN_BYTES_PER_SECOND` seconds, up to
    `STALL_TIMEOUT_SECONDS`. Only the time inside `limit_transfer` counts.
    """

    def __init__(self) -> None:
        self._remaining_seconds = STALL_TIMEOUT_SECONDS

    @asynccontextmanager
    async def limit_transfer(self, num_bytes: int = 0) -> AsyncIterator[None]:
        """Apply the timeout to one read or write, after extending it for `num_bytes`."""
        self.extend_deadline(num_bytes)
        start = time.monotonic()
        try:
            async with asyncio.timeout(self._remaining_seconds):
                yield
        except TimeoutError:
            message = f"the transfer was slower than {MIN_BYTES_PER_SECOND} bytes per second"
            raise RequestRejectedError(HTTPStatus.REQUEST_TIMEOUT, message) from None
        self._remaining_seconds -= time.monotonic() - start

    def extend_deadline(self, num_bytes: int) -> None:
        seconds = self._remaining_seconds + num_bytes / MIN_BYTES_PER_SECOND
        self._remaining_seconds = min(STALL_TIMEOUT_SECONDS, seconds)


class InflightBytesLimiter:
    """Bounds the total size of the chunks that are being received or sent."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._bytes_released = asyncio.Condition()
        self._num_holders: Counter[Hashable] = Counter()  # by buffer
        self.used_bytes = 0

    @asynccontextmanager
    async def reserve_bytes(self, num_bytes: int, buffer: Hashable = None) -> AsyncIterator[None]:
        """Waits for free capacity. A reservation above the capacity waits until it is alone.

        Concurrent reservations for the same `buffer` count once.
        """
        buffer = buffer or object()
        max_bytes = max(self._capacity_bytes, num_bytes)
        try:
            async with asyncio.timeout(_RESERVATION_TIMEOUT_SECONDS), self._bytes_released:
                await self._bytes_released.wait_for(
                    lambda: buffer in self._num_holders or self.used_bytes + num_bytes <= max_bytes
                )
                if buffer not in self._num_holders:
                    self.used_bytes += num_bytes
                self._num_holders[buffer] += 1
        except TimeoutError:
            raise RequestRejectedError(
                HTTPStatus.SERVICE_UNAVAILABLE,
                f"cannot reserve {num_bytes} bytes within {_RESERVATION_TIMEOUT_SECONDS:g} s: "
                f"{self.used_bytes} of {self._capacity_bytes} bytes are in flight",
            ) from None
        try:
            yield
        finally:
            self._num_holders[buffer] -= 1
            if not self._num_holders[buffer]:
                del self._num_holders[buffer]
                self.used_bytes -= num_bytes
                async with self._bytes_released:
                    self._bytes_released.notify_all()
