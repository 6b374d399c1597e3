"""The setting `s3_url`."""

import re
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import parse_qsl, unquote, urlsplit

import msgspec

from kvblend.errors import ConfigError

_BUCKET_PATTERN = r"[A-Za-z0-9][\w.-]{1,254}"
_PREFIX_PATTERN = r"([\w=+-][\w.=+-]*/)*"


class S3Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The keys of the URL's query. None leaves the choice to the AWS SDK's configuration."""

    endpoint_url: str | None = None
    region: str | None = None
    ca_bundle: str | None = None
    addressing_style: Literal["path", "virtual"] | None = None


@dataclass(frozen=True)
class S3Location:
    bucket: str
    prefix: str  # empty, or ends with "/"
    options: S3Options
    access_key: str | None = field(repr=False)
    secret_key: str | None = field(repr=False)


def parse_s3_url(url: str) -> S3Location:
    try:
        return _parse_url(url)
    except ValueError, msgspec.ValidationError:
        raise ConfigError(  # `url` is omitted, because it can contain a secret key
            "kvblend setting `s3_url`: expected s3://[ACCESS_KEY:SECRET_KEY@]BUCKET[/PREFIX], with "
            "the keys percent-encoded, and after `?` only endpoint_url=http[s]://HOST[:PORT], "
            "region=NAME, ca_bundle=PATH and addressing_style=path|virtual"
        ) from None


def _parse_url(url: str) -> S3Location:
    parts = urlsplit(url, allow_fragments=False)
    credentials, _, bucket = parts.netloc.rpartition("@")
    access_key, _, secret_key = map(unquote, credentials.partition(":"))
    prefix = (parts.path.strip("/") + "/").lstrip("/")
    query = dict(parse_qsl(parts.query, keep_blank_values=True, strict_parsing=True))
    options = msgspec.convert(query, S3Options)
    is_valid = (
        parts.scheme == "s3"
        and re.fullmatch(_BUCKET_PATTERN, bucket, re.ASCII)
        and re.fullmatch(_PREFIX_PATTERN, prefix, re.ASCII)
        # An empty key, as from an unset shell variable, must not select other credentials.
        and ("@" not in parts.netloc or (access_key and secret_key))
        and re.fullmatch("[!-~]*", access_key + secret_key)
        and all(query.values())
        and re.fullmatch(r"[A-Za-z0-9-]*", options.region or "")
        and (options.endpoint_url is None or _is_valid_endpoint(options.endpoint_url))
    )
    if not is_valid:
        raise ValueError
    return S3Location(bucket, prefix, options, access_key or None, secret_key or None)


def _is_valid_endpoint(url: str) -> bool:
    parts = urlsplit(url)
    has_address = bool(parts.hostname) and parts.port != 0
    return parts.scheme in ("http", "https") and has_address and not re.search(r"[@?#\s]", url)
