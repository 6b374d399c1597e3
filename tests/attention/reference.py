"""KV caches in the engines' memory layouts, and a float64 reference of attention."""

from dataclasses import replace

import numpy as np
import torch
from torch.nn.functional import pad

from kvblend.blend.pages import Pages
from kvblend.utils import cdiv

LAYOUTS = ["buffer", "heads-first", "tokens-first"]
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_close(actual, expected, dtype):
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(actual.cpu().double(), expected, atol=tolerance, rtol=tolerance)


def move_sinks(spec, device):
    return replace(spec, sinks=spec.sinks.to(device)) if spec.has_sinks else spec


def random_kv(spec, num_tokens, dtype, num_layers=1):
    shape = (num_layers, 1 if spec.is_latent else 2, spec.kv_heads, num_tokens, spec.head_size)
    return torch.randn(shape).to(dtype)


def make_empty_pages(kv, layout, device, *, block_size=16, num_blocks=None, block_table=None):
    """NaN-filled pages that can hold `kv`. A paged cache has one tensor per layer, as in vLLM."""
    num_layers, num_caches, num_kv_heads, num_tokens, head_size = kv.shape
    tensor_options = {"dtype": kv.dtype, "device": device}
    if layout == "buffer":
        shape = (num_layers, num_caches, num_kv_heads, num_tokens + 5, head_size)
        return Pages.from_contiguous(torch.full(shape, torch.nan, **tensor_options))
    if block_table is None:
        num_used_blocks = cdiv(num_tokens, block_size)
        num_blocks = num_used_blocks + 7
        block_table = torch.randperm(num_blocks)[:num_used_blocks].numpy()
    keys, values = [], []
    for _ in range(num_layers):
        if layout == "heads-first":
            cache = torch.empty(
                num_blocks, num_kv_heads, block_size, num_caches * head_size, **tensor_options
            )
        else:
            cache = torch.empty(
                num_blocks, block_size, num_kv_heads, num_caches * head_size, **tensor_options
            ).transpose(1, 2)
        # Most of a large cache is left untouched, so that it takes no memory.
        cache[:256], cache[block_table] = torch.nan, torch.nan
        keys.append(cache.transpose(1, 2)[..., :head_size])
        values.append(cache.transpose(1, 2)[..., -head_size:])
    return Pages(keys, keys if num_caches == 1 else values, np.asarray(block_table, np.int64))


def get_block_offsets(pages, start, end):
    block_indices, offsets = np.divmod(np.arange(start, end), pages.block_size)
    return pages.block_table[block_indices], offsets


def make_filled_pages(kv, layout, device, **cache_options):
    pages = make_empty_pages(kv, layout, device, **cache_options)
    block_offsets = get_block_offsets(pages, 0, kv.shape[3])
    for layer, layer_kv in enumerate(kv.to(device).transpose(2, 3)):
        pages.keys[layer][block_offsets] = layer_kv[0]
        pages.values[layer][block_offsets] = layer_kv[-1]
    return pages


def read_kv(pages, start, end):
    """[num_layers, 2 or 1, num_kv_heads, end - start, head_size]"""
    block_offsets = get_block_offsets(pages, start, end)
    return torch.stack(
        [torch.stack([paged[block_offsets] for paged in cache]) for cache in pages.caches], dim=1
    ).transpose(2, 3)


def make_fused_queries(spec, num_queries, dtype, device):
    """Random queries that are a slice of a fused QKV projection, as in a model."""
    num_fused_heads = spec.heads + 2 * spec.kv_heads
    fused = torch.randn(num_queries, num_fused_heads, spec.head_size).to(device, dtype)
    return fused[:, : spec.heads]


def compute_reference_attention(spec, queries, positions, layer_kv):
    """The attention output, and the sum of the attention weights on each key."""
    keys, values = layer_kv[[0, -1], :, : positions[-1] + 1].double()
    query_positions, key_positions = torch.tensor(positions)[:, None], torch.arange(keys.shape[1])
    distances = query_positions - key_positions
    is_visible = (distances >= 0) & (distances < (spec.window or len(key_positions)))
    if chunk_size := spec.attention_chunk_size:
        is_visible &= query_positions // chunk_size == key_positions // chunk_size
    outputs, weight_sums = [], 0
    for head, head_queries in enumerate(queries.cpu().double().unbind(1)):
        kv_head = head // (spec.heads // spec.kv_heads)
        logits = head_queries @ keys[kv_head].T * spec.scale
        if spec.soft_cap:
            logits = spec.soft_cap * torch.tanh(logits / spec.soft_cap)
        sink = float(spec.sinks[head]) if spec.has_sinks else -torch.inf
        logits = pad(logits.where(is_visible, -torch.inf), (0, 1), value=sink)
        weights = logits.softmax(-1)[:, :-1]
        outputs.append(weights @ values[kv_head])
        weight_sums = weight_sums + weights.sum(0)
    return torch.stack(outputs, 1), weight_sums
