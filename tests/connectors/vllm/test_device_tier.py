"""Chunks in idle blocks of vLLM's pool. A CPU engine has no use for them, so they are forced on."""

import time
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from tests.utils.engines import assert_same_output, start_offline_engine
from tests.utils.models import random_token_ids
from tests.utils.soak import run_soak
from tests.utils.wait import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.official]

DOCUMENTS = [random_token_ids(200, seed) for seed in range(2)]
NUM_BLOCKS, BLOCK_SIZE = 64, 32


@pytest.fixture(autouse=True)
def enable_device_tier():
    with patch("kvblend.blend.engine.Engine.has_device_memory", True):
        yield


@contextmanager
def start_engine(model, settings=None, **arguments):
    sizes = {"num_gpu_blocks_override": NUM_BLOCKS, "block_size": BLOCK_SIZE}
    with start_offline_engine(model, settings, **sizes, **arguments) as engine:
        engine.store(DOCUMENTS)
        yield engine


def run_blend(engine, seed=0):
    """Returns the reply, and the tier of each span."""
    prompt = (
        random_token_ids(8, 100 + seed) + DOCUMENTS[1] + DOCUMENTS[0] + random_token_ids(12, 50)
    )
    reply = engine.generate(prompt, recompute_ratio=0.2, explain=True)
    engine.drain_background_jobs()
    assert engine.num_used_blocks == 0
    return reply, [span["tier"] for span in reply.usage.get("explanation", {}).get("spans", [])]


@pytest.mark.parametrize(("codec", "enable_prefix_caching"), [("dense", True), ("lossless", False)])
def test_chunks_are_served_from_idle_blocks_and_yield_them_to_requests(
    tiny_model, codec, enable_prefix_caching
):
    """The coarsest codec would show if a lease held other KV than the host tier."""
    with start_engine(
        tiny_model, {"codec": codec}, enable_prefix_caching=enable_prefix_caching
    ) as engine:
        first, tiers = run_blend(engine)
        assert tiers == ["device", "device"]

        # Together these need every block of the pool, and must not be preempted for it.
        requests = [
            engine.make_request(random_token_ids(665, seed), max_tokens=4) for seed in range(3)
        ]
        with patch.object(engine.scheduler, "_preempt_request", side_effect=AssertionError):
            engine.generate_batch(requests)
        for expected_tier in ("host", "device"):
            reply, tiers = run_blend(engine)
            assert tiers == [expected_tier] * 2
            assert_same_output(reply, first)

        # vLLM resets its prefix cache before it discards the blocks, as in sleep mode.
        assert engine.llm.reset_prefix_cache()
        assert run_blend(engine)[1] == ["host", "host"]


def test_a_chunk_that_only_the_device_tier_holds_hits_until_its_blocks_are_reused(tiny_model):
    one_chunk_gib = 250 * 2 * 2 * 2 * 32 * 4 / 2**30
    with start_engine(tiny_model, {"host_gib": one_chunk_gib}) as engine:
        assert run_blend(engine)[1] == ["device", "device"]
        assert engine.llm.reset_prefix_cache()
        assert run_blend(engine, seed=1)[1] == ["host"]


def test_a_deleted_chunk_leaves_the_device_tier(tiny_model, tmp_path):
    from typer.testing import CliRunner

    from kvblend.cli import app

    with start_engine(tiny_model, {"disk_path": str(tmp_path)}) as engine:
        assert run_blend(engine)[1] == ["device", "device"]
        arguments = ["store", "delete", "--disk-path", str(tmp_path), "--all"]
        assert CliRunner().invoke(app, arguments).exit_code == 0
        wait_until(lambda: run_blend(engine, time.time_ns())[1] == [])


def test_an_expired_chunk_leaves_the_device_tier(tiny_model):
    with start_engine(tiny_model, {"ttl_seconds": 3600}) as engine:
        assert run_blend(engine)[1] == ["device", "device"]
        later = time.monotonic() + 3601
        with patch("kvblend.store.tiers.memory.time", monotonic=lambda: later):
            assert run_blend(engine, seed=1)[1] == []


@pytest.mark.parametrize("environment", [{}, {"TORCH_CPU_ASYNC_SCHEDULING": "1"}])
def test_soak_with_leases_and_a_device_that_lags(tmp_path, environment):
    """Every marker is incomplete when it is first polled, as on a GPU."""
    from kvblend.store.tiered_store import TieredStore

    def is_complete(marker):
        was_polled, marker.was_polled = hasattr(marker, "was_polled"), True
        return was_polled

    results = []
    original = TieredStore.find_block_copy

    def find_block_copy(*arguments):
        results.append(original(*arguments))
        return results[-1]

    with (
        patch.dict("os.environ", environment),
        patch("kvblend.device.Marker.is_complete", is_complete),
        patch.object(TieredStore, "find_block_copy", find_block_copy),
    ):
        outcomes, _ = run_soak(tmp_path, 120)
    assert outcomes["blended"] and outcomes["aborted"] and outcomes["preempted"]
    assert {pages is None for pages in results} == {True, False}
