"""A stage's start-up. It precedes vLLM's first step, so collectives over the stages may block."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kvblend.blend.reference import compute_attention
from kvblend.blend.startup import BlendRuntime
from kvblend.chunk import TokenIds
from kvblend.config import Settings
from kvblend.errors import UnsupportedError
from kvblend.matching.namespace import get_preamble_token_ids
from kvblend.store.tiered_store import TieredStore
from kvblend_vllm.compat.common import load_tokenizer
from kvblend_vllm.compat.pipeline import Stage, create_stage_group
from kvblend_vllm.compat.worker import allow_jit_compilation
from kvblend_vllm.worker.engine import VllmEngine
from kvblend_vllm.worker.model_cache import ModelCache
from kvblend_vllm.worker.pipeline.channel import StageChannel
from kvblend_vllm.worker.pipeline.evictions import EvictionReplicator
from kvblend_vllm.worker.pipeline.stages import StagePipeline
from kvblend_vllm.worker.startup import initialize_worker

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def initialize_stage(
    config: VllmConfig, settings: Settings, engine: VllmEngine, kv_cache_config: Any
) -> tuple[ModelCache, TieredStore, BlendRuntime]:
    """`initialize_worker` on this stage's layers alone. It then sets `engine.pipeline`."""
    stage = engine.stage
    assert stage
    channel = StageChannel(create_stage_group())
    token_ids = get_preamble_token_ids("passage", load_tokenizer(config))
    # In each round, one stage computes the sample inputs of the next.
    for pp_rank in range(channel.pp_size - 1):
        compute = partial(_compute_sample_outputs, engine, stage, token_ids, pp_rank)
        outputs = channel.exchange(_call_on_all_stages(channel, compute))[pp_rank]
        if stage.pp_rank == pp_rank + 1:
            stage.sample_inputs = outputs.to(engine.device)
    kv_cache, store, runtime = _call_on_all_stages(
        channel, partial(initialize_worker, config, settings, engine, kv_cache_config)
    )
    kv_cache.max_open_tokens = min(channel.exchange(kv_cache.max_open_tokens))
    engine.has_uncalibrated_stage = any(channel.exchange(engine.needs_calibration))
    engine.pipeline = StagePipeline(
        stage,
        channel,
        EvictionReplicator(store, engine.shard),
        engine.device,
        channel.exchange(len(engine.attention_specs)),
        config.max_concurrent_batches,
    )
    return kv_cache, store, runtime


def _call_on_all_stages[T](channel: StageChannel, function: Callable[[], T]) -> T:
    """Raises on all stages if `function` raises on any, so that none waits for a failed one."""
    try:
        result = function()
    except Exception as error:
        channel.exchange(f"{type(error).__name__}: {error}")
        raise
    for pp_rank, message in enumerate(channel.exchange(None)):
        if message:
            raise UnsupportedError(f"kvblend failed on pipeline stage {pp_rank}: {message}")
    return result


def _compute_sample_outputs(
    engine: VllmEngine, stage: Stage, token_ids: TokenIds, pp_rank: int
) -> Tensor | None:
    """The output of stage `pp_rank` for `token_ids`, on the host. Other stages return None."""
    if stage.pp_rank != pp_rank:
        return None

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
        out.copy_(compute_attention(engine.attention_specs[layer], queries, keys, values)[0])

    token_ids = token_ids[: min(engine.max_num_batched_tokens, engine.max_model_len)]
    inputs = torch.tensor(token_ids, dtype=torch.long, device=engine.device)
    with allow_jit_compilation(), stage.use_inputs(None if stage.is_first else stage.sample_inputs):
        outputs = engine.run_model(inputs, torch.arange(len(inputs), device=engine.device), attend)
    assert outputs is not None
    return outputs.cpu()
