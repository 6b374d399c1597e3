"""The deletion log in S3."""

import threading
from collections.abc import Collection, Mapping

from kvblend.chunk import compute_digest
from kvblend.store.entries import Deletion, DeletionPage
from kvblend.store.sync.deletions import trim_deletions
from kvblend.store.tiers.s3_client import S3Client
from kvblend.store.tiers.s3_table import Changes, S3Table


class S3DeletionLog:
    """A row's key is its digest, so engines that replicate one deletion log it once.

    A cursor counts the rows that this instance has received, and is valid only for it.
    """

    def __init__(self, client: S3Client) -> None:
        self.table = S3Table(client, "deletions", Deletion, self._record_change)
        self._lock = threading.Lock()  # guards the next two attributes
        self._received: dict[str, tuple[int, Deletion]] = {}  # in the order of their positions
        self._position = 0

    def read_page(self, cursor: str | None) -> DeletionPage:
        self.table.read_rows()
        deletions = []
        with self._lock:
            for position, deletion in reversed(self._received.values()):
                if position <= int(cursor or 0):
                    break
                deletions.append(deletion)
            next_cursor = str(self._position)
        return DeletionPage(next_cursor, sorted(deletions[::-1], key=lambda each: each.time))

    def append_deletions(self, deletions: Collection[Deletion]) -> None:
        new_rows = {compute_digest("deletion", deletion): deletion for deletion in deletions}

        def append_and_trim(rows: Mapping[str, Deletion | None]) -> Changes[Deletion]:
            merged = {key: row for key, row in {**rows, **new_rows}.items() if row}
            kept = trim_deletions(set(merged.values()))
            target = {key: row if row in kept else None for key, row in merged.items()}
            return {key: row for key, row in target.items() if rows.get(key) != row}

        self.table.update_rows(append_and_trim)

    def _record_change(self, key: str, _: Deletion | None, deletion: Deletion | None) -> None:
        with self._lock:
            self._received.pop(key, None)
            if deletion:
                self._position += 1
                self._received[key] = (self._position, deletion)
