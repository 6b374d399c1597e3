"""The static buffers and the per-layer kernel launches of a batch."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from kvblend.blend.attention import AttentionSpec
from kvblend.blend.batch import MAX_NUM_SEQS, BatchAttention, get_max_total_seq_len
from kvblend.blend.forward import GroupRequest
from kvblend.blend.pages import Pages
from kvblend.device import copy_to_device
from kvblend.utils import cdiv
from kvblend_attention.triton import TritonAdapter, kernels
from kvblend_attention.triton.launch import (
    check_tensor,
    get_fp8_max,
    get_num_sms,
    get_static_block_size,
    next_power_of_2,
    on_device,
    pad_head_size,
)
from kvblend_attention.triton.schedule import ITEM_SIZE, build_schedule, get_max_num_tiles
from kvblend_attention.triton.tiles import get_group_size, split_head

_MERGE_ROWS = 8
_SCORE_PROGRAMS_PER_SM = 4
_SCORE_BLOCK_N = 64

type _ItemLayout = tuple[int, int, int]  # the offsets of a `Schedule`'s lists in the metadata


class TritonBatch(BatchAttention):
    """Each layer takes one launch to write KV, one to attend, one to merge and one to score.

    All metadata is one int32 buffer: positions, the slot mapping, a schedule for each
    `AttentionSpec`, and the block tables. The first `prepare` allocates the buffers.
    """

    is_capturable = True
    _metadata: Tensor | None = None

    def can_batch(self, first: GroupRequest, other: GroupRequest) -> bool:
        return first.pages.keys is other.pages.keys

    def prepare(self, requests: Sequence[GroupRequest]) -> None:
        self._pages = pages = requests[0].pages
        metadata = self._allocate(pages) if self._metadata is None else self._metadata
        self._check_requests(requests)
        block_tables = [
            request.pages.block_table[: cdiv(request.seq_len, pages.block_size)]
            for request in requests
        ]
        *table_offsets, num_block_ids = accumulate(map(len, block_tables), initial=0)
        *self._score_offsets, self._num_scores = accumulate(
            (request.seq_len if request.num_scored_queries else 0 for request in requests),
            initial=0,
        )
        host_metadata = np.zeros(self._tables_offset + num_block_ids, np.int32)
        positions, slot_mapping = host_metadata[: 2 * self._num_rows].reshape(2, -1)
        num_tokens = sum(map(len, requests))
        positions[:num_tokens] = np.concatenate([request.positions for request in requests])
        slot_mapping[:num_tokens] = np.concatenate(
            [request.pages.get_slot_mapping(request.positions) for request in requests]
        )
        slot_mapping[num_tokens:] = -1
        host_metadata[self._tables_offset :] = np.concatenate(block_tables)
        offsets = list(zip(table_offsets, self._score_offsets, strict=True))
        for spec, layout in self._layouts.items():
            tile_size = self._get_tile_size(spec)
            schedule = build_schedule(requests, offsets, spec, tile_size, self._num_workers)
            item_lists: Sequence[Sequence[tuple[int, ...]]] = schedule
            for items, offset in zip(item_lists, layout, strict=True):
                if items:
                    rows = host_metadata[offset : offset + len(items) * ITEM_SIZE].reshape(
                        -1, ITEM_SIZE
                    )
                    rows[:, : len(items[0])] = items
        copy_to_device(host_metadata, metadata[: len(host_metadata)])
        if self._num_scores:
            self._scores[: self._num_scores].zero_()
        self.requests = requests

    def forward(
        self, layer: int, tensors: Sequence[Tensor], *, is_scored: bool, needs_output: bool
    ) -> None:
        queries, keys, values, out = tensors
        spec, pages = self.specs[layer], self._pages
        self._check_arguments(layer, queries, out)
        for tensor in (keys, values):
            shape = (len(queries), spec.kv_heads, spec.head_size)
            check_tensor(tensor, shape, pages.dtype, pages.device)
        with on_device(pages.device):
            kernels.write_kernel[(len(keys),)](
                *(keys, keys.stride()[:2], values, values.stride()[:2]),
                *self._get_cache_arguments(layer),
                *(self._slot_mapping, out, out.stride()[:2]),
                NUM_KV_HEADS=spec.kv_heads,
                NUM_KV_HEADS_PADDED=next_power_of_2(spec.kv_heads),
                NUM_QUERIES_PER_KV=spec.heads // spec.kv_heads,
                HEAD_SIZE=spec.head_size,
                HEAD_SIZE_PADDED=pad_head_size(spec.head_size),
                BLOCK_SIZE=get_static_block_size(pages),
                FP8_MAX=get_fp8_max(pages),
            )
            self._launch_attention(layer, queries, out, is_scored, needs_output)

    def attend(self, layer: int, queries: Tensor, out: Tensor, *, is_scored: bool) -> None:
        """`forward` for queries whose KV is in the cache already."""
        self._check_arguments(layer, queries, out)
        with on_device(out.device):
            self._launch_attention(layer, queries, out, is_scored, needs_output=True)

    def finish(self) -> None:
        for request, offset in zip(self.requests, self._score_offsets, strict=True):
            if request.scoring and request.num_scored_queries:
                fixed_point_scores = self._scores[offset : offset + request.seq_len]
                scale = 1 / kernels.SCORE_UNIT.value
                request.scoring.scores[: request.seq_len].add_(fixed_point_scores, alpha=scale)
        self.requests = ()
        del self._pages

    def _allocate(self, pages: Pages) -> Tensor:
        device = pages.device
        self._tiles = cast(type[TritonAdapter], self.adapter).get_tiles(
            self.specs, pages.dtype, device
        )
        num_programs = get_num_sms(device) * self._tiles.programs_per_sm
        self._group_sizes = {
            spec: get_group_size(spec, self._tiles) for spec in dict.fromkeys(self.specs)
        }
        max_num_groups = max(spec.heads // size for spec, size in self._group_sizes.items())
        self._num_workers = max(1, num_programs // max_num_groups)
        self._num_rows = cdiv(self.max_num_tokens, ITEM_SIZE) * ITEM_SIZE  # keeps views aligned
        self._layouts: dict[AttentionSpec, _ItemLayout] = {}
        offset = 2 * self._num_rows
        for spec in self._group_sizes:
            item_list_size = self._get_max_num_items(spec, self.max_num_tokens) * ITEM_SIZE
            merge_offset = offset + item_list_size
            score_offset = merge_offset + self._num_workers * ITEM_SIZE
            self._layouts[spec] = (offset, merge_offset, score_offset)
            offset = score_offset + item_list_size
        self._tables_offset = offset
        max_total_seq_len = get_max_total_seq_len(self.max_seq_len)
        self._metadata = metadata = torch.zeros(
            offset + max_total_seq_len, dtype=torch.int32, device=device
        )
        self._slot_mapping, self._block_tables = metadata[self._num_rows :], metadata[offset:]
        self._items = {
            spec: [metadata[start:] for start in layout] for spec, layout in self._layouts.items()
        }
        self._scores = torch.empty(max_total_seq_len, dtype=torch.int64, device=device)
        max_num_heads = max(spec.heads for spec in self.specs)
        self._lse = metadata.new_empty((self._num_rows, max_num_heads), dtype=torch.float32)
        shape = (2 * self._num_workers, max_num_groups, self._tiles.block_m)
        self._partial_lse = self._lse.new_empty(shape)
        self._partial_out = self._lse.new_empty((*shape, self.specs[0].head_size))
        return metadata

    def _get_tile_size(self, spec: AttentionSpec) -> int:
        return self._tiles.block_m // self._group_sizes[spec]

    def _get_max_num_items(self, spec: AttentionSpec, num_tokens: int) -> int:
        num_tiles = get_max_num_tiles(num_tokens, MAX_NUM_SEQS, self._get_tile_size(spec))
        return num_tiles + self._num_workers

    def _check_requests(self, requests: Sequence[GroupRequest]) -> None:
        sizes = (
            len(requests),
            sum(map(len, requests)),
            sum(request.seq_len for request in requests),
        )
        limits = (MAX_NUM_SEQS, self.max_num_tokens, len(self._scores))
        if any(size > limit for size, limit in zip(sizes, limits, strict=True)):
            raise ValueError(
                f"(num_seqs, num_tokens, num_keys) must be at most {limits}, not {sizes}"
            )
        if not all(self.can_batch(requests[0], request) for request in requests):
            raise ValueError("the requests of a batch must be in one cache")

    def _check_arguments(self, layer: int, queries: Tensor, out: Tensor) -> None:
        spec, pages, num_tokens = self.specs[layer], self._pages, sum(map(len, self.requests))
        if not num_tokens <= len(queries) <= self.max_num_tokens:
            raise ValueError(f"{len(queries)} queries for {num_tokens} positions")
        for tensor in (queries, out):
            shape = (len(queries), spec.heads, spec.head_size)
            check_tensor(tensor, shape, pages.dtype, pages.device)
        keys, values = pages.keys[layer], pages.values[layer]
        for cache in (keys, values):
            cache_shape = (*pages.keys[0].shape[:2], spec.kv_heads, spec.head_size)
            check_tensor(cache, cache_shape, pages.keys[0].dtype, pages.device)
        if keys.stride() != values.stride():
            raise ValueError(f"the strides of values must be {keys.stride()}, as those of keys")
        if pages.is_latent != spec.is_latent:
            raise ValueError(f"pages.is_latent must be {spec.is_latent}, as spec.is_latent")
        if spec.sinks is not None:
            check_tensor(spec.sinks, (spec.heads,), spec.sinks.dtype, pages.device)

    def _get_cache_arguments(self, layer: int) -> tuple[Any, ...]:
        pages = self._pages
        scales = pages.quantization.scales[layer] if pages.quantization else None
        values = None if pages.is_latent else pages.values[layer]
        return pages.keys[layer], values, pages.keys[layer].stride()[:3], scales

    def _launch_attention(
        self, layer: int, queries: Tensor, out: Tensor, is_scored: bool, needs_output: bool
    ) -> None:
        spec, tiles = self.specs[layer], self._tiles
        attention_items, merge_items, score_items = self._items[spec]
        inputs = (
            *(queries, queries.stride()[:2], *self._get_cache_arguments(layer), float(spec.scale)),
            *(self._block_tables, self._metadata, self._lse),
        )
        outputs = (out, out.stride()[:2], self._partial_out, self._partial_lse, int(needs_output))
        group_size = self._group_sizes[spec]
        num_groups = spec.heads // group_size
        constants = {
            "NUM_GROUPS": num_groups,
            "GROUP_SIZE": group_size,
            "HEAD_SIZE": spec.head_size,
            "BLOCK_M": tiles.block_m,
            "enable_fp_fusion": True,  # Triton 3.10 turns it off by default
        }
        num_columns, num_tail_columns = split_head(spec)
        logit_constants = {
            "NUM_KV_HEADS": spec.kv_heads,
            "NUM_COLUMNS": num_columns,
            "NUM_TAIL_COLUMNS": num_tail_columns,
            "BLOCK_SIZE": get_static_block_size(self._pages),
            "SLIDING_WINDOW": spec.window or 0,
            "ATTENTION_CHUNK_SIZE": spec.attention_chunk_size or 0,
            "SOFTCAP": spec.soft_cap or 0.0,
        }
        kernels.attention_kernel[(self._get_max_num_items(spec, len(queries)) * num_groups,)](
            *(*inputs, spec.sinks, attention_items, *outputs),
            **constants,
            **logit_constants,
            BLOCK_N=tiles.block_n,
            num_warps=tiles.num_warps,
            num_stages=tiles.num_stages,
            maxnreg=tiles.max_registers,
        )
        kernels.merge_kernel[tiles.block_m // _MERGE_ROWS, num_groups, self._num_workers](
            *(self._lse, spec.sinks, merge_items, *outputs),
            **constants,
            HEAD_SIZE_PADDED=pad_head_size(spec.head_size),
            MERGE_ROWS=_MERGE_ROWS,
        )
        if is_scored:
            num_programs = get_num_sms(out.device) * _SCORE_PROGRAMS_PER_SM
            kernels.score_kernel[cdiv(num_programs, num_groups), num_groups](
                *(*inputs, score_items, self._scores),
                **constants,
                **logit_constants,
                BLOCK_N=min(_SCORE_BLOCK_N, tiles.block_n),
                num_stages=1,
            )
