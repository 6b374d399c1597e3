"""Redis, Valkey or a cluster of either.

A chunk is one hash: its entry, and its bytes in parts. The server therefore evicts or expires
index and payload together, and no value approaches the limit of 512 MB. A write fills a temporary
hash, the draft, and then renames it. Here, `name` is a Redis key and `key` is a chunk's key.
"""

import re
import time
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import batched, chain
from typing import Any

import msgspec
import redis
from msgspec.structs import replace

from kvblend.store.base import CorruptChunkError, TierError, TierFullError
from kvblend.store.documents.manager import DocumentManager
from kvblend.store.entries import (
    DELETION_RETENTION_SECONDS,
    KEY_PATTERN,
    MAX_BATCH_SIZE,
    MAX_DELETION_LOG_LENGTH,
    MAX_JOURNAL_LENGTH,
    MIN_DELETION_LOG_LENGTH,
    ChunkEntry,
    Deletion,
    DeletionDetail,
    DeletionPage,
    JournalPage,
)
from kvblend.store.format.receiver import DEFAULT_RECEIVER, Receiver
from kvblend.store.format.record import ReadInto, Record
from kvblend.store.tiers.redis_client import PartStream, RedisClient
from kvblend.store.tiers.redis_documents import RedisDocumentTable
from kvblend.store.tiers.redis_listing import stream_hash_fields
from kvblend.store.tiers.shared import SharedTier
from kvblend.utils import cdiv

# With the header of a Redis string, 512 KiB would take the allocator's next size, which is 640 KiB.
PART_BYTES = 2**19 - 64
_PARTS_PER_WRITE = 16
_DRAFT_TTL_MS = 120_000  # the draft of a crashed writer expires
# Every unpinned chunk has a TTL, so a volatile-* policy evicts those and nothing else.
_DEFAULT_TTL_SECONDS = 100 * 365 * 86_400
_CHUNK_NAME_PREFIX = "kvblend:1:chunk:"
_JOURNAL_NAME = "kvblend:1:journal"
_DELETIONS_NAME = "kvblend:1:deletions"

_CREATE_DRAFT_SCRIPT = """
redis.call('hset', KEYS[1], 'entry', ARGV[1], 'parts', ARGV[2])
redis.call('pexpire', KEYS[1], ARGV[3])
"""
# ARGV: the save time, the TTL in ms. If KEYS[2] is given, that draft is first renamed to the chunk.
# The HDEL lets a full server refresh a pinned chunk: see `_APPEND_SCRIPT`.
_SAVE_SCRIPT = """
if KEYS[2] then
    local parts = redis.call('hget', KEYS[2], 'parts')
    local is_complete = parts and redis.call('hlen', KEYS[2]) == parts + 2
    if is_complete and redis.call('hexists', KEYS[1], 'entry') == 0 then
        redis.call('rename', KEYS[2], KEYS[1])
    end
    redis.call('unlink', KEYS[2])
end
if redis.call('hexists', KEYS[1], 'entry') == 0 then return 0 end
if redis.call('hexists', KEYS[1], 'pinned') == 0 then redis.call('pexpire', KEYS[1], ARGV[2]) end
redis.call('hdel', KEYS[1], 'stored')
redis.call('hset', KEYS[1], 'stored', ARGV[1], 'lifetime', ARGV[2])
return 1
"""
_PIN_SCRIPT = """
local lifetime = redis.call('hget', KEYS[1], 'lifetime')
if lifetime and ARGV[1] == '1' then
    redis.call('persist', KEYS[1])
    redis.call('hset', KEYS[1], 'pinned', 1)
elseif lifetime and redis.call('hdel', KEYS[1], 'pinned') == 1 then
    redis.call('pexpire', KEYS[1], lifetime)
end
"""
# ARGV: the stream's maximum length, then fields and values. Redis lets a script exceed maxmemory
# after its first write, so the XDEL, which matches no entry, lets a full server log a deletion.
_APPEND_SCRIPT = """
redis.call('xdel', KEYS[1], '0-1')
redis.call('xadd', KEYS[1], 'maxlen', '~', ARGV[1], '*', unpack(ARGV, 2))
"""
# ARGV: the stream's minimum length, and the time in ms up to which entries may be removed. It
# removes at most 1000, and returns their number. XTRIM has MINID only from Redis 6.2 on.
_TRIM_SCRIPT = """
local length = redis.call('xlen', KEYS[1])
if length <= tonumber(ARGV[1]) then return 0 end
local rows = redis.call('xrange', KEYS[1], '-', ARGV[2], 'count', math.min(length - ARGV[1], 1000))
return redis.call('xtrim', KEYS[1], 'maxlen', length - #rows)
"""
_ENTRY_FIELDS = ("entry", "stored", "pinned")
_is_key = re.compile(KEY_PATTERN).match
_decode_entry = msgspec.msgpack.Decoder(ChunkEntry).decode


def get_chunk_name(key: str) -> str:
    """The braces put a chunk and its drafts in one slot of a cluster."""
    return f"{_CHUNK_NAME_PREFIX}{{{key}}}"


class RedisTier(SharedTier):
    name = "redis"

    def __init__(self, url: str, ttl: float | None = None, *, is_read_only: bool = False) -> None:
        self.is_read_only = is_read_only
        self._client = RedisClient(url)
        self.documents = DocumentManager(self, RedisDocumentTable(self._client))
        self._ttl_ms = max(1, int((ttl or _DEFAULT_TTL_SECONDS) * 1000))

    def read(
        self, key: str, *, is_use: bool = True, receiver: Receiver = DEFAULT_RECEIVER
    ) -> Record | None:
        name = get_chunk_name(key)
        with self._client.translate_errors() as client:
            # This also follows a cluster redirection.
            num_parts, part_bytes = self._client.execute_batch(
                [("HGET", name, "parts"), ("HSTRLEN", name, 0)]
            )
            if num_parts is None:
                return None
            if not num_parts.isdigit():
                raise CorruptChunkError(f"`parts` must be an integer, got {num_parts[:20]!r}")
            node = self._client.get_node(name)
            num_parts, part_bytes = int(num_parts), part_bytes or 1

            @contextmanager
            def open_range(byte_range: range) -> Iterator[ReadInto]:
                end = min(num_parts, cdiv(byte_range.stop, part_bytes))
                with PartStream(node, name, range(byte_range.start // part_bytes, end)) as stream:
                    yield stream.read_into

            size, first_stripe = num_parts * part_bytes, receiver.get_first_stripe(part_bytes)
            try:
                with open_range(first_stripe or range(size)) as read_into:
                    return receiver.read_record(key, read_into, size, first_stripe, open_range)
            except CorruptChunkError:
                if client.exists(name):
                    raise
                return None  # evicted meanwhile

    def write(self, record: Record) -> None:
        key = record.info.key
        draft = f"kvblend:1:draft:{{{key}}}:{uuid.uuid4().hex}"
        offsets = range(0, record.nbytes, PART_BYTES)
        entry = msgspec.msgpack.encode(ChunkEntry.from_info(record.info, record.nbytes, 0))
        with self._client.translate_errors() as client:
            try:
                client.eval(_CREATE_DRAFT_SCRIPT, 1, draft, entry, len(offsets), _DRAFT_TTL_MS)
                for offset_batch in batched(offsets, _PARTS_PER_WRITE, strict=False):
                    commands = [
                        ("HSET", draft, start // PART_BYTES, _get_part(record, start))
                        for start in offset_batch
                    ]
                    # An eviction of the draft clears its TTL.
                    self._client.execute_batch([*commands, ("PEXPIRE", draft, _DRAFT_TTL_MS)])
                if not self._mark_saved(client, key, draft):
                    raise TierFullError(f"Redis is full: it evicted chunk {key} during the write")
            except redis.ResponseError:
                client.unlink(draft)
                raise

    def refresh_ttl(self, key: str) -> bool:
        with self._client.translate_errors() as client:
            return self._mark_saved(client, key)

    def remove(self, keys: Sequence[str]) -> None:
        for key_batch in batched(keys, MAX_BATCH_SIZE, strict=False):
            with self._client.translate_errors() as client:
                self._client.execute_batch([("UNLINK", get_chunk_name(key)) for key in key_batch])
                self._append_journal(client, key_batch, is_present=False)

    def pin(self, keys: Sequence[str], pinned: bool) -> None:
        with self._client.translate_errors() as client:
            for key in keys:
                client.eval(_PIN_SCRIPT, 1, get_chunk_name(key), int(pinned))

    def list_keys(self) -> list[str]:
        return list(set(chain.from_iterable(self.stream_keys())))

    def stream_keys(self) -> Iterator[list[str]]:
        with self._client.translate_errors() as client:
            names = client.scan_iter(_CHUNK_NAME_PREFIX + "*", count=5000)
            for name_batch in batched(names, MAX_BATCH_SIZE, strict=False):
                keys = (name[len(_CHUNK_NAME_PREFIX) + 1 : -1] for name in name_batch)
                yield list(filter(_is_key, (key.decode("latin-1") for key in keys)))

    def lookup(self, keys: Sequence[str]) -> list[ChunkEntry]:
        with self._client.translate_errors():
            rows = self._client.execute_batch(
                [("HMGET", get_chunk_name(key), *_ENTRY_FIELDS) for key in keys]
            )
        entries, corrupt_keys = _decode_entries(keys, rows)
        if not self.is_read_only:
            with suppress(TierError):
                self.remove(corrupt_keys)
        return entries

    def stream_entries(self, keys: Sequence[str]) -> Iterator[list[ChunkEntry]]:
        key_batches = list(batched(keys, MAX_BATCH_SIZE, strict=False))
        name_batches = (list(map(get_chunk_name, key_batch)) for key_batch in key_batches)
        row_batches = stream_hash_fields(self._client, name_batches, _ENTRY_FIELDS)
        for rows, key_batch in zip(row_batches, key_batches, strict=True):
            yield _decode_entries(key_batch, rows)[0]

    def read_journal(self, cursor: str | None) -> JournalPage:
        with self._client.translate_errors() as client:
            if cursor is None:
                rows, last_rows = [], client.xrevrange(_JOURNAL_NAME, count=1)
            else:
                rows = last_rows = client.xrange(_JOURNAL_NAME, _get_next_id(cursor))
            num_keys = sum(node.dbsize() for node in self._client.get_primaries())
        changes = {
            key: fields[b"present"] == b"1"
            for _, fields in rows
            for key in fields[b"keys"].decode().split()
        }
        next_cursor = last_rows[-1][0].decode() if last_rows else cursor or "0-0"
        return JournalPage(next_cursor, changes, num_keys)

    def read_deletions(self, cursor: str | None) -> DeletionPage:
        with self._client.translate_errors() as client:
            rows = client.xrange(_DELETIONS_NAME, _get_next_id(cursor or "0-0"))
        deletions = [_decode_deletion(fields) for _, fields in rows]
        return DeletionPage(rows[-1][0].decode() if rows else cursor or "0-0", deletions)

    def publish_deletions(self, deletions: Collection[Deletion]) -> None:
        with self._client.translate_errors() as client:
            for deletion in deletions:
                # Version 0.1.0 rejects unknown keys in `deletion`, and ignores other fields.
                fields = [
                    "deletion",
                    msgspec.json.encode(Deletion(deletion.selector, deletion.time)),
                ]
                if deletion.detail:
                    fields += ["detail", msgspec.json.encode(deletion.detail)]
                client.eval(_APPEND_SCRIPT, 1, _DELETIONS_NAME, MAX_DELETION_LOG_LENGTH, *fields)
            cutoff_ms = int((time.time() - DELETION_RETENTION_SECONDS) * 1000)
            while client.eval(_TRIM_SCRIPT, 1, _DELETIONS_NAME, MIN_DELETION_LOG_LENGTH, cutoff_ms):
                pass

    def close(self) -> None:
        self._client.close()

    def _mark_saved(self, client: Any, key: str, *draft: str) -> bool:
        names = (get_chunk_name(key), *draft)
        is_saved = client.eval(_SAVE_SCRIPT, len(names), *names, time.time(), self._ttl_ms)
        if is_saved:
            self._append_journal(client, [key], is_present=True)
        return bool(is_saved)

    def _append_journal(self, client: Any, keys: Sequence[str], is_present: bool) -> None:
        fields = ("keys", " ".join(keys), "present", int(is_present))
        client.eval(_APPEND_SCRIPT, 1, _JOURNAL_NAME, MAX_JOURNAL_LENGTH, *fields)


def _get_part(record: Record, start: int) -> memoryview:
    """redis-py sends a memoryview without a copy. Only a part that spans buffers is copied."""
    views = record.get_views(start, start + PART_BYTES)
    return views[0] if len(views) == 1 else memoryview(b"".join(views))


def _decode_entries(keys: Sequence[str], rows: Sequence[Any]) -> tuple[list[ChunkEntry], list[str]]:
    """The entries in `rows` of `_ENTRY_FIELDS`, and the keys of those that are corrupt."""
    entries, corrupt_keys = [], []
    for key, (packed, stored, pinned) in zip(keys, rows, strict=True):
        if packed is not None:
            try:
                entry = _decode_entry(packed)
                entries.append(replace(entry, key=key, stored=float(stored), pinned=bool(pinned)))
            except ValueError, TypeError, msgspec.DecodeError:
                corrupt_keys.append(key)
    return entries, corrupt_keys


def _get_next_id(stream_id: str) -> str:
    """An inclusive bound for XRANGE, which has exclusive ones only from Redis 6.2 on."""
    milliseconds, _, sequence = stream_id.partition("-")
    return f"{milliseconds}-{int(sequence) + 1}"


def _decode_deletion(fields: dict[bytes, bytes]) -> Deletion:
    deletion = msgspec.json.decode(fields[b"deletion"], type=Deletion)
    detail = msgspec.json.decode(fields.get(b"detail", b"null"), type=DeletionDetail | None)
    return Deletion(deletion.selector, deletion.time, detail)
