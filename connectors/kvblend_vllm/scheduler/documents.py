"""Requests that store, check or delete documents. Each is a coroutine that the scheduler polls."""

import time
from collections.abc import Generator, Sequence
from itertools import batched

from kvblend.blend.result import EncodeResult
from kvblend.chunk import ChunkInfo
from kvblend.errors import ConfigError
from kvblend.matching.namespace import Namespace
from kvblend.matching.registry import ChunkRegistry
from kvblend.store.documents.client import (
    MAX_STORE_ATTEMPTS,
    READ_ONLY_MESSAGE,
    Operation,
    build_name_page,
    build_statuses,
    get_eviction_error,
)
from kvblend_vllm.metadata import EncodeSpec
from kvblend_vllm.scheduler.job_queue import AuxiliaryJobQueue, QueueOrder
from kvblend_vllm.scheduler.request_state import RequestState

type _Task[T] = Generator[None, None, T]

_RESERVATION_TIMEOUT_SECONDS = 1.0
_EXCERPT_BATCH_SIZE = 64  # bounds the jobs that one request has in the queue


class DocumentRequests:
    """A task continues if its request is aborted, so that no stored chunk lacks its record."""

    def __init__(
        self,
        registry: ChunkRegistry,
        jobs: AuxiliaryJobQueue,
        num_shards: int,
        *,
        is_read_only: bool,
    ) -> None:
        self._registry, self._jobs = registry, jobs
        self._num_shards, self._is_read_only = num_shards, is_read_only
        self._tasks: dict[RequestState, _Task[None]] = {}
        self._reservation_deadlines: dict[RequestState, float] = {}

    def __len__(self) -> int:
        return len(self._tasks)

    def get_reserved_order(self) -> QueueOrder | None:
        """Requests after this one must not take the free blocks, which a `store` request needs.

        It needs them for its encode jobs, and again for its own prompt once its record is saved.
        """
        if not self._reservation_deadlines:
            return self._jobs.starved_order
        now, deadlines = time.monotonic(), self._reservation_deadlines.items()
        orders = [state.order for state, deadline in deadlines if now < deadline]
        return min(filter(None, [self._jobs.starved_order, *orders]), default=None)

    def poll_request(self, state: RequestState) -> bool:
        """Returns whether the request's task has finished. The first call starts it."""
        if not state.has_document_task:
            state.has_document_task = True
            self._tasks[state] = self._run_request(state)
        if state in self._tasks:
            self._advance_task(state)
        return state not in self._tasks

    def poll_tasks(self) -> None:
        for state in list(self._tasks):
            self._advance_task(state)

    def _advance_task(self, state: RequestState) -> None:
        try:
            next(self._tasks[state])
        except StopIteration:
            del self._tasks[state]
            self._reservation_deadlines.pop(state, None)

    def _get_namespace(self, state: RequestState) -> Namespace:
        return self._registry.get_namespace(state.options.preamble, state.lora_digest)

    def _run_request(self, state: RequestState) -> _Task[None]:
        options, documents = state.options, self._registry.documents
        models = self._registry.list_model_ids(options.preamble, state.lora_digest)
        if options.list_prefix:
            listing = yield from _wait(documents.list_names(models, state.tenant))
            names = build_name_page(listing, options.list_prefix, options.list_after)
            state.document_usage["names"], state.error = names, listing.get_error()
        elif options.check:
            lookup = yield from _wait(documents.lookup(models, state.tenant, options.check))
            state.document_usage["documents"] = build_statuses(
                lookup, len(options.check), requires_excerpts=bool(options.excerpts)
            )
        elif self._is_read_only:
            state.error = READ_ONLY_MESSAGE
        elif options.delete:
            scope = models if options.delete_scope == "model" else [None]
            deletion = yield from _wait(documents.delete(state.tenant, options.delete, scope))
            num_deleted = max(deletion.get_results().values(), default=0)
            state.document_usage["deleted_documents"] = num_deleted
            state.error = deletion.get_error()
        else:
            try:
                token_ids = state.prompt_token_ids.tolist()
                infos = self._registry.chunk_document(
                    token_ids, state.tenant, options.preamble, state.lora_digest
                )
            except ConfigError as error:
                state.error = str(error)
            else:
                yield from self._store_document(state, infos)

    def _store_document(self, state: RequestState, infos: list[ChunkInfo]) -> _Task[None]:
        namespace = self._get_namespace(state)
        models = self._registry.get_model_codecs(state.options.preamble, state.lora_digest).keys()
        excerpt_infos = self._registry.chunk_excerpts(
            infos, state.options.excerpts, self._num_shards
        )
        num_excerpt_bytes = 0
        for attempt in range(MAX_STORE_ATTEMPTS):
            results = yield from self._encode_chunks(state, namespace, infos)
            error = next((result.error for result in results if result.error), None)
            # Only once: in a small tier, they may be what evicted the whole chunks.
            if not error and attempt == 0:
                num_excerpt_bytes = yield from self._encode_excerpts(
                    state, namespace, excerpt_infos
                )
            # Also after an error: the other tiers have the chunks.
            save = self._registry.documents.save(
                infos, state.options.name, self._num_shards, models, excerpt_infos
            )
            yield from _wait(save)
            error = error or save.get_error()
            state.error = error or get_eviction_error(save)
            if error or not state.error or self._has_new_weights(state, namespace):
                break
        if not state.error:
            state.document_usage |= {
                "document": infos[0].document,
                "stored_tokens": sum(map(len, infos)),
                "stored_bytes": sum(result.nbytes for result in results) + num_excerpt_bytes,
            }

    def _encode_excerpts(
        self, state: RequestState, namespace: Namespace, infos: Sequence[ChunkInfo]
    ) -> _Task[int]:
        """Returns the bytes saved. A failure stops it, and leaves the document without the rest."""
        num_bytes = 0
        for batch in batched(infos, _EXCERPT_BATCH_SIZE, strict=False):
            if self._has_new_weights(state, namespace):
                break
            results = yield from self._encode_chunks(state, namespace, batch)
            num_bytes += sum(result.nbytes for result in results if not result.error)
            if any(result.error for result in results):
                break
        return num_bytes

    def _encode_chunks(
        self, state: RequestState, namespace: Namespace, infos: Sequence[ChunkInfo]
    ) -> _Task[list[EncodeResult]]:
        specs = (EncodeSpec(info, namespace.preamble_token_ids, lora=state.lora) for info in infos)
        jobs = [self._jobs.add(spec, state.order) for spec in specs]
        while any(job.result is None for job in jobs):
            yield
        if any(job.was_starved for job in jobs):
            self._reservation_deadlines[state] = time.monotonic() + _RESERVATION_TIMEOUT_SECONDS
        return [job.result for job in jobs if isinstance(job.result, EncodeResult)]

    def _has_new_weights(self, state: RequestState, namespace: Namespace) -> bool:
        return namespace.model_id != self._get_namespace(state).model_id


def _wait[T](operation: Operation[T]) -> _Task[Operation[T]]:
    while not operation.poll():
        yield
    return operation
