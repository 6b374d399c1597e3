"""Requests and block pools like the engine's own, outside its scheduler."""

from collections.abc import Callable
from typing import Any

from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.request import Request


class ScratchPrefixCache:
    """An empty pool of the class of `block_pool`, with the engine's hash function."""

    def __init__(self, config: VllmConfig, block_pool: Any, num_blocks: int) -> None:
        """Create it before the engine has requests: it initializes vLLM's first hash."""
        self.block_size: int = block_pool.hash_block_size
        hash_function = get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)
        init_none_hash(hash_function)
        self._hasher: Callable[..., Any] = get_request_block_hasher(self.block_size, hash_function)
        self._pool = type(block_pool)(
            num_blocks + 1, enable_caching=True, hash_block_size=self.block_size
        )

    def create_request(self, token_ids: list[int]) -> Request:
        return Request("self-check", token_ids, SamplingParams(), None, block_hasher=self._hasher)

    def generate_and_cache(self, request: Request, output_token_ids: list[int]) -> None:
        """Append the output, then cache all full blocks as vLLM does after computing them."""
        request.append_output_token_ids(output_token_ids)
        blocks = self._pool.get_new_blocks(request.num_tokens // self.block_size)
        self._pool.cache_full_blocks(request, blocks, 0, len(blocks), self.block_size, 0)

    def is_cached(self, block_hash: bytes) -> bool:
        return bool(self._pool.get_cached_block(block_hash, [0]))
