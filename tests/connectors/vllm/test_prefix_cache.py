"""`PrefixCacheIsolation` on vLLM's own requests and block pool."""

import pytest

from kvblend.chunk import ChunkInfo, as_token_ids
from kvblend.config import Options
from kvblend.matching.index import Hit
from kvblend.planning.plan import make_plan
from tests.connectors.vllm.helpers import (
    BLOCK_SIZE,
    A,
    B,
    cache_blocks,
    make_block_pool,
    make_isolation,
    make_vllm_request,
)

OPTIONS = Options()
HIT = Hit(ChunkInfo("model", "tenant", "document", b""), 2 * BLOCK_SIZE + 3, 150)


@pytest.fixture
def block_pool():
    return make_block_pool(100)


@pytest.fixture
def isolation(block_pool):
    return make_isolation(block_pool, BLOCK_SIZE)


def start_blend(isolation, prompt):
    request, token_ids = make_vllm_request(prompt), as_token_ids(prompt)
    chain = isolation.create_chain(request, token_ids)
    isolation.add_blend(request, chain, make_plan(token_ids, [HIT]), OPTIONS)
    isolation.salt_block_hashes()
    return request, chain


def find_previous_turn(isolation, prompt, options=OPTIONS):
    return isolation.find_previous_turn(
        make_vllm_request(prompt).block_hashes, as_token_ids(prompt), options
    )


def test_hashes_differ_from_the_first_blended_block_on_and_between_blends(isolation):
    exact = make_vllm_request(A).block_hashes
    first, second = (start_blend(isolation, A)[0].block_hashes for _ in range(2))
    assert first[:2] == second[:2] == exact[:2]
    assert len({*first[2:], *second[2:], *exact[2:]}) == 3 * len(exact[2:])


def test_a_continuation_inherits_the_hashes_and_the_matched_count(isolation):
    blended, chain = start_blend(isolation, A)
    assert find_previous_turn(isolation, A + B) is chain
    request = make_vllm_request(A + B)
    continued = isolation.create_chain(request, as_token_ids(A + B))
    isolation.inherit_salts(request, continued, chain)
    assert request.block_hashes[: len(blended.block_hashes)] == blended.block_hashes
    assert [continued.count_matched_tokens(n) for n in (HIT.start, 50, 400)] == [0, 15, len(HIT)]


def test_another_question_or_other_options_are_not_a_continuation(isolation):
    start_blend(isolation, A)
    assert find_previous_turn(isolation, A[:-1] + B) is None
    assert find_previous_turn(isolation, A + B, Options(quality="fast")) is None


def test_a_finished_blend_is_found_only_while_its_blocks_are_cached(isolation, block_pool):
    request, chain = start_blend(isolation, A)
    chain.is_loading = False
    cache_blocks(block_pool, request)
    assert find_previous_turn(isolation, A) is chain
    assert block_pool.reset_prefix_cache()
    assert find_previous_turn(isolation, A) is None


def test_a_block_of_several_hashes_is_salted_from_its_start(block_pool):
    exact = make_vllm_request(A).block_hashes
    request, chain = start_blend(make_isolation(block_pool, 4 * BLOCK_SIZE), A)
    assert not set(request.block_hashes) & set(exact)
    assert (chain.last_hash, chain.salted_last_hash) == (exact[11], request.block_hashes[11])
