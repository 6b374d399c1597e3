"""The check that salting a block hash isolates blended blocks in this version's prefix cache."""

from typing import TYPE_CHECKING

from kvblend.errors import UnsupportedError
from kvblend_vllm.compat.prefix_cache import ScratchPrefixCache
from kvblend_vllm.compat.scheduler import BlockPool, get_block_hashes, salt_block_hash

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_NUM_PROMPT_BLOCKS, _NUM_BLOCKS = 3, 5  # the rest are generated
_SALTED_INDEX = 1


def check_hash_salting(config: VllmConfig, block_pool: BlockPool) -> None:
    """Call before the engine has requests. `block_pool` is not modified."""
    if not config.cache_config.enable_prefix_caching:
        return
    try:
        actual = _list_hit_blocks(ScratchPrefixCache(config, block_pool, _NUM_BLOCKS))
    except Exception as error:
        raise UnsupportedError(
            f"self-check failed: block hashes cannot be salted in this version of vLLM: {error!r}"
        ) from error
    exact_blocks = list(range(_SALTED_INDEX))
    expected = {
        "no salt": exact_blocks,
        "another salt": exact_blocks,
        "the same salt": list(range(_NUM_BLOCKS)),
    }
    for name, hit_blocks in actual.items():
        if hit_blocks != expected[name]:
            raise UnsupportedError(
                "self-check failed: salting does not isolate blended blocks in this version of "
                f"vLLM: a request with {name} hits blocks {hit_blocks}, expected {expected[name]}"
            )


def _list_hit_blocks(cache: ScratchPrefixCache) -> dict[str, list[int]]:
    """Cache a salted request, and look up its tokens with each salt."""
    token_ids = list(range(_NUM_BLOCKS * cache.block_size))
    prompt_len = _NUM_PROMPT_BLOCKS * cache.block_size + 1
    blended = cache.create_request(token_ids[:prompt_len])
    salt_block_hash(blended, _SALTED_INDEX, b"a")
    cache.generate_and_cache(blended, token_ids[prompt_len:])
    hit_blocks = {}
    for name, salt in {"no salt": None, "another salt": b"b", "the same salt": b"a"}.items():
        request = cache.create_request(list(token_ids))
        if salt:
            salt_block_hash(request, _SALTED_INDEX, salt)
        hashes = enumerate(get_block_hashes(request))
        hit_blocks[name] = [index for index, each in hashes if cache.is_cached(each)]
    return hit_blocks
