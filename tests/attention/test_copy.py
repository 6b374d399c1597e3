"""Writing stored chunks into pages: from tensors, from other blocks, from the host, and to fp8."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from kvblend.blend import offset_update, upload
from kvblend.blend.attention import AttentionSpec
from kvblend.blend.copier import Copier, SequenceCopy
from kvblend.blend.copy import ChunkCopy
from kvblend.blend.forward import ForwardRequest, Scoring
from kvblend.blend.offset_update import OffsetUpdate
from kvblend.blend.pages import Quantization
from kvblend.blend.rotation import Rope
from kvblend.blend.runner import ForwardRunner
from kvblend.packing import pack_kv, unpack_kv
from kvblend.store.arena import Arena
from tests.attention.reference import (
    assert_close,
    compute_reference_attention,
    make_empty_pages,
    make_filled_pages,
    make_fused_queries,
    random_kv,
    read_kv,
)
from tests.attention.toy_engine import SPEC, ToyEngine, capture_test_graphs, wrap_pages

CPU = torch.device("cpu")
LATENT_SPEC = AttentionSpec(heads=5, kv_heads=1, head_size=40, scale=0.15, is_latent=True)
PAIRINGS = {
    "halves": lambda size: torch.arange(size).roll(size // 2),
    "neighbours": lambda size: torch.arange(size) ^ 1,
    "partial": lambda size: torch.cat([torch.arange(16).roll(8), torch.arange(16, size)]),
    "trailing": lambda size: torch.cat([torch.arange(size - 8), torch.arange(size)[-8:].roll(4)]),
}


def make_rope(num_layers, head_size, pairing="halves"):
    pair_indices, dimensions = PAIRINGS[pairing](head_size), torch.arange(head_size)
    frequencies = torch.rand(num_layers, head_size).double()[:, dimensions.minimum(pair_indices)]
    return Rope(pair_indices, frequencies * (dimensions - pair_indices).sign())


def rotate_keys(kv, rope, shift):
    """A float64 reference of the rotation of keys by `shift` positions."""
    kv, angles = kv.cpu().double().clone(), rope.frequencies[:, None, None] * shift
    kv[:, 0] = kv[:, 0] * angles.cos() - kv[:, 0][..., rope.pair_indices] * angles.sin()
    return kv


def count_written_elements(pages):
    return sum(int((~tensor.float().isnan()).sum()) for cache in pages.caches for tensor in cache)


@pytest.mark.parametrize(
    ("pairing", "spec", "layout"),
    [
        ("halves", SPEC, "tokens-first"),
        ("neighbours", replace(SPEC, head_size=80), "heads-first"),
        ("partial", SPEC, "buffer"),
        ("trailing", LATENT_SPEC, "heads-first"),
        ("trailing", LATENT_SPEC, "buffer"),
        ("halves", LATENT_SPEC, "tokens-first"),
    ],
)
def test_chunks_are_rotated_and_written_to_their_positions_only(target, pairing, spec, layout):
    target.skip_if_unusable(spec)
    rope, layers = make_rope(3, spec.head_size, pairing), range(1, 3)
    first = random_kv(spec, 150, target.dtype, 9).to(target.device)[1::3]
    second = random_kv(spec, 20, target.dtype, 3).to(target.device)
    pages = make_empty_pages(random_kv(spec, 400, target.dtype, 3), layout, target.device)
    copies = [
        ChunkCopy(first[1:], 3, pages, 21, 140, shift=100_003),
        ChunkCopy(second[1:], 0, pages, 170, 20, shift=-7),
    ]
    target.adapter.copy_chunks(copies, rope, layers)
    target.adapter.copy_chunks([ChunkCopy(pages, 31, pages, 200, 130, shift=9)], rope, layers)

    for start, expected in [
        (21, rotate_keys(first[:, :, :, 3:143], rope, 100_003)),
        (170, rotate_keys(second, rope, -7)),
        (200, rotate_keys(first[:, :, :, 13:143], rope, 100_012)),
    ]:
        actual = read_kv(pages, start, start + expected.shape[3]).cpu()[1:]
        assert_close(actual[:, 0] / 2, expected[1:, 0] / 2, target.dtype)
        assert torch.equal(actual[:, 1:].double(), expected[1:, 1:])
    assert count_written_elements(pages) == (140 + 20 + 130) * second[1:, :, :, 0].numel()


@pytest.mark.parametrize(
    ("pairing", "spec", "layout"),
    [
        ("halves", replace(SPEC, head_size=128), "tokens-first"),
        ("neighbours", replace(SPEC, head_size=80), "heads-first"),
        ("partial", SPEC, "buffer"),
        ("trailing", replace(LATENT_SPEC, head_size=96), "heads-first"),
        ("trailing", LATENT_SPEC, "tokens-first"),  # too small a Hadamard block for the kernel
    ],
)
def test_chunks_of_every_codec_are_decoded_in_one_call(target, pairing, spec, layout):
    target.skip_if_unusable(spec)
    rope, layers = make_rope(3, spec.head_size, pairing), range(1, 3)
    pages = make_empty_pages(random_kv(spec, 250, target.dtype, 3), layout, target.device)
    copies, expected_kvs = [], []
    for index, codec in enumerate(["compact", "dense", "lossless", "compact"]):
        kv = random_kv(spec, 51 + index, target.dtype, 6).to(target.device)
        source = (kv if codec == "lossless" else pack_kv(kv, codec))[1:5:3]
        copies.append(ChunkCopy(source, index, pages, 60 * index, 50, shift=1000 * index - 7))
        decoded = source if codec == "lossless" else unpack_kv(source)
        padded = torch.cat([decoded[:1], decoded])[:, :, :, index : index + 50]
        expected_kvs.append(rotate_keys(padded, rope, copies[-1].shift)[1:])
    target.adapter.copy_chunks(copies, rope, layers)

    for copy, expected in zip(copies, expected_kvs, strict=True):
        actual = read_kv(pages, copy.target_start, copy.target_start + 50).cpu()[1:]
        assert_close(actual / 2, expected / 2, target.dtype)
    assert count_written_elements(pages) == sum(kv.numel() for kv in expected_kvs)


@pytest.mark.parametrize(
    ("pairing", "rotated_dimensions", "expected"),
    [
        ("trailing", [], 32),
        ("trailing", [33, 37], 32),
        ("neighbours", [30, 31, 34, 35], 30),
        ("halves", [5, 25], 0),
    ],
)
def test_a_rotation_can_omit_leading_dimensions(pairing, rotated_dimensions, expected):
    frequencies = torch.full((2, 40), 1e-12, dtype=torch.float64)
    frequencies[1, rotated_dimensions] = 0.3
    rope = Rope(PAIRINGS[pairing](40), frequencies)
    assert rope.first_rotary_dimension == expected
    rotation = next(rope.get_rotations([7], CPU, expected))
    assert torch.equal(rotation, rope.get_rotation(7, CPU)[:, expected:, expected:])


def test_a_copy_outside_its_source_or_target_is_rejected():
    kv = random_kv(SPEC, 40, torch.float32)
    pages = make_empty_pages(kv, "heads-first", CPU)
    for source, source_start, target_start in [
        (kv, 31, 0),
        (kv, -1, 0),
        (pages, 39, 0),
        (kv, 0, 39),
    ]:
        with pytest.raises(ValueError, match="outside"):
            ChunkCopy(source, source_start, pages, target_start, 10)


@pytest.mark.parametrize(
    ("fp8_dtype", "spec"),
    [(torch.float8_e4m3fn, SPEC), (torch.float8_e5m2, SPEC), (torch.float8_e4m3fn, LATENT_SPEC)],
)
def test_an_fp8_cache_is_scaled_saturated_and_attended(target, fp8_dtype, spec):
    target.skip_if_unusable(spec)
    num_tokens, device = 300, target.device
    kv = random_kv(spec, num_tokens, target.dtype)
    scales = torch.tensor([[[0.5, 2.0], [0.25, 3.0]]], device=device)
    scales = scales[..., : spec.kv_heads].contiguous()
    limit, precision = torch.finfo(fp8_dtype).max, torch.finfo(fp8_dtype).eps
    kv[0, -1, 0, 150, 0] = 60_000  # after scaling, it overflows both fp8 formats
    unquantized_pages = make_empty_pages(
        random_kv(spec, 2 * num_tokens, target.dtype), "tokens-first", device
    )
    caches = [[cache[0].to(fp8_dtype)] for cache in unquantized_pages.caches]
    pages = replace(
        unquantized_pages,
        keys=caches[0],
        values=caches[-1],
        quantization=Quantization(target.dtype, scales),
    )
    rope, device_kv = (
        make_rope(1, spec.head_size, "trailing" if spec.is_latent else "halves"),
        kv.to(device),
    )
    target.adapter.copy_chunks([ChunkCopy(device_kv, 0, pages, 0, num_tokens)], rope, range(1))
    paged_copy = ChunkCopy(pages, 0, pages, num_tokens, 140, shift=11)
    target.adapter.copy_chunks([paged_copy], rope, range(1))
    stored = pages.copy_to(0, torch.empty_like(device_kv)).cpu()
    assert stored[0, -1, 0, 150, 0] == limit * (0.5 if spec.is_latent else 0.25)
    torch.testing.assert_close(stored[..., :150, :], kv[..., :150, :], rtol=precision, atol=0.02)
    actual = pages.copy_to(num_tokens, torch.empty_like(device_kv[:, :, :, :140])).cpu().double()
    expected = rotate_keys(stored[:, :, :, :140], rope, 11)
    torch.testing.assert_close(actual, expected, rtol=precision, atol=0.05)

    positions = np.array([3, 150, 151, 299])
    queries = make_fused_queries(spec, 4, target.dtype, device)
    written = random_kv(spec, 4, target.dtype)[0]
    keys, values = written[[0, -1]].transpose(1, 2).to(device)
    scoring, out = Scoring(151, torch.zeros(num_tokens, device=device)), torch.empty_like(queries)
    batch = target.adapter.create_batch([spec], 4, num_tokens)
    batch.prepare([ForwardRequest(pages, np.zeros(4, np.int32), positions, scoring=scoring)])
    batch.forward(0, (queries, keys, values, out), is_scored=True, needs_output=True)
    batch.finish()
    stored = pages.copy_to(0, torch.empty_like(device_kv)).cpu()
    torch.testing.assert_close(stored[0][:, :, positions], written, rtol=precision, atol=0.02)
    assert_close(
        out, compute_reference_attention(spec, queries, positions, stored[0])[0], target.dtype
    )
    _, weights = compute_reference_attention(spec, queries[2:], positions[2:], stored[0])
    assert_close(scoring.scores, weights, target.dtype)


@pytest.mark.parametrize(
    ("pairing", "spec", "layout"),
    [
        ("halves", SPEC, "tokens-first"),
        ("neighbours", replace(SPEC, head_size=80), "heads-first"),
        ("partial", SPEC, "buffer"),
    ],
)
def test_an_offset_is_weighted_rotated_and_added_to_its_positions_only(
    target, pairing, spec, layout, monkeypatch
):
    target.skip_if_unusable(spec)
    monkeypatch.setattr(offset_update, "_CPU_TILE_SIZE", 40)
    rope, kv = make_rope(2, spec.head_size, pairing), random_kv(spec, 200, target.dtype, 2)
    pages = make_filled_pages(kv, layout, target.device)
    offset = torch.randn(2, 2, spec.kv_heads, spec.head_size)
    start, weights = 21, np.repeat(np.float32([0.25, 0, 1]), [30, 70, 55])
    target.adapter.add_offset(OffsetUpdate(offset.to(target.device), pages, start, weights), rope)

    actual, expected = read_kv(pages, 0, 200).cpu(), kv.double()
    for position, weight in enumerate(weights.tolist(), start):
        rotated_offset = rotate_keys(offset[:, :, :, None], rope, position)
        expected[:, :, :, position] += weight * rotated_offset[:, :, :, 0]
    assert_close(actual / 2, expected / 2, target.dtype)
    unchanged_positions = [*range(21), *range(51, 121), *range(176, 200)]
    assert torch.equal(actual[:, :, :, unchanged_positions], kv[:, :, :, unchanged_positions])
    assert count_written_elements(pages) == kv.numel()


def test_an_offset_keeps_its_precision_at_a_late_position(target):
    spec, start = replace(SPEC, heads=1, kv_heads=1), 300_000
    target.skip_if_unusable(spec)
    rope, offset = make_rope(1, spec.head_size), torch.randn(1, 2, 1, spec.head_size)
    pages = make_filled_pages(
        torch.zeros(1, 2, 1, 16, spec.head_size, dtype=target.dtype), "heads-first", target.device
    )
    pages = replace(pages, block_table=pages.block_table.repeat(start // 16 + 1))
    update = OffsetUpdate(offset.to(target.device), pages, start, np.ones(1, np.float32))
    target.adapter.add_offset(update, rope)
    expected = rotate_keys(offset[:, :, :, None], rope, start)
    assert_close(read_kv(pages, start, start + 1), expected, target.dtype)


def test_an_offset_that_does_not_fit_its_target_is_rejected():
    pages, latent_pages = (
        make_empty_pages(random_kv(spec, 40, torch.float32), "heads-first", CPU)
        for spec in (SPEC, LATENT_SPEC)
    )
    offset, weights = torch.zeros(1, 2, SPEC.kv_heads, SPEC.head_size), np.ones(10, np.float32)
    for arguments, message in [
        ((offset, pages, 39), "outside"),
        ((offset[:, :, :1], pages, 0), "offset's"),
        ((offset.half(), pages, 0), "offset's"),
        ((offset, latent_pages, 0), "latent"),
    ]:
        with pytest.raises(ValueError, match=message):
            OffsetUpdate(*arguments, weights)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def triton_target(request, make_target):
    return make_target("triton", request.param)


def make_sequence_copy(copy):
    """`copy` for a model with one layer group."""
    cache = wrap_pages(copy.target)
    source = {cache.layout.groups[0].tensor_name: copy.source}
    return SequenceCopy(
        source, copy.source_start, cache, copy.target_start, copy.num_tokens, copy.shift
    )


def copy_to_pinned_memory(target, kv):
    arena = Arena(2 * kv.nbytes)
    if target.device.type == "cuda":
        arena.pin()
    return arena.allocate(kv.nbytes).view(kv.dtype).view(kv.shape).copy_(kv)


def test_uploads_use_bounded_staging_memory(triton_target, monkeypatch):
    target = triton_target
    monkeypatch.setattr(upload, "MAX_CHUNK_TOKENS", 50)
    monkeypatch.setattr(upload, "_NUM_LAYER_GROUPS", 2)
    monkeypatch.setattr(upload, "_STAGING_BYTES", random_kv(SPEC, 50, target.dtype, 2).nbytes)
    engine, rope = ToyEngine(target.device, target.dtype, num_layers=5), make_rope(5, 32)
    chunks = [
        copy_to_pinned_memory(target, random_kv(SPEC, size, target.dtype, 5))
        for size in (50, 20, 25, 40)
    ]
    pages = make_empty_pages(random_kv(SPEC, 250, target.dtype, 5), "heads-first", target.device)
    copies = [
        ChunkCopy(chunk, 2, pages, 50 * index, chunk.shape[3] - 2, shift=index)
        for index, chunk in enumerate([*chunks, chunks[0]])
    ]
    sequence_copies = list(map(make_sequence_copy, copies))
    # Copies of one chunk share their source, which is then uploaded once.
    sequence_copies[-1] = replace(sequence_copies[-1], source=sequence_copies[0].source)
    uploader = upload.Uploader(engine, Copier(engine.layout, [target.adapter], [rope]).copy)
    uploader.join(uploader.start(sequence_copies, is_overlapped=False))
    for copy in copies:
        actual = read_kv(pages, copy.target_start, copy.target_start + copy.num_tokens)
        assert_close(actual, rotate_keys(copy.source[:, :, :, 2:], rope, copy.shift), target.dtype)
    assert count_written_elements(pages) == sum(copy.source[:, :, :, 2:].numel() for copy in copies)


@pytest.mark.gpu
@pytest.mark.parametrize("uses_graphs", [False, True])
def test_each_layer_waits_for_its_overlapped_upload(make_target, uses_graphs):
    target, rope = make_target("triton", "cuda"), make_rope(4, 32)
    engine = ToyEngine(target.device, target.dtype, num_layers=4)

    def copy_slowly(copies, layers):
        torch.cuda._sleep(20_000_000)
        Copier(engine.layout, [target.adapter], [rope]).copy(copies, layers)

    runner = ForwardRunner(engine, [target.adapter])
    uploader = upload.Uploader(engine, copy_slowly)
    runner.executor.wait_for_layer_load = uploader.wait_for_layer_load
    chunk = copy_to_pinned_memory(target, random_kv(SPEC, 100, target.dtype, 4))
    pages = make_empty_pages(random_kv(SPEC, 110, target.dtype, 4), "heads-first", target.device)
    if uses_graphs:
        capture_test_graphs(runner, pages)
    request = ForwardRequest(wrap_pages(pages), np.arange(10, dtype=np.int32), np.arange(100, 110))
    copy = make_sequence_copy(ChunkCopy(chunk, 0, pages, 0, 100))
    results = []
    for is_overlapped in (False, True):
        for tensor in (*pages.keys, *pages.values):
            tensor.fill_(torch.nan)
        marker = uploader.start([copy], is_overlapped=is_overlapped)
        if not is_overlapped:
            uploader.join(marker)
        runner.executor.execute([request])
        assert not (is_overlapped and marker.is_complete()), "the host waited for the upload"
        uploader.join(marker)
        results.append(read_kv(pages, 100, 110).cpu())
    assert results[0].isfinite().all()
    assert torch.equal(*results)
