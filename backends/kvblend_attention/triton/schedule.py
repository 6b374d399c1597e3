"""Splits a batch's attention into work items of similar size, on the host."""

from collections.abc import Sequence
from typing import NamedTuple

from kvblend.blend.attention import AttentionSpec
from kvblend.blend.forward import GroupRequest
from kvblend.utils import cdiv

ITEM_SIZE = 8  # int32 fields of each item in device memory, zero-padded
MAX_SPLITS = 32
_MIN_SPLIT_KEYS = 256  # a shorter split costs more to merge than it saves
_SPLIT_ALIGNMENT = 128  # a multiple of every BLOCK_N


class AttentionItem(NamedTuple):
    first_query: int  # a row of the batch
    num_queries: int  # 0 marks an unused item
    table_offset: int  # of the sequence's block ids
    key_start: int
    key_end: int
    partial_index: int  # where a split writes its partial result; -1 if the tile is not split
    is_scored: int


class MergeItem(NamedTuple):
    first_query: int
    num_queries: int
    partial_index: int  # of the first split
    num_splits: int
    is_scored: int


class ScoreItem(NamedTuple):
    first_query: int
    num_queries: int
    table_offset: int
    key_start: int
    key_end: int
    score_offset: int  # of the sequence's position 0


class Schedule(NamedTuple):
    attention_items: list[AttentionItem]  # the longest first
    merge_items: list[MergeItem]  # at most `num_workers`, of at most `2 * num_workers` splits
    score_items: list[ScoreItem]


def get_max_num_tiles(num_tokens: int, num_seqs: int, tile_size: int) -> int:
    """Each sequence's scored and unscored queries can end in a partial tile."""
    return min(num_tokens, num_tokens // tile_size + 2 * num_seqs)


def build_schedule(
    requests: Sequence[GroupRequest],
    offsets: Sequence[tuple[int, int]],
    spec: AttentionSpec,
    tile_size: int,
    num_workers: int,
) -> Schedule:
    """`offsets` has each pass's block table and score offset. `num_workers` items run at once.

    A tile of up to `tile_size` queries is split along its keys if it has more keys than the mean
    per worker. That adds fewer than `num_workers` items.
    """
    tiles, score_items, first_row = [], [], 0
    for request, (table_offset, score_offset) in zip(requests, offsets, strict=True):
        first_scored = len(request) - request.num_scored_queries
        for is_scored, (start, end) in enumerate([(0, first_scored), (first_scored, len(request))]):
            for tile_start in range(start, end, tile_size):
                num_queries = min(tile_size, end - tile_start)
                key_start = spec.get_first_key(request.positions.item(tile_start))
                key_end = request.positions.item(tile_start + num_queries - 1) + 1
                fields = (first_row + tile_start, num_queries, table_offset, key_start, key_end)
                tiles.append(AttentionItem(*fields, -1, is_scored))
                if is_scored:
                    score_items.append(ScoreItem(*fields, score_offset))
        first_row += len(request)

    max_item_keys = max(_MIN_SPLIT_KEYS, cdiv(sum(map(_count_keys, tiles)), num_workers))
    attention_items: list[AttentionItem] = []
    merge_items, partial_index = [], 0
    for tile in tiles:
        if _count_keys(tile) <= max_item_keys:
            attention_items.append(tile)
            continue
        num_splits = min(MAX_SPLITS, cdiv(_count_keys(tile), max_item_keys))
        split_size = cdiv(_count_keys(tile), num_splits * _SPLIT_ALIGNMENT) * _SPLIT_ALIGNMENT
        starts = range(tile.key_start, tile.key_end, split_size)
        merge_items.append(MergeItem(*tile[:2], partial_index, len(starts), tile.is_scored))
        for start in starts:
            end = min(start + split_size, tile.key_end)
            attention_items.append(
                AttentionItem(*tile[:3], start, end, partial_index, tile.is_scored)
            )
            partial_index += 1
    attention_items.sort(key=_count_keys, reverse=True)
    return Schedule(attention_items, merge_items, score_items)


def _count_keys(item: AttentionItem) -> int:
    return item.key_end - item.key_start
