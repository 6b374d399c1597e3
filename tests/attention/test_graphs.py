"""Bucketing, padding and static buffers. On a CPU, a replay is a plain call over those buffers."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from kvblend.blend.forward import ForwardRequest, Scoring
from kvblend.blend.graphs import MAX_CAPTURE_SIZE, get_capture_sizes
from kvblend.blend.modes import select_execution_mode
from kvblend.blend.pages import Pages
from kvblend.blend.runner import ForwardRunner
from kvblend_attention.sdpa import SdpaAdapter
from tests.attention.reference import assert_close
from tests.attention.toy_engine import SPEC, VOCAB_SIZE, ToyEngine, capture_test_graphs, wrap_pages

pytest.importorskip("triton")

NUM_BLOCKS, BLOCK_SIZE = 40, 16


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request, make_target):
    return make_target("triton", request.param)


def make_cache(engine):
    """Random KV in vLLM's layout: the whole tensor, and pages of its first four blocks."""
    shape = (len(engine.attention_specs), NUM_BLOCKS, BLOCK_SIZE, SPEC.kv_heads, 2 * SPEC.head_size)
    cache = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    cache = cache.to(engine.device, engine.dtype)
    keys, values = cache.chunk(2, -1)
    return cache, Pages(keys.unbind(), values.unbind(), np.arange(4))


def make_passes(scratch, query_lens, seed, **fields):
    """Sequences of 150 tokens in separate blocks. The last five positions are scored."""
    rng = np.random.default_rng(seed)
    block_tables = rng.permutation(np.arange(4, NUM_BLOCKS))[: 10 * len(query_lens)].reshape(-1, 10)
    return [
        ForwardRequest(
            wrap_pages(replace(scratch, block_table=block_table)),
            rng.integers(VOCAB_SIZE, size=query_len, dtype=np.int32),
            np.r_[np.sort(rng.permutation(145)[: query_len - 5]), 145:150],
            scoring=Scoring(145, torch.zeros(150, device=scratch.device)) if index != 1 else None,
            **fields,
        )
        for index, (query_len, block_table) in enumerate(zip(query_lens, block_tables, strict=True))
    ]


@pytest.fixture
def runners(target):
    """A runner with graphs and an eager one with `sdpa`, each with its cache and scratch pages."""
    graph_runner, eager_runner = (
        ForwardRunner(ToyEngine(target.device, target.dtype), [adapter])
        for adapter in (target.adapter, SdpaAdapter)
    )
    (cache, scratch), reference = make_cache(graph_runner.engine), make_cache(eager_runner.engine)
    capture_test_graphs(graph_runner, scratch)
    cache.copy_(reference[0])
    return (graph_runner, cache, scratch), (eager_runner, *reference)


@pytest.mark.parametrize("max_num_tokens", [1, 32, 100, 2048, 8192])
def test_capture_sizes_cover_every_pass_with_little_padding(max_num_tokens):
    sizes = get_capture_sizes(max_num_tokens)
    assert sizes[-1] == min(max_num_tokens, MAX_CAPTURE_SIZE)
    assert len(sizes) <= 40
    for smaller, larger in pairwise([0, *sizes]):
        assert 0 < larger - smaller <= max(32, smaller // 8)


def test_replays_equal_eager_passes_and_padding_writes_nothing(target, runners):
    (graph_runner, cache, scratch), (eager_runner, expected_cache, expected_scratch) = runners
    # Larger batches come first, so that stale rows and work items would affect later ones.
    for seed, query_lens in enumerate([(30, 10, 24), (9, 25), (6,), (40, 41)]):
        old_cache = cache.clone()
        expected_cache.copy_(cache)
        passes = make_passes(scratch, query_lens, seed)
        expected_passes = make_passes(expected_scratch, query_lens, seed)
        graph_runner.executor.execute(passes)
        eager_runner.executor.execute(expected_passes)

        is_written = torch.zeros(NUM_BLOCKS * BLOCK_SIZE, dtype=torch.bool)
        for request, expected in zip(passes, expected_passes, strict=True):
            is_written[request.pages.groups[0].get_slot_mapping(request.positions)] = True
            if request.scoring:
                assert request.scoring.scores.sum().item() == pytest.approx(
                    5 * SPEC.heads, rel=0.01
                )
                scores = expected.scoring.scores.cpu().double()
                assert_close(request.scoring.scores, scores, target.dtype)
        is_changed = (cache != old_cache).flatten(1, 2).flatten(2).any(2).cpu()
        assert torch.equal(is_changed, is_written.expand_as(is_changed))
        assert_close(cache / 4, expected_cache.cpu().double() / 4, target.dtype)


def test_a_pass_uses_the_smallest_graph_that_fits_and_the_same_buffers(target, runners):
    (graph_runner, _, scratch), _ = runners
    calls = graph_runner.engine.calls
    calls.clear()
    for query_lens in [(6,), (32,), (33,), (65,)]:
        graph_runner.executor.execute(make_passes(scratch, query_lens, 0))
    graph_runner.executor.execute(make_passes(scratch, (7,), 0, num_layers=1))
    # A real replay does not call the model.
    replayed_sizes = [32, 32, 64] if target.device.type == "cpu" else []
    assert [num_rows for num_rows, *_ in calls] == [*replayed_sizes, 65, 7]
    assert len({tuple(addresses) for _, *addresses in calls}) == 1


def test_the_next_replay_does_not_overwrite_hidden_states(target, runners):
    results = []
    for runner, _, scratch in runners:
        hidden_states = []
        for seed in range(2):
            runner.executor.execute(
                make_passes(scratch, (6, 7), seed, on_hidden_states=hidden_states.append)
            )
        results.append(hidden_states)
    assert [len(rows) for rows in results[0]] == [6, 7, 6, 7]
    actual, expected = map(torch.cat, results)
    assert_close(actual / 8, expected.cpu().double() / 8, target.dtype)


def test_another_cache_never_replays_a_graph(target, runners):
    (graph_runner, cache, _), _ = runners
    old_cache = cache.clone()
    other_cache, other_scratch = make_cache(graph_runner.engine)
    graph_runner.executor.execute(make_passes(other_scratch, (6,), 0))
    assert torch.equal(cache, old_cache)
    assert not torch.equal(other_cache, old_cache)


@pytest.mark.gpu
def test_startup_selects_graphs_and_a_replay_does_not_synchronize(make_target):
    target = make_target("triton", "cuda")
    runner = ForwardRunner(ToyEngine(target.device, target.dtype, num_layers=4), [target.adapter])
    _, scratch = make_cache(runner.engine)
    select_execution_mode(runner, wrap_pages(scratch), np.arange(60, dtype=np.int32))
    assert runner.executor.mode == "4 CUDA graphs of the eager model"
    passes = make_passes(scratch, (9, 25), 0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        runner.executor.execute(passes)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert passes[0].scoring.scores.sum().item() == pytest.approx(2 * 5 * SPEC.heads, rel=0.01)
