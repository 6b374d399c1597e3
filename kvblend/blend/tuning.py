"""Selection of the attention adapter and its tile sizes by timing them on this device."""

import logging
import math
import platform
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import msgspec
import numpy as np
import torch

from kvblend.blend.adapter_registry import list_usable_adapters
from kvblend.blend.attention import Attention
from kvblend.blend.engine import Engine
from kvblend.blend.layout import LayerGroup
from kvblend.blend.pages import Pages
from kvblend.blend.rotation import Rope
from kvblend.blend.self_check import check_adapter
from kvblend.blend.timing import average_over_tp_ranks, make_strided_positions, measure_attention
from kvblend.chunk import compute_digest
from kvblend.utils import get_cache_directory

logger = logging.getLogger(__name__)

_NUM_QUESTION_TOKENS = 32
_PRIORITY_MARGIN = 1.1  # an adapter must be this much faster than one of the next higher priority


def select_adapter(
    engine: Engine, group: LayerGroup, adapter_name: str | None, rope: Rope, scratch: Pages
) -> type[Attention]:
    """The fastest adapter for `group` that passes the self-check. It overwrites `scratch`.

    `adapter_name` restricts the choice to one adapter's variants.
    """
    adapters = list_usable_adapters(adapter_name, group.specs, engine.dtype, engine.device)
    # Without CUDA graphs a forward pass is host-bound, so a faster kernel does not shorten it. The
    # other adapters are therefore timed only if all capturable ones fail.
    capturable = [adapter for adapter in adapters if _can_capture_graphs(engine, group, adapter)]
    uncapturable = [adapter for adapter in adapters if adapter not in capturable]
    failure = None
    seq_len = min(scratch.capacity, engine.max_model_len)
    for candidates in filter(None, (capturable, uncapturable)):
        for adapter in rank_adapters(engine, group, candidates, scratch, seq_len):
            try:
                check_adapter(engine, adapter, group, rope, scratch)
                return adapter
            except Exception as error:
                logger.warning("kvblend does not use %s: %s", adapter.__name__, error)
                # Its traceback would keep the failed check's tensors alive.
                failure = error.with_traceback(None)
    assert failure
    raise failure


def _can_capture_graphs(engine: Engine, group: LayerGroup, adapter: type[Attention]) -> bool:
    return engine.allows_cuda_graphs and adapter.create_batch(group.specs, 1, 1).is_capturable


def rank_adapters(
    engine: Engine, group: LayerGroup, adapters: list[type[Attention]], scratch: Pages, seq_len: int
) -> list[type[Attention]]:
    """The variants of `adapters`, fastest first. `adapters` is in descending order of priority.

    Overwrites `scratch`, and caches the timings in a file.
    """
    cost_multipliers = {
        variant: _PRIORITY_MARGIN**rank
        for rank, adapter in enumerate(adapters)
        for variant in adapter.list_variants(group.specs, engine.dtype, engine.device)
    }
    if len(cost_multipliers) == 1:
        return list(cost_multipliers)
    path = _get_cache_path(engine, group, scratch, seq_len)
    seconds: dict[str, float] = {}
    with suppress(OSError, msgspec.DecodeError):
        seconds = msgspec.json.decode(path.read_bytes(), type=dict[str, float])
    measured_seconds = {
        variant.__name__: _measure_adapter(engine, group, variant, scratch, seq_len)
        for variant in cost_multipliers
        if variant.__name__ not in seconds
    }
    # A failure may be transient, such as a lack of memory, so it is not cached.
    if new_seconds := {
        name: value for name, value in measured_seconds.items() if math.isfinite(value)
    }:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(msgspec.json.encode(seconds | new_seconds))
    seconds |= measured_seconds
    costs = {
        variant: average_over_tp_ranks(engine, seconds[variant.__name__]) * multiplier
        for variant, multiplier in cost_multipliers.items()
    }
    summary = ", ".join(f"{name} {1e6 * value:.0f}" for name, value in seconds.items())
    logger.info("kvblend attention, microseconds per layer at %d tokens: %s", seq_len, summary)
    return sorted(costs, key=costs.__getitem__)


def _measure_adapter(
    engine: Engine, group: LayerGroup, adapter: type[Attention], scratch: Pages, seq_len: int
) -> float:
    """Seconds for one layer of a selection pass and one of a recompute pass; inf if it fails."""
    num_queries = min(_NUM_QUESTION_TOKENS, engine.max_num_batched_tokens, seq_len)
    workloads = [
        (np.arange(seq_len - num_queries, seq_len), True),
        (make_strided_positions(engine, seq_len), False),
    ]
    try:
        batch = adapter.create_batch(group.specs, engine.max_num_batched_tokens, seq_len)
        return sum(
            measure_attention(engine, batch, scratch, positions, is_scored=is_scored)
            for positions, is_scored in workloads
        )
    except Exception as error:
        logger.warning("kvblend could not time %s: %r", adapter.__name__, error)
        return math.inf


def _get_cache_path(engine: Engine, group: LayerGroup, scratch: Pages, seq_len: int) -> Path:
    """The name is a digest of all that the timings depend on. torch's version implies Triton's."""
    device, keys = engine.device, scratch.keys[0]
    hardware = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else (platform.machine(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads())
    )
    software = (version("kvblend"), str(torch.__version__))
    layout = (str(engine.dtype), str(keys.dtype), scratch.block_size, keys.stride(1), seq_len)
    specs = [repr(spec) for spec in dict.fromkeys(group.specs)]
    name = compute_digest(hardware, software, specs, layout)
    return get_cache_directory() / "kvblend" / "attention" / f"{name[:32]}.json"
