"""A local copy of one shared tier's key set."""

import sys
import time

from kvblend.store.tiers.shared import SharedTier

MAX_SCAN_INTERVAL_SECONDS = 60
_MAX_SCAN_TIME_RATIO = 0.05  # the fraction of wall time that scans may take


class KeyTracker:
    """Reads the journal, and scans all keys when the tier's count disagrees with the result.

    That one rule covers a flush, a trimmed journal, a writer that crashed before it appended to
    the journal, and Redis's own eviction and expiry, none of which the journal shows.
    """

    def __init__(self, tier: SharedTier) -> None:
        self.tier = tier
        self.keys: set[str] = set()  # interned, so that other collections share the strings
        self._cursor: str | None = None
        self._count_offset: int | None = None  # `JournalPage.count` minus the number of chunks
        self._earliest_scan_time = 0.0
        self._scan_deadline = 0.0

    def poll(self) -> dict[str, bool]:
        """Update `keys`, and return {key: is_present} for changes since the last success."""
        try:
            return self._update_keys()
        except Exception:
            self._scan_deadline = 0  # the tier may lose keys and journal during an outage
            raise

    def _update_keys(self) -> dict[str, bool]:
        page = self.tier.read_journal(self._cursor)
        changes = {
            sys.intern(key): is_present
            for key, is_present in page.changes.items()
            if is_present or key in self.keys
        }
        expected_num_keys = len(self.keys) + sum(
            is_present - (key in self.keys) for key, is_present in changes.items()
        )
        now = time.monotonic()
        is_inconsistent = page.count - expected_num_keys != self._count_offset
        if (is_inconsistent and now >= self._earliest_scan_time) or now >= self._scan_deadline:
            changes, num_keys = self._scan_keys(changes)
            self._count_offset = page.count - num_keys
            min_interval = (time.monotonic() - now) / _MAX_SCAN_TIME_RATIO
            self._earliest_scan_time = now + min(MAX_SCAN_INTERVAL_SECONDS, min_interval)
            self._scan_deadline = now + MAX_SCAN_INTERVAL_SECONDS
        self._cursor = page.cursor
        for key, is_present in changes.items():
            if is_present:
                self.keys.add(key)
            else:
                self.keys.discard(key)
        return changes

    def _scan_keys(self, journal_changes: dict[str, bool]) -> tuple[dict[str, bool], int]:
        """The changes and the number of keys. Batches bound memory and each hold of the GIL."""
        missing_keys = self.keys.copy()
        changes: dict[str, bool] = {}
        for keys in self.tier.stream_keys():
            changes |= {sys.intern(key): True for key in keys if key not in self.keys}
            missing_keys.difference_update(keys)
        num_keys = len(self.keys) - len(missing_keys) + len(changes)
        changes |= {key: True for key in journal_changes if key in self.keys}
        for key in missing_keys:
            changes[key] = False
        return changes, num_keys
