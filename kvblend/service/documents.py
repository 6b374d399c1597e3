"""The service's documents: those of its disk, and of its secondary tiers."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from kvblend.store.base import TierError
from kvblend.store.documents.types import (
    Document,
    DocumentCounts,
    DocumentEntry,
    DocumentSelector,
    DocumentStore,
)
from kvblend.store.entries import Deletion
from kvblend.store.sync.circuit_breaker import CircuitBreaker


class ServiceDocumentStore:
    """Implements `DocumentStore`. Saves and lookups succeed while a secondary tier is down."""

    def __init__(
        self, breakers: Sequence[CircuitBreaker], on_changed: Callable[[CircuitBreaker], None]
    ) -> None:
        """The first of `breakers` is the primary tier's."""
        self._breakers, self._on_changed = breakers, on_changed

    def save(self, document: Document) -> bool:
        return any(self._call_available_tiers(lambda store: store.save(document)))

    def lookup(self, record_keys: Sequence[str]) -> list[DocumentEntry | None]:
        results = self._call_available_tiers(lambda store: store.lookup(record_keys))
        return [
            max(filter(None, entries), key=_rank_entry, default=None)
            for entries in zip(*results, strict=True)
        ]

    def select(self, selector: DocumentSelector) -> list[DocumentEntry]:
        results = self._call_all_tiers(lambda store: store.select(selector))
        entries = sorted((entry for result in results for entry in result), key=_rank_entry)
        return list(
            {(e.model, e.tenant, e.name, e.name or e.document): e for e in entries}.values()
        )

    def pin(self, selectors: Sequence[DocumentSelector], pinned: bool) -> DocumentCounts:
        return _merge_counts(self._call_all_tiers(lambda store: store.pin(selectors, pinned)))

    def delete(self, selectors: Sequence[DocumentSelector]) -> DocumentCounts:
        return _merge_counts(self._call_all_tiers(lambda store: store.delete(selectors)))

    def remove_unowned(self, keys: Sequence[str]) -> None:
        self._call_available_tiers(lambda store: store.remove_unowned(keys))

    def apply_deletions(self, deletions: Collection[Deletion]) -> None:
        """`DeletionReplicator` applies them to the secondary tiers."""
        self._call_tier(self._breakers[0], lambda store: store.apply_deletions(deletions))

    def _call_all_tiers[T](self, operation: Callable[[DocumentStore], T]) -> list[T]:
        return [self._call_tier(breaker, operation) for breaker in self._breakers]

    def _call_available_tiers[T](self, operation: Callable[[DocumentStore], T]) -> list[T]:
        results = [self._call_tier(self._breakers[0], operation)]
        for breaker in self._breakers[1:]:
            with suppress(TierError):
                results.append(self._call_tier(breaker, operation))
        return results

    def _call_tier[T](self, breaker: CircuitBreaker, operation: Callable[[DocumentStore], T]) -> T:
        with breaker.access_tier() as tier:
            result = operation(tier.documents)
        self._on_changed(breaker)
        return result


def _rank_entry(entry: DocumentEntry) -> tuple[float, int]:
    """Of two tiers' entries, the later version is reported, and then the more complete copy."""
    return entry.stored, -entry.missing_chunks


def _merge_counts(counts: Sequence[DocumentCounts]) -> DocumentCounts:
    return DocumentCounts(max(c.documents for c in counts), max(c.chunks for c in counts))
