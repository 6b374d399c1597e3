"""The Triton adapter's launch counts, skipped tiles, argument checks and compilation."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from kvblend.blend.attention import AttentionSpec
from kvblend.blend.copy import ChunkCopy
from kvblend.blend.forward import ForwardRequest, Scoring
from kvblend.blend.rotation import Rope
from kvblend_attention.triton.schedule import build_schedule, get_max_num_tiles
from tests.attention.reference import (
    assert_close,
    compute_reference_attention,
    make_empty_pages,
    make_filled_pages,
    make_fused_queries,
    random_kv,
    read_kv,
)

JITFunction = pytest.importorskip("triton.runtime.jit").JITFunction

SPEC = AttentionSpec(heads=6, kv_heads=2, head_size=32, scale=0.21)
MIN_SHARED_MEMORY_BYTES = {80: 99 * 1024, 90: 227 * 1024}  # by compute capability
WIDE_ATTENTION = "bfloat16:512:plain:attention_kernel"  # the kernel with the most shared memory


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request, make_target):
    return make_target("triton", request.param)


@pytest.fixture
def launches(target, monkeypatch):
    kernel_names, original_run = [], JITFunction.run

    def record_launch(function, *args, grid, **kwargs):
        kernel_names.append(function.fn.__name__)
        return original_run(function, *args, grid=grid, **kwargs)

    monkeypatch.setattr(JITFunction, "run", record_launch)
    return kernel_names


@pytest.fixture
def schedules(monkeypatch):
    recorded_schedules = []

    def record_schedule(*arguments):
        recorded_schedules.append(build_schedule(*arguments))
        return recorded_schedules[-1]

    monkeypatch.setattr("kvblend_attention.triton.batch.build_schedule", record_schedule)
    return recorded_schedules


def run_attention(target, spec, kv, positions):
    queries = make_fused_queries(spec, len(positions), target.dtype, target.device)
    attention = target.adapter(
        make_filled_pages(kv, "heads-first", target.device), np.array(positions)
    )
    attention.attend(0, spec, queries, out := torch.empty_like(queries))
    return queries, out


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_few_queries_split_long_keys(target, launches, schedules, dtype):
    target.dtype, positions = dtype, [1, 700, 2099]
    kv = random_kv(SPEC, 2100, dtype)
    queries, out = run_attention(target, SPEC, kv, positions)
    assert launches == ["attention_kernel", "merge_kernel"]
    assert schedules[0].merge_items[0].num_splits >= 4
    assert_close(out, compute_reference_attention(SPEC, queries, positions, kv[0])[0], dtype)


@pytest.mark.parametrize("block_size", [16, 64, 256])
def test_every_tile_size_on_blocks_that_are_smaller_equal_and_larger(target, block_size):
    positions = np.r_[5, 63:66, 255:258, 280:330]
    kv = random_kv(SPEC, 330, target.dtype)
    pages = make_filled_pages(kv, "tokens-first", target.device, block_size=block_size)
    queries = make_fused_queries(SPEC, len(positions), target.dtype, target.device)
    expected, _ = compute_reference_attention(SPEC, queries, positions, kv[0])
    variants = target.adapter.list_variants([SPEC], target.dtype, target.claimed_device)
    assert len({variant.__name__ for variant in variants}) == len(variants) > 1
    for variant in variants:
        variant(pages, positions).attend(0, SPEC, queries, out := torch.empty_like(queries))
        assert_close(out, expected, target.dtype)


@pytest.mark.parametrize(
    "spec",
    [
        AttentionSpec(heads=2, kv_heads=1, head_size=512, scale=0.05),
        AttentionSpec(heads=66, kv_heads=1, head_size=576, scale=0.05, is_latent=True),
        AttentionSpec(heads=264, kv_heads=2, head_size=16, scale=0.2),
    ],
    ids=["wide", "latent", "many-heads"],
)
def test_wide_heads_and_more_heads_than_a_tile_has_rows(target, spec):
    assert target.adapter.why_unusable(spec, target.dtype, target.claimed_device) is None
    positions, kv = np.array([3, 36]), random_kv(spec, 37, target.dtype)
    queries, out = run_attention(target, spec, kv, positions)
    expected, weights = compute_reference_attention(spec, queries, positions, kv[0])
    assert_close(out, expected, target.dtype)
    attention = target.adapter(make_filled_pages(kv, "buffer", target.device), positions)
    assert_close(attention.received(0, spec, queries), weights, target.dtype)


@pytest.mark.parametrize(
    ("head_size", "is_latent", "dtype", "limit"),
    [
        (576, False, torch.float16, 512),
        (640, True, torch.float16, 576),
        (512, False, torch.float32, 256),
    ],
)
def test_heads_too_wide_for_shared_memory_are_declined(target, head_size, is_latent, dtype, limit):
    spec = AttentionSpec(4, 1, head_size, 0.1, is_latent=is_latent)
    assert f"up to {limit}," in target.adapter.why_unusable(spec, dtype, target.claimed_device)


@pytest.mark.parametrize("options", [{"window": 70}, {"attention_chunk_size": 1931}])
def test_keys_before_the_window_or_attention_chunk_are_not_read(target, schedules, options):
    spec, positions = replace(SPEC, **options), [2000, 2099]
    kv = random_kv(spec, 2100, target.dtype)
    kv_with_nan = kv.clone()
    kv_with_nan[:, :, :, : 2000 - 69] = torch.nan
    queries, out = run_attention(target, spec, kv_with_nan, positions)
    assert not schedules[0].merge_items
    assert_close(out, compute_reference_attention(spec, queries, positions, kv[0])[0], target.dtype)


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_keys_past_a_tile_are_not_read(target):
    end = 3 * (128 // 3)  # three whole tiles, each of 128 rows for groups of three heads
    kv = random_kv(SPEC, 401, target.dtype)
    kv[:, :, :, end:] = torch.nan
    _, out = run_attention(target, SPEC, kv, [*range(end), 400])
    assert out[:end].isfinite().all()


def make_identity_rope(num_layers):
    return Rope(torch.arange(32) ^ 1, torch.zeros(num_layers, 32, dtype=torch.float64))


def test_all_chunks_and_layers_are_written_by_one_launch(target, launches):
    kv = random_kv(SPEC, 90, target.dtype, num_layers=5)
    pages = make_empty_pages(kv, "heads-first", target.device)
    # Each chunk is a slice with a different stride along the layer axis.
    chunks = [
        chunk.to(target.device).repeat_interleave(stride, dim=0)[stride - 1 :: stride]
        for stride, chunk in enumerate(kv.split(30, dim=3), start=1)
    ]
    copies = [ChunkCopy(chunk, 0, pages, 30 * index, 30) for index, chunk in enumerate(chunks)]
    target.adapter.copy_chunks(copies, make_identity_rope(5), range(5))
    assert launches == ["copy_kernel"]
    assert torch.equal(read_kv(pages, 0, 90).cpu(), kv)


def test_a_batch_needs_as_many_launches_as_one_sequence(target, launches):
    cache = make_empty_pages(random_kv(SPEC, 80, target.dtype), "heads-first", target.device)
    scorings = [Scoring(2, torch.zeros(3, device=target.device)) for _ in cache.block_table]
    passes = [
        ForwardRequest(
            replace(cache, block_table=block_table),
            np.zeros(3, np.int32),
            np.arange(3),
            scoring=scoring,
        )
        for block_table, scoring in zip(cache.block_table[:, None], scorings, strict=True)
    ]
    batch = target.adapter.create_batch([SPEC], 15, 16)
    batch.prepare(passes)
    queries = make_fused_queries(SPEC, 15, target.dtype, target.device)
    tensors = (queries, queries[:, :2], queries[:, 2:4], torch.empty_like(queries))
    batch.forward(0, tensors, is_scored=True, needs_output=True)
    batch.finish()
    assert launches == ["write_kernel", "attention_kernel", "merge_kernel", "score_kernel"]
    totals = [scoring.scores.sum().item() for scoring in scorings]
    assert totals == pytest.approx([SPEC.heads] * 5, rel=0.01)


@pytest.mark.parametrize("seed", range(20))
def test_a_schedule_covers_each_querys_keys_once_within_the_static_buffers(seed):
    rng = np.random.default_rng(seed)
    tile_size, num_workers = int(rng.choice([1, 18, 32, 128])), int(rng.choice([1, 16, 264]))
    window, chunk_size, passes = [None, 700][seed % 2], [None, None, 3000][seed % 3], []
    spec = replace(SPEC, window=window, attention_chunk_size=chunk_size)
    for _ in range(rng.integers(1, 17)):
        seq_len = int(2 ** rng.uniform(0, 17))
        positions = np.unique(rng.integers(seq_len, size=int(2 ** rng.uniform(0, 8))))
        passes.append(
            ForwardRequest(None, positions, positions, scoring=Scoring(seq_len * 0.9, None))
        )
    offsets = [(index, 0) for index in range(len(passes))]
    items, merge_items, score_items = build_schedule(passes, offsets, spec, tile_size, num_workers)

    positions = np.concatenate([request.positions for request in passes])
    request_indices = np.repeat(np.arange(len(passes)), list(map(len, passes)))
    first_keys = np.maximum(0, positions + 1 - (window or 2**20))
    if chunk_size:
        first_keys = np.maximum(first_keys, positions - positions % chunk_size)
    num_keys = np.zeros(len(positions), int)
    for item in items:
        rows = slice(item.first_query, item.first_query + item.num_queries)
        assert item.num_queries <= tile_size and (request_indices[rows] == item.table_offset).all()
        ends = np.minimum(positions[rows] + 1, item.key_end)
        num_keys[rows] += np.maximum(0, ends - np.maximum(first_keys[rows], item.key_start))
    assert (num_keys == positions + 1 - first_keys).all()
    assert sum(item.num_queries for item in score_items) == sum(
        request.num_scored_queries for request in passes
    )
    assert len(items) < get_max_num_tiles(len(positions), len(passes), tile_size) + num_workers
    partial_indices = sorted(item.partial_index for item in items if item.partial_index >= 0)
    assert partial_indices == list(range(sum(merge.num_splits for merge in merge_items)))
    assert len(merge_items) <= num_workers and len(partial_indices) <= 2 * num_workers


def test_layers_with_different_layouts_are_written_without_the_kernel(target, launches):
    kv = random_kv(SPEC, 40, target.dtype, num_layers=2)
    first, second = (
        make_empty_pages(kv, layout, target.device) for layout in ("heads-first", "tokens-first")
    )
    pages = replace(first, keys=[first.keys[0], second.keys[1]])
    copy = ChunkCopy(kv.to(target.device), 0, pages, 0, 40)
    target.adapter.copy_chunks([copy], make_identity_rope(2), range(2))
    assert not launches
    assert torch.equal(read_kv(pages, 0, 40).cpu(), kv)


def test_invalid_arguments_are_rejected_before_any_launch(target, launches):
    kv = random_kv(SPEC, 40, target.dtype)
    pages = make_filled_pages(kv, "heads-first", target.device)
    attention = target.adapter(pages, np.array([3, 39]))
    queries = make_fused_queries(SPEC, 3, target.dtype, target.device)
    two_queries, rope, kv = queries[:2], make_identity_rope(1), kv.to(target.device)
    request_in_other_cache = ForwardRequest(
        make_filled_pages(kv, "buffer", target.device), np.zeros(2), np.arange(2)
    )

    def copy(source, rope=rope, layers=range(1)):
        target.adapter.copy_chunks([ChunkCopy(source, 0, pages, 0, 40)], rope, layers)

    def prepare(*passes):
        target.adapter.create_batch([SPEC], 4, 40).prepare(passes)

    for call in [
        lambda: attention.attend(0, SPEC, queries, queries),
        lambda: attention.attend(0, SPEC, two_queries, queries[:1]),
        lambda: attention.attend(0, SPEC, two_queries.float(), two_queries.float()),
        lambda: attention.attend(0, replace(SPEC, kv_heads=3), two_queries, two_queries),
        lambda: attention.attend(0, replace(SPEC, is_latent=True), two_queries, two_queries),
        lambda: attention.attend(0, replace(SPEC, sinks=torch.ones(5)), two_queries, two_queries),
        lambda: attention.received(0, SPEC, queries),
        lambda: copy(kv.float()),
        lambda: copy(kv[:, :, :1].contiguous()),
        lambda: copy(torch.cat([kv, kv])),
        lambda: copy(kv, rope=make_identity_rope(2)),
        lambda: copy(kv, layers=range(1, 2)),
        lambda: prepare(ForwardRequest(pages, np.zeros(5), np.arange(5))),
        lambda: prepare(ForwardRequest(pages, np.zeros(2), np.arange(2)), request_in_other_cache),
    ]:
        with pytest.raises(ValueError, match=r"must be|queries for"):
            call()
    assert not launches


@pytest.mark.parametrize(
    ("capability", "layers"),
    [
        (80, ["bfloat16:128", "float16:256:windowed", "bfloat16:576:latent", WIDE_ATTENTION]),
        (90, ["bfloat16:128", "float16:128:fp8", WIDE_ATTENTION]),
    ],
)
def test_the_kernels_compile_once_and_fit_in_shared_memory(capability, layers):
    command = [sys.executable, "-m", "tests.attention.compile_kernels", str(capability), *layers]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    kernels = [json.loads(line) for line in process.stdout.splitlines()]
    # Copy from a tensor, from blocks and from each packed codec; write; attention; merge; score.
    # Offsets add a kernel, except for latent and fp8 KV.
    kernels_of_first_tiles = [kernel for kernel in kernels if kernel["is_first_tiles"]]
    assert len({kernel["hash"] for kernel in kernels_of_first_tiles}) == sum(
        1 if layer == WIDE_ATTENTION else 8 if layer.endswith(("latent", "fp8")) else 9
        for layer in layers
    )
    assert len(kernels_of_first_tiles) < len(kernels)
    for kernel in kernels:
        assert kernel["binary_bytes"] > 0
        assert kernel["shared_bytes"] <= MIN_SHARED_MEMORY_BYTES[capability]
        if kernel["name"] != "copy_kernel":  # which has a matrix product for rows of 4 bits
            assert kernel["tensor_cores"] == (
                kernel["name"] in ("attention_kernel", "score_kernel")
            )
