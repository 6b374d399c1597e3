"""A worker's start-up. It uses vLLM's KV cache as scratch memory, before any request has blocks."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any, get_args

import torch

from kvblend.blend.startup import BlendRuntime, create_runtime
from kvblend.codecs import CodecName, count_memory_bytes
from kvblend.config import Settings
from kvblend.matching.namespace import get_preamble_token_ids
from kvblend.store.base import GIB
from kvblend.store.tiered_store import TieredStore
from kvblend.utils import cdiv
from kvblend_vllm.compat.common import load_tokenizer, logger
from kvblend_vllm.compat.kv_cache_groups import BlockSizes
from kvblend_vllm.compat.layers import get_kv_sharing_target
from kvblend_vllm.compat.worker import allow_jit_compilation
from kvblend_vllm.metadata import WorkerProperties
from kvblend_vllm.worker.engine import VllmEngine
from kvblend_vllm.worker.memory_reservation import MEMORY_RESERVATION
from kvblend_vllm.worker.model_cache import ModelCache
from kvblend_vllm.worker.self_check import ModelIntegrityCheck, check_against_vllm

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_CPU_SCRATCH_TOKENS, _DEVICE_SCRATCH_TOKENS = 1024, 16384  # for the self-check and profiling
# Of the smallest memory tier. Prefetched chunks that it evicts stay in memory beyond its capacity.
_PREFETCH_RATIO = 1 / 4
_SHORT_CHUNK_TOKENS = 49  # the fewest that have a recurrent segment, so the most bytes per token


def initialize_worker(
    config: VllmConfig, settings: Settings, engine: VllmEngine, kv_cache_config: Any
) -> tuple[ModelCache, TieredStore, BlendRuntime]:
    """Call after vLLM has compiled the model and captured its graphs."""
    MEMORY_RESERVATION.release(settings, engine.device)
    is_cpu, block_sizes = engine.device.type == "cpu", BlockSizes.from_config(kv_cache_config)
    free_bytes = 0 if is_cpu else torch.cuda.mem_get_info(engine.device)[0]
    num_tokens = _CPU_SCRATCH_TOKENS if is_cpu else _DEVICE_SCRATCH_TOKENS
    num_tokens, block_ids = _choose_scratch_blocks(
        block_sizes, kv_cache_config.num_blocks, num_tokens
    )
    tokenizer = load_tokenizer(config)
    with (
        torch.inference_mode(),
        allow_jit_compilation(),
        _forward_core_logs(),
        ExitStack() as on_failure,
    ):
        kv_cache = ModelCache(engine, block_sizes, block_ids)
        token_ids = get_preamble_token_ids("passage", tokenizer)
        integrity_check = ModelIntegrityCheck(engine, token_ids)
        check_against_vllm(engine, kv_cache, block_ids, token_ids)
        integrity_check.check_early_stops()
        store = on_failure.enter_context(closing(TieredStore(settings, engine.device)))
        with kv_cache.open(block_ids, 0, num_tokens) as scratch:
            runtime = create_runtime(
                *(engine, store, tokenizer, settings.attention, scratch, kv_cache.get_pages),
                # A pipeline stage starts on sample inputs, so it cannot run the offset's passages.
                has_context_offset=not engine.stage,
            )
        integrity_check.check_unchanged()
        # Each layer's tensor may also hold the blocks of other groups.
        all_ids = [list(chain([0], *block_ids))] * len(block_ids)
        kv_cache.zero_blocks(engine.attention_layers, all_ids, 0)
        on_failure.pop_all()
    if not is_cpu:
        torch.cuda.empty_cache()  # memory that the checks and the side streams left cached
        used_bytes = free_bytes - torch.cuda.mem_get_info(engine.device)[0]
        logger.info("kvblend holds %.2f GiB of device memory", used_bytes / GIB)
    logger.info(
        "kvblend passed its self-check. Attention: %s. Execution mode: %s. %s",
        ", ".join(dict.fromkeys(adapter.__name__ for adapter in runtime.runner.adapters)),
        runtime.runner.executor.mode,
        runtime.cost_profile,
    )
    return kv_cache, store, runtime


def get_worker_properties(engine: VllmEngine, settings: Settings) -> WorkerProperties:
    # `device_gib` selects a device tier of a fixed size instead of leases.
    has_default_tiers = settings.host_gib > 0 and settings.device_gib == 0
    can_lease = engine.has_device_memory and not (engine.recurrent_specs or engine.stage)
    min_capacity_gib = min(filter(None, (settings.host_gib, settings.device_gib)), default=0)
    return WorkerProperties(
        accepts_leases=can_lease and has_default_tiers,
        needs_calibration=engine.needs_calibration,
        zeroes_draft_kv=not all(map(get_kv_sharing_target, engine.zeroed_draft_layers)),
        max_prefetch_bytes=int(min_capacity_gib * GIB * _PREFETCH_RATIO),
        bytes_per_token={
            codec: _get_bytes_per_token(engine, codec) for codec in get_args(CodecName)
        },
    )


def _get_bytes_per_token(engine: VllmEngine, codec: CodecName) -> int:
    shapes = engine.get_chunk_shapes(_SHORT_CHUNK_TOKENS)
    return cdiv(count_memory_bytes(shapes, engine.dtype.itemsize, codec), _SHORT_CHUNK_TOKENS)


def _choose_scratch_blocks(
    block_sizes: BlockSizes, num_blocks: int, max_num_tokens: int
) -> tuple[int, list[list[int]]]:
    """The capacity in tokens, and each group's blocks. Block 0 is vLLM's null block."""
    first_id = 1 + len(block_sizes.recurrent_group_ids)
    num_tokens = min(max_num_tokens, block_sizes.get_capacity(num_blocks - first_id))
    # Descending, so that the self-check fails for a kernel that ignores the block table.
    descending_ids = range(first_id, first_id + block_sizes.count_blocks(num_tokens))[::-1]
    block_ids = block_sizes.split_blocks(descending_ids, num_tokens)
    for block_id, group_id in enumerate(block_sizes.recurrent_group_ids, 1):
        block_ids[group_id] = [block_id]
    return num_tokens, block_ids


@contextmanager
def _forward_core_logs() -> Iterator[None]:
    """Send the core's log records to vLLM's handlers, at vLLM's log level."""
    core_logger = logging.getLogger("kvblend")
    parent, core_logger.parent = core_logger.parent, logger
    core_logger.setLevel(core_logger.level)  # clears the cached levels
    try:
        yield
    finally:
        core_logger.parent = parent
        core_logger.setLevel(core_logger.level)
