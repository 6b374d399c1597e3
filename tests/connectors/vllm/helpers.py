"""Prompts for tiny models, and vLLM's scheduler objects without an engine."""

from itertools import chain
from types import SimpleNamespace
from typing import get_protocol_members

from tests.utils.models import random_token_ids

A, B, C = (random_token_ids(200, seed) for seed in range(3))
RATIO = {"recompute_ratio": 0.2}
BLOCK_SIZE = 16


def make_prompt(*documents, seed=0):
    """8 tokens before the documents and 12 after them, all of which depend on `seed`."""
    body = chain.from_iterable(documents)
    return [*random_token_ids(8, 100 + seed), *body, *random_token_ids(12, 200 + seed)]


def get_blender():
    return get_worker()._runtime.blender


def make_block_pool(num_free_blocks):
    from vllm.v1.core.block_pool import BlockPool

    return BlockPool(num_free_blocks + 1, enable_caching=True, hash_block_size=BLOCK_SIZE)


def make_isolation(block_pool, block_size):
    """For a model with one KV cache group, which keeps every position."""
    from kvblend_vllm.compat.scheduler import CachedGroup, SaltedEventFilter
    from kvblend_vllm.scheduler.prefix_cache import PrefixCacheIsolation

    group_manager = SimpleNamespace(get_num_skipped_tokens=lambda _: 0)
    coordinator = SimpleNamespace(single_type_managers=[group_manager])
    manager = SimpleNamespace(block_pool=block_pool, coordinator=coordinator, max_model_len=1024)
    group = CachedGroup(manager, [block_size])
    return PrefixCacheIsolation(group, SaltedEventFilter(block_pool), enable_prefix_caching=True)


def make_vllm_request(token_ids):
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.request import Request

    init_none_hash(sha256)
    hasher = get_request_block_hasher(BLOCK_SIZE, sha256)
    return Request("request", list(token_ids), SamplingParams(), None, block_hasher=hasher)


def cache_blocks(block_pool, request):
    """Compute and free `request`, as far as the prefix cache can tell. Returns its blocks."""
    blocks = block_pool.get_new_blocks(request.num_tokens // BLOCK_SIZE)
    block_pool.cache_full_blocks(request, blocks, 0, len(blocks), BLOCK_SIZE, 0)
    block_pool.free_blocks(reversed(blocks))
    return blocks


def assert_implements(instance, protocol):
    assert [name for name in get_protocol_members(protocol) if not hasattr(instance, name)] == []


def get_worker():
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    return get_kv_transfer_group()._worker


def finish_requests(engine):
    outputs = {}
    while engine.llm.llm_engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in engine.llm.llm_engine.step()}
    return outputs


def make_pipeline_arguments(pp_size):
    """The native build allocates the buffers for a stage's inputs only if it compiles the model."""
    return {
        "pipeline_parallel_size": pp_size,
        "distributed_executor_backend": "mp",
        "enforce_eager": False,
        "compilation_config": {"mode": 2, "backend": "eager"},
    }
