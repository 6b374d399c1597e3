"""The digests of LoRA adapters, which only the workers can compute: they hold the weights."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from weakref import WeakKeyDictionary

from cachetools import LRUCache

from kvblend.matching.registry import MAX_LORA_NAMESPACES, ChunkRegistry
from kvblend.usage import SkipReason
from kvblend_vllm.compat.lora import LoRARequest
from kvblend_vllm.metadata import LoRAKey, LoRASpec, get_lora_key
from kvblend_vllm.scheduler.request_state import RequestState

_QUERY_TIMEOUT_SECONDS = 30.0  # a worker answers in its next step, unless it must download
# An outdated digest causes misses, and a request without hits has no job that would notice it.
_REFRESH_INTERVAL_SECONDS = 10.0


@dataclass(eq=False)
class _Query:
    request: LoRARequest
    deadline: float = field(default_factory=lambda: time.monotonic() + _QUERY_TIMEOUT_SECONDS)
    is_answered: bool = False
    digest: str | None = None  # None if the adapter cannot be loaded


@dataclass
class _Entry:
    digest: str
    refresh_time: float


class LoRADigests:
    def __init__(self, registry: ChunkRegistry) -> None:
        self._registry = registry
        self._entries: LRUCache[LoRAKey, _Entry] = LRUCache(MAX_LORA_NAMESPACES)
        self._query_ids = count()
        self._unsent_queries: dict[LoRAKey, _Query] = {}
        self._sent_queries: dict[int, _Query] = {}  # by id
        self._awaited_queries: WeakKeyDictionary[RequestState, _Query] = WeakKeyDictionary()

    def poll_request(self, state: RequestState) -> bool:
        """False while the request must wait. Then `state.lora` is set, or `state` is bypassed."""
        if state.lora is None:
            request = state.request.lora_request
            if (digest := self._get_cached_digest(state)) is None:
                if (query := self._awaited_queries.get(state)) is None:
                    query = self._awaited_queries[state] = self._add_query(request)
                if not query.is_answered and time.monotonic() < query.deadline:
                    return False
                if (digest := query.digest) is None:
                    state.bypass(SkipReason.LORA_FAILED)
                    return True
            state.lora = LoRASpec(request, digest)
        return self._registry.open_lora(state.lora.digest)

    def get_known_digest(self, request: LoRARequest) -> str | None:
        """The digest that the workers last reported. It asks them for none."""
        entry = None if request.load_inplace else self._entries.get(get_lora_key(request))
        return entry.digest if entry else None

    def take_queries(self) -> dict[int, LoRARequest]:
        queries = {next(self._query_ids): query for query in self._unsent_queries.values()}
        self._sent_queries |= queries
        self._unsent_queries.clear()
        return {query_id: query.request for query_id, query in queries.items()}

    def finish_queries(self, digests: Mapping[int, str | None]) -> None:
        for query_id, digest in digests.items():
            query = self._sent_queries.pop(query_id)
            query.is_answered, query.digest = True, digest
            self._entries.pop(key := get_lora_key(query.request), None)
            if digest:
                self._entries[key] = _Entry(digest, time.monotonic() + _REFRESH_INTERVAL_SECONDS)

    def invalidate(self, lora: LoRASpec) -> None:
        """A job has found other weights than those of `lora.digest`."""
        self._entries.pop(get_lora_key(lora.request), None)

    def _get_cached_digest(self, state: RequestState) -> str | None:
        """None if the request needs the current digest: no job would verify all that it does."""
        request = state.request.lora_request
        if request.load_inplace or state.options.is_document_request:
            return None
        if (entry := self._entries.get(get_lora_key(request))) is None:
            return None
        if (now := time.monotonic()) >= entry.refresh_time:
            entry.refresh_time = now + _REFRESH_INTERVAL_SECONDS
            self._add_query(request)
        return entry.digest

    def _add_query(self, request: LoRARequest) -> _Query:
        return self._unsent_queries.setdefault(get_lora_key(request), _Query(request))
