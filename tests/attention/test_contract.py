"""The contract of every adapter, checked against a float64 reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from kvblend.blend.attention import AttentionSpec
from kvblend.blend.forward import ForwardRequest, Scoring
from kvblend.blend.pages import Pages
from kvblend.utils import cdiv
from kvblend_attention.sdpa import SdpaAdapter
from tests.attention.reference import (
    LAYOUTS,
    assert_close,
    compute_reference_attention,
    make_empty_pages,
    make_filled_pages,
    make_fused_queries,
    move_sinks,
    random_kv,
    read_kv,
)

GQA_SPEC = AttentionSpec(heads=6, kv_heads=2, head_size=32, scale=0.21)
SINKS = torch.tensor([7.3, -torch.inf, 4.1, -2.0, 9.7, 0.0])
SPECS = {
    "grouped": GQA_SPEC,
    "ungrouped-head-80": AttentionSpec(heads=2, kv_heads=2, head_size=80, scale=0.11),
    "one-kv-head": AttentionSpec(heads=4, kv_heads=1, head_size=64, scale=0.125),
    "window": replace(GQA_SPEC, window=70),
    "soft-cap": replace(GQA_SPEC, soft_cap=1.5),
    "sinks": replace(GQA_SPEC, sinks=SINKS),
    "chunked": replace(GQA_SPEC, attention_chunk_size=200),
    "all-options": replace(
        GQA_SPEC, window=70, soft_cap=1.5, attention_chunk_size=100, sinks=SINKS.bfloat16()
    ),
    "latent": AttentionSpec(heads=5, kv_heads=1, head_size=40, scale=0.15, is_latent=True),
}
POSITIONS = {
    "first-token": [0],
    "whole-prompt": range(150),
    "tail": range(1020, 1031),
    "one-late-query": [1100],
    "tile-boundaries": [0, 15, 16, 63, 64, 127, 128, 1023, 1024, 1025],
    "empty-segments": [1030, 3100],
    "more-than-a-tile": range(1, 560, 2),
}


def run_attention(target, spec, pages, positions, queries, layer=0):
    out = torch.full((len(queries), spec.heads + 1, spec.head_size), torch.nan).to(queries)
    target.adapter(pages, positions).attend(layer, spec, queries, out[:, 1:])
    assert out[:, 0].isnan().all(), "the adapter wrote outside `out`"
    return out[:, 1:]


def assert_equals_reference(target, spec, positions, layout, **cache_options):
    target.skip_if_unusable(spec)
    spec, positions = move_sinks(spec, target.device), np.array(positions, np.int64)
    kv = random_kv(spec, positions[-1] + 1, target.dtype)
    pages = make_filled_pages(kv, layout, target.device, **cache_options)
    queries = make_fused_queries(spec, len(positions), target.dtype, target.device)
    expected, _ = compute_reference_attention(spec, queries, positions, kv[0])
    assert_close(run_attention(target, spec, pages, positions, queries), expected, target.dtype)


def random_positions(num_queries, end, seed=0):
    return np.sort(np.random.default_rng(seed).choice(end, num_queries, replace=False))


@pytest.mark.parametrize("name", SPECS)
def test_each_attention_spec(target, name):
    assert_equals_reference(target, SPECS[name], [*random_positions(30, 1090), 1100], "heads-first")


@pytest.mark.parametrize("name", ["grouped", "window", "sinks", "chunked"])
@pytest.mark.parametrize("uses_key_blocks", [True, False], ids=["key-blocks", "tiles"])
def test_both_methods_of_sdpa(make_target, monkeypatch, name, uses_key_blocks):
    """A GPU uses tiles at lengths at which a CPU uses blocks of keys."""
    monkeypatch.setattr(SdpaAdapter, "_can_use_key_blocks", lambda *_: uses_key_blocks)
    positions = np.union1d(random_positions(300, 1600), [511, 512, 580, 581, 1023, 1024])
    assert_equals_reference(make_target("sdpa", "cpu"), SPECS[name], positions, "buffer")


@pytest.mark.parametrize("layout", ["buffer", "tokens-first"])
def test_each_layout(target, layout):
    assert_equals_reference(target, GQA_SPEC, [*random_positions(30, 1090), 1100], layout)


@pytest.mark.parametrize("name", POSITIONS)
def test_each_pattern_of_queries(target, name):
    assert_equals_reference(target, GQA_SPEC, POSITIONS[name], "heads-first")


@pytest.mark.parametrize("positions", [range(71), range(70), [5, 69], range(200, 210)])
def test_queries_at_the_sliding_window_boundary(target, positions):
    assert_equals_reference(target, SPECS["window"], positions, "heads-first")


@pytest.mark.parametrize("positions", [range(41), [5, 39], [39, 40, 79, 80, 170], range(75, 85)])
def test_queries_at_the_attention_chunk_boundary(target, positions):
    assert_equals_reference(target, replace(GQA_SPEC, attention_chunk_size=40), positions, "buffer")


@pytest.mark.parametrize("name", ["sinks", "latent"])
def test_a_whole_prompt(target, name):
    assert_equals_reference(target, SPECS[name], range(40), "buffer")


@pytest.mark.parametrize("seed", range(4))
def test_random_layers_and_queries(target, seed):
    rng = np.random.default_rng(seed)
    num_kv_heads, num_queries_per_kv, end = (int(rng.integers(1, limit)) for limit in (4, 6, 400))
    window = int(rng.integers(1, 200)) if seed % 2 else None
    spec = AttentionSpec(
        num_kv_heads * num_queries_per_kv, num_kv_heads, 32, rng.uniform(0.05, 0.3), window
    )
    positions = random_positions(rng.integers(1, min(end, 60) + 1), end, seed)
    assert_equals_reference(
        target, spec, positions, LAYOUTS[seed % 3], block_size=int(rng.choice([8, 16, 48]))
    )


@pytest.mark.parametrize(
    "specs",
    [
        [GQA_SPEC, SPECS["window"], GQA_SPEC],
        [SPECS["chunked"], GQA_SPEC, SPECS["chunked"]],
        [SPECS["sinks"], GQA_SPEC, replace(GQA_SPEC, sinks=SINKS.flip(0))],
    ],
    ids=["window", "chunked", "sinks"],
)
def test_one_batch_handles_layers_with_different_specs(target, specs):
    specs = [move_sinks(spec, target.device) for spec in specs]
    for spec in specs:
        target.skip_if_unusable(spec)
    positions = np.array([3, 90, 91, 200])
    kv = random_kv(GQA_SPEC, 201, target.dtype, num_layers=3)
    pages = make_filled_pages(kv, "heads-first", target.device)
    scoring, expected_scores = Scoring(91, torch.zeros(201, device=target.device)), 0
    batch = target.adapter.create_batch(specs, 4, 201)
    batch.prepare([ForwardRequest(pages, np.zeros(4, np.int32), positions, scoring=scoring)])
    for layer, spec in enumerate(specs):
        queries = make_fused_queries(spec, 4, target.dtype, target.device)
        keys, values = kv[layer][:, :, positions].transpose(1, 2).to(target.device)
        out = torch.empty_like(queries)
        batch.forward(layer, (queries, keys, values, out), is_scored=True, needs_output=True)
        expected, _ = compute_reference_attention(spec, queries, positions, kv[layer])
        assert_close(out, expected, target.dtype)
        _, weights = compute_reference_attention(spec, queries[2:], positions[2:], kv[layer])
        expected_scores += weights
    batch.finish()
    assert_close(scoring.scores, expected_scores, target.dtype)


@pytest.mark.parametrize("name", ["window", "chunked"])
def test_blocks_before_the_first_key_may_belong_to_another_sequence(target, name):
    spec, positions = SPECS[name], np.array([410, 430])
    target.skip_if_unusable(spec)
    kv = random_kv(spec, 431, target.dtype)
    kv[:, :, :, :16] *= 1000
    pages = make_filled_pages(kv, "heads-first", target.device)
    pages.block_table[: spec.get_first_key(410) // 16] = pages.block_table[0]
    queries = make_fused_queries(spec, 2, target.dtype, target.device)
    expected, weights = compute_reference_attention(spec, queries, positions, kv[0])
    assert_close(run_attention(target, spec, pages, positions, queries), expected, target.dtype)
    assert_close(target.adapter(pages, positions).received(0, spec, queries), weights, target.dtype)


def test_a_logit_far_above_all_others(target):
    target.skip_if_unusable(GQA_SPEC)
    positions = np.array([20, 600])
    kv = random_kv(GQA_SPEC, 601, target.dtype)
    kv[0, 0, :, 7] = 8
    queries = torch.full((2, 6, 32), 4.0).to(target.device, target.dtype)
    pages = make_filled_pages(kv, "buffer", target.device)
    expected, weights = compute_reference_attention(GQA_SPEC, queries, positions, kv[0])
    assert_close(run_attention(target, GQA_SPEC, pages, positions, queries), expected, target.dtype)
    received = target.adapter(pages, positions).received(0, GQA_SPEC, queries)
    assert_close(received, weights, target.dtype)


def test_later_tokens_leave_earlier_results_unchanged(target):
    target.skip_if_unusable(GQA_SPEC)
    positions = np.array([4, 40, 41, 42, 150, 199])
    kv = random_kv(GQA_SPEC, 200, target.dtype)
    queries = make_fused_queries(GQA_SPEC, 6, target.dtype, target.device)
    changed = kv.clone()
    changed[:, :, :, 42:] = 5 * torch.randn_like(kv[:, :, :, 42:])
    before, after = (
        run_attention(
            target,
            GQA_SPEC,
            make_filled_pages(source_kv, "buffer", target.device),
            positions,
            queries,
        )
        for source_kv in (kv, changed)
    )
    assert torch.equal(before[:3], after[:3])
    assert (before[3:] != after[3:]).flatten(1).any(1).all()


def test_a_batch_reported_to_crash_paged_flash_attention(target):
    """Three sequences share 8 cached blocks, and the longest fills its row of the block table."""
    spec = AttentionSpec(heads=16, kv_heads=2, head_size=128, scale=128**-0.5)
    target.skip_if_unusable(spec)
    num_blocks, first_block_id = 17_554, 17_554
    cache = make_empty_pages(
        random_kv(spec, 1, target.dtype),
        "heads-first",
        target.device,
        num_blocks=num_blocks,
        block_table=[0],
    )
    shared_kv = random_kv(spec, 128, target.dtype)
    for num_queries, end in [(68, 196), (322, 450), (1230, 1358)]:
        num_private_blocks = cdiv(end, 16) - 8
        first_block_id -= num_private_blocks
        pages = replace(
            cache, block_table=np.r_[0:8, first_block_id : first_block_id + num_private_blocks]
        )
        kv = torch.cat([shared_kv, random_kv(spec, num_queries, target.dtype)], dim=3)
        for tensor in (pages.keys[0], pages.values[0]):
            tensor[first_block_id : first_block_id + num_private_blocks] = torch.nan
        pages.write(
            0, pages.get_block_offsets(np.arange(end)), *kv[0].transpose(1, 2).to(target.device)
        )
        positions = np.arange(128, end)
        queries = make_fused_queries(spec, num_queries, target.dtype, target.device)
        expected, _ = compute_reference_attention(spec, queries, positions, kv[0])
        assert_close(run_attention(target, spec, pages, positions, queries), expected, target.dtype)


def test_the_last_slot_of_the_block_table_is_usable_and_the_next_is_rejected(target):
    assert_equals_reference(target, GQA_SPEC, [3, 62, 63], "heads-first")
    kv = random_kv(GQA_SPEC, 64, target.dtype)
    pages = make_filled_pages(kv, "heads-first", target.device)
    for positions in ([3, 64], [-1, 3], [5, 5], [7, 6]):
        with pytest.raises(ValueError, match="position"):
            target.adapter(pages, np.array(positions))
    with pytest.raises(ValueError, match="outside a table"):
        target.adapter.place(pages, 1, kv, torch.eye(32, device=target.device)[None])
    with pytest.raises(ValueError, match="block table"):
        Pages(pages.keys, pages.values, np.array([len(pages.keys[0])]))


def test_offsets_past_32_bits(target):
    if target.dtype == torch.float32:
        target.dtype = torch.bfloat16
    target.skip_if_unusable(GQA_SPEC)
    num_blocks = 2**31 // (2 * 16 * 64) + 4
    kv = random_kv(GQA_SPEC, 40, target.dtype)
    block_table = np.array([num_blocks - 1, 1, num_blocks - 2])
    pages = make_empty_pages(
        kv, "heads-first", target.device, num_blocks=num_blocks, block_table=block_table
    )
    target.adapter.place(pages, 0, kv, torch.eye(32, device=target.device)[None])
    assert torch.equal(read_kv(pages, 0, 40).cpu(), kv)
    positions = np.array([2, 20, 39])
    queries = make_fused_queries(GQA_SPEC, 3, target.dtype, target.device)
    expected, received = compute_reference_attention(GQA_SPEC, queries, positions, kv[0])
    assert_close(run_attention(target, GQA_SPEC, pages, positions, queries), expected, target.dtype)
    actual = target.adapter(pages, positions).received(0, GQA_SPEC, queries)
    assert_close(actual, received, target.dtype)


@pytest.mark.parametrize(
    ("name", "layout", "end", "num_queries"),
    [
        ("grouped", "heads-first", 1100, 7),
        ("grouped", "buffer", 130, 50),
        ("ungrouped-head-80", "tokens-first", 130, 1),
        ("window", "heads-first", 300, 7),
        ("soft-cap", "heads-first", 130, 7),
        ("sinks", "heads-first", 600, 7),
        ("chunked", "heads-first", 403, 7),
        ("all-options", "buffer", 203, 7),
        ("latent", "heads-first", 130, 7),
    ],
)
def test_received_equals_the_reference_weights(target, name, layout, end, num_queries):
    spec = move_sinks(SPECS[name], target.device)
    target.skip_if_unusable(spec)
    positions = np.r_[2, 9, end - num_queries : end]
    kv = random_kv(spec, end, target.dtype, num_layers=2)
    queries = make_fused_queries(spec, num_queries, target.dtype, target.device)
    attention = target.adapter(make_filled_pages(kv, layout, target.device), positions)
    actual = attention.received(1, spec, queries)
    _, expected = compute_reference_attention(spec, queries, positions[2:], kv[1])
    assert actual.dtype == torch.float32
    # In units of the mean, because single weights are smaller than the tolerance.
    assert_close(actual / expected.mean().item(), expected / expected.mean(), target.dtype)


@pytest.mark.parametrize("num_heads_per_step", [1, 2, 3])
def test_received_is_independent_of_its_memory_limit(monkeypatch, num_heads_per_step):
    monkeypatch.setattr("kvblend.blend.attention._MAX_SCORE_ELEMENTS", num_heads_per_step * 4 * 30)
    spec, positions = SPECS["sinks"], np.arange(26, 30)
    kv, queries = random_kv(spec, 30, torch.float32), torch.randn(4, 6, 32)
    actual = SdpaAdapter(Pages.from_contiguous(kv), positions).received(0, spec, queries)
    _, expected = compute_reference_attention(spec, queries, positions, kv[0])
    assert_close(actual, expected, torch.float32)


@pytest.mark.parametrize("source", ["host", "device"])
@pytest.mark.parametrize(
    ("name", "layout", "start", "token_slice"),
    [
        ("grouped", "buffer", 0, slice(None)),
        ("grouped", "heads-first", 21, slice(3, 90)),
        ("grouped", "heads-first", 2, slice(40, 43)),
        ("ungrouped-head-80", "tokens-first", 16, slice(10, None)),
    ],
)
def test_place_writes_rotated_kv_to_its_slots_only(
    target, name, layout, start, token_slice, source
):
    spec = SPECS[name]
    if source == "device" and target.device.type == "cpu":
        pytest.skip("the host is the device")
    target.skip_if_unusable(spec)
    stored = random_kv(spec, 100, target.dtype, num_layers=3)
    rotation = torch.linalg.qr(torch.randn(3, spec.head_size, spec.head_size)).Q
    expected = stored[:, :, :, token_slice].double()
    expected[:, 0] = expected[:, 0] @ rotation[:, None].double()
    end = start + expected.shape[3]
    pages = make_empty_pages(
        random_kv(spec, 130, target.dtype, num_layers=3), layout, target.device
    )
    kv = (stored.to(target.device) if source == "device" else stored.clone())[:, :, :, token_slice]

    target.adapter.place(pages, start, kv, rotation.to(target.device))

    actual = read_kv(pages, start, end).cpu()
    assert_close(actual[:, 0], expected[:, 0], target.dtype)
    assert torch.equal(actual[:, 1].double(), expected[:, 1])
    num_written = sum(int((~tensor.isnan()).sum()) for tensor in (*pages.keys, *pages.values))
    assert num_written == expected.numel(), "the adapter wrote to other slots"
    assert torch.equal(kv.cpu(), stored[:, :, :, token_slice]), (
        "the adapter modified the stored chunk"
    )
