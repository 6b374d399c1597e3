"""`s3_url`, and the errors of an endpoint that is not a working S3 server."""

import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from kvblend.config import Settings
from kvblend.errors import ConfigError
from kvblend.store.base import TierError, TierFullError, TierUnavailableError
from kvblend.store.tiers.factory import check_tiers, open_tiers
from kvblend.store.tiers.s3_url import S3Options, parse_s3_url
from kvblend_vllm.redaction import redact_secrets
from tests.utils.samples import make_chunk_info
from tests.utils.servers import find_free_port, make_s3_url


def test_a_url_has_keys_a_bucket_a_prefix_and_options():
    location = parse_s3_url("s3://id:a%2Fb+c@my.bucket/a/b/?region=eu-west-1&ca_bundle=/ca.pem")
    assert (location.bucket, location.prefix) == ("my.bucket", "a/b/")
    assert (location.access_key, location.secret_key) == ("id", "a/b+c")
    assert location.options == S3Options(region="eu-west-1", ca_bundle="/ca.pem")
    assert "a/b+c" not in repr(location)
    location = parse_s3_url("s3://bucket")
    assert (location.prefix, location.access_key, location.options) == ("", None, S3Options())


@pytest.mark.parametrize(
    "url",
    [
        *("bucket", "s3://", "https://bucket", "s3://bucket:9000", "s3://bucket/../a"),
        *("s3://id:aXb/c@bucket", "s3://aXb@bucket", "s3://:@bucket", "s3://id:aXb%0A@bucket"),
        *("s3://bucket?secret_key=aXb", "s3://bucket?region=", "s3://bucket?region=a/b"),
        *("s3://bucket?endpoint_url=127.0.0.1", "s3://bucket?endpoint_url=http://127.0.0.1:aXb"),
        *("s3://bucket?endpoint_url=http://id:aXb@127.0.0.1", "s3://bucket?addressing_style=a"),
    ],
)
def test_an_invalid_url_is_refused_without_being_quoted(url):
    with pytest.raises(ConfigError, match="s3_url") as raised:
        parse_s3_url(url)
    assert "aXb" not in str(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        "{'s3_url': 's3://id:aXb@bucket/a'}",
        '{"s3_url": "s3://id:a/aXb @bucket/a"}',
        "--kv-transfer-config.kv_connector_extra_config.s3_url s3://id:aXb@bucket/a",
        "{'s3_uri': 's3://id:a/aXb@bucket/a'}",
    ],
)
def test_keys_are_masked_in_the_log(text):
    assert "s3://***@bucket/a" in redact_secrets(text)
    assert "aXb" not in redact_secrets(text)


def test_the_path_of_a_model_is_not_masked():
    assert redact_secrets("model='s3://bucket/model@1'") == "model='s3://bucket/model@1'"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "kvblend.store.tiers.s3", None)
    with pytest.raises(ConfigError, match=r"kvblend\[s3\]"):
        open_tiers(Settings(s3_url=make_s3_url("http://127.0.0.1:1")))


@pytest.fixture
def single_attempt(monkeypatch):
    monkeypatch.setattr("kvblend.store.tiers.s3_client.MAX_ATTEMPTS", 1)


@contextmanager
def serve_response(status, body, num_missing_bytes):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body) + num_missing_bytes))
            self.end_headers()
            self.wfile.write(body.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        yield make_s3_url(f"http://127.0.0.1:{server.server_port}")


@pytest.mark.parametrize(
    ("status", "body", "num_missing_bytes", "error_type"),
    [
        (503, "<Error><Code>SlowDown</Code></Error>", 0, TierUnavailableError),
        (403, "<Error><Code>AccessDenied</Code></Error>", 0, TierError),
        (507, "<Error><Code>XMinioStorageFull</Code></Error>", 0, TierFullError),
        (404, "a proxy's page", 0, TierError),
        (200, "a web page, which has no ETag", 0, TierUnavailableError),
        (206, "the connection is lost", 100, TierUnavailableError),
    ],
)
def test_a_failed_response_is_neither_absence_nor_corruption(
    status, body, num_missing_bytes, error_type, open_tier, single_attempt
):
    with serve_response(status, body, num_missing_bytes) as url, pytest.raises(TierError) as raised:
        open_tier(s3_url=url).read(make_chunk_info(1).key)
    assert raised.type is error_type


def test_an_unreachable_endpoint_is_reported_without_the_secret_key(single_attempt):
    url = make_s3_url(f"http://127.0.0.1:{find_free_port()}", secret_key="aXb")
    message = check_tiers(Settings(s3_url=url))["s3"]
    assert "Could not connect" in message
    assert "aXb" not in message
