"""A worker's start-up: self-check, choice of adapter and execution mode, and measurements."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from kvblend.blend.blender import Blender
from kvblend.blend.context_offset import measure_context_offset
from kvblend.blend.copier import Copier
from kvblend.blend.encoder import ChunkEncoder
from kvblend.blend.engine import Engine
from kvblend.blend.loader import ChunkLoader
from kvblend.blend.modes import select_execution_mode
from kvblend.blend.profiling import measure_cost_profile
from kvblend.blend.rope import measure_ropes
from kvblend.blend.runner import ForwardRunner
from kvblend.blend.self_check import check_key_rotation, check_recompute
from kvblend.blend.sequence import BlockIds, SequenceCache
from kvblend.blend.tuning import select_adapter
from kvblend.matching.namespace import Tokenizer, get_preamble_token_ids
from kvblend.planning.cost_model import CostProfile
from kvblend.store.tiered_store import TieredStore


@dataclass(frozen=True)
class BlendRuntime:
    """The components of one TP rank. `runner` runs the coroutines of `blender` and `encoder`."""

    runner: ForwardRunner
    loader: ChunkLoader
    blender: Blender
    encoder: ChunkEncoder
    startup_profile: CostProfile

    @property
    def cost_profile(self) -> CostProfile:
        """`startup_profile`, with the current load rate of the shared tiers."""
        return replace(self.startup_profile, load_seconds=self.loader.load_seconds_per_token)


def create_runtime(
    engine: Engine,
    store: TieredStore,
    tokenizer: Tokenizer,
    adapter_name: str | None,
    scratch: SequenceCache,
    get_pages: Callable[[BlockIds], SequenceCache] | None = None,
    *,
    has_cost_model: bool = True,
    has_context_offset: bool = True,
) -> BlendRuntime:
    """Overwrites `scratch`. Raises `UnsupportedError` if the self-check fails.

    `get_pages` maps block ids of the engine's cache to pages, if the engine grants leases.
    """
    preamble_token_ids = get_preamble_token_ids("passage", tokenizer)
    probe_token_ids = preamble_token_ids[-6:-2].tolist()
    ropes = measure_ropes(engine, probe_token_ids)
    check_key_rotation(engine, ropes, probe_token_ids)
    sample_token_ids = np.resize(preamble_token_ids, min(scratch.capacity, engine.max_model_len))
    adapters = [
        select_adapter(engine, group, adapter_name, rope, pages)
        for group, rope, pages in zip(engine.layout.groups, ropes, scratch.groups, strict=True)
    ]
    runner = ForwardRunner(engine, adapters)
    check_recompute(runner, scratch, sample_token_ids)
    copier = Copier(engine.layout, adapters, ropes)
    loader = ChunkLoader(engine, store, copier, get_pages)
    if loader.uploader:
        runner.executor.wait_for_layer_load = loader.uploader.wait_for_layer_load
    select_execution_mode(runner, scratch, sample_token_ids)
    profile = CostProfile()
    if has_cost_model:
        profile = measure_cost_profile(runner, loader, store, scratch, sample_token_ids)
    encoder, context_offset = ChunkEncoder(engine, store, loader), None
    if has_context_offset:
        context_offset = measure_context_offset(runner, copier, tokenizer, scratch)
    blender = Blender(engine, loader, context_offset)
    return BlendRuntime(runner, loader, blender, encoder, profile)
