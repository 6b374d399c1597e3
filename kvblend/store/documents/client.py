"""An engine's operations on documents. They run on one thread for each tier, and never raise."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain

from kvblend.chunk import ChunkInfo
from kvblend.store.base import TierError, TierUnavailableError
from kvblend.store.documents.types import (
    Document,
    DocumentEntry,
    DocumentSelector,
    DocumentStore,
    get_name_id,
    get_record_key,
)
from kvblend.store.entries import DOCUMENT_TIMEOUT_SECONDS, POLL_INTERVAL_SECONDS
from kvblend.store.threads import DaemonThreadPool, create_future, try_set_result
from kvblend.usage import DocumentStatus

MAX_STORE_ATTEMPTS = 3  # a concurrent deletion or eviction can remove chunks before their record
READ_ONLY_MESSAGE = "this engine only reads (kv_role is kv_consumer, or read_only is set)"
_MAX_NAMES_PER_PAGE = 10_000

type _TierCall[T] = Callable[[str, DocumentStore], T]  # takes a tier's name and its documents


@dataclass(frozen=True)
class Operation[T]:
    """One call on each tier. It times out only while a tier finishes no call, not in a queue."""

    futures: dict[str, Future[T]]  # by tier name
    start_time: float
    progress_times: Mapping[str, float]  # when each tier last finished a call

    def poll(self) -> bool:
        """Fail the calls that have timed out. Returns whether all are done."""
        for name, future in self.futures.items():
            last_time = max(self.start_time, self.progress_times.get(name, 0))
            if time.monotonic() > last_time + DOCUMENT_TIMEOUT_SECONDS:
                with suppress(InvalidStateError):
                    message = f"timed out after {DOCUMENT_TIMEOUT_SECONDS:g} s"
                    future.set_exception(TierUnavailableError(message))
        return all(future.done() for future in self.futures.values())

    def wait(self) -> Operation[T]:
        while not self.poll():
            wait(self.futures.values(), POLL_INTERVAL_SECONDS)
        return self

    def get_results(self) -> dict[str, T]:
        """Of the tiers on which the call succeeded. The operation must be done."""
        return {
            name: future.result() for name, future in self.futures.items() if not future.exception()
        }

    def get_error(self) -> str | None:
        messages = [
            f"{name}: {error if isinstance(error, TierError) else repr(error)}"
            for name, future in self.futures.items()
            if (error := future.exception())
        ]
        return "; ".join(messages) or None


class DocumentClient:
    def __init__(
        self, stores: Mapping[str, DocumentStore], on_changed: Callable[[str], object]
    ) -> None:
        """`stores` are by tier name. A tier's thread calls `on_changed` before a change is done."""
        self._stores, self._on_changed = stores, on_changed
        self._pools: dict[str, DaemonThreadPool] = {}  # started on first use
        self._progress_times: dict[str, float] = {}
        # By tier name: until when calls fail without waiting for another timeout, and why.
        self._outages: dict[str, tuple[float, str]] = {}

    def save(
        self,
        infos: Sequence[ChunkInfo],
        name: str | None,
        tp_size: int,
        models: Iterable[str] = (),
        excerpt_infos: Sequence[ChunkInfo] = (),
    ) -> Operation[bool]:
        """Record a document whose chunks were saved. See `get_eviction_error`.

        It also replaces another text of that `name` under any of `models`, and keeps its pin.
        """
        stored_at, tenant = time.time(), infos[0].tenant
        keys = [
            get_record_key(model, tenant, get_name_id(name))
            for model in models
            if name and model != infos[0].model
        ]
        lookup = None
        if keys:
            lookup = self._submit(lambda _, store: store.lookup(keys), is_change=False)

        def save_document(tier_name: str, store: DocumentStore) -> bool:
            document = Document.from_chunks(infos, name, tp_size, stored_at, excerpt_infos)
            is_complete = store.save(document)
            entries = lookup.futures[tier_name].result() if lookup and is_complete else []
            replaced = [entry for entry in entries if entry and entry.document != document.document]
            if any(entry.pinned for entry in replaced):
                store.pin([DocumentSelector(document.model, tenant, name=name)], True)
            if lookup and replaced:
                lookup.wait()  # the deletion is replicated, so each tier must have read its pin
                store.delete([DocumentSelector(each.model, tenant, name=name) for each in replaced])
            return is_complete

        return self._submit(save_document, is_change=True)

    def lookup(
        self, models: Sequence[str], tenant: str, references: Sequence[str]
    ) -> Operation[list[DocumentEntry | None]]:
        """The latest entry under any of `models`. See `build_statuses`.

        A reference is a name, or else an unnamed document's id.
        """

        def lookup_model(store: DocumentStore, model: str) -> list[DocumentEntry | None]:
            ids = [*map(get_name_id, references), *references]
            entries = store.lookup([get_record_key(model, tenant, each) for each in ids])
            pairs = zip(entries, entries[len(references) :], strict=False)
            return [named or unnamed for named, unnamed in pairs]

        def lookup_entries(tier_name: str, store: DocumentStore) -> list[DocumentEntry | None]:
            rows = zip(*(lookup_model(store, model) for model in models), strict=True)
            return [_get_latest(filter(None, entries)) for entries in rows]

        return self._submit(lookup_entries, is_change=False)

    def list_names(self, models: Sequence[str], tenant: str) -> Operation[list[str]]:
        """See `build_name_page`."""

        def list_store_names(tier_name: str, store: DocumentStore) -> list[str]:
            selections = (store.select(DocumentSelector(model, tenant)) for model in models)
            return [entry.name for entry in chain.from_iterable(selections) if entry.name]

        return self._submit(list_store_names, is_change=False)

    def delete(
        self, tenant: str, names: Sequence[str], models: Sequence[str | None] = (None,)
    ) -> Operation[int]:
        """The result on each tier is the number of documents that matched. None is any model."""

        def delete_documents(tier_name: str, store: DocumentStore) -> int:
            return sum(
                store.delete(
                    [DocumentSelector(model, tenant, name=name) for name in names]
                ).documents
                for model in models
            )

        return self._submit(delete_documents, is_change=True)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    def _submit[T](self, call: _TierCall[T], *, is_change: bool) -> Operation[T]:
        futures: dict[str, Future[T]] = {name: create_future() for name in self._stores}
        for name, future in futures.items():
            if name not in self._pools:
                self._pools[name] = DaemonThreadPool(f"kvblend-documents-{name}", 1)
            self._pools[name].submit(partial(self._run_call, future, name, call, is_change))
        return Operation(futures, time.monotonic(), self._progress_times)

    def _run_call[T](
        self, future: Future[T], tier_name: str, call: _TierCall[T], is_change: bool
    ) -> None:
        if future.done():
            return
        retry_time, message = self._outages.get(tier_name, (0, ""))
        is_skipped = time.monotonic() < retry_time
        try:
            if is_skipped:
                raise TierUnavailableError(message)
            result = call(tier_name, self._stores[tier_name])
            if is_change:
                self._on_changed(tier_name)
            self._progress_times[tier_name] = time.monotonic()
            try_set_result(future, result)
        except Exception as error:
            if isinstance(error, TierUnavailableError) and not is_skipped:
                self._outages[tier_name] = (time.monotonic() + POLL_INTERVAL_SECONDS, str(error))
            with suppress(InvalidStateError):
                future.set_exception(error)


def get_eviction_error(operation: Operation[bool]) -> str | None:
    """Names the tiers that lacked a whole chunk when `DocumentClient.save` ran."""
    messages = [
        f"{name}: chunks of the document were evicted while it was being stored"
        for name, is_complete in operation.get_results().items()
        if not is_complete
    ]
    return "; ".join(messages) or None


def build_statuses(
    operation: Operation[list[DocumentEntry | None]],
    num_references: int,
    *,
    requires_excerpts: bool = False,
) -> list[DocumentStatus]:
    """From `DocumentClient.lookup`. A tier that failed has no document."""
    results, statuses = operation.get_results(), []
    for index in range(num_references):
        entries = {name: entry for name, result in results.items() if (entry := result[index])}
        latest = _get_latest(entries.values())
        document_id = latest.document if latest else None
        tiers = [
            name
            for name, entry in entries.items()
            if entry.document == document_id
            and not entry.missing_chunks
            and not (requires_excerpts and entry.missing_excerpt_chunks)
        ]
        missing_tiers = [name for name in operation.futures if name not in tiers]
        statuses.append(DocumentStatus(document_id, tiers, missing_tiers))
    return statuses


def build_name_page(operation: Operation[list[str]], prefix: str, after: str | None) -> list[str]:
    """The first names after `after` that start with `prefix`, in any tier."""
    names = set(chain.from_iterable(operation.get_results().values()))
    matches = (name for name in names if name.startswith(prefix) and name > (after or ""))
    return sorted(matches)[:_MAX_NAMES_PER_PAGE]


def _get_latest(entries: Iterable[DocumentEntry]) -> DocumentEntry | None:
    return max(entries, key=lambda entry: entry.stored, default=None)
