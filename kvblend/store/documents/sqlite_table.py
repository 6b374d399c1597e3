"""Documents' records in SQLite: the disk tier's, and those of an engine without a shared tier."""

import json
import os
import shutil
import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvblend.store.database import Database, execute_script
from kvblend.store.documents.table import DocumentTable

_SCHEMA = """
CREATE TABLE documents (key TEXT PRIMARY KEY, record BLOB);
CREATE TABLE owners (chunk TEXT, document TEXT, PRIMARY KEY (chunk, document)) WITHOUT ROWID;
PRAGMA user_version = 1
"""
_IN_KEYS = "IN (SELECT value FROM json_each(?))"
_RESERVE_BYTES = 2**20


class SqliteDocumentTable(DocumentTable):
    def __init__(self, path: Path | None, *, is_read_only: bool = False) -> None:
        """With None the table is in memory. The first write creates the file."""
        self.database = Database(path, _create_schema, is_read_only=is_read_only, is_lazy=True)
        # Space that lets a deletion open the databases after other programs have filled the disk.
        self._reserve_path = path and path.with_name("reserve")

    def release_reserve(self) -> None:
        """Does nothing unless the file system is full. The next saved record restores it."""
        with suppress(OSError):
            if (path := self._reserve_path) and shutil.disk_usage(path).free < _RESERVE_BYTES:
                path.unlink()

    def count_documents(self) -> int:
        return self._fetch_rows("SELECT count(*) FROM documents")[0][0]

    def get_owners(self, chunk_keys: Collection[str]) -> dict[str, set[str]]:
        owners = defaultdict(set)
        query = f"SELECT chunk, document FROM owners WHERE chunk {_IN_KEYS}"
        for chunk_key, record_key in self._fetch_rows(query, json.dumps(list(chunk_keys))):
            owners[chunk_key].add(record_key)
        return dict(owners)

    def list_owned_keys(self) -> set[str]:
        return {key for (key,) in self._fetch_rows("SELECT chunk FROM owners")}

    def _read_rows(self, record_keys: Sequence[str]) -> list[tuple[str, bytes]]:
        query = f"SELECT key, record FROM documents WHERE key {_IN_KEYS}"
        return self._fetch_rows(query, json.dumps(list(record_keys)))

    def _scan_rows(self) -> Iterator[tuple[str, bytes]]:
        query, last_key = (
            "SELECT key, record FROM documents WHERE key > ? ORDER BY key LIMIT 1000",
            "",
        )
        while rows := self._fetch_rows(query, last_key):
            yield from rows
            last_key = rows[-1][0]

    def _swap_row(
        self, key: str, expected: bytes, new: bytes, removed_keys: set[str], added_keys: set[str]
    ) -> bool:
        with self.database.begin_write(durable=bool(new)) as connection:
            row = connection.execute("SELECT record FROM documents WHERE key = ?", [key]).fetchone()
            if (row[0] if row else b"") != expected:
                return False
            connection.execute("DELETE FROM documents WHERE key = ?", [key])
            if new:
                connection.execute("INSERT INTO documents VALUES (?, ?)", [key, new])
            for query, chunk_keys in (
                ("DELETE FROM owners WHERE chunk = ? AND document = ?", removed_keys),
                ("INSERT OR IGNORE INTO owners VALUES (?, ?)", added_keys),
            ):
                connection.executemany(query, [(chunk_key, key) for chunk_key in chunk_keys])
        with suppress(OSError):
            if new and (path := self._reserve_path) and not path.exists():
                path.write_bytes(os.urandom(_RESERVE_BYTES))  # zeros could be compressed
        return True

    def _fetch_rows(self, query: str, *parameters: str) -> list[Any]:
        with self.database.connect() as connection:
            return connection.execute(query, parameters).fetchall()


def _create_schema(connection: sqlite3.Connection) -> None:
    execute_script(connection, _SCHEMA)
