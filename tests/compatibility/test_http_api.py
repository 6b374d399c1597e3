"""The store service's routes, JSON fields and metrics, as a client of version 0.1.0 uses them."""

import json
from contextlib import closing
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.format_v1 import CONTENTS, ENTRIES, read_chunk_file
from tests.utils.servers import Service

METRIC_LABELS = {
    "chunks": {"tier"},
    "bytes": {"tier"},
    "hits_total": {"tier"},
    "hit_bytes_total": {"tier"},
    "errors_total": {"tier"},
    "request_seconds_bucket": {"route", "status", "le"},
    "transit_bytes": set(),
}
TOKEN = "test-token"


@pytest.fixture
def send_request(disk_path):
    def send_request(path, body=None, expected_status=200):
        """GET, or POST if `body` is given. Decodes a JSON response."""
        headers = {"Authorization": f"Bearer {TOKEN}"}
        data = json.dumps(body) if isinstance(body, dict) else body
        with closing(HTTPConnection("127.0.0.1", service.port, timeout=30)) as connection:
            connection.request("GET" if body is None else "POST", path, data, headers)
            response = connection.getresponse()
            content = response.read()
        assert response.status == expected_status, (path, content)
        is_json = response.headers.get_content_type() == "application/json"
        return json.loads(content) if is_json else content

    with Service(disk_path, token=TOKEN) as service:
        yield send_request


def test_routes_and_body_fields(send_request, disk_path):
    entry, chunk_file = ENTRIES["lossless"], read_chunk_file("lossless")
    key = entry["key"]
    keys = {"keys": [key]}
    labels = {name: entry[name] for name in ("model", "tenant", "document")}
    query = "&".join(f"{name}={value}" for name, value in labels.items())
    all_keys = {entry["key"] for entry in CONTENTS["disk"]["entries"].values()}

    assert set(send_request("/v1/keys")["keys"]) == all_keys
    assert json.loads(send_request(f"/v1/chunks?{query}")) == entry
    deletions = send_request("/v1/deletions")
    assert deletions["deletions"] == CONTENTS["disk"]["deletions"]
    cursor = send_request("/v1/journal")["cursor"]
    for path, body, expected in [
        ("/health", None, {"disk": True}),
        (f"/v1/deletions?cursor={deletions['cursor']}", None, deletions | {"deletions": []}),
        (f"/v1/files/{key}", None, {"path": f"{disk_path}/kvblend-1/{key[:2]}/{key}.safetensors"}),
        (f"/v1/chunks/{key}", None, chunk_file),
        ("/v1/read", keys, chunk_file),
        ("/v1/pin", keys | {"pinned": True}, {}),
        ("/v1/lookup", keys, {"chunks": [entry | {"pinned": True}]}),
        ("/v1/renew", keys, {"chunks": 1}),
        ("/v1/remove", keys, {}),
        ("/v1/write", chunk_file, {"chunks": 1}),
        ("/v1/deletions", {"deletions": [{"selector": labels, "time": 0}]}, {}),
        ("/v1/delete", labels, {"chunks": 1}),
    ]:
        assert send_request(path, body) == expected, path
    for deletion in send_request("/v1/deletions")["deletions"]:
        assert deletion.keys() == {"selector", "time"}
    journal = send_request(f"/v1/journal?cursor={cursor}")
    assert (journal["changes"][key], journal["count"]) == (False, len(all_keys) - 1)
    assert send_request("/v1/delete", {"all": True}) == {"chunks": len(all_keys) - 1}
    assert send_request("/v1/delete", {}, expected_status=400).keys() == {"error"}


def test_metric_names_and_labels(send_request):
    send_request("/health")
    families = text_string_to_metric_families(send_request("/metrics").decode())
    samples = [sample for family in families for sample in family.samples]
    actual = {sample.name: set(sample.labels) for sample in samples}
    for name, expected in METRIC_LABELS.items():
        assert actual[f"kvblend_service_{name}"] == expected
    assert {sample.labels["tier"] for sample in samples if "tier" in sample.labels} == {
        "ram",
        "disk",
    }
