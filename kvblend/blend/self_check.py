"""Start-up checks on the loaded model. A model or adapter that fails one would blend wrongly."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kvblend.blend.attention import Attention
from kvblend.blend.copy import ChunkCopy
from kvblend.blend.engine import Engine, StopForward
from kvblend.blend.forward import ForwardCoroutine, ForwardRequest, Scoring
from kvblend.blend.layout import LayerGroup
from kvblend.blend.offset_update import OffsetUpdate, apply_with_torch, supports_offsets
from kvblend.blend.pages import Pages
from kvblend.blend.reference import compute_attention
from kvblend.blend.rope import compute_single_token_kv
from kvblend.blend.rotation import Rope
from kvblend.blend.runner import ForwardRunner
from kvblend.blend.sequence import SequenceCache
from kvblend.chunk import TokenIds
from kvblend.codecs import KEY_BITS, StoredKV
from kvblend.errors import UnsupportedError
from kvblend.packing import pack_kv, unpack_kv
from kvblend.utils import cdiv

# Rounding error grows with depth and can change MoE routing. A wrong mask affects the first layers.
NUM_SHALLOW_LAYERS = 3
# More than a block of any backend, and on a GPU enough for the kernels that split long keys.
_CPU_NUM_TOKENS, _DEVICE_NUM_TOKENS = 160, 1200
_NUM_LAST_QUERIES = 8
_SHIFT = 5
_LOGIT_STD = 2  # of random inputs; a few keys dominate each query, so a wrong mask shows


def check_key_rotation(engine: Engine, ropes: Sequence[Rope], token_ids: list[int]) -> None:
    """Keys that are rotated to another position must equal keys computed at that position."""
    source_position = min(37, engine.max_model_len // 4)
    stored_kvs = compute_single_token_kv(engine, token_ids, [source_position])
    # One forward pass each, because some models select frequencies by a batch's last position.
    for position in (engine.max_model_len // 3, engine.max_model_len - 1):
        expected_kvs = compute_single_token_kv(engine, token_ids, [position])
        for group, rope, stored_kv, expected_kv in zip(
            engine.layout.groups, ropes, stored_kvs, expected_kvs, strict=True
        ):
            num_parts = 2 - group.specs[0].is_latent
            rotated_kv = _rotate_keys(stored_kv, rope, position - source_position)
            check_close(
                engine,
                None,
                rotated_kv[:, :num_parts].flatten(3),
                expected_kv[:, :num_parts].flatten(3),
                f"KV rotated from position {source_position} to {position} differs from KV "
                "computed there: the model's position encoding is not a fixed rotation (if it "
                "depends on the sequence length, lower the maximum length, now "
                f"{engine.max_model_len}, to below the length at which it changes)",
            )


def check_adapter(
    engine: Engine, adapter: type[Attention], group: LayerGroup, rope: Rope, pages: Pages
) -> None:
    """Compare an adapter's copies, offsets, attention and scores with references.

    It overwrites `pages`. The inputs are random, so a group is covered however deep its layers are.
    """
    num_tokens = _get_num_tokens(engine, pages.capacity // 2)
    generator = torch.Generator(engine.device).manual_seed(0)
    layers = range(min(NUM_SHALLOW_LAYERS, len(group.layers)))

    def draw_kv(layers: range) -> Tensor:
        """KV that `pages` holds exactly: [num_layers, 2, num_kv_heads, num_tokens, head_size]."""
        kv = engine.allocate_tensor((len(layers), *group.get_kv_shape(num_tokens)[1:]))
        kv.normal_(generator=generator)
        if quantization := pages.quantization:
            scales = quantization.scales[layers.start : layers.stop, :, :, None, None]
            kv.copy_(kv.to(pages.keys[0].dtype).float() * scales)
        return kv

    stored_kv = draw_kv(layers)
    cases: list[tuple[StoredKV | Pages, int, Tensor]] = [
        (stored_kv, 0, stored_kv),
        (pages, num_tokens, _rotate_keys(stored_kv, rope, _SHIFT)),
    ]
    for codec in KEY_BITS:
        packed = pack_kv(stored_kv, codec)
        cases.append((packed, 0, unpack_kv(packed)))
    for source, start, source_kv in cases:
        adapter.copy_chunks([ChunkCopy(source, 0, pages, start, num_tokens, _SHIFT)], rope, layers)
        actual = pages.copy_to(start, torch.empty_like(stored_kv), layers)
        expected = _rotate_keys(source_kv, rope, _SHIFT)
        message = f"KV copied to position {start} differs from its source"
        check_close(engine, pages, actual, expected, message)
    if supports_offsets(pages):
        offset = torch.empty(
            (len(group.layers), *stored_kv[0, :, :, 0].shape),
            dtype=torch.float32,
            device=engine.device,
        )
        weights = np.linspace(0, 1, num_tokens, dtype=np.float32)
        update = OffsetUpdate(offset.normal_(generator=generator), pages, num_tokens, weights)
        results = []
        for add_offset in (adapter.add_offset, apply_with_torch):
            copy = ChunkCopy(stored_kv, 0, pages, num_tokens, num_tokens)
            Attention.copy_chunks([copy], rope, layers)
            add_offset(update, rope)
            results.append(pages.copy_to(num_tokens, torch.empty_like(stored_kv), layers))
        message = "KV with an added offset differs from PyTorch's result"
        check_close(engine, pages, results[0], results[1], message)

    # An adapter that ignores `attention_chunk_size` is wrong only past the first chunk.
    specs = [
        replace(spec, attention_chunk_size=min(size, cdiv(num_tokens, 3)))
        if (size := spec.attention_chunk_size)
        else spec
        for spec in group.specs
    ]
    batch = adapter.create_batch(specs, num_tokens, num_tokens)
    all_positions = np.arange(num_tokens)
    for layer in {spec: layer for layer, spec in enumerate(specs)}.values():
        spec, kv = specs[layer], draw_kv(range(layer, layer + 1))[0].transpose(1, 2)
        queries = engine.allocate_tensor((num_tokens, spec.heads, spec.head_size))
        std = _LOGIT_STD / (spec.scale * spec.head_size**0.5 * kv[0].float().std().item())
        queries.normal_(std=std, generator=generator)
        expected, expected_scores = compute_attention(
            spec, queries, kv[0], kv[-1], _NUM_LAST_QUERIES
        )
        scores = torch.zeros(num_tokens, device=engine.device)
        for positions, scoring in (
            (all_positions, None),
            (all_positions[1::3], None),
            (all_positions[-_NUM_LAST_QUERIES:], Scoring(0, scores)),
        ):
            rows, token_ids = positions.tolist(), positions.astype(np.int32)
            out = torch.empty_like(queries[rows])
            batch.prepare([ForwardRequest(pages, token_ids, positions, scoring=scoring)])
            tensors = (queries[rows], kv[0, rows], kv[-1, rows], out)
            batch.forward(layer, tensors, is_scored=scoring is not None, needs_output=True)
            batch.finish()
            # An adapter may leave out the rotary columns of a latent, which are the last ones.
            size = spec.head_size // 2 if spec.is_latent else spec.head_size
            outputs = (each[..., :size].flatten(1) for each in (out, expected[rows]))
            message = f"the attention of {len(rows)} queries differs from a dense pass"
            check_close(engine, pages, next(outputs), next(outputs), message)
        message = "attention scores differ from a dense pass"
        check_close(engine, pages, scores[None], expected_scores[None], message)


def check_recompute(runner: ForwardRunner, cache: SequenceCache, token_ids: TokenIds) -> None:
    """Recomputing all tokens, in scattered parts, must equal a dense pass. Overwrites `cache`."""
    engine = runner.engine
    num_layers = min(NUM_SHALLOW_LAYERS, engine.layout.last_owner + 1)
    token_ids = token_ids[: _get_num_tokens(engine, cache.capacity)]
    num_tokens, cache = len(token_ids), replace(cache, recurrent=None)

    def recompute() -> ForwardCoroutine[None]:
        all_positions = np.arange(num_tokens)
        for positions in (*np.array_split(all_positions, 2), all_positions[1::3]):
            yield ForwardRequest(cache, token_ids[positions], positions, num_layers)

    with torch.inference_mode():
        dense_kvs = _compute_dense_kv(engine, cache, token_ids, num_layers)
        runner.run_to_completion(recompute())
        for layer, expected in enumerate(dense_kvs):
            kv = [cache.read_keys(layer, num_tokens), cache.read_values(layer, num_tokens)]
            message = "a full recompute differs from a dense pass"
            check_close(
                engine, cache.groups[0], torch.stack(kv).flatten(2), expected.flatten(2), message
            )


def _get_num_tokens(engine: Engine, limit: int) -> int:
    num_tokens = _CPU_NUM_TOKENS if engine.device.type == "cpu" else _DEVICE_NUM_TOKENS
    return min(num_tokens, engine.max_num_batched_tokens, engine.max_model_len, limit)


def _rotate_keys(kv: Tensor, rope: Rope, shift: int) -> Tensor:
    """A float32 copy of the first layers' kv: [num_layers, 1 or 2, any, any, head_size]."""
    rotated_kv = kv.float().clone()
    rotated_kv[:, 0] @= rope.get_rotation(shift, kv.device)[: len(kv), None]
    return rotated_kv


def _compute_dense_kv(
    engine: Engine, cache: SequenceCache, token_ids: TokenIds, num_layers: int
) -> list[Tensor]:
    """Run reference attention over KV that is quantized as `cache` would quantize it.

    Returns each layer's KV: [2, num_tokens, num_kv_heads, head_size].
    """
    layer_kvs = []

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
        group_index, local_layer = engine.layout.locations[layer]
        if (pages := cache.groups[group_index]).quantization:
            keys, values = (
                pages.dequantize(paged[local_layer], pages.quantize(paged[local_layer], rows))
                for paged, rows in ((pages.keys, keys), (pages.values, values))
            )
        layer_kvs.append(torch.stack([keys, values]))
        if layer == num_layers - 1:
            raise StopForward
        out.copy_(compute_attention(engine.attention_specs[layer], queries, keys, values)[0])

    inputs = torch.tensor(token_ids, dtype=torch.long, device=engine.device)
    engine.run_model(inputs, torch.arange(len(inputs), device=engine.device), attend)
    return layer_kvs


def check_close(
    engine: Engine,
    pages: Pages | None,
    actual: Tensor,
    expected: Tensor,
    error_message: str,
    quantile: float = 0.9,
    is_deep: bool = False,
) -> None:
    """Raise `UnsupportedError` on all TP ranks if the tensors differ on any.

    actual, expected: [..., num_tokens, size], computed from the KV in `pages`. Only `quantile` of
    the tokens must agree, since rounding can route a token to another expert. `is_deep` is for
    results of all layers, which in 16 bits differ by up to 0.1 between two orders of rounding.
    """
    actual, expected = actual.float(), expected.float()
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)
    error = errors.quantile(quantile, dim=-1).max()
    tolerance = 0.01 if engine.dtype == torch.float32 else 0.3 if is_deep else 0.06
    if pages and pages.quantization:
        # A value that is near the boundary between two fp8 values can round either way.
        tolerance += torch.finfo(pages.keys[0].dtype).eps / 2
    if not engine.all_reduce_and([bool(error <= tolerance)])[0]:
        raise UnsupportedError(f"self-check failed: {error_message} (relative error {error:.2g})")
