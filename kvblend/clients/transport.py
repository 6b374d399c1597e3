"""JSON requests over HTTP, with every failure mapped to a `ServerError`."""

import json
import ssl
from contextlib import suppress
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx2
import msgspec

from kvblend.clients.defaults import DEFAULT_URL
from kvblend.errors import KVBlendError
from kvblend.utils import escape_control_characters

MAX_RESPONSE_BYTES = 2**28
_MAX_ERROR_RESPONSE_BYTES = 2**20
_MAX_TIMEOUT_SECONDS = 10**6
_MAX_EXCERPT_CHARACTERS = 500
_SCHEMES = ("http", "https")


class ServerError(KVBlendError):
    """The server is unreachable, rejected a request, or sent an unexpected response."""

    def __init__(self, message: str, status_code: int | None = None) -> None:
        super().__init__(message)
        self.status_code = status_code  # None unless the server sent an HTTP error


class _ErrorDetail(msgspec.Struct):
    message: str


class _ErrorBody(msgspec.Struct):
    error: _ErrorDetail


class JsonTransport:
    """Thread-safe: each request has its own connection, so there is also nothing to close."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        """`url` may end in /v1, like the base URL of an OpenAI client."""
        _check_url(url)
        self.url = url.rstrip("/").removesuffix("/v1")
        if not 0 < timeout <= _MAX_TIMEOUT_SECONDS:
            raise ServerError(
                f"--timeout must be above 0 and at most {_MAX_TIMEOUT_SECONDS:,} seconds, "
                f"got {timeout:g}"
            )
        self._timeout = timeout
        # Without compression, the size limit also bounds the decoded body.
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise ServerError("--api-key must be one line of printable ASCII")
            # httpx2 rejects a trailing space, with an error that quotes the header.
            self._headers["Authorization"] = f"Bearer {api_key}".rstrip()
        self._proxy = _get_proxy(self.url)
        self._ssl_context = ssl.create_default_context()

    def get[Response](self, path: str, response_type: type[Response]) -> Response:
        return self._request("GET", path, None, response_type)

    def post[Response](
        self, path: str, body: dict[str, object], response_type: type[Response]
    ) -> Response:
        # Unlike httpx2's encoder, this one accepts the lone surrogates that `sys.argv` can hold.
        return self._request("POST", path, json.dumps(body).encode(), response_type)

    def _request[Response](
        self, method: str, path: str, content: bytes | None, response_type: type[Response]
    ) -> Response:
        url = self.url + path
        try:
            with httpx2.stream(
                method,
                url,
                content=content,
                headers=self._headers,
                timeout=self._timeout,
                follow_redirects=False,  # a redirect can change the host, and turn POST into GET
                proxy=self._proxy,
                verify=self._ssl_context,
                trust_env=False,
            ) as response:
                if not response.is_success:
                    status_code, message = response.status_code, _read_error_message(response)
                    raise ServerError(f"{url} returned HTTP {status_code}: {message}", status_code)
                data = _read_body(response, MAX_RESPONSE_BYTES)
        except httpx2.TimeoutException:
            raise ServerError(f"request to {url} timed out after {self._timeout:g} s") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
            raise ServerError(f"cannot reach {self.url}: {format_excerpt(str(error))}") from None
        if len(data) > MAX_RESPONSE_BYTES:
            raise ServerError(f"the response from {url} exceeds {MAX_RESPONSE_BYTES >> 20} MiB")
        try:
            return msgspec.json.decode(data, type=response_type)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            excerpt = format_excerpt(str(error))
            raise ServerError(f"{url} did not return a vLLM response: {excerpt}") from None


def format_excerpt(text: str) -> str:
    """Reduce untrusted text to one short line that is safe to print."""
    return escape_control_characters(" ".join(text[:_MAX_EXCERPT_CHARACTERS].split()))


def _check_url(url: str) -> None:
    with suppress(ValueError):
        parts = urlsplit(url)
        has_address = parts.scheme in _SCHEMES and parts.hostname and parts.port != 0
        if has_address and not (parts.query or parts.fragment or "@" in parts.netloc):
            return
    # The message omits `url`, which may contain a password.
    raise ServerError(f"--url must have the form {DEFAULT_URL}, with no password or query")


def _get_proxy(url: str) -> httpx2.Proxy | None:
    """Apply `http_proxy`, `https_proxy` and `no_proxy`.

    httpx2's `trust_env` would also apply `all_proxy`, and fail if that names a SOCKS proxy.
    """
    parts = urlsplit(url)
    proxy_url = getproxies().get(parts.scheme)
    if not proxy_url or proxy_bypass(parts.netloc):
        return None
    with suppress(httpx2.InvalidURL, ValueError):
        proxy = httpx2.Proxy(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
        if proxy.url.scheme in _SCHEMES:
            return proxy
    # The message omits `proxy_url`, which may contain a password.
    raise ServerError(f"{parts.scheme}_proxy must be the URL of an HTTP proxy")


def _read_body(response: httpx2.Response, max_bytes: int) -> bytearray:
    """Stop reading as soon as the result is longer than `max_bytes`."""
    data = bytearray()
    for block in response.iter_raw():
        data += block
        if len(data) > max_bytes:
            break
    return data


def _read_error_message(response: httpx2.Response) -> str:
    if response.status_code == httpx2.codes.UNAUTHORIZED:
        return "the API key is missing or wrong; pass --api-key or set VLLM_API_KEY"
    try:
        data = _read_body(response, _MAX_ERROR_RESPONSE_BYTES)
        return format_excerpt(msgspec.json.decode(data, type=_ErrorBody).error.message)
    except msgspec.DecodeError, ValueError, RecursionError, OSError, httpx2.HTTPError:
        return format_excerpt(response.reason_phrase)
