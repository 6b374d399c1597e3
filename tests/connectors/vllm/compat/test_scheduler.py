"""What `kvblend_vllm.compat` assumes of vLLM, checked on real vLLM."""

import pytest

from kvblend.errors import UnsupportedError
from kvblend_vllm.compat import scheduler
from tests.connectors.vllm.helpers import (
    BLOCK_SIZE,
    A,
    assert_implements,
    cache_blocks,
    make_block_pool,
    make_vllm_request,
)

pytestmark = pytest.mark.vllm


def test_a_salt_changes_its_block_and_all_later_ones_including_generated_blocks():
    exact, salted, same_salt, other_salt = (make_vllm_request(A) for _ in range(4))
    for request, salt in ((salted, b"a"), (same_salt, b"a"), (other_salt, b"b")):
        scheduler.salt_block_hash(request, 3, salt)
    for request in (exact, salted, same_salt, other_salt):
        request.append_output_token_ids([7] * 2 * BLOCK_SIZE)
    expected, actual = scheduler.get_block_hashes(exact), scheduler.get_block_hashes(salted)
    assert len(actual) == len(expected) == (len(A) + 2 * BLOCK_SIZE) // BLOCK_SIZE
    assert actual[:3] == expected[:3]
    assert not set(actual[3:]) & {*expected, *scheduler.get_block_hashes(other_salt)}
    assert actual == scheduler.get_block_hashes(same_salt)


def test_the_block_pool_caches_blocks_under_their_salted_hashes():
    block_pool, exact, salted = make_block_pool(20), make_vllm_request(A), make_vllm_request(A)
    assert_implements(block_pool, scheduler.BlockPool)
    scheduler.salt_block_hash(salted, 3, b"salt")
    blocks = cache_blocks(block_pool, salted)
    assert_implements(blocks[0], scheduler.KVCacheBlock)
    assert block_pool.get_num_free_blocks() == block_pool.num_gpu_blocks - 1 == 20
    assert block_pool.get_cached_block(salted.block_hashes[-1], [0]) == [blocks[-1]]
    is_hit = [bool(block_pool.get_cached_block(key, [0])) for key in exact.block_hashes]
    assert is_hit == [True] * 3 + [False] * (len(blocks) - 3)


def test_restored_hashes_equal_those_of_an_exact_request():
    request = make_vllm_request(A)
    scheduler.salt_block_hash(request, 3, b"salt")
    scheduler.restore_block_hashes(request)
    assert request.block_hashes == make_vllm_request(A).block_hashes


def test_uncached_free_blocks_are_allocated_before_cached_ones():
    block_pool, request = make_block_pool(20), make_vllm_request(A)
    num_uncached = 20 - len(cache_blocks(block_pool, request))
    assert scheduler.count_uncached_free_blocks(block_pool, 3) == 3
    assert scheduler.count_uncached_free_blocks(block_pool, 20) == num_uncached
    block_pool.get_new_blocks(num_uncached)
    assert block_pool.get_cached_block(request.block_hashes[-1], [0])


def test_the_external_part_of_the_cached_tokens_can_be_corrected():
    request = make_vllm_request(A)
    request.prefill_stats.set(len(A), 32, 150)
    scheduler.set_num_external_cached_tokens(request, 100)
    assert request.take_prefill_stats().num_cached_tokens == 132


def test_no_scheduler_is_found_outside_its_constructor():
    """`test_operation.py` tests `SchedulerView` and `SaltedEventFilter` on a running engine."""
    with pytest.raises(UnsupportedError, match="cannot find the scheduler"):
        scheduler.SchedulerView()
