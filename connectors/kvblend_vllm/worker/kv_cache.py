"""Access to one layer group's part of vLLM's paged KV cache.

vLLM has a call that writes the cache, and none that reads it. If a written block reads back
through the documented layout, a blend works in the request's own blocks and needs no extra memory.
That includes an fp8 cache on a GPU. The native CPU backend packs blocks according to the
instruction set, so there a blend works in a staging buffer, which the backend then copies in and,
for an fp8 cache, rounds.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvblend.blend.layout import LayerGroup
from kvblend.blend.pages import Pages, Quantization
from kvblend.device import to_device
from kvblend.errors import UnsupportedError
from kvblend.utils import cdiv
from kvblend_vllm.compat.layers import (
    AttentionLayer,
    get_cache_tensor,
    get_kv_scales,
    write_kv_cache,
)
from kvblend_vllm.validation import FP8_DTYPES
from kvblend_vllm.worker.engine import VllmEngine

_BUFFER_ALIGNMENT_TOKENS = 1024
_PROBE_RADIX = 8  # every cache dtype represents the integers below this exactly
_FP8_TOLERANCE = 1 / 4  # the relative error of two mantissa bits


class PagedCache:
    """A cache in which a blend works in place."""

    max_open_tokens = math.inf

    def __init__(self, engine: VllmEngine, group: LayerGroup, block_size: int) -> None:
        self._engine, self._group = engine, group
        self._layers = [engine.attention_layers[layer] for layer in group.layers]
        self._tensors = [get_cache_tensor(layer) for layer in self._layers]
        self._block_size = block_size
        self._kernel_block_size = self._tensors[0].shape[2]  # a divisor of `block_size`
        self._fp8_dtype = FP8_DTYPES.get(self._layers[0].kv_cache_dtype)
        # vLLM stores fp8 as uint8.
        views = [tensor.view(self._fp8_dtype or tensor.dtype) for tensor in self._tensors]
        self._num_parts = group.get_kv_shape(0)[1]
        parts = (view.transpose(1, 2).chunk(self._num_parts, -1) for view in views)
        keys_and_values = list(zip(*parts, strict=True))
        self._keys, self._values = keys_and_values[0], keys_and_values[-1]
        self._quantization = self._get_quantization() if self._fp8_dtype else None

    def get_pages(self, block_ids: Sequence[int]) -> Pages:
        ratio = self._block_size // self._kernel_block_size
        block_table = _get_kernel_block_ids(block_ids, ratio)
        return Pages(self._keys, self._values, block_table, self._quantization)

    @contextmanager
    def open(
        self, block_ids: Sequence[int], start: int, end: int, write_start: int | None = None
    ) -> Iterator[Pages]:
        """Pages for `end` tokens that contain the KV before `start`.

        With `write_start`, the KV of [write_start, end) is in `block_ids` after the context exits.
        """
        yield self.get_pages(block_ids)

    def verify_round_trip(self, block_ids: Sequence[int]) -> bool:
        """Whether a blend reads what vLLM's backend writes. It overwrites `block_ids`."""
        num_tokens = len(block_ids) * self._block_size
        spec = self._group.specs[0]
        generator = torch.Generator().manual_seed(0)
        shape = (self._num_parts, num_tokens, spec.kv_heads, spec.head_size)
        expected = torch.randn(shape, generator=generator)
        expected = expected.to(self._engine.device, self._engine.dtype)
        scales = self._get_scales()  # unscaled values would saturate an fp8 cache with small scales
        slot_mapping = self.get_slot_mapping(block_ids, 0, num_tokens)
        for layer, layer_scales in zip(self._layers, scales, strict=True):
            kv = (expected * layer_scales).to(expected.dtype)
            write_kv_cache(layer, kv[0], kv[-1], slot_mapping)
        with self.open(block_ids, num_tokens, num_tokens) as pages:
            actual = pages.copy_to(0, self._allocate_kv(num_tokens)).transpose(2, 3)
        tolerance = _FP8_TOLERANCE if self._fp8_dtype else 0
        return torch.allclose(actual / scales, expected.float(), rtol=tolerance, atol=tolerance)

    def get_slot_mapping(self, block_ids: Sequence[int], start: int, end: int) -> Tensor:
        slot_mapping = self.get_pages(block_ids).get_slot_mapping(np.arange(start, end))
        return to_device(slot_mapping, self._engine.device)

    def _allocate_kv(self, num_tokens: int) -> Tensor:
        return self._engine.allocate_tensor(self._group.get_kv_shape(num_tokens))

    def _get_quantization(self) -> Quantization:
        num_kv_heads = self._group.specs[0].kv_heads
        scales = [
            scale.float().reshape(-1).expand(num_kv_heads)
            for layer in self._layers
            for scale in get_kv_scales(layer)
        ]
        return Quantization(self._engine.dtype, torch.stack(scales).view(-1, 2, num_kv_heads))

    def _get_scales(self) -> Tensor:
        """Broadcastable to [num_layers, 2, num_tokens, num_kv_heads, head_size]; 1 without fp8."""
        if self._quantization:
            return self._quantization.scales[:, :, None, :, None]
        return torch.ones(len(self._layers), 1, 1, 1, 1, device=self._engine.device)


class StagedCache(PagedCache):
    """A cache for which a blend works in a staging buffer.

    Buffers are reused, because mapping new memory takes longer than a blend's copies.
    """

    max_open_tokens = 4096  # jobs wait while the open buffers hold more

    def __init__(self, engine: VllmEngine, group: LayerGroup, block_size: int) -> None:
        super().__init__(engine, group, block_size)
        self._free_buffers: list[Tensor] = []
        self._packed_indices = self._probe_packed_indices()

    @contextmanager
    def open(
        self, block_ids: Sequence[int], start: int, end: int, write_start: int | None = None
    ) -> Iterator[Pages]:
        buffer = self._acquire_buffer(end)
        try:
            if start:
                self._read_blocks(block_ids, buffer[:, :, :, :start])
            yield Pages.from_contiguous(buffer)
            if write_start is not None:
                slot_mapping = self.get_slot_mapping(block_ids, write_start, end)
                kv = buffer[:, :, :, write_start:end].transpose(2, 3)
                for layer, layer_kv in zip(self._layers, kv, strict=True):
                    write_kv_cache(layer, layer_kv[0], layer_kv[-1], slot_mapping)
        finally:
            self._free_buffers.append(buffer)

    def _acquire_buffer(self, num_tokens: int) -> Tensor:
        self._free_buffers.sort(key=torch.numel)
        for index, buffer in enumerate(self._free_buffers):
            if buffer.shape[3] >= num_tokens:
                return self._free_buffers.pop(index)
        self._free_buffers.clear()
        num_units = cdiv(num_tokens, _BUFFER_ALIGNMENT_TOKENS)
        return self._allocate_kv(num_units * _BUFFER_ALIGNMENT_TOKENS)

    def _read_blocks(self, block_ids: Sequence[int], out: Tensor) -> None:
        """out: [num_layers, 2, num_kv_heads, num_tokens, head_size]."""
        *_, num_tokens, head_size = out.shape
        block_size = self._kernel_block_size
        block_table = self.get_pages(block_ids).block_table_tensor[: cdiv(num_tokens, block_size)]
        for tensor, layer_out in zip(self._tensors, out, strict=True):
            packed = self._upcast(tensor.index_select(0, block_table).flatten(2))
            unpacked = packed.gather(2, self._packed_indices.expand_as(packed))
            unpacked = unpacked.unflatten(2, (self._num_parts, block_size, head_size))
            layer_out.copy_(unpacked.permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :num_tokens])
        if self._quantization:
            out *= self._get_scales().transpose(2, 3)

    def _upcast(self, stored: Tensor) -> Tensor:
        return stored.view(self._fp8_dtype).to(self._engine.dtype) if self._fp8_dtype else stored

    def _probe_packed_indices(self) -> Tensor:
        """For each element of a head's [2, block_size, head_size] KV, its index in a packed block.

        Each element's own index is written to block 0 and read back, one digit at a time.
        """
        _, num_kv_heads, block_size, width = self._tensors[0].shape
        num_elements = block_size * width
        indices = torch.arange(num_elements).view(self._num_parts, block_size, 1, -1)
        indices = indices.expand(-1, -1, num_kv_heads, -1)
        unpacked_indices = torch.zeros(num_elements, dtype=torch.long)
        weight = 1
        while weight < num_elements:
            digits = indices // weight % _PROBE_RADIX * self._get_scales()[0]
            kv = digits.to(self._engine.dtype)
            write_kv_cache(self._layers[0], kv[0], kv[-1], torch.arange(block_size))
            unpacked_indices += self._upcast(self._tensors[0][0, 0].flatten()).long() * weight
            weight *= _PROBE_RADIX
        return unpacked_indices.argsort()


def zero_blocks(layer: AttentionLayer, block_ids: Sequence[int], block_size: int) -> None:
    tensor = get_cache_tensor(layer)
    ratio = block_size // tensor.shape[2]
    block_table = to_device(_get_kernel_block_ids(block_ids, ratio), tensor.device)
    tensor.view(torch.uint8).index_fill_(0, block_table, 0)


def _get_kernel_block_ids(block_ids: Sequence[int], ratio: int) -> NDArray[np.int64]:
    return (np.array(block_ids, np.int64)[:, None] * ratio + np.arange(ratio)).ravel()


def open_group_cache(
    engine: VllmEngine, group: LayerGroup, block_size: int, scratch_block_ids: Sequence[int]
) -> PagedCache:
    """The first kind of access that passes `verify_round_trip` on all TP ranks."""
    layers = [engine.attention_layers[layer] for layer in group.layers]
    shapes = {get_cache_tensor(layer).shape[1:] for layer in layers}
    _, num_parts, num_kv_heads, _, head_size = group.get_kv_shape(0)
    expected_dims = (num_kv_heads, num_parts * head_size)
    has_documented_shape = len(shapes) == 1 and shapes.pop()[::2] == expected_dims
    cache_types = [PagedCache, StagedCache] if engine.device.type == "cpu" else [PagedCache]
    cache_dtypes = {layer.kv_cache_dtype for layer in engine.attention_layers}
    if cache_dtypes & FP8_DTYPES.keys() and len(cache_dtypes) > 1:
        raise UnsupportedError("kvblend cannot run with an fp8 KV cache in only some layers")
    if cache_dtypes & FP8_DTYPES.keys() and not engine.has_device_memory:
        cache_types.remove(PagedCache)
    for cache_type in cache_types if has_documented_shape else []:
        kv_cache = cache_type(engine, group, block_size)
        if engine.all_reduce_and([kv_cache.verify_round_trip(scratch_block_ids)])[0]:
            return kv_cache
    raise UnsupportedError(
        "self-check failed: KV written to this attention backend's cache does not read back; "
        "choose another with --attention-backend"
    )
