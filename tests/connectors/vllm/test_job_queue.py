"""`AuxiliaryJobQueue` on vLLM's own block pool."""

import numpy as np
import pytest

from kvblend.blend.result import EncodeResult
from tests.connectors.vllm.helpers import (
    BLOCK_SIZE,
    cache_blocks,
    make_block_pool,
    make_vllm_request,
)
from tests.utils.samples import make_chunk_info


def make_queue(num_free_blocks):
    from kvblend_vllm.compat.kv_cache_groups import BlockSizes
    from kvblend_vllm.scheduler.job_queue import AuxiliaryJobQueue
    from kvblend_vllm.scheduler.leases import LeaseTable

    block_sizes = BlockSizes((BLOCK_SIZE,))
    queue = AuxiliaryJobQueue(block_sizes, LeaseTable(block_sizes))
    queue.block_pool = make_block_pool(num_free_blocks)
    return queue


def make_spec(number, num_blocks=2):
    from kvblend_vllm.metadata import EncodeSpec

    return EncodeSpec(make_chunk_info(number, num_blocks * BLOCK_SIZE - 1), np.zeros(1, np.int32))


FIRST, SECOND = (0, 1.0), (0, 2.0)  # priority and arrival time


def add_blocking_job(queue, spec, order=FIRST):
    from kvblend_vllm.scheduler.job_queue import QueueOrder

    return queue.add(spec, QueueOrder(*order))


def test_a_blocking_job_holds_its_blocks_until_it_finishes():
    queue = make_queue(10)
    state = add_blocking_job(queue, make_spec(0, 3))
    assert add_blocking_job(queue, make_spec(0, 3)) is state
    (job,) = queue.start_jobs()
    assert add_blocking_job(queue, make_spec(0, 3)) is state
    assert (len(job.block_ids[0]), queue.block_pool.get_num_free_blocks(), len(queue)) == (3, 7, 1)
    assert queue.finish_job(job.job_id, EncodeResult(5)) is state
    assert (state.result.nbytes, queue.block_pool.get_num_free_blocks(), len(queue)) == (5, 10, 0)


def test_blocking_jobs_start_in_their_requests_order_and_report_a_lack_of_blocks():
    queue, first, second = make_queue(5), make_spec(0, 4), make_spec(1, 4)
    add_blocking_job(queue, second, SECOND)
    add_blocking_job(queue, first, FIRST)
    (job,) = queue.start_jobs()
    assert (job.spec.key, queue.starved_order) == (first.key, SECOND)
    queue.finish_job(job.job_id, EncodeResult(1))
    assert [job.spec.key for job in queue.start_jobs()] == [second.key]
    assert queue.starved_order is None


def test_a_document_does_not_share_the_job_of_a_learned_chunk():
    from kvblend_vllm.scheduler.job_queue import JobKind, QueueOrder

    queue = make_queue(10)
    learned = queue.add(make_spec(0), QueueOrder(*FIRST), JobKind.LEARNED)
    assert add_blocking_job(queue, make_spec(0)) is not learned
    assert len(queue.start_jobs()) == 2


def test_only_a_waiting_job_moves_to_the_background():
    queue = make_queue(3)
    states = [add_blocking_job(queue, make_spec(number)) for number in range(2)]
    (running,) = queue.start_jobs()
    for state in states:
        queue.move_to_background(state)
    assert (queue.holds_blocks, len(queue)) == (True, 2)
    queue.finish_job(running.job_id, EncodeResult(1))
    (job,) = queue.start_jobs()
    assert (job.spec.key, job.is_blocking, queue.starved_order) == (make_spec(1).key, False, None)


def test_a_speculative_job_gets_tokens_only_on_an_idle_engine():
    from kvblend_vllm.scheduler.job_queue import JobKind

    queue = make_queue(10)
    queue.add(make_spec(0), kind=JobKind.SPECULATIVE)
    queue.start_jobs()
    queue.add_token_credit(10_000)
    assert queue.take_background_token_budget(is_idle=False) == 0
    assert queue.take_background_token_budget(is_idle=True) > 0


def test_a_background_job_is_cancelled_when_vllm_takes_its_blocks():
    queue = make_queue(10)
    queue.add(make_spec(0, 3))
    (job,) = queue.start_jobs()
    queue.block_pool.get_new_blocks(7)
    assert queue.take_cancelled_job_ids() == []
    queue.block_pool.get_new_blocks(3)
    assert (queue.take_cancelled_job_ids(), len(queue)) == ([job.job_id], 0)
    assert queue.finish_job(job.job_id, EncodeResult(1)) is None
    assert queue.block_pool.get_num_free_blocks() == 0


@pytest.mark.parametrize(("num_blocks", "is_started"), [(2, True), (3, False)])
def test_a_background_job_evicts_only_the_oldest_eighth_of_the_cached_blocks(
    num_blocks, is_started
):
    queue = make_queue(16)
    cache_blocks(queue.block_pool, make_vllm_request(range(16 * BLOCK_SIZE)))
    queue.add(make_spec(0, num_blocks))
    assert len(queue.start_jobs()) == len(queue) == is_started


def test_a_finished_background_jobs_blocks_are_reused_first():
    queue = make_queue(16)
    cache_blocks(queue.block_pool, make_vllm_request(range(16 * BLOCK_SIZE)))
    queue.add(make_spec(0))
    (job,) = queue.start_jobs()
    queue.finish_job(job.job_id, EncodeResult(1))
    assert {block.block_id for block in queue.block_pool.get_new_blocks(2)} == set(job.block_ids[0])
    assert queue.take_cancelled_job_ids() == []


def test_background_jobs_are_bounded():
    queue = make_queue(100)
    for number in range(1100):
        queue.add(make_spec(number))
    assert len(queue) == 1024
    assert len(queue.start_jobs()) == 4


def test_under_load_background_jobs_get_a_quarter_of_the_requests_tokens():
    queue = make_queue(10)
    queue.add(make_spec(0))
    queue.start_jobs()
    num_background_tokens = 0
    for _ in range(100):
        queue.add_token_credit(512)
        num_background_tokens += queue.take_background_token_budget(is_idle=False)
    assert num_background_tokens == 100 * 512 / 4
    assert queue.take_background_token_budget(is_idle=False) == 0
    assert queue.take_background_token_budget(is_idle=True) > 0


def test_new_weights_fail_waiting_jobs_and_leave_running_ones():
    queue = make_queue(2)
    running, waiting = (add_blocking_job(queue, make_spec(number)) for number in range(2))
    queue.start_jobs()
    queue.fail_waiting_jobs("reset")
    assert (running.result, waiting.result.error, len(queue)) == (None, "reset", 1)
