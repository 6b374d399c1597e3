"""Recurrent layers, against a token-by-token float64 recurrence and Transformers' functions."""

import copy
from dataclasses import replace
from functools import cache
from itertools import pairwise, product

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers.models.mamba2 import modeling_mamba2
from transformers.models.qwen3_next import modeling_qwen3_next

from kvblend.blend.recurrent import batch as batch_module
from kvblend.blend.recurrent.batch import RecurrentBatch
from kvblend.blend.recurrent.spec import RecurrentSpec, get_segment_shapes
from kvblend.blend.recurrent.state import RecurrentState, Segment
from kvblend.errors import UnsupportedError
from kvblend.planning.segments import get_segment_bounds

CPU = torch.device("cpu")
NUM_LAYERS, NUM_KEY_HEADS, NUM_VALUE_HEADS, KEY_SIZE, VALUE_SIZE = 2, 2, 4, 8, 6
KEY_DIM, VALUE_DIM = NUM_KEY_HEADS * KEY_SIZE, NUM_VALUE_HEADS * VALUE_SIZE
CONV_DIM = 2 * KEY_DIM + VALUE_DIM
NUM_TOKENS = 400
CHUNKS = ((5, 300), (305, 70))  # (start, num_tokens), with two segments and with one


class Model:
    """Layers whose inputs depend only on the position, so that stored segments are exact."""

    def __init__(self, kind, seed=0, dtype=torch.float32, **overrides):
        generator = torch.Generator().manual_seed(seed)

        def sample(*shape):
            return torch.randn(shape, generator=generator).to(dtype)

        is_mamba = kind == "mamba2"
        self.dtype = dtype
        self.specs = [
            RecurrentSpec(
                kind=kind,
                num_key_heads=NUM_KEY_HEADS,
                num_value_heads=NUM_VALUE_HEADS,
                key_size=KEY_SIZE,
                value_size=VALUE_SIZE,
                conv_weight=sample(CONV_DIM, 4) / 2,
                conv_bias=sample(CONV_DIM) if is_mamba else None,
                A=torch.tensor([1e-7, 1e-2, 1.0, 1e4]).log().roll(layer),
                dt_bias=sample(NUM_VALUE_HEADS),
                D=sample(NUM_VALUE_HEADS) if is_mamba else None,
                **overrides,
            )
            for layer in range(NUM_LAYERS)
        ]
        self.conv_inputs = sample(NUM_LAYERS, NUM_TOKENS, CONV_DIM)
        self.dt = 2 * sample(NUM_LAYERS, NUM_TOKENS, NUM_VALUE_HEADS)
        # With low betas, the state before a segment still matters after it.
        self.beta = None if is_mamba else 2 * sample(NUM_LAYERS, NUM_TOKENS, NUM_VALUE_HEADS) - 4

    def create_state(self):
        return RecurrentState(self.specs, self.dtype, CPU)

    def run_pass(self, sequences, num_layers=NUM_LAYERS):
        """Returns [num_layers, num_rows, num_value_heads, value_size]."""
        batch = RecurrentBatch(self.specs)
        batch.prepare([(state, np.array(positions)) for state, positions in sequences])
        rows = np.concatenate([positions for _, positions in sequences])
        out = torch.full((num_layers, len(rows), NUM_VALUE_HEADS, VALUE_SIZE), torch.nan)
        for layer in range(num_layers):
            beta = None if self.beta is None else self.beta[layer, rows]
            batch.forward(
                layer, self.conv_inputs[layer, rows], self.dt[layer, rows], beta, out[layer]
            )
        batch.finish()
        return out

    def run_slices(self, state, positions, splits=()):
        parts = np.split(np.array(positions), splits)
        return torch.cat([self.run_pass([(state, part)]) for part in parts], 1)

    def record_segments(self, splits=()):
        segments = []
        for start, num_tokens in CHUNKS:
            state = self.create_state()
            tensors = {
                name: torch.full(shape, torch.nan, dtype=self.dtype)
                for name, shape in get_segment_shapes(self.specs, num_tokens).items()
            }
            state.start_recording(start, num_tokens, tensors)
            positions = range(start + num_tokens)
            self.run_slices(state, positions, [row for row in splits if row < len(positions)])
            state.finish_recording()
            for index, bounds in enumerate(pairwise(get_segment_bounds(num_tokens))):
                segments.append(Segment(start + bounds[0], start + bounds[1], tensors, index))
        return segments

    def convolve(self, layer):
        """Queries, keys and values, each [NUM_TOKENS, num_value_heads, size] in float64."""
        spec = self.specs[layer]
        channels = modeling_qwen3_next.causal_conv1d_fn(
            self.conv_inputs[layer].T[None].double(),
            spec.conv_weight.double(),
            None if spec.conv_bias is None else spec.conv_bias.double(),
            "silu",
        )[0].T
        if spec.kind == "mamba2":
            values, keys, queries = channels.split([VALUE_DIM, KEY_DIM, KEY_DIM], 1)
        else:
            queries, keys, values = channels.split([KEY_DIM, KEY_DIM, VALUE_DIM], 1)
        queries, keys = (
            tensor.unflatten(1, (-1, KEY_SIZE)).repeat_interleave(2, 1)
            for tensor in (queries, keys)
        )
        return queries, keys, values.unflatten(1, (-1, VALUE_SIZE))

    def compute_reference(self):
        """The outputs and the final states of all layers, token by token."""
        outputs, states = zip(*map(self._compute_layer_reference, range(NUM_LAYERS)), strict=True)
        return torch.from_numpy(np.array(outputs)), torch.from_numpy(np.array(states))

    def _compute_layer_reference(self, layer):
        spec = self.specs[layer]
        queries, keys, values = (tensor.numpy() for tensor in self.convolve(layer))
        dt = functional.softplus(self.dt[layer].double() + spec.dt_bias).clamp(*spec.dt_limit)
        decays = torch.exp(-spec.A.double().exp() * dt).numpy()
        if spec.kind == "mamba2":
            betas = dt.numpy()
        else:
            betas = spec.beta_scale * self.beta[layer].double().sigmoid().numpy()
            keys = keys / np.sqrt((keys**2).sum(-1, keepdims=True) + 1e-6)
            queries = queries / np.sqrt(KEY_SIZE * ((queries**2).sum(-1, keepdims=True) + 1e-6))
        ssm, outputs = np.zeros(spec.ssm_shape), []
        for query, key, value, decay, beta in zip(
            queries, keys, values, decays, betas, strict=True
        ):
            ssm = decay[:, None, None] * ssm
            if spec.kind == "gated_delta":
                value = value - np.einsum("hk,hkv->hv", key, ssm)
            ssm = ssm + np.einsum("h,hk,hv->hkv", beta, key, value)
            outputs.append(np.einsum("hk,hkv->hv", query, ssm))
        skip = 0 if spec.D is None else spec.D.double().numpy()[:, None] * values
        return np.array(outputs) + skip, ssm


@cache
def get_model(kind):
    model = Model(kind)
    model.outputs, model.ssm = model.compute_reference()
    model.segments = model.record_segments()
    return model


@pytest.fixture(params=["gated_delta", "mamba2"])
def model(request):
    return get_model(request.param)


def assert_close(actual, expected, head_dim, tolerance=2e-5):
    """Relative to each head's largest value, because heads differ by orders of magnitude."""
    errors, magnitudes = (
        tensor.abs().transpose(1, head_dim).flatten(2).amax(2)
        for tensor in (actual - expected, expected)
    )
    assert (errors <= tolerance * magnitudes).all(), errors / magnitudes


def assert_final_state(model, state):
    assert state.position == NUM_TOKENS
    assert_close(state.ssm, model.ssm, 1)
    assert torch.equal(state.conv, model.conv_inputs[:, -3:])


def list_rows(segments):
    """The positions outside `segments`."""
    mask = np.ones(NUM_TOKENS, bool)
    for segment in segments:
        mask[segment.start : segment.end] = False
    return np.flatnonzero(mask)


def create_blend_state(model):
    state = model.create_state()
    state.set_segments(model.segments)
    return state


@pytest.mark.parametrize("block_size", [8, 64])
@pytest.mark.parametrize("tile_elements", [1000, 2**20])
def test_all_rows_equal_the_recurrence(model, block_size, tile_elements, monkeypatch):
    tiling = batch_module._Tiling((block_size,), 0, tile_elements)
    monkeypatch.setattr(batch_module, "_CPU_TILING", tiling)
    state = model.create_state()
    assert_close(model.run_slices(state, range(NUM_TOKENS)), model.outputs, 2)
    assert_final_state(model, state)


def test_all_rows_equal_transformers(model):
    spec, state = model.specs[0], model.create_state()
    queries, keys, values = (tensor[None].float() for tensor in model.convolve(0))
    if spec.kind == "mamba2":
        outputs, ssm = modeling_mamba2.mamba2_chunk_scan(
            *(values, model.dt[:1], -spec.A.exp(), keys, queries, 32, spec.D, spec.dt_bias),
            dt_softplus=True,
            return_final_states=True,
        )
        ssm = ssm.mT
    else:
        log_decays = -spec.A.exp() * functional.softplus(model.dt[:1] + spec.dt_bias)
        outputs, ssm = modeling_qwen3_next.torch_recurrent_gated_delta_rule(
            *(queries, keys, values, log_decays, model.beta[:1].sigmoid()),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
    assert_close(model.run_slices(state, range(NUM_TOKENS))[:1], outputs, 2, 1e-4)
    assert_close(state.ssm[:1], ssm, 1, 1e-4)


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [("gated_delta", {"beta_scale": 2.0}), ("mamba2", {"dt_limit": (0.1, 1.0)})],
)
def test_extreme_gates_and_repeated_keys(kind, overrides):
    model = Model(kind, **overrides)
    model.conv_inputs[:, 100:200] = model.conv_inputs[:, 99:100]
    model.dt[:] = -12
    model.dt[:, ::50] = 300
    if model.beta is not None:
        model.beta += 7
    outputs = model.run_slices(model.create_state(), range(NUM_TOKENS))
    assert_close(outputs, model.compute_reference()[0], 2, 1e-4)


def test_a_may_be_given_without_the_logarithm():
    model = Model("mamba2")
    model.specs = [replace(spec, A=-spec.A.exp(), is_a_log=False) for spec in model.specs]
    outputs = model.run_slices(model.create_state(), range(NUM_TOKENS))
    assert_close(outputs, get_model("mamba2").outputs, 2)


@pytest.mark.parametrize("is_stored", list(product([False, True], repeat=3)))
def test_any_subset_of_segments_may_be_recomputed(model, is_stored):
    rows = list_rows(s for s, flag in zip(model.segments, is_stored, strict=True) if flag)
    state = create_blend_state(model)
    assert_close(model.run_slices(state, rows), model.outputs[:, rows], 2)
    assert_final_state(model, state)


def test_segments_apply_after_a_different_prefix(model):
    other = Model(model.specs[0].kind)
    other.conv_inputs[:, :9] *= -3
    rows, state = list_rows(model.segments), create_blend_state(model)
    outputs, ssm = other.compute_reference()
    assert not torch.allclose(ssm, model.ssm, rtol=1e-3, atol=1e-3)
    assert_close(other.run_slices(state, rows), outputs[:, rows], 2)
    assert_close(state.ssm, ssm, 1)


@pytest.mark.parametrize("slice_size", [1, 2, 13])
def test_slicing_does_not_change_a_blend(model, slice_size):
    rows, state = list_rows(model.segments), create_blend_state(model)
    outputs = model.run_slices(state, rows, range(slice_size, len(rows), slice_size))
    assert_close(outputs, model.outputs[:, rows], 2)
    assert_final_state(model, state)


def test_slicing_does_not_change_a_recording(model):
    segments = model.record_segments([3, 13, 14, 147, 148, 149, 150, 292, 294, 368])
    for segment, expected in zip(segments, model.segments, strict=True):
        torch.testing.assert_close(segment.tensors, expected.tensors, rtol=1e-4, atol=1e-4)


def test_a_batch_has_independent_sequences(model):
    rows = list_rows(model.segments)
    states = [create_blend_state(model) for _ in range(3)]
    model.run_slices(states[1], rows[:13])
    expected = model.segments[0].tensors
    tensors = {name: torch.empty_like(tensor) for name, tensor in expected.items()}
    states[2].start_recording(*CHUNKS[0], tensors)
    positions = [rows[:14], rows[13:], np.arange(NUM_TOKENS)]
    outputs = model.run_pass(list(zip(states, positions, strict=True)))
    assert_close(outputs, model.outputs[:, np.concatenate(positions)], 2)
    assert states[0].position == rows[13] + 1
    for state in states[1:]:
        assert_final_state(model, state)
    states[2].finish_recording()
    torch.testing.assert_close(tensors, expected, rtol=1e-4, atol=1e-4)


def test_bfloat16_segments(model):
    model = Model(model.specs[0].kind, dtype=torch.bfloat16)
    segments, state = model.record_segments(), model.create_state()
    state.set_segments(segments)
    rows = list_rows(segments)
    assert_close(model.run_slices(state, rows), model.compute_reference()[0][:, rows], 2, 1e-2)
    assert (state.conv.dtype, state.ssm.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("num_prefix_tokens", [0, 7])
def test_rewind_after_a_pass_that_stops_early(model, num_prefix_tokens):
    state = create_blend_state(model)
    if num_prefix_tokens:
        prefix_state = model.create_state()
        model.run_slices(prefix_state, range(num_prefix_tokens))
        state.set_initial(*prefix_state.snapshot())
    rows = list_rows(model.segments)[num_prefix_tokens:]
    for part in (rows[:20], rows[20:-1]):
        assert_close(model.run_pass([(state, part)], num_layers=1), model.outputs[:1, part], 2)
    with pytest.raises(ValueError, match="stopped after 1 recurrent layers"):
        state.snapshot()
    with pytest.raises(ValueError, match="recurrent layer 1 has no state"):
        model.run_slices(state, rows[-1:])
    state.rewind()
    assert_close(model.run_slices(state, rows), model.outputs[:, rows], 2)
    assert_final_state(model, state)


def test_the_rows_of_an_unfinished_pass_need_a_rewind(model):
    state = model.create_state()
    RecurrentBatch(model.specs).prepare([(state, np.arange(10))])
    with pytest.raises(ValueError, match="before the state's position 10"):
        model.run_slices(state, range(10))


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        ([11], r"positions \[10, 11\) are neither"),
        ([10, 11, 12, 100], r"positions \[13, 100\) are neither"),
        ([10, 11, 12, 13, 149], r"positions \[14, 149\) are neither"),
        ([10, 11, 12, 294], r"positions \[293, 294\) are neither"),
        ([9], "before the state's position 10"),
    ],
)
def test_rows_and_segments_must_cover_every_position(model, positions, message):
    state = create_blend_state(model)
    model.run_slices(state, range(10))
    with pytest.raises(ValueError, match=message):
        model.run_slices(state, positions)
    assert state.position == 10


def test_a_recording_must_be_complete(model):
    state = create_blend_state(model)
    state.start_recording(*CHUNKS[0], copy.deepcopy(model.segments[0].tensors))
    with pytest.raises(ValueError, match="needs a row at position 13"):
        model.run_slices(state, list_rows(model.segments))
    model.run_slices(state, range(292))
    with pytest.raises(ValueError, match="end of the last segment, 293"):
        state.finish_recording()


def test_segment_shapes(model):
    size = KEY_SIZE if model.specs[0].kind == "gated_delta" else 1
    assert get_segment_shapes(model.specs, 600) == {
        "transition": (NUM_LAYERS, 3, NUM_VALUE_HEADS, size, size),
        "state": (NUM_LAYERS, 3, NUM_VALUE_HEADS, KEY_SIZE, VALUE_SIZE),
        "conv": (NUM_LAYERS, 3, 3, CONV_DIM),
    }
    assert get_segment_shapes(model.specs, 48) == get_segment_shapes([], 600) == {}
    with pytest.raises(UnsupportedError, match="recurrent layers that differ"):
        get_segment_shapes([model.specs[0], replace(model.specs[1], key_size=16)], 600)
