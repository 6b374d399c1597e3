"""The order in which a memory tier evicts chunks, and which of them a new chunk may evict."""

import heapq
import math
import time
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

# How a chunk reaches a tier: from a user's `store`, from a slower tier, or from the learner.
type Origin = Literal["stored", "loaded", "learned"]

RETENTION_SECONDS = 600  # after a document's store or use, in which no one-off chunk evicts it
_HISTORY_RATIO = 8  # absent keys whose last use is remembered, for each key that is present
_MIN_HISTORY_LENGTH = 1024


@dataclass(slots=True)
class _Entry:
    key: str
    nbytes: int
    origin: Origin
    access_time: float
    has_use: bool


type _Queue = OrderedDict[str, _Entry]  # by key, in the order of `access_time`


class EvictionPolicy:
    """Segmented LRU with admission. It has no lock.

    A stored chunk may evict any other. A learned or loaded one may evict chunks in probation, and
    those that had no access in `RETENTION_SECONDS`. A loaded chunk that had an earlier use may also
    evict those that had no access since, which is how the tier follows a working set that moves.
    """

    def __init__(self) -> None:
        # Each key is in one of these four.
        self._probation: _Queue = OrderedDict()  # loaded once, or learned and not protected
        self._stored: _Queue = OrderedDict()  # documents that were not used since their store
        self._demoted: _Queue = OrderedDict()  # documents that overflowed from `_protected`
        self._protected: _Queue = OrderedDict()
        self._protected_bytes = 0
        self._history: OrderedDict[str, float] = OrderedDict()  # the last use of absent keys

    def add_key(self, key: str, num_bytes: int, origin: Origin) -> None:
        """For a key that is present, only the origin "stored" has an effect."""
        if (entry := self._find_entry(key)) is None:
            has_use = self._history.pop(key, None) is not None
            entry = _Entry(key, num_bytes, origin, time.monotonic(), has_use)
            (self._stored if origin == "stored" else self._probation)[key] = entry
        elif origin == "stored":
            queue = self._protected if key in self._protected else self._stored
            entry.origin = origin
            self._move_entry(entry, queue)

    def record_use(self, key: str, max_protected_bytes: float) -> None:
        """Protects a chunk, unless this is the use for which it was loaded."""
        if (entry := self._find_entry(key)) is None:
            self._append_history(key, time.monotonic())
            return
        is_reuse = entry.has_use or entry.origin != "loaded"
        entry.has_use = True
        self._move_entry(entry, self._protected if is_reuse else self._probation)
        while self._protected_bytes > max_protected_bytes:
            oldest = next(iter(self._protected.values()))
            if oldest.origin == "learned":
                self._move_entry(oldest, self._probation)
            else:
                self._demoted[oldest.key] = self._pop_entry(oldest.key)

    def remove_key(self, key: str) -> None:
        if (entry := self._pop_entry(key)).has_use:
            self._append_history(key, entry.access_time)

    def iterate_victims(self, origin: Origin, key: str | None) -> Iterator[str]:
        """The keys that the new chunk `key` may evict, in order. A change invalidates it."""
        cutoff = math.inf if origin == "stored" else time.monotonic() - RETENTION_SECONDS
        if origin == "loaded" and key:
            cutoff = max(cutoff, self._history.get(key, cutoff))

        def iterate_idle(queue: _Queue) -> Iterator[tuple[float, str]]:
            entries = takewhile(lambda entry: entry.access_time < cutoff, queue.values())
            return ((entry.access_time + RETENTION_SECONDS, entry.key) for entry in entries)

        probation = ((entry.access_time, entry.key) for entry in self._probation.values())
        unprotected = heapq.merge(probation, *map(iterate_idle, (self._stored, self._demoted)))
        for segment in (unprotected, iterate_idle(self._protected)):
            yield from (victim for _, victim in segment)

    def _list_queues(self) -> tuple[_Queue, ...]:
        return self._protected, self._probation, self._stored, self._demoted

    def _find_entry(self, key: str) -> _Entry | None:
        return next((queue[key] for queue in self._list_queues() if key in queue), None)

    def _pop_entry(self, key: str) -> _Entry:
        queue = next(queue for queue in self._list_queues() if key in queue)
        if queue is self._protected:
            self._protected_bytes -= queue[key].nbytes
        return queue.pop(key)

    def _move_entry(self, entry: _Entry, queue: _Queue) -> None:
        """To the end of `queue`, which counts as an access."""
        queue[entry.key] = self._pop_entry(entry.key)
        entry.access_time = time.monotonic()
        if queue is self._protected:
            self._protected_bytes += entry.nbytes

    def _append_history(self, key: str, use_time: float) -> None:
        self._history[key] = use_time
        self._history.move_to_end(key)
        num_keys = sum(map(len, self._list_queues()))
        while len(self._history) > max(_MIN_HISTORY_LENGTH, _HISTORY_RATIO * num_keys):
            self._history.popitem(last=False)
