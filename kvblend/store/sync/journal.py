"""A journal that one process keeps in memory."""

import uuid
from collections import deque
from itertools import islice

from kvblend.store.entries import MAX_JOURNAL_LENGTH, JournalPage


class MemoryJournal:
    """It has no lock: the owner serialises the calls."""

    def __init__(self) -> None:
        self._instance_id = uuid.uuid4().hex[:8]  # invalidates the cursors of an earlier process
        self._changes: deque[tuple[str, bool]] = deque(maxlen=MAX_JOURNAL_LENGTH)
        self._position = 0

    def append_change(self, key: str, is_present: bool) -> None:
        self._changes.append((key, is_present))
        self._position += 1

    def read_page(self, cursor: str | None, num_chunks: int) -> JournalPage:
        """See `SharedTier.read_journal`."""
        instance_id, _, position = (cursor or "").partition("-")
        num_changes = 0
        if instance_id == self._instance_id:
            num_changes = max(0, self._position - int(position))
        changes = dict(islice(self._changes, max(0, len(self._changes) - num_changes), None))
        return JournalPage(f"{self._instance_id}-{self._position}", changes, num_chunks)
