"""The current code reads the stores of version 0.1.0, and writes the same format."""

import base64
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from kvblend.chunk import Chunk
from kvblend.config import Settings
from kvblend.matching.index import ChunkIndex
from kvblend.store.catalog import Catalog
from kvblend.store.documents.types import DocumentSelector
from kvblend.store.format import codec
from kvblend.store.tiers.factory import open_tiers
from kvblend.store.tiers.shared import ChunkFilter
from kvblend_transformers import KVBlend
from tests.compatibility.format_v1 import (
    CONTENTS,
    DATA_DIRECTORY,
    ENTRIES,
    IDENTIFIERS,
    read_chunk_file,
)
from tests.utils.servers import Service
from tests.utils.wait import wait_until

DECODED_KV = load_file(DATA_DIRECTORY / "decoded_kv.safetensors")
DELETED_NAMES = {"deleted_on_disk", "deleted_in_redis"}
SQLITE_COLUMNS = {
    "chunks": "key model tenant document shard nbytes stored used expires ready pinned was_read "
    "token_bytes",
    "journal": "id key present",
    "deletions": "id deletion",
    "totals": "chunks nbytes",
}


def open_tier(**settings):
    (tier,) = open_tiers(Settings(**settings))
    return closing(tier)


def encode_builtins(value):
    return json.loads(msgspec.json.encode(value))


def sort_by_key(entries):
    return sorted(entries, key=lambda entry: entry["key"])


@pytest.fixture
def tier_settings(request, tier_name, disk_path):
    if tier_name == "disk":
        yield {"disk_path": disk_path}
    elif tier_name == "redis":
        yield {"redis_url": request.getfixturevalue("redis_server").url}
    else:
        with Service(disk_path) as service:
            yield {"store_url": service.url}


@pytest.mark.parametrize("tier_name", ["disk", "redis", "service"])
def test_every_chunk_is_listed_indexed_and_loaded(tier_name, tier_settings):
    expected = CONTENTS["redis" if tier_name == "redis" else "disk"]
    with open_tier(**tier_settings) as tier:
        entries = encode_builtins(list(tier.select(ChunkFilter())))
        assert sort_by_key(entries) == sort_by_key(expected["entries"].values())
        assert encode_builtins(tier.read_deletions(None))["deletions"] == expected["deletions"]
        for name, entry in expected["entries"].items():
            kv = codec.decode(tier.get(entry["key"])).kv
            torch.testing.assert_close(kv, DECODED_KV[name], rtol=0, atol=0)

    models = {entry["model"] for entry in entries}
    index = ChunkIndex()
    with closing(Catalog(Settings(**tier_settings), models)) as catalog:

        def find_keys(entry):
            for event in catalog.take_events():
                (index.add if event.kind == "added" else index.remove)(event.info)
            tokens = np.frombuffer(base64.b64decode(entry["token_bytes"]), "<i4")
            hits = index.find_hits(entry["model"], entry["tenant"], tokens)
            return [hit.info.key for hit in hits]

        rank_0_entries = [entry for entry in entries if entry["shard"] == 0]
        wait_until(lambda: all(find_keys(entry) == [entry["key"]] for entry in rank_0_entries))


@pytest.mark.parametrize("tier_name", ["disk", "redis", "service"])
def test_old_chunks_are_unnamed_documents_that_can_be_pinned_and_deleted(tier_name, tier_settings):
    entries = CONTENTS["redis" if tier_name == "redis" else "disk"]["entries"]
    selector = DocumentSelector(document=IDENTIFIERS["stored_document"])
    with open_tier(**tier_settings) as tier:
        documents = tier.documents.select(DocumentSelector())
        assert {(each.name, each.missing_chunks) for each in documents} == {(None, 0)}
        assert sum(each.bytes for each in documents) == sum(e["nbytes"] for e in entries.values())
        pinned_ids = [each.document for each in documents if each.pinned]
        assert pinned_ids == [entries["pinned"]["document"]]
        assert tier.documents.pin([selector], True).documents == 1
        assert tier.lookup([entries["document"]["key"]])[0].pinned
        assert tier.documents.delete([selector]).documents == 1
        assert set(tier.list_keys()) == {e["key"] for n, e in entries.items() if n != "document"}


def test_recorded_deletions_remove_stale_copies_in_the_other_store(disk_path, redis_server):
    expected_keys = {entry["key"] for name, entry in ENTRIES.items() if name not in DELETED_NAMES}
    with open_tier(disk_path=disk_path) as disk, open_tier(redis_url=redis_server.url) as redis:
        assert set(disk.list_keys()) > expected_keys
        assert set(redis.list_keys()) > expected_keys
        with Service(disk_path, "--redis-url", redis_server.url):
            wait_until(lambda: set(disk.list_keys()) == set(redis.list_keys()) == expected_keys)


@pytest.mark.parametrize("tier_name", ["disk", "redis"])
def test_prefill_hits_the_stored_document(model, tokenizer, tier_name, tier_settings):
    prompt = tokenizer.encode(f"Context:\n{IDENTIFIERS['text']}What does the linker do?")
    options = {"selector": "none", "recompute_ratio": 0.0, "explain": True}
    with KVBlend(model, tokenizer, **tier_settings) as blend:

        def prefill_if_indexed():
            result = blend.prefill(prompt, **options)
            return result if result.usage.matched_tokens else None

        result = wait_until(prefill_if_indexed)
        assert blend.store(IDENTIFIERS["text"]) == IDENTIFIERS["stored_document"]
    usage = encode_builtins(result.usage)
    assert (usage["matched_tokens"], usage["recomputed_tokens"]) == (59, 0)
    (span,) = usage["explanation"]["spans"]
    assert (span["tier"], span["document"]) == (tier_name, IDENTIFIERS["stored_document"])
    # With one layer, KV is independent of context, so reuse must equal a full prefill.
    with torch.inference_mode():
        expected = model(torch.tensor([prompt[:-1]]), cache=type(result.cache)()).cache.layers[0]
    actual = result.cache.layers[0]
    torch.testing.assert_close(actual.keys, expected.keys, atol=1e-4, rtol=0)
    torch.testing.assert_close(actual.values, expected.values, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["lossless", "int8", "second_tenant", "rank_1"])
def test_a_new_chunk_file_is_byte_identical(name, disk_path, tmp_path):
    key, kv = ENTRIES[name]["key"], DECODED_KV[name]
    if name == "int8":
        kv = load_file(DATA_DIRECTORY / "int8_input.safetensors")["kv"]
    with open_tier(disk_path=disk_path) as old, open_tier(disk_path=str(tmp_path / "new")) as new:
        new.put(codec.encode(Chunk(old.get(key).info, kv), name == "int8"))
    root = tmp_path / "new" / "kvblend-1"
    assert {path.name for path in root.iterdir()} == {key[:2], "incoming", "index.sqlite"}
    assert (root / key[:2] / f"{key}.safetensors").read_bytes() == read_chunk_file(name)


def test_a_new_sqlite_index_has_the_same_schema(disk_path, tmp_path):
    with open_tier(disk_path=str(tmp_path / "new")) as tier:
        assert tier.list_keys() == []
    schemas = []
    for path in (disk_path, tmp_path / "new"):
        with closing(sqlite3.connect(Path(path, "kvblend-1/index.sqlite"))) as connection:
            assert connection.execute("PRAGMA user_version").fetchone() == (1,)
            for table, expected in SQLITE_COLUMNS.items():
                columns = connection.execute("SELECT name FROM pragma_table_info(?)", [table])
                assert [name for (name,) in columns] == expected.split()
            rows = connection.execute("SELECT name, sql FROM sqlite_master WHERE sql NOT NULL")
            schemas.append({name: sql.split() for name, sql in rows})
    assert schemas[1] == schemas[0]


def test_new_redis_keys_have_the_same_names_and_fields(disk_path, redis_server):
    client, entry = redis_server.admin, ENTRIES["pinned"]
    key = entry["key"]
    chunk_name = f"kvblend:1:chunk:{{{key}}}"
    expected_entry = client.hget(chunk_name, "entry")
    client.flushall()
    client.config_set("slowlog-log-slower-than", 0)  # logs every command, to expose temporary keys
    with open_tier(disk_path=disk_path) as disk, open_tier(redis_url=redis_server.url) as redis:
        redis.put(disk.get(key))
        redis.pin([key], True)
        fields = client.hgetall(chunk_name)
        names = set(client.keys())
        redis.delete(ChunkFilter(entry["model"], entry["tenant"], entry["document"]))
    draft_prefix = f"kvblend:1:draft:{{{key}}}:".encode()
    assert any(draft_prefix in row["command"] for row in client.slowlog_get(128))
    assert names == {chunk_name.encode(), b"kvblend:1:journal"}
    assert fields.keys() == {b"entry", b"parts", b"stored", b"lifetime", b"pinned", b"0"}
    assert (fields[b"entry"], fields[b"0"]) == (expected_entry, read_chunk_file("pinned"))
    assert [fields for _, fields in client.xrange("kvblend:1:journal")] == [
        {b"keys": key.encode(), b"present": present} for present in (b"1", b"0")
    ]
    ((_, fields),) = client.xrange("kvblend:1:deletions")
    deletion = json.loads(fields[b"deletion"])
    assert deletion.keys() == {"selector", "time"}
    assert deletion["selector"] == {name: entry[name] for name in ("model", "tenant", "document")}
