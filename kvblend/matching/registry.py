"""The chunks that an engine can match, and whether each is in memory or in a shared tier."""

import threading
import time
from collections import OrderedDict
from collections.abc import Container, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from typing import get_args

from kvblend.chunk import ChunkInfo, TokenIds
from kvblend.codecs import CodecName, list_readable_codecs
from kvblend.config import PreambleName, Settings
from kvblend.errors import ConfigError
from kvblend.matching.chunking import TOO_SHORT_MESSAGE, chunk_document
from kvblend.matching.excerpts import ExcerptSplitter
from kvblend.matching.index import ChunkIndex, Hit
from kvblend.matching.namespace import Namespace, Tokenizer, build_namespaces
from kvblend.store.base import CacheEvent, TierError
from kvblend.store.catalog import Catalog
from kvblend.store.documents.client import DocumentClient
from kvblend.store.documents.manager import DocumentManager
from kvblend.store.documents.sqlite_table import SqliteDocumentTable
from kvblend.store.documents.tombstones import Tombstones
from kvblend.store.documents.types import check_num_chunks
from kvblend.store.documents.worker_memory import WorkerMemory
from kvblend.store.entries import MAX_BATCH_SIZE
from kvblend.store.threads import LOCK_HANDOVER_SECONDS

_NUM_EPOCH_SLOTS = 4096  # tenants that share a slot only lose some learning
MAX_LORA_NAMESPACES = 1024
_LORA_INDEX_TIMEOUT_SECONDS = 1.0


@dataclass
class _OpenLoRA:
    catalog_polls: list[Future[None]]
    index_deadline: float  # 0 once its chunks are indexed


class ChunkRegistry:
    """Keeps a `ChunkIndex` consistent with the tiers. No lookup waits for a tier.

    The catalog's threads apply the shared tiers' changes in small batches, also while the engine is
    idle. If the catalog's temporary file cannot be read, the chunks in it miss.
    """

    def __init__(
        self,
        settings: Settings,
        tokenizer: Tokenizer,
        fingerprints: list[str],
        max_model_len: int,
        *,
        is_recurrent: bool = False,
    ) -> None:
        """Chunks of all `fingerprints` and readable codecs match. New chunks get the first.

        If the list is empty, no other engine shares this engine's chunks.
        """
        self._settings, self._tokenizer, self._max_model_len = settings, tokenizer, max_model_len
        self._excerpt_splitter, self._is_recurrent = ExcerptSplitter(tokenizer), is_recurrent
        self._lock = threading.Lock()  # guards the index, `_memory` and the next two
        self._invalidated: list[ChunkInfo] = []  # that the workers still have in memory
        self._deletion_epochs = [0] * _NUM_EPOCH_SLOTS
        self._open(fingerprints)

    @property
    def num_chunks(self) -> int:
        return len(self._index)

    def get_namespace(self, preamble: PreambleName, lora_digest: str | None = None) -> Namespace:
        return self.namespaces[preamble].with_lora(lora_digest)

    def list_model_ids(
        self, preamble: PreambleName, lora_digest: str | None = None
    ) -> Sequence[str]:
        """Of all namespaces whose chunks match. The first is that of `get_namespace`."""
        return tuple(self.get_model_codecs(preamble, lora_digest))[: self._num_readable_namespaces]

    def get_model_codecs(
        self, preamble: PreambleName, lora_digest: str | None = None
    ) -> Mapping[str, CodecName]:
        """By model id: those of `list_model_ids`, and then those of the less precise codecs."""
        return self._get_cached_model_codecs(preamble, lora_digest)

    def open_lora(self, lora_digest: str) -> bool:
        """Track an adapter's chunks. Returns whether those in shared tiers are indexed by now.

        After a timeout it returns True regardless. At the limit, it closes the least recently
        opened adapter, whose chunks remain only in the shared tiers.
        """
        if (lora := self._loras.get(lora_digest)) is None:
            if len(self._loras) >= MAX_LORA_NAMESPACES:
                closed_ids = self._get_model_ids(self._loras.popitem(last=False)[0])
                self._model_ids -= closed_ids
                infos = self._memory.infos.copy().values()
                self.invalidate([info for info in infos if info.model in closed_ids])
            self._model_ids |= self._get_model_ids(lora_digest)
            polls = self._catalog.set_models(self._model_ids)
            deadline = time.monotonic() + _LORA_INDEX_TIMEOUT_SECONDS
            lora = self._loras[lora_digest] = _OpenLoRA(polls, deadline)
        self._loras.move_to_end(lora_digest)
        if all(poll.done() for poll in lora.catalog_polls) and not self._catalog.has_events:
            lora.index_deadline = 0
        return time.monotonic() >= lora.index_deadline

    def find_hits(
        self,
        prompt_token_ids: TokenIds,
        tenant: str,
        preamble: PreambleName,
        lora_digest: str | None = None,
    ) -> list[Hit]:
        """Hits in ascending order, without overlap."""
        model_ids = self.list_model_ids(preamble, lora_digest)
        hits_by_model = (
            self._index.find_hits(model_id, tenant, prompt_token_ids) for model_id in model_ids
        )
        with self._lock, suppress(TierError):
            return merge_hits([hits for hits in hits_by_model if hits])
        return []

    def chunk_document(
        self,
        token_ids: Sequence[int],
        tenant: str,
        preamble: PreambleName,
        lora_digest: str | None = None,
    ) -> list[ChunkInfo]:
        """The whole chunks. Raises `ConfigError` if the document is too short or too long."""
        namespace = self.get_namespace(preamble, lora_digest)
        infos = chunk_document(token_ids, self._tokenizer, namespace, tenant)
        if not infos:
            raise ConfigError(TOO_SHORT_MESSAGE)
        check_num_chunks(len(infos))
        return infos

    def chunk_excerpts(
        self, whole_infos: Sequence[ChunkInfo], option: bool | None, tp_size: int
    ) -> list[ChunkInfo]:
        """A document's excerpt chunks. See `ExcerptSplitter.list_excerpts`."""
        whole_chunks = [info.token_ids for info in whole_infos]
        excerpts = self._excerpt_splitter.list_excerpts(
            whole_chunks, option, tp_size, is_recurrent=self._is_recurrent
        )
        return [replace(whole_infos[0], token_bytes=excerpt.tobytes()) for excerpt in excerpts]

    def is_in_memory(self, info: ChunkInfo) -> bool:
        return info.key in self._memory.infos

    def get_deletion_epoch(self, tenant: str) -> int:
        """A number that changes when a document of `tenant` is deleted or replaced."""
        return self._deletion_epochs[hash(tenant) % _NUM_EPOCH_SLOTS]

    def apply_worker_events(self, events: Iterable[CacheEvent]) -> None:
        """Apply the events of TP rank 0's `TieredStore`."""
        for event in events:
            with self._lock:
                if event.kind == "added" and event.info.model in self._model_ids:
                    self._memory.infos[event.info.key] = event.info
                else:
                    self._memory.infos.pop(event.info.key, None)
                    if event.kind == "added":  # no deletion would reach a chunk that is not tracked
                        self._invalidated.append(event.info)
                self._update_index(event.info)

    def apply_shared_tier_events(self) -> list[ChunkInfo]:
        """Apply one batch. Returns the deleted chunks that the caller must invalidate in memory."""
        self._apply_event_batch()
        with self._lock:
            infos, self._invalidated = self._invalidated, []
        return infos

    def invalidate(self, infos: Sequence[ChunkInfo]) -> None:
        """Stop matching these chunks in memory. `apply_shared_tier_events` returns them."""
        for info in infos:
            with self._lock:
                if self._memory.infos.pop(info.key, None):
                    self._invalidated.append(info)
                    self._update_index(info)

    def reset(self) -> None:
        """Switch to new, private namespaces, so that no existing chunk matches again."""
        self.close()
        self._open([])

    def close(self) -> None:
        self.documents.close()
        self._memory_records.database.close()
        self._catalog.close()

    def _open(self, fingerprints: list[str]) -> None:
        readable_codecs = list_readable_codecs(self._settings.codec)
        codecs = list(dict.fromkeys([*readable_codecs, *get_args(CodecName)]))
        all_namespaces = [
            (codec, build_namespaces(fingerprint, self._tokenizer, self._max_model_len, codec))
            for codec in codecs[: None if fingerprints else 1]
            for fingerprint in fingerprints or (None,)
        ]
        _, self.namespaces = all_namespaces[0]
        self._num_readable_namespaces = sum(codec in readable_codecs for codec, _ in all_namespaces)

        @lru_cache(maxsize=len(self.namespaces) * (MAX_LORA_NAMESPACES + 1))
        def hash_model_ids(preamble: PreambleName, lora_digest: str | None) -> dict[str, CodecName]:
            return {
                namespaces[preamble].with_lora(lora_digest).model_id: codec
                for codec, namespaces in all_namespaces
            }

        self._get_cached_model_codecs = hash_model_ids
        self._model_ids = self._get_model_ids(None)
        self._loras: OrderedDict[str, _OpenLoRA] = OrderedDict()  # by digest, in LRU order
        with self._lock:
            self._index = ChunkIndex()
            self._memory = WorkerMemory(self.invalidate, self._advance_epochs)
            self._catalog = Catalog(
                self._settings, self._model_ids, self._apply_deletions, self._apply_queued_events
            )
        self._memory_records = SqliteDocumentTable(None)
        if stores := {tier.name: tier.documents for tier in self._catalog.tiers}:
            self.documents = DocumentClient(stores, self._catalog.poll_tier)
        else:
            manager = DocumentManager(self._memory, self._memory_records)
            self.documents = DocumentClient({"host": manager}, lambda tier_name: None)

    def _get_model_ids(self, lora_digest: str | None) -> set[str]:
        return {each for name in self.namespaces for each in self.list_model_ids(name, lora_digest)}

    def _apply_queued_events(self) -> None:
        """Runs on a poller's thread."""
        num_events = 0
        while batch_size := self._apply_event_batch():
            if (num_events := num_events + batch_size) > MAX_BATCH_SIZE:
                time.sleep(LOCK_HANDOVER_SECONDS)

    def _apply_event_batch(self) -> int:
        """Returns the number of events."""
        with self._lock, suppress(TierError):
            events = self._catalog.take_events()
            for event in events:
                if event.kind != "added":
                    self._index.remove(event.chunk)
                    if info := self._memory.infos.get(event.chunk.key):
                        self._index.add(info)
            self._index.add_leaves(
                [(event.chunk, event.token_bytes) for event in events if event.kind == "added"]
            )
            return len(events)
        return 0

    def _update_index(self, info: ChunkInfo) -> None:
        """Follow a change of `_memory`. The index ignores it if a shared tier has the chunk."""
        with suppress(TierError):
            (self._index.add if info.key in self._memory.infos else self._index.remove)(info)

    def _apply_deletions(self, tombstones: Tombstones, remaining_keys: Container[str]) -> None:
        """Runs on a poller's thread. A chunk that remains belongs to another document."""
        self._advance_epochs(tombstones)
        infos = (
            info for key, info in self._memory.infos.copy().items() if key not in remaining_keys
        )
        self.invalidate(list(filter(tombstones.is_affected, infos)))

    def _advance_epochs(self, tombstones: Tombstones) -> None:
        tenants = tombstones.tenants
        slots = {hash(tenant) % _NUM_EPOCH_SLOTS for tenant in tenants}
        with self._lock:
            for slot in range(_NUM_EPOCH_SLOTS) if None in tenants else slots:
                self._deletion_epochs[slot] += 1


def merge_hits(hit_lists: list[list[Hit]]) -> list[Hit]:
    """Remove the overlaps between the lists. Of hits on equal ranges, the first list's is kept."""
    if len(hit_lists) == 1:
        return hit_lists[0]
    merged: list[Hit] = []
    covered_end = 0
    for hit in sorted(chain.from_iterable(hit_lists), key=lambda hit: (hit.start, -hit.end)):
        if hit.end > covered_end:
            merged.append(hit.clip(covered_end, hit.end))
            covered_end = hit.end
    return merged
