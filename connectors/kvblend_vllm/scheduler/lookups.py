"""The lookup of a request's prompt, which may be needed long before vLLM schedules the request."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from kvblend.matching.index import Hit
from kvblend.matching.registry import ChunkRegistry
from kvblend.planning.planner import Candidates, filter_reusable_hits
from kvblend_vllm.scheduler.request_state import RequestState


@dataclass(frozen=True)
class Lookup:
    hits: list[Hit]
    candidates: Candidates
    index_version: tuple[object, ...]


class PromptLookups:
    """A prompt is looked up again only if chunks were added or removed while it waited."""

    def __init__(self, registry: ChunkRegistry) -> None:
        self._registry = registry
        self._lookups: WeakKeyDictionary[RequestState, Lookup] = WeakKeyDictionary()

    def invalidate(self, state: RequestState) -> None:
        """Make the next `find_hits` search again, even if the number of chunks is the same."""
        self._lookups.pop(state, None)

    def find_hits(self, state: RequestState, lora_digest: str | None) -> Lookup:
        registry, preamble = self._registry, state.options.preamble
        # If as many chunks were added as evicted, the cost is a miss. A deletion is never missed.
        index_version = (
            registry.namespaces[preamble].model_id,
            lora_digest,
            registry.num_chunks,
            registry.get_deletion_epoch(state.tenant),
        )
        lookup = self._lookups.get(state)
        if lookup is None or lookup.index_version != index_version:
            token_ids = state.prompt_token_ids
            hits = registry.find_hits(token_ids, state.tenant, preamble, lora_digest)
            candidates = filter_reusable_hits(token_ids, hits, state.options)
            lookup = self._lookups[state] = Lookup(hits, candidates, index_version)
        return lookup
