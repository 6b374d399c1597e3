"""The chunks of queued requests are loaded from a disk tier before vLLM schedules the requests."""

from dataclasses import replace
from itertools import chain, count
from unittest.mock import ANY, patch

import pytest

from kvblend.blend.startup import BlendRuntime
from kvblend.chunk import get_tenant_id
from kvblend.matching.registry import ChunkRegistry
from kvblend.store.base import TierError
from kvblend.store.tiers.disk import DiskTier
from tests.connectors.vllm.helpers import RATIO, finish_requests, get_worker, make_prompt
from tests.utils.engines import IS_NATIVE, LINEAR_COST, start_offline_engine
from tests.utils.lora import bind_lora, save_lora
from tests.utils.models import random_token_ids
from tests.utils.wait import wait_until

pytestmark = [pytest.mark.vllm, *[pytest.mark.matrix] * IS_NATIVE]

DOCUMENTS = [random_token_ids(200, seed) for seed in range(40)]
# The host tier holds 13 documents, and the window 3.
HOST_GIB = 13 * 200 * (2 * 2 * 2 * 32 * 4) / 2**30
SEEDS = count()


@pytest.fixture(scope="module")
def engine(request, tiny_model, tmp_path_factory):
    """With another codec as its parameter, the second half of the documents is stored in that."""
    settings = {"disk_path": str(tmp_path_factory.mktemp("chunks")), "host_gib": HOST_GIB}
    documents = DOCUMENTS
    if codec := getattr(request, "param", None):
        with start_offline_engine(tiny_model, settings) as lossless_engine:
            lossless_engine.store(DOCUMENTS[:20])
        settings["codec"], documents = codec, DOCUMENTS[20:]
    with start_offline_engine(
        tiny_model, settings, LINEAR_COST, max_num_seqs=1, enable_lora=True, max_lora_rank=8
    ) as engine:
        engine.store(documents)
        yield engine


@pytest.fixture(autouse=True)
def reset_engine(engine):
    """Every chunk is only on disk."""
    get_worker()._store.clear()
    engine.generate([1], max_tokens=2, enabled=False)
    yield
    finish_requests(engine)
    engine.drain_background_jobs()
    assert not engine.scheduler.connector._scheduler._prefetcher._queue
    assert not get_worker()._prefetch_table._prefetches


@pytest.fixture
def find_hits():
    with patch.object(
        ChunkRegistry, "find_hits", autospec=True, side_effect=ChunkRegistry.find_hits
    ) as spy:
        yield spy


def block_queue(engine):
    """The request "running" takes the only sequence."""
    request = engine.make_request([1], max_tokens=1000, enabled=False)
    engine.llm.llm_engine.add_request("running", *request)
    engine.llm.llm_engine.step()


def add_requests(engine, documents, options=RATIO, **arguments):
    for index, document in enumerate(documents):
        prompt = make_prompt(document, seed=next(SEEDS))
        request = engine.make_request(prompt, max_tokens=1, **options)
        engine.llm.llm_engine.add_request(str(index), *request, **arguments)


def count_disk_hits():
    return get_worker()._store.get_stats()["disk"].hits


def step_until_loaded(engine):
    """Step until no further load starts. Returns the number of chunks that were read from disk."""
    num_disk_hits = count_disk_hits()
    for _ in range(8):
        engine.llm.llm_engine.step()
        wait_until(lambda: not get_worker()._store._pending_loads)
    return count_disk_hits() - num_disk_hits


def serve_requests(engine):
    """Returns how many requests were blended, and how many chunks were read from disk meanwhile."""
    num_disk_hits = count_disk_hits()
    engine.llm.llm_engine.abort_request(["running"])
    usages = [output.kv_transfer_params["kvblend"] for output in finish_requests(engine).values()]
    return sum(usage["matched_tokens"] > 190 for usage in usages), count_disk_hits() - num_disk_hits


def test_waiting_requests_are_looked_up_once_and_their_blends_read_no_disk(engine, find_hits):
    block_queue(engine)
    add_requests(engine, DOCUMENTS[:3])
    assert step_until_loaded(engine) == 3
    assert serve_requests(engine) == (3, 0)
    assert find_hits.call_count == 3


def test_a_long_queue_is_prefetched_within_the_window_and_loads_no_chunk_twice(engine, find_hits):
    block_queue(engine)
    add_requests(engine, DOCUMENTS)
    assert step_until_loaded(engine) == 3
    assert find_hits.call_count == 4
    assert serve_requests(engine) == (len(DOCUMENTS), len(DOCUMENTS) - 3)
    assert find_hits.call_count == len(DOCUMENTS)


def test_a_request_that_exceeds_the_window_does_not_block_later_ones(engine):
    block_queue(engine)
    add_requests(engine, [list(chain(*DOCUMENTS[:4])), *DOCUMENTS[4:6]])
    assert step_until_loaded(engine) == 2
    assert serve_requests(engine) == (3, 4)


def test_a_blend_repeats_a_failed_prefetch_and_its_load_time_counts(engine):
    slow_loads = patch.object(BlendRuntime, "cost_profile", replace(LINEAR_COST, load_seconds=1e6))
    for options, expected in ((RATIO, (1, 1)), ({}, (0, ANY))):
        block_queue(engine)
        with slow_loads, patch.object(DiskTier, "get", side_effect=TierError("failed")) as get:
            add_requests(engine, DOCUMENTS[:1], options)
            assert step_until_loaded(engine) == 0
        assert get.call_count == 1
        assert serve_requests(engine) == expected
        get_worker()._store.clear()


def test_blends_that_wait_for_the_token_budget_are_prefetched(engine):
    with patch.object(get_worker()._runtime.runner, "step", return_value=0):
        add_requests(engine, DOCUMENTS[:3])
        assert step_until_loaded(engine) == 3
    assert serve_requests(engine) == (3, 0)


def test_a_prefetch_takes_no_chunk_from_an_earlier_request(engine):
    """The first request's chunk is the next that the full host tier evicts."""
    for document in DOCUMENTS[:13]:
        engine.generate(make_prompt(document, seed=next(SEEDS)), max_tokens=1, **RATIO)
    block_queue(engine)
    add_requests(engine, [DOCUMENTS[0], *DOCUMENTS[-2:]])
    assert step_until_loaded(engine) == 2
    assert serve_requests(engine) == (3, 0)


def test_chunks_that_the_host_tier_refuses_are_held_and_cost_no_load_time(engine):
    engine.store(DOCUMENTS[:13])
    block_queue(engine)
    with patch.object(BlendRuntime, "cost_profile", replace(LINEAR_COST, load_seconds=1e6)):
        add_requests(engine, DOCUMENTS[20:23], {})
        assert step_until_loaded(engine) == 3
        assert serve_requests(engine) == (3, 0)
    add_requests(engine, DOCUMENTS[20:23])
    assert serve_requests(engine) == (3, 3)


def test_an_aborted_requests_chunks_make_room_for_the_next(engine):
    block_queue(engine)
    add_requests(engine, DOCUMENTS[:4])
    assert step_until_loaded(engine) == 3
    engine.llm.llm_engine.abort_request(["1"])
    assert step_until_loaded(engine) == 1
    assert serve_requests(engine) == (3, 0)


def test_a_document_that_is_deleted_during_the_wait_does_not_match(engine):
    document = random_token_ids(200, 50)
    engine.store([document], name="deleted")
    block_queue(engine)
    documents = engine.scheduler.connector._scheduler._registry.documents
    add_requests(engine, [document])
    step_until_loaded(engine)
    assert documents.delete(get_tenant_id(None), ["deleted"]).wait().get_error() is None
    engine.llm.llm_engine.abort_request(["running"])
    assert finish_requests(engine)["0"].kv_transfer_params["kvblend"]["reason"] == "no_match"


def test_nothing_is_prefetched_during_a_pause(engine, find_hits):
    engine.pause("wait")
    add_requests(engine, DOCUMENTS[:2])
    assert step_until_loaded(engine) == find_hits.call_count == 0
    engine.resume()
    assert serve_requests(engine) == (2, 2)


def test_an_adapters_own_chunks_are_prefetched_once_its_digest_is_known(
    engine, tiny_model, tmp_path
):
    from vllm.lora.request import LoRARequest

    known, unknown = (
        LoRARequest(f"adapter-{seed}", seed, save_lora(tmp_path / str(seed), tiny_model, seed))
        for seed in (1, 2)
    )
    bind_lora(engine, known).store(DOCUMENTS[:1])
    for lora, num_chunks in ((known, 1), (unknown, 0)):
        get_worker()._store.clear()
        block_queue(engine)
        add_requests(engine, DOCUMENTS[:1], lora_request=lora)
        assert step_until_loaded(engine) == num_chunks
        assert serve_requests(engine) == (num_chunks, 0)


@pytest.mark.parametrize("engine", ["compact"], indirect=True)
def test_a_chunk_takes_the_size_of_its_own_codec_in_the_window(engine):
    """The window holds 15 compact documents."""
    for documents, num_prefetched in ((DOCUMENTS[:5], 3), (DOCUMENTS[20:37], 15)):
        block_queue(engine)
        add_requests(engine, documents)
        assert step_until_loaded(engine) == num_prefetched
        assert serve_requests(engine) == (len(documents), 2)
