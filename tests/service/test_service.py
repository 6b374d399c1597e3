"""The service as a process, over real sockets."""

import http.client
import io
import json
import resource
import select
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import fields
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvblend.chunk import get_tenant_id
from kvblend.errors import ConfigError
from kvblend.service.options import ServiceOptions
from kvblend.store.base import TierError, TierFullError
from kvblend.store.format.record import Record, make_header, read_record
from kvblend.store.tiers import service as service_tier
from kvblend.store.tiers.redis import RedisTier
from kvblend.store.tiers.service import ServiceTier
from kvblend.store.tiers.service_protocol import is_loopback
from kvblend.store.tiers.shared import ChunkFilter
from tests.utils.samples import make_chunk_info, make_record
from tests.utils.servers import KVBLEND_COMMAND, Redis, Service, create_certificate
from tests.utils.wait import wait_until

TOKEN = "s3cret"
AUTHORIZATION_HEADERS = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(autouse=True)
def disable_direct_file_reads(monkeypatch):
    monkeypatch.setattr(service_tier, "is_loopback", lambda host: False)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    limits = ["--max-chunk-gib", 20 / 1024, "--tenant-gib", 18 / 1024]
    with Service(tmp_path_factory.mktemp("service"), *limits, token=TOKEN) as server:
        yield server


@pytest.fixture
def tier(service):
    with closing(ServiceTier(service.url, TOKEN)) as client:
        client.delete(ChunkFilter())
        yield client


def send_request(service, method, path, body=None, headers=AUTHORIZATION_HEADERS):
    if isinstance(body, dict):
        body = json.dumps(body)
    with closing(http.client.HTTPConnection("127.0.0.1", service.port, timeout=20)) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.read()


def start_request(service, line, content_length=0, body=b""):
    """Send the headers and `body`, which may be incomplete. Returns the open socket."""
    connection = socket.create_connection(("127.0.0.1", service.port), timeout=20)
    headers = f"{line} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"
    connection.sendall(f"{headers}Content-Length: {content_length}\r\n\r\n".encode() + body)
    return connection


def read_status(connection):
    with connection:
        return int(connection.recv(4096).split()[1])


def get_metric(service, name):
    lines = send_request(service, "GET", "/metrics")[1].decode().splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(name))


def make_header_of_size(size_mib):
    shapes = {"kv": (size_mib, 2, 1, 4096, 64)}
    return make_header(make_chunk_info(7, num_tokens=4096), "BF16", shapes)


def make_record_of_size(size_mib):
    return Record.from_header(make_header_of_size(size_mib)).write_checksum()


def test_batches_are_streamed_in_both_directions(service, tier):
    records = [make_record(seed, num_tokens=16 + 500 * seed) for seed in range(3)]
    status, body = send_request(
        service, "POST", "/v1/write", (record.data.tobytes() for record in records)
    )
    assert (status, json.loads(body)) == (200, {"chunks": 3})
    keys = [record.info.key for record in reversed(records)]
    num_hits = get_metric(service, 'kvblend_service_hits_total{tier="ram"}')
    stream = io.BytesIO(
        send_request(service, "POST", "/v1/read", {"keys": [make_chunk_info(9).key, *keys]})[1]
    )
    assert [read_record(stream.readinto, key).info.key for key in keys] == keys
    assert stream.read() == b""
    assert get_metric(service, 'kvblend_service_hits_total{tier="ram"}') == num_hits + 3
    assert get_metric(service, 'kvblend_service_chunks{tier="disk"}') == 3
    _, body = send_request(service, "GET", f"/v1/chunks?document={make_chunk_info(0).document}")
    assert [json.loads(line)["key"] for line in body.splitlines()] == [make_chunk_info(0).key]


def test_a_chunk_in_ram_is_served_in_ranges_that_count_as_one_hit(service, tier):
    tier.put(record := make_record(1))
    data, metric = record.data.tobytes(), 'kvblend_service_hits_total{tier="ram"}'

    def get_range(value):
        headers = AUTHORIZATION_HEADERS | {"Range": value}
        return send_request(service, "GET", f"/v1/chunks/{record.info.key}", headers=headers)

    def read_two_ranges():
        num_hits = get_metric(service, metric)
        responses = [get_range("bytes=0-999"), get_range("bytes=1000-99999999")]
        return responses, get_metric(service, metric) - num_hits

    # The fixture's deletion empties RAM once, at the service's next poll.
    wait_until(lambda: read_two_ranges() == ([(206, data[:1000]), (206, data[1000:])], 1))
    assert get_range(f"bytes={len(data)}-99999999")[0] == 416
    for value in ("bytes=-5", "bytes=9-1", "bytes=0-1,5-6", "pages=1"):
        assert get_range(value) == (200, data)


def test_a_client_on_the_same_host_reads_the_file_if_it_can(service, tier, monkeypatch):
    monkeypatch.setattr(service_tier, "is_loopback", is_loopback)
    tier.put(make_record(1))
    ram_hits_metric = 'kvblend_service_hits_total{tier="ram"}'
    num_hits = get_metric(service, ram_hits_metric)
    assert tier.get(make_chunk_info(1).key).info == make_chunk_info(1)
    assert get_metric(service, ram_hits_metric) == num_hits
    monkeypatch.setattr(service_tier, "Path", lambda path: Path(path + ".in-another-container"))
    assert tier.get(make_chunk_info(1).key).info == make_chunk_info(1)
    assert get_metric(service, ram_hits_metric) == num_hits + 1


def test_every_route_except_health_requires_the_token(service):
    assert send_request(service, "GET", "/health", headers={}) == (200, b'{"disk":true}')
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xff"}):
        for path in ("/metrics", "/v1/keys", f"/v1/chunks/{make_chunk_info(1).key}", "/nothing"):
            assert send_request(service, "GET", path, headers=headers)[0] == 401
    with pytest.raises(TierError, match=r"401.*token"):
        ServiceTier(service.url, "wrong").write(make_record_of_size(16))


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_a_non_loopback_address_requires_a_token(host):
    options = {field.name: None for field in fields(ServiceOptions)} | {"host": host}
    with pytest.raises(ConfigError, match="KVBLEND_STORE_TOKEN"):
        ServiceOptions(**options)
    assert ServiceOptions(**options | {"token": TOKEN}).host == host


@pytest.mark.parametrize(
    ("path", "body", "status", "expected_message"),
    [
        ("/v1/chunks/..%2Findex.sqlite", None, 400, "hexadecimal"),
        ("/v1/chunks/../index.sqlite", None, 404, "Not Found"),
        ("/v1/chunks?colour=red", None, 400, "colour"),
        ("/v1/journal?cursor=x", None, 400, "cursor"),
        ("/v1/remove", {"keys": ["../index.sqlite"]}, 400, "keys"),
        ("/v1/read", {"keys": ["0" * 64] * 1001}, 400, "1000"),
        ("/v1/read", b'{"keys": ' + b"[" * 100_000, 400, "keys"),
        ("/v1/delete", b'{"model": "\xff"}', 400, "UTF-8"),
        ("/v1/delete", {}, 400, "all"),
        ("/v1/delete", {"documnet": "x", "all": True}, 400, "documnet"),
        ("/v1/write", b"\xff" * 64, 400, "header"),
        ("/v1/write", b"\x08\0\0\0\0\0\0\0not json", 400, "malformed"),
        ("/v1/write", make_record(1).data[:-1].tobytes(), 400, "truncated"),
        ("/v1/write", make_record(1).data[:-16].tobytes() + bytes(16), 400, "checksum"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_rejected_with_its_cause(
    service, tier, path, body, status, expected_message
):
    tier.put(make_record(2))
    response = send_request(service, "GET" if body is None else "POST", path, body)
    assert response[0] == status
    assert expected_message in json.loads(response[1])["error"]
    assert tier.list_keys() == [make_chunk_info(2).key]


def test_oversized_bodies_are_rejected_before_they_are_sent(service, tier):
    assert read_status(start_request(service, "POST /v1/lookup", 2**40)) == 413
    header = make_header_of_size(1000)
    assert read_status(start_request(service, "POST /v1/write", 2**30, header.raw)) == 413
    assert read_status(start_request(service, "POST /v1/write", "many")) == 400
    assert send_request(service, "POST", "/v1/lookup", iter([b" " * 2**20, b" "]))[0] == 413
    with pytest.raises(TierFullError, match="413"):
        tier.write(make_record_of_size(24))
    with pytest.raises(TierFullError, match="quota"):
        tier.write(make_record_of_size(19))


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 700), st.integers(0, 9), st.binary(min_size=1, max_size=9))
def test_a_corrupt_stream_of_chunks_is_a_bad_request(
    service, position, num_removed_bytes, inserted
):
    valid_data = make_record(1).data.tobytes()
    corrupt_data = valid_data[:position] + inserted + valid_data[position + num_removed_bytes :]
    status, _ = send_request(service, "POST", "/v1/write", valid_data + corrupt_data)
    assert status == (200 if corrupt_data == valid_data else 400)


def test_slow_clients_time_out_and_their_inflight_bytes_are_bounded(service, tier):
    large = make_record_of_size(16)
    tier.put(large)
    incomplete_request = socket.create_connection(("127.0.0.1", service.port), timeout=20)
    incomplete_request.sendall(b"GET /hea")
    stalled_reader = start_request(service, f"GET /v1/chunks/{large.info.key}")
    writers = [
        start_request(service, "POST /v1/write", large.nbytes, large.header.raw) for _ in range(8)
    ]
    stalled_writer = start_request(service, "POST /v1/lookup", 100, b"{")
    samples = []

    def has_all_responses():
        samples.append(get_metric(service, "kvblend_service_transit_bytes"))
        readable, _, _ = select.select([*writers, stalled_writer], [], [], 0)
        return len(readable) == len(writers) + 1

    wait_until(lambda: get_metric(service, "kvblend_service_transit_bytes"))
    assert tier.lookup([large.info.key])
    wait_until(has_all_responses, timeout=20)
    assert large.nbytes <= max(samples) <= 40 * 2**20  # twice --max-chunk-gib
    assert {read_status(connection) for connection in [*writers, stalled_writer]} <= {408, 503}
    wait_until(lambda: get_metric(service, "kvblend_service_transit_bytes") == 0)
    with stalled_reader, incomplete_request:
        assert incomplete_request.recv(1) == b""
    assert tier.get(large.info.key).nbytes == large.nbytes


def test_writes_are_durable_and_atomic_under_sigkill(tmp_path):
    records = [make_record(seed, num_tokens=1024) for seed in range(60)]
    acknowledged = set()

    def write_record(record):
        with suppress(TierError):
            tier.put(record)
            acknowledged.add(record)

    with Service(tmp_path) as service, closing(ServiceTier(service.url)) as tier:
        for num_writes in (10, 30):
            with ThreadPoolExecutor(4) as executor:
                executor.map(write_record, set(records) - acknowledged)
                while len(acknowledged) < num_writes:
                    time.sleep(0.001)
                service.kill()
            service.start()
            assert len(acknowledged) < len(records)
            listed_keys = set(tier.list_keys())
            assert listed_keys >= {record.info.key for record in acknowledged}
            for record in records:
                actual = tier.get(record.info.key)
                assert bool(actual) == (record.info.key in listed_keys)
                assert not actual or actual.data.tobytes() == record.data.tobytes()


def test_a_failed_disk_write_leaves_no_file_or_reservation(tmp_path):
    with Service(tmp_path) as service, closing(ServiceTier(service.url)) as tier:
        tier.put(make_record(1))
        resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (2**21, 2**21))
        with pytest.raises(TierFullError, match=r"507.*the disk is full"):
            tier.put(make_record(2, num_tokens=4096))
        assert tier.get(make_chunk_info(1).key)
        assert not list(tmp_path.rglob("incoming/*"))
        assert get_metric(service, 'kvblend_service_bytes{tier="disk"}') == make_record(1).nbytes


def test_without_a_token_browsers_are_rejected_and_sigterm_drains_a_write(tmp_path):
    with Service(tmp_path) as service:
        for headers in ({"Origin": "null"}, {"Host": "rebound.example"}):
            assert send_request(service, "POST", "/v1/delete", {"all": True}, headers)[0] == 403
        command = [*KVBLEND_COMMAND, "serve", "--disk-path", tmp_path, "--port", str(service.port)]
        second = subprocess.run(command, capture_output=True, text=True)
        assert (second.returncode, second.stderr.count("\n")) == (1, 1)
        assert "cannot listen" in second.stderr
        data = make_record(1).data.tobytes()
        writer = start_request(service, "POST /v1/write", len(data), data[:-10])
        wait_until(lambda: get_metric(service, "kvblend_service_transit_bytes"))
        service.process.send_signal(signal.SIGTERM)
        time.sleep(0.3)
        writer.sendall(data[-10:])
        assert read_status(writer) == 200
        assert service.process.wait(20) == 0
    assert len(list(tmp_path.rglob("*.safetensors"))) == 1


def test_tls_and_ttl(tmp_path, monkeypatch):
    cert, key = create_certificate(tmp_path)
    with Service(tmp_path, "--tls-cert", cert, "--tls-key", key, "--ttl-seconds", 2) as service:
        with pytest.raises(TierError, match="certificate"):
            ServiceTier(service.url).list_keys()
        monkeypatch.setenv("SSL_CERT_FILE", str(cert))
        with closing(ServiceTier(service.url)) as tier:
            record = make_record(1, num_tokens=4096, tenant=get_tenant_id("acme"))
            tier.put(record)
            assert tier.get(record.info.key).info == record.info
            wait_until(lambda: tier.get(record.info.key) is None)


def test_redis_as_secondary_tier(tmp_path):
    with (
        Redis(tmp_path) as server,
        Service(tmp_path, "--redis-url", server.url) as service,
        closing(RedisTier(server.url)) as redis,
        closing(ServiceTier(service.url)) as tier,
    ):
        tier.put(make_record(1))
        assert redis.get(make_chunk_info(1).key)
        redis.put(make_record(2))
        wait_until(lambda: len(tier.list_keys()) == 2)
        assert tier.get(make_chunk_info(2).key)
        assert tier.delete(ChunkFilter(document=make_chunk_info(2).document)) == 1
        assert redis.get(make_chunk_info(2).key) is tier.get(make_chunk_info(2).key) is None
        redis.delete(ChunkFilter(document=make_chunk_info(1).document))
        wait_until(lambda: tier.get(make_chunk_info(1).key) is None)

        tier.put(make_record(3))
        server.admin.save()
        server.kill()
        tier.put(make_record(4))
        assert tier.get(make_chunk_info(4).key)
        assert json.loads(send_request(service, "GET", "/health")[1]) == {
            "disk": True,
            "redis": False,
        }
        with pytest.raises(TierError, match="Redis"):
            tier.delete(ChunkFilter(document=make_chunk_info(3).document))
        server.start()  # with the deleted chunk, from its snapshot
        wait_until(lambda: redis.list_keys() == [])
        wait_until(lambda: tier.list_keys() == [make_chunk_info(4).key])
