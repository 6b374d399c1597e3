"""Measurement of the time of each part of a blend on this model and device."""

import numpy as np

from kvblend.blend.copier import SequenceCopy
from kvblend.blend.loader import ChunkLoader
from kvblend.blend.runner import ForwardRunner
from kvblend.blend.sequence import SequenceCache
from kvblend.blend.timing import (
    make_strided_positions,
    measure_attention,
    measure_forward,
    measure_seconds,
)
from kvblend.chunk import TokenIds
from kvblend.codecs import KEY_BITS, StoredKV, get_data, replace_data
from kvblend.packing import pack_kv
from kvblend.planning.cost_model import CostProfile
from kvblend.store.tiered_store import TieredStore

_CPU_FORWARD_SIZES = (4, 128, 512, 768)
_DEVICE_FORWARD_SIZES = (32, 128, 256, 512, 1024, 2048, 4096)
_CPU_MAX_SLOWDOWN = 4  # stop at a size that is this many times slower than the fastest
_CPU_CHUNK_SIZE, _DEVICE_CHUNK_SIZE = 128, 512
_NUM_CHUNKS = 4


def measure_cost_profile(
    runner: ForwardRunner,
    loader: ChunkLoader,
    store: TieredStore,
    scratch: SequenceCache,
    token_ids: TokenIds,
) -> CostProfile:
    """Overwrites `scratch`. It also runs every kernel that a request can launch."""
    engine = runner.engine
    is_cpu = engine.device.type == "cpu"
    max_size = min(len(token_ids), engine.max_num_batched_tokens)
    seconds_by_size: dict[int, float] = {}
    forward_sizes = _CPU_FORWARD_SIZES if is_cpu else _DEVICE_FORWARD_SIZES
    for size in sorted({min(size, max_size) for size in forward_sizes}):
        seconds_by_size[size] = measure_forward(runner, scratch, token_ids[:size])
        if is_cpu and seconds_by_size[size] >= _CPU_MAX_SLOWDOWN * min(seconds_by_size.values()):
            break

    positions = make_strided_positions(engine, len(token_ids))
    seconds = sum(
        measure_attention(engine, batch, pages, positions, is_scored=False) * len(batch.specs)
        for batch, pages in zip(runner.executor.batches, scratch.groups, strict=True)
    )
    pair_seconds = seconds / int(np.sum(positions + 1))

    size = min(_CPU_CHUNK_SIZE if is_cpu else _DEVICE_CHUNK_SIZE, len(token_ids))
    starts = range(0, len(token_ids) - size + 1, size)[:_NUM_CHUNKS]
    kv: dict[str, StoredKV] = {
        name: pack_kv(tensor.zero_(), store.codec) if store.codec in KEY_BITS else tensor.zero_()
        for name, tensor in engine.allocate_kv(size).items()
    }
    copies = [SequenceCopy(kv, 0, scratch, start, size, shift=1) for start in starts]
    copy_seconds = measure_seconds(engine, lambda: loader.copy(copies))
    upload_seconds = 0.0
    if uploader := loader.uploader:
        host_kv = {}
        for name, device_kv in kv.items():
            data = get_data(device_kv)
            host_data = store.allocate_on_host(data.shape, data.dtype).copy_(data)
            host_kv[name] = replace_data(device_kv, host_data)
        # One mapping per copy, because copies from the same source object share one transfer.
        uploads = [SequenceCopy(dict(host_kv), 0, scratch, start, size) for start in starts]
        upload_seconds = measure_seconds(
            engine, lambda: uploader.start(uploads, is_overlapped=False)
        )
    num_tokens = size * len(starts)
    return CostProfile(
        forward_sizes=tuple(seconds_by_size),
        forward_seconds=tuple(np.maximum.accumulate(list(seconds_by_size.values())).tolist()),
        query_key_pair_seconds=pair_seconds,
        copy_seconds=copy_seconds / num_tokens,
        upload_seconds=upload_seconds / num_tokens,
    )
