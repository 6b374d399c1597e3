"""The schema and the queries of the disk tier's SQLite index."""

import json
import sqlite3
import time
from collections.abc import Collection, Sequence

import msgspec

from kvblend.store.database import execute_script
from kvblend.store.entries import (
    DELETION_RETENTION_SECONDS,
    MAX_BATCH_SIZE,
    MAX_DELETION_LOG_LENGTH,
    MAX_JOURNAL_LENGTH,
    MIN_DELETION_LOG_LENGTH,
    ChunkEntry,
    ChunkFilter,
    Deletion,
    DeletionPage,
    JournalPage,
)
from kvblend.store.tiers.memory import PROTECTED_RATIO

# A row with ready = 0 reserves capacity for a file that is being written.
_SCHEMA = """
CREATE TABLE chunks (
    key TEXT PRIMARY KEY, model TEXT, tenant TEXT, document TEXT, shard INT, nbytes INT,
    stored REAL, used REAL, expires REAL, ready INT, pinned INT DEFAULT 0, was_read INT DEFAULT 0,
    token_bytes BLOB
);
CREATE INDEX by_age ON chunks (pinned, was_read, used, nbytes);
CREATE INDEX by_tenant ON chunks (tenant, pinned, was_read, used, nbytes);
CREATE INDEX by_document ON chunks (document);
CREATE INDEX by_expiry ON chunks (pinned, expires);
CREATE INDEX by_readiness ON chunks (ready, key);
CREATE TABLE journal (id INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT, present INT);
CREATE TABLE deletions (id INTEGER PRIMARY KEY AUTOINCREMENT, deletion BLOB UNIQUE);
CREATE TABLE totals (chunks INT, nbytes INT);
INSERT INTO totals VALUES (0, 0);
CREATE TRIGGER reserved AFTER INSERT ON chunks BEGIN
    UPDATE totals SET chunks = chunks + new.ready, nbytes = nbytes + new.nbytes;
END;
CREATE TRIGGER saved AFTER UPDATE OF stored ON chunks WHEN new.ready BEGIN
    UPDATE totals SET chunks = chunks + 1 - old.ready, nbytes = nbytes + new.nbytes - old.nbytes;
    INSERT INTO journal (key, present) VALUES (new.key, 1);
END;
CREATE TRIGGER removed AFTER DELETE ON chunks BEGIN
    UPDATE totals SET chunks = chunks - old.ready, nbytes = nbytes - old.nbytes;
    INSERT INTO journal (key, present) VALUES (old.key, 0);
END;
PRAGMA user_version = 1
"""
_IS_LIVE = "ready AND (pinned OR expires > :now)"
_IS_IN_KEYS = "key IN (SELECT value FROM json_each(:keys))"
_ENTRY_COLUMNS = ", ".join(ChunkEntry.__struct_fields__)


class DiskIndex:
    """The queries on one connection. No method accesses a chunk's file.

    An instance is valid only inside the `Database` context that returned its connection.
    """

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def create_schema(self) -> None:
        execute_script(self._connection, _SCHEMA)
        # Ids start at the current time, so that they exceed any cursor into a lost index.
        initial_ids = [(table, time.time_ns() // 1000) for table in ("journal", "deletions")]
        self._connection.executemany("INSERT INTO sqlite_sequence VALUES (?, ?)", initial_ids)

    def get_usage(self) -> tuple[int, int]:
        """(num_chunks, used_bytes). Reserved rows count only towards `used_bytes`."""
        return self._connection.execute("SELECT chunks, nbytes FROM totals").fetchone()

    def get_tenant_bytes(self, tenant: str) -> int:
        query = "SELECT total(nbytes) FROM chunks WHERE tenant = ?"
        return int(self._connection.execute(query, [tenant]).fetchone()[0])

    def is_live(self, key: str) -> bool:
        """Whether the chunk is completely written and has not expired."""
        return bool(self._select_keys(f"{_IS_IN_KEYS} AND {_IS_LIVE}", [key]))

    def filter_keys(self, keys: Sequence[str]) -> list[str]:
        """Those of `keys` that have a row, in any state."""
        return self._select_keys(_IS_IN_KEYS, keys)

    def filter_reserved_keys(self, keys: Sequence[str]) -> list[str]:
        return self._select_keys(f"{_IS_IN_KEYS} AND NOT ready", keys)

    def list_ready_keys(self) -> list[str]:
        return self._select_keys("ready = 1")

    def list_ready_keys_after(self, key: str) -> list[str]:
        """The next `MAX_BATCH_SIZE` of `list_ready_keys`, in ascending order."""
        query = (
            "SELECT json_group_array(key) FROM"
            " (SELECT key FROM chunks WHERE ready = 1 AND key > ? ORDER BY key LIMIT ?)"
        )
        return json.loads(self._connection.execute(query, [key, MAX_BATCH_SIZE]).fetchone()[0])

    def list_all_keys(self) -> list[str]:
        return self._select_keys("1")

    def list_expired_keys(self) -> list[str]:
        """At most 1000 keys, including those of expired reservations."""
        return self._select_keys("pinned = 0 AND expires <= :now LIMIT 1000")

    def list_matching_keys(self, chunk_filter: ChunkFilter) -> list[str]:
        labels = msgspec.to_builtins(chunk_filter)
        condition = " AND ".join(f"{column} = :{column}" for column in labels) or "1"
        rows = self._connection.execute(f"SELECT key FROM chunks WHERE {condition}", labels)
        return [key for (key,) in rows]

    def lookup(self, keys: Sequence[str]) -> list[ChunkEntry]:
        """The entries of those `keys` that are live."""
        query = f"SELECT {_ENTRY_COLUMNS} FROM chunks WHERE {_IS_IN_KEYS} AND {_IS_LIVE}"
        return _build_entries(self._execute_with_keys(query, keys))

    def list_entries_after(self, row_id: int) -> tuple[list[ChunkEntry], int | None]:
        """The live entries in a range of rows, and the range's last id, or None past the end.

        In row order, the file is read sequentially and no index is searched.
        """
        query = "SELECT min(rowid) FROM chunks WHERE rowid > ?"
        (first_id,) = self._connection.execute(query, [row_id]).fetchone()
        if first_id is None:
            return [], None
        last_id = first_id + MAX_BATCH_SIZE - 1
        rows = self._connection.execute(
            f"SELECT {_ENTRY_COLUMNS} FROM chunks NOT INDEXED"
            f" WHERE rowid BETWEEN :first AND :last AND {_IS_LIVE}",
            {"first": first_id, "last": last_id, "now": time.time()},
        )
        return _build_entries(rows), last_id

    def select_victims(
        self, num_bytes: int, free_bytes: int, tenant: str | None
    ) -> list[str] | None:
        """The keys to evict to raise `free_bytes` to `num_bytes`, or None if that is impossible.

        Considers the unpinned chunks of `tenant`, or with None of all tenants. As in `MemoryTier`,
        unread chunks are evicted first, unless read ones exceed `PROTECTED_RATIO` of the capacity.
        """
        missing_bytes = num_bytes - free_bytes
        scope = f"FROM chunks WHERE pinned = 0 {'' if tenant is None else 'AND tenant = :tenant'}"
        query = f"SELECT total(nbytes), total(nbytes * was_read) {scope}"
        totals = self._connection.execute(query, {"tenant": tenant})
        evictable_bytes, protected_bytes = totals.fetchone()
        if evictable_bytes < missing_bytes:
            return None
        max_protected_bytes = (free_bytes + evictable_bytes) * PROTECTED_RATIO
        query = f"SELECT key, nbytes, was_read {scope} AND was_read = :was_read ORDER BY used"
        unread_rows, read_rows = (
            self._connection.execute(query, {"tenant": tenant, "was_read": was_read})
            for was_read in (0, 1)
        )
        victims = []
        while missing_bytes > 0:
            if protected_bytes > max_protected_bytes:
                key, chunk_bytes, was_read = read_rows.fetchone() or unread_rows.fetchone()
            else:
                key, chunk_bytes, was_read = unread_rows.fetchone() or read_rows.fetchone()
            victims.append(key)
            missing_bytes -= chunk_bytes
            protected_bytes -= chunk_bytes * was_read
        unread_rows.close()
        read_rows.close()
        return victims

    def insert_entry(self, entry: ChunkEntry, expires_at: float, is_ready: bool) -> None:
        row = msgspec.structs.asdict(entry)
        row |= {"used": entry.stored, "expires": expires_at, "ready": is_ready}
        query = f"INSERT INTO chunks ({', '.join(row)}) VALUES (:{', :'.join(row)})"
        self._connection.execute(query, row)

    def mark_saved(self, key: str, ttl: float, num_bytes: int | None = None) -> bool:
        """Mark the row ready, restart its TTL and trim the journal. False if there is no row."""
        now = time.time()
        result = self._connection.execute(
            "UPDATE chunks SET ready = 1, stored = ?, used = ?, expires = ?,"
            " nbytes = coalesce(?, nbytes) WHERE key = ?",
            [now, now, now + ttl, num_bytes, key],
        )
        self._trim_table("journal", MAX_JOURNAL_LENGTH)
        return result.rowcount > 0

    def mark_read(self, keys: Sequence[str]) -> None:
        query = f"UPDATE chunks SET used = :now, was_read = 1 WHERE {_IS_IN_KEYS}"
        self._execute_with_keys(query, keys)

    def set_pinned(self, keys: Sequence[str], pinned: bool) -> None:
        query = f"UPDATE chunks SET pinned = {pinned:d} WHERE {_IS_IN_KEYS} AND {_IS_LIVE}"
        self._execute_with_keys(query, keys)

    def delete_entries(self, keys: Sequence[str]) -> None:
        self._execute_with_keys(f"DELETE FROM chunks WHERE {_IS_IN_KEYS}", keys)

    def read_journal(self, cursor: str | None) -> JournalPage:
        """Starts its own transaction, so that the changes and the count are one snapshot."""
        with self._connection as connection:
            connection.execute("BEGIN")
            query = "SELECT seq FROM sqlite_sequence WHERE name = 'journal'"
            (last_id,) = connection.execute(query).fetchone()
            query = "SELECT key, present FROM journal WHERE id > ? ORDER BY id"
            rows = connection.execute(query, [int(cursor or last_id)])
            changes = {key: bool(present) for key, present in rows}
            return JournalPage(str(last_id), changes, self.get_usage()[0])

    def read_deletions(self, cursor: str | None) -> DeletionPage:
        query = "SELECT id, deletion FROM deletions WHERE id > ? ORDER BY id"
        rows = self._connection.execute(query, [int(cursor or 0)]).fetchall()
        deletions = [msgspec.json.decode(encoded, type=Deletion) for _, encoded in rows]
        return DeletionPage(str(rows[-1][0]) if rows else cursor or "0", deletions)

    def append_deletions(self, deletions: Collection[Deletion]) -> None:
        rows = [[msgspec.json.encode(deletion)] for deletion in deletions]
        self._connection.executemany("INSERT OR IGNORE INTO deletions (deletion) VALUES (?)", rows)
        self._trim_table("deletions", MAX_DELETION_LOG_LENGTH)
        self._connection.execute(
            "DELETE FROM deletions WHERE id <= (SELECT max(id) FROM deletions) - ? AND id <"
            " coalesce((SELECT id FROM deletions WHERE"
            " json_extract(CAST(deletion AS TEXT), '$.time') > ? ORDER BY id LIMIT 1), 1e18)",
            [MIN_DELETION_LOG_LENGTH, time.time() - DELETION_RETENTION_SECONDS],
        )

    def _execute_with_keys(self, query: str, keys: Sequence[str]) -> sqlite3.Cursor:
        """Binds `:keys` and `:now`."""
        return self._connection.execute(query, {"keys": json.dumps(list(keys)), "now": time.time()})

    def _select_keys(self, condition: str, keys: Sequence[str] = ()) -> list[str]:
        rows = self._execute_with_keys(f"SELECT key FROM chunks WHERE {condition}", keys)
        return [key for (key,) in rows]

    def _trim_table(self, table: str, max_rows: int) -> None:
        query = f"DELETE FROM {table} WHERE id <= (SELECT max(id) FROM {table}) - {max_rows}"
        self._connection.execute(query)


def _build_entries(rows: sqlite3.Cursor) -> list[ChunkEntry]:
    """`rows` have `_ENTRY_COLUMNS`."""
    return [ChunkEntry(*row[:-1], bool(row[-1])) for row in rows.fetchall()]  # type: ignore[call-arg]
