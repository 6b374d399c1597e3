"""Loading the chunks of waiting requests from the shared tiers, before vLLM schedules them.

The workers hold a request's chunks until its blend starts, whatever their tiers evict meanwhile.
To bound that memory, only a *window* at the head of the queue is prefetched.
"""

from bisect import insort
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from kvblend.chunk import ChunkInfo
from kvblend.matching.registry import ChunkRegistry
from kvblend_vllm.metadata import WorkerProperties
from kvblend_vllm.scheduler.leases import LeaseTable
from kvblend_vllm.scheduler.lookups import PromptLookups
from kvblend_vllm.scheduler.lora import LoRADigests
from kvblend_vllm.scheduler.request_state import RequestPhase, RequestState

_MAX_WINDOW_REQUESTS = 32  # bounds the lookups in one step, and the age of their results
# A load's timeout includes its wait for a read thread, so one small batch is in flight at a time.
_MAX_BATCH_TOKENS = 16384


@dataclass(eq=False)
class _Entry:
    state: RequestState
    infos: list[ChunkInfo] | None = None  # None until the prompt is looked up
    num_bytes: int = 0  # of `infos`, in a worker's memory
    num_remote_tokens: int = 0  # of those that only a shared tier had at the lookup
    is_sent: bool = False


class Prefetcher:
    def __init__(
        self,
        registry: ChunkRegistry,
        lookups: PromptLookups,
        lora_digests: LoRADigests,
        leases: LeaseTable,
    ) -> None:
        self._registry, self._lookups = registry, lookups
        self._lora_digests, self._leases = lora_digests, leases
        self.worker_properties = WorkerProperties()  # the workers report them in the first step
        self._entries: dict[str, _Entry] = {}  # by request id
        self._queue: list[_Entry] = []  # in vLLM's order
        self._num_held_bytes = 0  # of the entries that were sent
        self._loading_req_ids: set[str] = set()
        self._released_req_ids: list[str] = []

    def add_request(self, state: RequestState) -> None:
        if state.phase is RequestPhase.NEW and not state.options.is_document_request:
            self._entries[state.request.request_id] = entry = _Entry(state)
            insort(self._queue, entry, key=lambda each: each.state.order)

    def remove_request(self, request_id: str) -> None:
        """Call once the request has no further use for its chunks."""
        if (entry := self._entries.pop(request_id, None)) is None:
            return
        self._queue.remove(entry)
        if entry.is_sent:
            entry.state.prefetched_keys = set()
            self._num_held_bytes -= entry.num_bytes
            self._loading_req_ids.discard(request_id)
            self._released_req_ids.append(request_id)

    def finish_loads(self, keys_by_request: Mapping[str, set[str]]) -> None:
        """The keys are those of the chunks that were loaded. A blend loads the others itself."""
        for request_id in self._loading_req_ids.intersection(keys_by_request):
            self._loading_req_ids.remove(request_id)
            self._entries[request_id].state.prefetched_keys = keys_by_request[request_id]

    def take_released_req_ids(self) -> list[str]:
        req_ids, self._released_req_ids = self._released_req_ids, []
        return req_ids

    def take_batch(self) -> dict[str, list[ChunkInfo]]:
        """The chunks that the workers must load and hold from now on, by request id."""
        if self._loading_req_ids or not self.worker_properties.max_prefetch_bytes:
            return {}
        entries = list(self._iterate_unsent_entries())
        # Chunks in memory are held only if they are in a batch whose loads could evict them.
        if not any(entry.num_remote_tokens for entry in entries):
            return {}
        batch, num_remote_tokens = {}, 0
        for entry in entries:
            batch[entry.state.request.request_id] = entry.infos or []
            entry.is_sent = True
            self._num_held_bytes += entry.num_bytes
            num_remote_tokens += entry.num_remote_tokens
            if num_remote_tokens >= _MAX_BATCH_TOKENS:
                break
        self._loading_req_ids.update(batch)
        return batch

    def _iterate_unsent_entries(self) -> Iterator[_Entry]:
        """Those in the window that have chunks, in order."""
        num_bytes, max_bytes = self._num_held_bytes, self.worker_properties.max_prefetch_bytes
        for entry in self._queue[:_MAX_WINDOW_REQUESTS]:
            if entry.infos is None:
                self._look_up(entry)
            # An entry that exceeds the whole window is never sent, so none waits for it.
            if entry.infos and not entry.is_sent and entry.num_bytes <= max_bytes:
                num_bytes += entry.num_bytes
                if num_bytes > max_bytes:
                    return
                yield entry

    def _look_up(self, entry: _Entry) -> None:
        """It does nothing while the digest of the request's adapter is unknown."""
        state, digest = entry.state, entry.state.lora_digest
        if state.phase is RequestPhase.NEW:
            lora_request = state.request.lora_request
            digest = self._lora_digests.get_known_digest(lora_request) if lora_request else None
            if lora_request and not digest:
                return
            hits = self._lookups.find_hits(state, digest).candidates.hits
        else:
            hits = state.decision.plan.hits if state.decision else state.candidates.hits
        infos = {hit.info.key: hit.info for hit in hits}.values()
        is_in_memory = self._registry.is_in_memory
        # A blend reads a leased chunk on the device.
        entry.infos = [info for info in infos if not (info in self._leases and is_in_memory(info))]
        codecs = self._registry.get_model_codecs(state.options.preamble, digest)
        bytes_per_token = self.worker_properties.bytes_per_token
        # After a change of the weights, an earlier decision's model ids are unknown.
        entry.num_bytes = sum(
            len(info) * bytes_per_token[codecs.get(info.model, "lossless")] for info in entry.infos
        )
        entry.num_remote_tokens = sum(len(info) for info in infos if not is_in_memory(info))
