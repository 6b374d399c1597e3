"""The entries of the chunks in S3, with their pins and expiry times."""

import math
import threading
import time
from collections.abc import Callable, Collection, Mapping

import msgspec
from msgspec.structs import replace

from kvblend.store.entries import ChunkEntry, JournalPage
from kvblend.store.sync.journal import MemoryJournal
from kvblend.store.tiers.s3_client import S3Client
from kvblend.store.tiers.s3_table import Changes, S3Table


class IndexRow(msgspec.Struct, frozen=True, gc=False):
    entry: ChunkEntry
    ttl: float  # in seconds, of the last save; infinite without a TTL
    expires: float  # a Unix time; infinite while the chunk is pinned

    @classmethod
    def from_entry(cls, entry: ChunkEntry, ttl: float, start_time: float) -> IndexRow:
        return cls(entry, ttl, math.inf if entry.pinned else start_time + ttl)

    @property
    def is_live(self) -> bool:
        return time.time() < self.expires


class S3Index:
    def __init__(self, client: S3Client) -> None:
        self.table = S3Table(client, "index", IndexRow, self._record_change)
        self._lock = threading.Lock()  # guards the next three attributes
        self._journal = MemoryJournal()
        self._num_rows = 0
        self._earliest_expiry = math.inf  # a lower bound

    def lookup(self, keys: Collection[str]) -> list[ChunkEntry]:
        rows = self.table.read_rows() if keys else {}
        return [row.entry for key in keys if (row := rows.get(key)) and row.is_live]

    def read_journal(self, cursor: str | None) -> JournalPage:
        self.table.read_rows()
        with self._lock:
            return self._journal.read_page(cursor, self._num_rows)

    def save_entry(self, entry: ChunkEntry, ttl: float) -> None:
        """A chunk that is present keeps its pin."""

        def build_row(rows: Mapping[str, IndexRow | None]) -> Changes[IndexRow]:
            is_pinned = bool((row := rows.get(entry.key)) and row.entry.pinned)
            new_entry = replace(entry, pinned=is_pinned)
            return {entry.key: IndexRow.from_entry(new_entry, ttl, entry.stored)}

        self.table.update_rows(build_row)

    def refresh_ttl(self, key: str, ttl: float) -> bool:
        def refresh_row(row: IndexRow) -> IndexRow:
            now = time.time()
            return IndexRow.from_entry(replace(row.entry, stored=now), ttl, now)

        return bool(self._replace_rows([key], lambda row: refresh_row(row) if row.is_live else row))

    def pin(self, keys: Collection[str], pinned: bool) -> None:
        def pin_row(row: IndexRow) -> IndexRow:
            if row.entry.pinned == pinned or not row.is_live:
                return row
            return IndexRow.from_entry(replace(row.entry, pinned=pinned), row.ttl, time.time())

        self._replace_rows(keys, pin_row)

    def remove(self, keys: Collection[str]) -> None:
        self._replace_rows(keys, lambda row: None)

    def remove_unchanged(self, rows: Mapping[str, IndexRow]) -> Collection[str]:
        """Remove those of `rows` that no save or pin has changed since. Returns their keys."""
        return self._replace_rows(rows, lambda row: None if row == rows[row.entry.key] else row)

    def add_absent(self, new_rows: Mapping[str, IndexRow]) -> None:
        if new_rows:
            self.table.update_rows(
                lambda rows: {key: row for key, row in new_rows.items() if not rows.get(key)}
            )

    def remove_expired(self) -> Collection[str]:
        """Returns the removed keys. It sends no request unless a known row is due."""
        with self._lock:
            if time.time() < self._earliest_expiry:
                return ()
            self._earliest_expiry = math.inf
        earliest_expiry = 0.0  # after a failure, the next call tries again
        try:
            rows = self.table.read_rows().copy()
            expired = {key: row for key, row in rows.items() if not row.is_live}
            removed_keys = self.remove_unchanged(expired)
            expiries = (row.expires for key, row in rows.items() if key not in expired)
            earliest_expiry = min(expiries, default=math.inf)
            return removed_keys
        finally:
            with self._lock:
                self._earliest_expiry = min(self._earliest_expiry, earliest_expiry)

    def _replace_rows(
        self, keys: Collection[str], replace_row: Callable[[IndexRow], IndexRow | None]
    ) -> Changes[IndexRow]:
        """Ignores absent keys, and rows that `replace_row` returns as they are."""
        if not keys:
            return {}
        return self.table.update_rows(
            lambda rows: {
                key: new_row
                for key in keys
                if (row := rows.get(key)) and (new_row := replace_row(row)) is not row
            }
        )

    def _record_change(self, key: str, old_row: IndexRow | None, row: IndexRow | None) -> None:
        with self._lock:
            self._journal.append_change(key, row is not None)
            self._num_rows += (row is not None) - (old_row is not None)
            if row:
                self._earliest_expiry = min(self._earliest_expiry, row.expires)
