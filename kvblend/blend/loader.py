"""Loading stored chunks from the tiers, and writing their KV to a sequence's pages."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from kvblend.blend.copier import Copier, SequenceCopy
from kvblend.blend.engine import Engine
from kvblend.blend.forward import ForwardCoroutine
from kvblend.blend.runner import gather_from_stages, wait_until
from kvblend.blend.sequence import BlockIds, SequenceCache, Tensors
from kvblend.blend.upload import Uploader
from kvblend.chunk import ChunkInfo
from kvblend.codecs import get_data
from kvblend.device import Marker
from kvblend.matching.index import Hit
from kvblend.store.base import LoadResult
from kvblend.store.tiered_store import TieredStore

_CPU_MAX_COPY_TOKENS_PER_STEP = 8192  # copying more in one step would stall other requests


@dataclass(frozen=True)
class Lease:
    """Blocks of the engine's cache that hold one chunk, or may be filled with it.

    They are valid only while the coroutine that was given the lease runs.
    """

    id: int
    block_ids: BlockIds


type Leases = Mapping[str, Lease]  # by the key of the chunk on TP rank 0


@dataclass(frozen=True)
class ChunkSource:
    """The KV of a hit's chunk, and the tier that supplied it."""

    kv: Tensors | SequenceCache  # as `SequenceCopy.source`
    tier: str


@dataclass(frozen=True)
class PendingLoad:
    hits: Sequence[Hit]
    leased_sources: dict[str, ChunkSource]  # the chunks that are in leased blocks, by key
    futures: dict[str, Future[LoadResult | None]]  # the other chunks


class ChunkLoader:
    """`get_pages` maps leased block ids to pages. Every method must be called on all TP ranks."""

    def __init__(
        self,
        engine: Engine,
        store: TieredStore,
        copier: Copier,
        get_pages: Callable[[BlockIds], SequenceCache] | None = None,
    ) -> None:
        self._engine, self._store, self._get_pages = engine, store, get_pages
        self.copy = copier.copy
        self.uploader = Uploader(engine, self.copy) if engine.has_device_memory else None
        self.load_seconds_per_token = 0.0  # from the shared tiers; an exponential moving average

    def load_chunks(
        self, infos: Sequence[ChunkInfo], *, is_use: bool = True
    ) -> list[Future[LoadResult | None]]:
        """Start loading this worker's part of the chunks. Updates `load_seconds_per_token`."""
        start_time = time.perf_counter()
        rank_infos = [info.with_tp_rank(self._engine.shard) for info in infos]
        futures = self._store.load(rank_infos, is_use=is_use)
        pending_sizes = {
            future: len(info)
            for info, future in zip(infos, futures, strict=True)
            if not future.done()
        }
        num_tokens = sum(pending_sizes.values())

        def update_rate(future: Future[LoadResult | None]) -> None:
            # A future references its callback, so this entry would hold its chunk in a cycle.
            del pending_sizes[future]
            if not pending_sizes:
                seconds = (time.perf_counter() - start_time) / num_tokens
                self.load_seconds_per_token = (self.load_seconds_per_token + seconds) / 2

        for future in list(pending_sizes):
            future.add_done_callback(update_rate)
        return futures

    def wait_for_loads(
        self, futures: Sequence[Future[LoadResult | None]]
    ) -> ForwardCoroutine[list[LoadResult | None]]:
        """The results, with None for a chunk that any worker failed to load."""
        is_loaded_by_stage = yield from gather_from_stages(
            self._engine,
            lambda: self._engine.all_reduce_and([each.result() is not None for each in futures]),
            lambda: are_all_done(futures),
        )
        return [
            future.result() if all(is_loaded) else None
            for future, *is_loaded in zip(futures, *is_loaded_by_stage, strict=True)
        ]

    def start_load(
        self, hits: Sequence[Hit], leases: Leases, *, is_use: bool = True
    ) -> PendingLoad:
        """Start loading the chunks of `hits` that are not in leased blocks on all TP ranks."""
        infos = {hit.info.key: hit.info for hit in hits}
        shard = self._engine.shard
        leased_pages = {
            key: self._store.find_block_copy(info.with_tp_rank(shard), leases[key].id, is_use)
            for key, info in infos.items()
            if key in leases
        }
        is_cached = self._engine.all_reduce_and(
            [pages is not None for pages in leased_pages.values()]
        )
        leased_sources = {
            key: ChunkSource(pages, "device")
            for (key, pages), flag in zip(leased_pages.items(), is_cached, strict=True)
            if flag and pages
        }
        missing_infos = {key: info for key, info in infos.items() if key not in leased_sources}
        load_futures = self.load_chunks(list(missing_infos.values()), is_use=is_use)
        futures = dict(zip(missing_infos, load_futures, strict=True))
        return PendingLoad(hits, leased_sources, futures)

    def finish_load(self, load: PendingLoad) -> ForwardCoroutine[list[tuple[Hit, ChunkSource]]]:
        """Wait for `load`. Returns the hits whose chunks were loaded."""
        results = yield from self.wait_for_loads(list(load.futures.values()))
        sources = load.leased_sources | {
            key: ChunkSource(result.chunk.tensors, result.tier)
            for key, result in zip(load.futures, results, strict=True)
            if result
        }
        return [(hit, sources[hit.info.key]) for hit in load.hits if hit.info.key in sources]

    def make_lease_copy(
        self, lease: Lease, source: Tensors | SequenceCache, start: int, num_tokens: int
    ) -> SequenceCopy:
        assert self._get_pages, "an engine that grants leases must pass `get_pages`"
        return SequenceCopy(source, start, self._get_pages(lease.block_ids), 0, num_tokens)

    @contextmanager
    def write_hits(
        self,
        loaded_hits: Sequence[tuple[Hit, ChunkSource]],
        pages: SequenceCache,
        num_preamble_tokens: int,
        leases: Leases,
        *,
        is_overlapped: bool,
    ) -> Iterator[ForwardCoroutine[None]]:
        """Write the hits to `pages`, and fill the empty leases. Run the yielded coroutine first.

        With `is_overlapped`, only forward passes may read `pages` within the block, because
        uploads from the host are still in flight.
        """
        copies = [
            SequenceCopy(
                *(source.kv, hit.offset, pages, hit.start, len(hit)),
                shift=hit.start - hit.offset - num_preamble_tokens,
            )
            for hit, source in loaded_hits
        ]
        lease_copies = {
            hit.info: self.make_lease_copy(leases[hit.info.key], source.kv, 0, len(hit.info))
            for hit, source in loaded_hits
            if hit.info.key in leases and not isinstance(source.kv, SequenceCache)
        }
        uploads: list[SequenceCopy] = []
        local_copies: list[SequenceCopy] = []
        for copy in (*copies, *lease_copies.values()):
            is_upload = self.uploader and _is_on_host(copy.source)
            (uploads if is_upload else local_copies).append(copy)
        marker = None
        if self.uploader and uploads:
            marker = self.uploader.start(uploads, is_overlapped=is_overlapped)
        try:
            yield self._write_local(local_copies, None if is_overlapped else marker, is_overlapped)
        finally:
            if self.uploader and marker:
                self.uploader.join(marker)
        for info, lease_copy in lease_copies.items():
            rank_info = info.with_tp_rank(self._engine.shard)
            self._store.add_block_copy(rank_info, leases[info.key].id, lease_copy.target)

    def _write_local(
        self, copies: list[SequenceCopy], upload_marker: Marker | None, is_overlapped: bool
    ) -> ForwardCoroutine[None]:
        if self._engine.device.type == "cpu":
            start_index = num_tokens = 0
            for index, copy in enumerate(copies):
                if num_tokens >= _CPU_MAX_COPY_TOKENS_PER_STEP:
                    self.copy(copies[start_index:index])
                    start_index, num_tokens = index, 0
                    yield None
                num_tokens += copy.num_tokens
            copies = copies[start_index:]
        self.copy(copies)
        if not is_overlapped:
            # Poll, so that the compute stream can run other requests during the upload.
            yield from wait_until(
                self._engine, lambda: upload_marker is None or upload_marker.is_complete()
            )


def _is_on_host(source: Tensors | SequenceCache) -> bool:
    return not isinstance(source, SequenceCache) and get_data(next(iter(source.values()))).is_cpu


def are_all_done(futures: Sequence[Future[Any]]) -> bool:
    return all(future.done() for future in futures)
