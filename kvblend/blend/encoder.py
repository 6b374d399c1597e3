"""Computing a chunk's KV after the preamble, and saving it in every tier."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvblend.blend.copier import SequenceCopy
from kvblend.blend.engine import Engine
from kvblend.blend.forward import ForwardCoroutine, ForwardRequest
from kvblend.blend.loader import ChunkLoader, Lease
from kvblend.blend.result import EncodeResult
from kvblend.blend.runner import gather_from_stages, wait_until
from kvblend.blend.sequence import SequenceCache, Tensors
from kvblend.chunk import Chunk, ChunkInfo, TokenIds
from kvblend.codecs import count_memory_bytes, get_data
from kvblend.device import Marker, retain_until_complete
from kvblend.packing import pack_kv, split_layers
from kvblend.store.documents import tombstones
from kvblend.store.tiered_store import TieredStore


class ChunkEncoder:
    def __init__(self, engine: Engine, store: TieredStore, loader: ChunkLoader) -> None:
        self._engine, self._store, self._loader = engine, store, loader
        self._preamble_kv_cache: dict[str, Tensors] = {}  # on the device, by `ChunkInfo.model`

    def clear_cache(self) -> None:
        self._preamble_kv_cache.clear()

    def encode_chunk(
        self,
        info: ChunkInfo,
        preamble_token_ids: TokenIds,
        scratch: SequenceCache,
        lease: Lease | None = None,
    ) -> ForwardCoroutine[EncodeResult]:
        """Save a chunk with `TieredStore.save`. Its KV is never taken from a request.

        If no tier has the chunk, computing it overwrites `scratch` and fills `lease`.
        """
        is_learned = tombstones.is_learned(info)
        engine, codec, lease_copy = self._engine, self._store.codec, None
        shapes = engine.get_chunk_shapes(len(info))
        num_bytes = count_memory_bytes(shapes, engine.dtype.itemsize, codec)
        can_keep = partial(self._store.can_keep_learned, num_bytes + len(info.token_bytes))
        if is_learned and not all((yield from gather_from_stages(engine, can_keep))):
            return EncodeResult(0, f"no memory tier can hold a learned chunk of {num_bytes} bytes")
        load_futures = self._loader.load_chunks([info], is_use=False)
        (load_result,) = yield from self._loader.wait_for_loads(load_futures)
        if load_result is None:
            yield from self._write_preamble(info.model, preamble_token_ids, scratch)
            start = len(preamble_token_ids)
            kv = self._store.allocate_on_host([num_bytes], torch.uint8, is_learned=is_learned)
            chunk = Chunk.from_buffer(info, kv, shapes, engine.dtype, codec)
            tensors = {name: get_data(each) for name, each in chunk.tensors.items()}
            if scratch.recurrent:
                scratch.recurrent.start_recording(start, len(info), tensors)
            pages = replace(scratch, token_ids=np.concatenate([preamble_token_ids, info.token_ids]))
            try:
                yield ForwardRequest(pages, info.token_ids, np.arange(start, start + len(info)))
            finally:  # if the job is cancelled, copies of its segments may be in flight
                retain_until_complete(kv, Marker(engine.device))
            if lease:
                lease_copy = self._loader.make_lease_copy(lease, scratch, start, len(info))
            if chunk.packing:
                self._pack_layers(scratch, start, len(info), tensors, lease_copy)
            else:
                self._loader.copy([lease_copy] if lease_copy else [])
                scratch.copy_to(start, tensors)
            if scratch.recurrent:
                scratch.recurrent.finish_recording()
        elif not (chunk := load_result.chunk).kv.is_cpu:
            kv = self._store.allocate_on_host(chunk.kv.shape, chunk.kv.dtype, is_learned=is_learned)
            chunk = replace(chunk, kv=kv.copy_(chunk.kv, non_blocking=True))
        download_marker = Marker(engine.device)
        retain_until_complete(chunk, download_marker)
        yield from wait_until(engine, download_marker.is_complete)
        chunk = replace(chunk, info=info.with_tp_rank(engine.shard))
        save_future = self._store.save(chunk, is_learned=is_learned)
        if lease and lease_copy:
            self._store.add_block_copy(chunk.info, lease.id, lease_copy.target)
        results = yield from gather_from_stages(
            engine, lambda: self._get_result(chunk, save_future.result()), save_future.done
        )
        errors = dict.fromkeys(result.error for result in results if result.error)
        return EncodeResult(sum(result.nbytes for result in results), "; ".join(errors) or None)

    def _pack_layers(
        self,
        pages: SequenceCache,
        start: int,
        num_tokens: int,
        targets: Mapping[str, Tensor],
        lease_copy: SequenceCopy | None,
    ) -> None:
        """Quantise on the device, and queue the copies to `targets`, the data of each `PackedKV`.

        The lease gets the quantised KV too, so that a result does not depend on the tier.
        """
        engine, layout = self._engine, self._engine.layout
        shapes = layout.get_kv_shapes(num_tokens)
        layer_shape = max((shape[1:] for shape in shapes.values()), key=math.prod)
        for layer_slice in split_layers((layout.last_owner + 1, *layer_shape), engine.device):
            layers = layout.all_layers[layer_slice]
            rows = {name: layout.get_rows(name, layers) for name in shapes}
            tensors = {
                name: engine.allocate_tensor((each.stop - each.start, *shapes[name][1:]))
                for name, each in rows.items()
                if each.stop > each.start
            }
            pages.copy_to(start, tensors, layers)
            packed = {name: pack_kv(kv, self._store.codec) for name, kv in tensors.items()}
            for name, kv in packed.items():
                targets[name][rows[name]].copy_(kv.data, non_blocking=True)
            if lease_copy:
                self._loader.copy([replace(lease_copy, source=packed, source_start=0)], layers)

    def _get_result(self, chunk: Chunk, reasons_by_tier: Mapping[str, str]) -> EncodeResult:
        """The result of a save on all TP ranks of this stage."""
        failures = [f"{tier}: {reason}" for tier, reason in reasons_by_tier.items()]
        counts = np.array([len(failures), 1], np.float32)
        num_failures, tp_size = self._engine.all_reduce_sum(counts)
        error = "; ".join(failures) or (
            "a tier failed on another TP rank" if num_failures else None
        )
        return EncodeResult(chunk.nbytes * int(tp_size), error)

    def _write_preamble(
        self, model_id: str, preamble_token_ids: TokenIds, pages: SequenceCache
    ) -> ForwardCoroutine[None]:
        if (kv := self._preamble_kv_cache.get(model_id)) is not None:
            self._loader.copy([SequenceCopy(kv, 0, pages, 0, len(preamble_token_ids))])
        else:
            pages = replace(pages, token_ids=preamble_token_ids)
            yield ForwardRequest(pages, preamble_token_ids, np.arange(len(preamble_token_ids)))
            if not pages.recurrent:  # a recurrent state is too large to keep on the device
                kv = pages.copy_to(0, self._engine.allocate_kv(len(preamble_token_ids)))
                self._preamble_kv_cache[model_id] = kv
