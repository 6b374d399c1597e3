"""The checks whose reference is vLLM itself. They need no list of the masks that vLLM supports."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvblend.blend.attention import AttentionSpec
from kvblend.blend.engine import StopForward
from kvblend.blend.recurrent.batch import RecurrentBatch
from kvblend.blend.reference import attend_to_self, compute_attention
from kvblend.blend.self_check import check_close
from kvblend.blend.sequence import BlockIds
from kvblend.chunk import TokenIds
from kvblend.device import to_device
from kvblend.errors import UnsupportedError
from kvblend_vllm.compat.common import is_tested_version, logger
from kvblend_vllm.compat.layers import (
    AttentionLayer,
    get_kv_scales,
    get_query_scale,
    write_kv_cache,
)
from kvblend_vllm.validation import FP8_DTYPES
from kvblend_vllm.worker.engine import VllmEngine
from kvblend_vllm.worker.model_cache import ModelCache

_NUM_MODEL_TOKENS = 16
_NUM_QUERIES = 256
# A few keys dominate each query, so one wrongly masked key changes some query's whole output.
_LOGIT_STD = 4
# Of the worst query and head. The inputs are exact, so these cover the rounding of softmax weights.
_FLOAT32_TOLERANCE, _HALF_TOLERANCE, _FP8_TOLERANCE = 0.02, 0.1, 0.3
_FP8_EXPONENT_RANGE = (-5, 7)  # powers of two that are normal numbers in every fp8 format

type _Magnitudes = tuple[tuple[float, ...], ...]  # [3 (queries, keys, values), num_kv_heads]


class ModelIntegrityCheck:
    """Verifies that kvblend's passes leave the model unchanged. Create it before any other pass."""

    def __init__(self, engine: VllmEngine, token_ids: TokenIds) -> None:
        self._engine = engine
        self._token_ids = _to_model_input(engine, token_ids)
        try:
            self._expected = self._run_model()
        except UnsupportedError:
            raise
        except Exception as error:
            raise UnsupportedError(
                f"self-check failed: the model cannot run with kvblend's attention: {error!r}"
            ) from error

    def check_early_stops(self) -> None:
        for layer_index in (0, len(self._engine.attention_layers) - 1):
            self._run_model(stop_index=layer_index)
        self.check_unchanged()

    def check_unchanged(self) -> None:
        fault = "the model's output changed after forward passes that stopped early"
        check_close(self._engine, None, self._run_model(), self._expected, fault, is_deep=True)

    def _run_model(self, stop_index: int | None = None) -> Tensor:
        def attend(index: int, _: Tensor, __: Tensor, values: Tensor, out: Tensor) -> None:
            if index == stop_index:
                raise StopForward
            attend_to_self(values, out)

        positions = torch.arange(len(self._token_ids), device=self._engine.device)
        hidden_states = self._engine.run_model(self._token_ids, positions, attend)
        return torch.empty(0) if hidden_states is None else hidden_states.clone()


def check_against_vllm(
    engine: VllmEngine, kv_cache: ModelCache, block_ids: BlockIds, token_ids: TokenIds
) -> None:
    """Compare each layer's `AttentionSpec`, and `engine.forward`, with vLLM's own computation.

    It overwrites `block_ids`. All TP ranks reach the same verdict.
    """
    fault, is_comparable = None, True
    try:
        fault = _find_attention_mismatch(engine, kv_cache, block_ids)
    except Exception as error:
        is_comparable = False
        # The explicit refusals in `validation` cover the masks of the tested versions.
        if is_tested_version():
            logger.warning("kvblend cannot compare its attention with this backend's: %r", error)
        else:
            fault = f"this version's attention cannot be called for comparison: {error!r}"
    has_passed, is_comparable = engine.all_reduce_and([fault is None, is_comparable])
    if not has_passed:
        fault = fault or "vLLM's attention differs from kvblend's on another TP rank"
        raise UnsupportedError(f"self-check failed: {fault}")
    if is_comparable:
        _check_forward(engine, kv_cache, block_ids, token_ids)


def _check_forward(
    engine: VllmEngine, kv_cache: ModelCache, block_ids: BlockIds, token_ids: TokenIds
) -> None:
    """Compare whole passes. That covers latent and recurrent layers, and uses of step metadata."""
    cache, layers = kv_cache.get_pages(block_ids), engine.attention_layers
    inputs = _to_model_input(engine, token_ids[: cache.capacity])
    block_tables = {
        group.kv_cache_group_id: (pages.block_table_tensor, pages.block_size)
        for group, pages in zip(engine.layout.groups, cache.groups, strict=True)
        if group.layers[0] < engine.layout.num_target_layers
    }
    for layer in engine.recurrent_layers:
        group_id = engine.kv_cache_group_ids[layer.prefix]
        block_table = torch.tensor(block_ids[group_id], dtype=torch.int32, device=engine.device)
        block_tables[group_id] = (block_table, kv_cache.block_sizes[group_id])
    prefill = engine.create_native_prefill(block_tables, 0, len(inputs))

    def attend(index: int, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
        spec, is_draft = engine.attention_specs[index], index >= engine.layout.num_target_layers
        if spec.is_latent or is_draft:  # vLLM's latent attention takes unabsorbed queries
            out.copy_(compute_attention(spec, queries, keys, values)[0])
        else:
            out.copy_(prefill.attend(layers[index], queries, keys, values))

    with engine.apply_lora(None, len(inputs)):
        expected = prefill.call_model(engine.model, inputs, engine.stage).clone()
    positions, on_recurrent = np.arange(len(inputs)), None
    if state := engine.create_recurrent_state():
        batch = RecurrentBatch(engine.recurrent_specs)
        batch.prepare([(state, positions)])
        on_recurrent = batch.forward
    actual = engine.run_model(inputs, to_device(positions, engine.device), attend, on_recurrent)
    assert actual is not None
    fault = "kvblend's forward pass differs from vLLM's outside the attention layers"
    check_close(engine, cache.groups[0], actual, expected, fault, is_deep=True)
    if state:
        fault = "the state of a recurrent layer differs from the one in vLLM's cache"
        expected_states = kv_cache.read_states(block_ids, 0)
        for actual, expected in zip((state.conv, state.ssm), expected_states, strict=True):
            check_close(engine, None, actual.flatten(2), expected.flatten(2), fault, is_deep=True)


def _to_model_input(engine: VllmEngine, token_ids: TokenIds) -> Tensor:
    num_tokens = min(_NUM_MODEL_TOKENS, engine.max_num_batched_tokens, engine.max_model_len)
    return torch.tensor(token_ids[:num_tokens], dtype=torch.long, device=engine.device)


def _find_attention_mismatch(
    engine: VllmEngine, kv_cache: ModelCache, block_ids: BlockIds
) -> str | None:
    """Every layer is called, because one may have an option that no `AttentionSpec` shows.

    Draft layers are not: they cannot change the output, and their metadata is the drafter's own.
    """
    indices_by_kind: dict[tuple[int, AttentionSpec, _Magnitudes], list[int]] = defaultdict(list)
    for index, spec in enumerate(engine.attention_specs[: engine.layout.num_target_layers]):
        if not spec.is_latent:  # `_check_forward` covers those
            magnitudes = _choose_magnitudes(engine.attention_layers[index], spec)
            indices_by_kind[engine.layout.locations[index][0], spec, magnitudes].append(index)
    compare = partial(_compare_layers, engine, kv_cache, block_ids)
    faults = (compare(indices, *kind) for kind, indices in indices_by_kind.items())
    return next(filter(None, faults), None)


def _choose_magnitudes(layer: AttentionLayer, spec: AttentionSpec) -> _Magnitudes:
    """Absolute values of the test inputs that the layer's fp8 quantization leaves unchanged."""
    magnitude = (_LOGIT_STD / spec.scale / spec.head_size**0.5) ** 0.5
    targets = torch.tensor([[magnitude], [magnitude], [1.0]]).expand(3, spec.kv_heads)
    if layer.kv_cache_dtype in FP8_DTYPES:
        all_scales = (get_query_scale(layer), *get_kv_scales(layer))
        scales = torch.stack(
            [s.float().cpu().reshape(-1).expand(spec.kv_heads) for s in all_scales]
        )
        targets = scales * (targets / scales).log2().round().clamp(*_FP8_EXPONENT_RANGE).exp2()
    return tuple(map(tuple, targets.tolist()))


def _compare_layers(
    engine: VllmEngine,
    kv_cache: ModelCache,
    block_ids: BlockIds,
    layer_indices: Sequence[int],
    group_index: int,
    spec: AttentionSpec,
    magnitudes: _Magnitudes,
) -> str | None:
    """Attend from the first and the last positions of the longest sequence that fits."""
    group, group_cache = engine.layout.groups[group_index], kv_cache.groups[group_index]
    group_block_ids = block_ids[group.kv_cache_group_id]
    pages = group_cache.get_pages(group_block_ids)
    seq_len = min(pages.capacity, engine.max_model_len)
    num_queries = min(_NUM_QUERIES, engine.max_num_batched_tokens, seq_len)
    generator = torch.Generator(engine.device).manual_seed(0)

    def draw(num_tokens: int, num_heads: int, by_kv_head: tuple[float, ...]) -> Tensor:
        by_head = torch.tensor(by_kv_head, dtype=engine.dtype, device=engine.device)
        bits = by_head.new_empty(num_tokens, num_heads, spec.head_size)
        signs = bits.bernoulli_(0.5, generator=generator).mul_(2).sub_(1)
        return signs.mul_(by_head.repeat_interleave(num_heads // spec.kv_heads)[:, None])

    queries = draw(num_queries, spec.heads, magnitudes[0])
    keys, values = (draw(seq_len, spec.kv_heads, each) for each in magnitudes[1:])
    slot_mapping = group_cache.get_slot_mapping(group_block_ids, 0, seq_len)
    for index in layer_indices:
        owner = group.layers[engine.layout.locations[index][1]]
        write_kv_cache(engine.attention_layers[owner], keys, values, slot_mapping)
    block_tables = {group.kv_cache_group_id: (pages.block_table_tensor, pages.block_size)}
    tolerance = _FLOAT32_TOLERANCE if engine.dtype == torch.float32 else _HALF_TOLERANCE
    tolerance = _FP8_TOLERANCE if pages.quantization else tolerance
    for end in sorted({num_queries, seq_len}):
        start = end - num_queries
        prefill, expected = engine.create_native_prefill(block_tables, start, end), None
        for index in layer_indices:
            layer, spec = engine.attention_layers[index], engine.attention_specs[index]
            if expected is None or spec.has_sinks:
                expected, _ = compute_attention(spec, queries, keys[:end], values[:end])
            actual = prefill.attend(layer, queries.clone(), keys[start:end], values[start:end])
            error = float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
            if not error <= tolerance:
                return (
                    f"vLLM's attention in {layer.layer_name} differs from {spec} at positions "
                    f"{start} to {end - 1} (relative error {error:.2g}): the layer has a mask or "
                    "a bias that kvblend does not support"
                )
    return None
