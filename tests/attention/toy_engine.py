"""A small decoder with RoPE as an `Engine`. It uses only torch, and supports CUDA graphs."""

from contextlib import nullcontext
from dataclasses import replace

import torch
from torch.nn.functional import rms_norm

from kvblend.blend.attention import AttentionSpec
from kvblend.blend.engine import Engine
from kvblend.blend.graphs import CudaGraphCapture
from kvblend.blend.layout import ModelLayout
from kvblend.blend.sequence import SequenceCache
from kvblend.device import synchronize

SPEC = AttentionSpec(heads=4, kv_heads=2, head_size=32, scale=32**-0.5)
VOCAB_SIZE, HIDDEN_SIZE = 100, 64
CAPTURE_SIZES = [32, 64]


class ToyEngine(Engine):
    def __init__(self, device, dtype, num_layers=2, max_num_batched_tokens=96):
        self.attention_specs, self.device, self.dtype = [SPEC] * num_layers, device, dtype
        self.max_model_len, self.max_num_batched_tokens = 1024, max_num_batched_tokens
        self.calls = []  # for each `forward`: the number of rows, and the inputs' addresses
        generator = torch.Generator().manual_seed(0)

        def make_weights(*shape, scale=1.0):
            return (scale * torch.randn(shape, generator=generator)).to(device, dtype)

        qkv_size = (SPEC.heads + 2 * SPEC.kv_heads) * SPEC.head_size
        self._embeddings = make_weights(VOCAB_SIZE, HIDDEN_SIZE)
        self._qkv = make_weights(num_layers, HIDDEN_SIZE, qkv_size, scale=0.15)
        self._output = make_weights(num_layers, SPEC.heads * SPEC.head_size, HIDDEN_SIZE, scale=0.2)
        self._frequencies = 1000 ** -torch.linspace(0, 1, SPEC.head_size // 2, device=device)

    @property
    def allows_cuda_graphs(self):
        return self.device.type == "cuda"

    def forward(self, token_ids, positions, hook, on_recurrent, **options):
        self.calls.append((len(token_ids), token_ids.data_ptr(), positions.data_ptr()))
        hidden_states = self._embeddings[token_ids]
        angles = positions[:, None, None] * self._frequencies
        cos, sin = angles.cos(), angles.sin()

        def rotate(heads):
            first, second = heads.float().chunk(2, -1)
            rotated = [first * cos - second * sin, second * cos + first * sin]
            return torch.cat(rotated, -1).to(self.dtype)

        for layer, (qkv, output) in enumerate(zip(self._qkv, self._output, strict=True)):
            fused = (rms_norm(hidden_states, [HIDDEN_SIZE]) @ qkv).unflatten(
                1, (-1, SPEC.head_size)
            )
            queries, keys, values = fused.split([SPEC.heads, SPEC.kv_heads, SPEC.kv_heads], 1)
            out = torch.full(queries.shape, torch.nan, dtype=self.dtype, device=self.device)
            hook(layer, rotate(queries), rotate(keys), values, out)
            # `0 * out.sum()` propagates a NaN to every row, like per-tensor quantisation.
            hidden_states = hidden_states + out.flatten(1) @ output + 0 * out.sum()
        return hidden_states

    def capture_graphs(self):
        return torch.cuda.stream(torch.cuda.Stream()) if self.allows_cuda_graphs else nullcontext()


def wrap_pages(pages):
    """The cache of a model whose only layer group has `pages`."""
    num_kv_heads, head_size = pages.keys[0].shape[2:]
    spec = replace(SPEC, kv_heads=num_kv_heads, head_size=head_size)
    return SequenceCache(ModelLayout([spec] * len(pages.keys)), (pages,))


def capture_test_graphs(runner, scratch):
    """Capture graphs of `CAPTURE_SIZES` over `scratch`. On a CPU, a replay is a plain call."""
    engine = runner.engine
    with engine.capture_graphs():
        is_cuda = engine.device.type == "cuda"
        runner.executor.capture_graphs(
            wrap_pages(scratch),
            CAPTURE_SIZES,
            CudaGraphCapture() if is_cuda else lambda forward: forward,
        )
    synchronize(engine.device)
