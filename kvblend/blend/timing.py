"""Timing at start-up, when the host may synchronise with the device."""

import time
from collections.abc import Callable

import numpy as np
import torch

from kvblend.blend.batch import BatchAttention
from kvblend.blend.engine import Engine
from kvblend.blend.forward import ForwardCoroutine, ForwardRequest, Scoring
from kvblend.blend.pages import Pages, Positions
from kvblend.blend.runner import ForwardRunner
from kvblend.blend.sequence import SequenceCache
from kvblend.chunk import TokenIds
from kvblend.device import synchronize

_NUM_DEVICE_LAYERS = 8  # consecutive launches overlap their latency, as in a forward pass


def measure_seconds(engine: Engine, function: Callable[[], object], num_rounds: int = 0) -> float:
    """The minimum over several rounds, because the first also compiles kernels."""
    durations = []
    for _ in range(num_rounds or (2 if engine.device.type == "cpu" else 4)):
        synchronize(engine.device)
        start = time.perf_counter()
        function()
        synchronize(engine.device)
        durations.append(time.perf_counter() - start)
    return min(durations)


def average_over_tp_ranks(engine: Engine, seconds: float) -> float:
    """All TP ranks must base their decisions on the same measurement."""
    total_seconds, tp_size = engine.all_reduce_sum(np.array([seconds, 1], np.float32))
    return float(total_seconds / tp_size)


def run_forward(runner: ForwardRunner, request: ForwardRequest) -> None:
    def yield_request() -> ForwardCoroutine[None]:
        yield request

    runner.run_to_completion(yield_request())


def measure_forward(
    runner: ForwardRunner, scratch: SequenceCache, token_ids: TokenIds, num_rounds: int = 0
) -> float:
    """Seconds for a forward pass over `token_ids` from position 0. Overwrites `scratch`."""
    request = ForwardRequest(scratch, token_ids, np.arange(len(token_ids)))
    seconds = measure_seconds(runner.engine, lambda: run_forward(runner, request), num_rounds)
    return average_over_tp_ranks(runner.engine, seconds)


def measure_attention(
    engine: Engine, batch: BatchAttention, scratch: Pages, positions: Positions, *, is_scored: bool
) -> float:
    """Seconds on this TP rank for one layer's attention over random KV. Overwrites `scratch`."""
    seq_len = int(positions[-1]) + 1
    layer = max(
        range(len(batch.specs)),
        key=lambda index: batch.specs[index].window or seq_len,
    )
    spec, device = batch.specs[layer], engine.device
    generator = torch.Generator(device).manual_seed(0)  # the global one belongs to the engine

    def make_random_tensor(*shape: int) -> torch.Tensor:
        return torch.randn(
            (*shape, spec.head_size), generator=generator, dtype=engine.dtype, device=device
        )

    scratch.write(
        layer,
        scratch.get_block_offsets(np.arange(seq_len)),
        *make_random_tensor(2, seq_len, spec.kv_heads),
    )
    queries, out = make_random_tensor(2, len(positions), spec.heads)
    tensors = (queries, *make_random_tensor(2, len(positions), spec.kv_heads), out)
    scoring = Scoring(0, torch.zeros(seq_len, device=device)) if is_scored else None
    num_layers = 1 if device.type == "cpu" else _NUM_DEVICE_LAYERS

    def run_layers() -> None:
        for _ in range(num_layers):
            batch.forward(layer, tensors, is_scored=is_scored, needs_output=True)

    batch.prepare(
        [ForwardRequest(scratch, np.zeros(len(positions), np.int32), positions, scoring=scoring)]
    )
    seconds = measure_seconds(engine, run_layers)
    batch.finish()
    return seconds / num_layers


def make_strided_positions(engine: Engine, seq_len: int) -> Positions:
    """A tenth of the positions, evenly spaced, as in a recompute pass."""
    stride = max(10, seq_len // engine.max_num_batched_tokens + 1)
    return np.arange((seq_len - 1) % stride, seq_len, stride)
