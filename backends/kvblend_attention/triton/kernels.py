# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as types of its own, so kernel arguments are not annotated.
"""KV writes, attention and scoring for a batch of sequences in one paged cache.

All per-batch data comes from device memory (see `schedule.py`), so a CUDA graph can replay these
launches. A row is one query head at one query. A group is GROUP_SIZE heads that share a KV head.
They are adjacent rows, so a tile reads each key once for all of them. Logits and their log-sum-exp
(lse) are in base 2.

With latent KV, `value_cache` is None, and a head may be split into its first NUM_COLUMNS columns
and a tail, so that neither needs much padding.
"""

import triton
import triton.language as tl

from kvblend_attention.triton import schedule
from kvblend_attention.triton.cache_access import get_offsets, load_rows, quantize, store_rows

LOG2_E = tl.constexpr(1.4426950408889634)
# The running maximum starts finite, so that a row with no visible key so far gives 0, not NaN.
MIN_LOGIT = tl.constexpr(-1.0e30)
# A kernel can read only globals that are `tl.constexpr`, and `schedule` does not import Triton.
ITEM_SIZE = tl.constexpr(schedule.ITEM_SIZE)
MAX_SPLITS = tl.constexpr(schedule.MAX_SPLITS)
# Scores are summed as integers, so the order of atomic additions does not change the result.
SCORE_UNIT = tl.constexpr(2.0**32)


@triton.jit
def _load_tail(
    base, offsets, mask,
    HEAD_SIZE: tl.constexpr, NUM_COLUMNS: tl.constexpr, NUM_TAIL_COLUMNS: tl.constexpr,
):  # fmt: skip
    """[len(offsets), NUM_TAIL_COLUMNS]: the columns from NUM_COLUMNS on."""
    return load_rows(base + NUM_COLUMNS, offsets, mask, HEAD_SIZE - NUM_COLUMNS, NUM_TAIL_COLUMNS)


@triton.jit
def _store_tail(
    base, offsets, mask, rows,
    HEAD_SIZE: tl.constexpr, NUM_COLUMNS: tl.constexpr, NUM_TAIL_COLUMNS: tl.constexpr,
):  # fmt: skip
    store_rows(base + NUM_COLUMNS, offsets, mask, rows, HEAD_SIZE - NUM_COLUMNS, NUM_TAIL_COLUMNS)


@triton.jit
def _get_rows(rows, first_query, num_queries, group, GROUP_SIZE: tl.constexpr):
    """Each row's query and head, and whether it is valid. Padding rows repeat the last query."""
    query = first_query + tl.minimum(rows // GROUP_SIZE, num_queries - 1)
    head = group * GROUP_SIZE + rows % GROUP_SIZE
    return query, head, rows < num_queries * GROUP_SIZE


@triton.jit
def _multiply_rows(left, right, products=None):
    """`left @ right.T`, plus `products`."""
    return tl.dot(left, tl.trans(right), products, input_precision="ieee")


@triton.jit
def _compute_logits(products, scale, SOFTCAP: tl.constexpr):
    """Returns the logits divided by a factor, and that factor, which the caller fuses."""
    if SOFTCAP > 0:  # tanh(x) = 2 sigmoid(2x) - 1
        return 2 * tl.sigmoid(products * (2 * scale / SOFTCAP)) - 1, SOFTCAP * LOG2_E
    return products, scale * LOG2_E


@triton.jit
def _is_visible(
    query_positions, key_positions,  # broadcast against each other
    SLIDING_WINDOW: tl.constexpr, ATTENTION_CHUNK_SIZE: tl.constexpr,
):  # fmt: skip
    is_visible = query_positions >= key_positions
    if SLIDING_WINDOW:
        is_visible &= query_positions - SLIDING_WINDOW < key_positions
    if ATTENTION_CHUNK_SIZE:
        is_visible &= query_positions - query_positions % ATTENTION_CHUNK_SIZE <= key_positions
    return is_visible


@triton.jit
def _add_sinks(row_lse, sinks, head):
    """The lse of each row's keys and its head's sink. A row's final lse includes it once."""
    sink_logits = tl.load(sinks + head).to(tl.float32) * LOG2_E
    return tl.maximum(row_lse, sink_logits) + tl.log2(1 + tl.exp2(-tl.abs(row_lse - sink_logits)))


@triton.jit
def write_kernel(
    keys, key_strides, values, value_strides,  # [num_rows, NUM_KV_HEADS, HEAD_SIZE]
    key_cache, value_cache, cache_strides, scales,  # scales: [2, NUM_KV_HEADS] or None
    slot_mapping,  # [num_rows]; -1 marks a padding row
    out, out_strides,  # [num_rows, num_heads, HEAD_SIZE]
    NUM_KV_HEADS: tl.constexpr, NUM_KV_HEADS_PADDED: tl.constexpr,
    NUM_QUERIES_PER_KV: tl.constexpr, HEAD_SIZE: tl.constexpr, HEAD_SIZE_PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, FP8_MAX: tl.constexpr,
):  # fmt: skip
    """Write a row's K and V, or zero a padding row's attention output. Grid: (num_rows,)."""
    row = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, NUM_KV_HEADS_PADDED).to(tl.int64)
    mask = heads < NUM_KV_HEADS
    slot = tl.load(slot_mapping + row).to(tl.int64)
    if slot < 0:
        zeros = tl.zeros([NUM_KV_HEADS_PADDED, HEAD_SIZE_PADDED], tl.float32)
        for group_index in range(NUM_QUERIES_PER_KV):
            offsets = (heads * NUM_QUERIES_PER_KV + group_index) * out_strides[1]
            store_rows(
                out + row * out_strides[0], offsets, mask, zeros, HEAD_SIZE, HEAD_SIZE_PADDED
            )
        return
    if BLOCK_SIZE:
        offset = slot // BLOCK_SIZE * cache_strides[0] + slot % BLOCK_SIZE * cache_strides[1]
    else:
        offset = slot * cache_strides[1]
    target_offsets = offset + heads * cache_strides[2]
    scale_index = tl.minimum(heads, NUM_KV_HEADS - 1)[:, None]
    source_offsets = row * key_strides[0] + heads * key_strides[1]
    k = load_rows(keys, source_offsets, mask, HEAD_SIZE, HEAD_SIZE_PADDED)
    if value_cache is not None:
        source_offsets = row * value_strides[0] + heads * value_strides[1]
        v = load_rows(values, source_offsets, mask, HEAD_SIZE, HEAD_SIZE_PADDED)
        v = quantize(v, scales, NUM_KV_HEADS + scale_index, FP8_MAX)
        store_rows(value_cache, target_offsets, mask, v, HEAD_SIZE, HEAD_SIZE_PADDED)
    k = quantize(k, scales, scale_index, FP8_MAX)
    store_rows(key_cache, target_offsets, mask, k, HEAD_SIZE, HEAD_SIZE_PADDED)


@triton.jit(do_not_specialize=["needs_output"])
def attention_kernel(
    queries, query_strides, key_cache, value_cache, cache_strides, scales, scale,
    block_tables, positions,
    lse,  # [num_rows, num_heads]
    sinks,  # [num_heads] or None
    items,  # of `schedule.AttentionItem`
    out, out_strides,
    partial_out,  # [num_partial_results, NUM_GROUPS, BLOCK_M, HEAD_SIZE]
    partial_lse,  # [num_partial_results, NUM_GROUPS, BLOCK_M]
    needs_output,  # if 0, only the tiles of scored queries run, for their lse
    NUM_KV_HEADS: tl.constexpr, NUM_GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr, NUM_COLUMNS: tl.constexpr, NUM_TAIL_COLUMNS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, SLIDING_WINDOW: tl.constexpr, ATTENTION_CHUNK_SIZE: tl.constexpr,
    SOFTCAP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """One tile of queries over one range of keys. Grid: (num_items * NUM_GROUPS,)."""
    group = tl.program_id(0) % NUM_GROUPS
    kv_head = group // (NUM_GROUPS // NUM_KV_HEADS)
    item = items + tl.program_id(0) // NUM_GROUPS * ITEM_SIZE
    first_query, num_queries = tl.load(item), tl.load(item + 1)
    block_table = block_tables + tl.load(item + 2)
    key_start, key_end = tl.load(item + 3), tl.load(item + 4)
    partial_index, is_scored = tl.load(item + 5), tl.load(item + 6)
    if num_queries * (needs_output + is_scored) == 0:
        return
    rows = tl.arange(0, BLOCK_M)
    query, head, row_mask = _get_rows(rows, first_query, num_queries, group, GROUP_SIZE)
    offsets = query.to(tl.int64) * query_strides[0] + head.to(tl.int64) * query_strides[1]
    q = load_rows(queries, offsets, row_mask, HEAD_SIZE, NUM_COLUMNS)
    if NUM_TAIL_COLUMNS:
        q_tail = _load_tail(queries, offsets, row_mask, HEAD_SIZE, NUM_COLUMNS, NUM_TAIL_COLUMNS)
        tail_acc = tl.zeros([BLOCK_M, NUM_TAIL_COLUMNS], tl.float32)
    key_cache += kv_head.to(tl.int64) * cache_strides[2]
    if value_cache is not None:
        value_cache += kv_head.to(tl.int64) * cache_strides[2]
    if scales is not None:
        scale *= tl.load(scales + kv_head)

    # The key tiles before `first_masked_tile` are visible to every query, and need no mask.
    min_position = tl.load(positions + first_query)
    first_key_tile = key_start // BLOCK_N
    first_masked_tile = first_key_tile
    if not (SLIDING_WINDOW or ATTENTION_CHUNK_SIZE):
        first_masked_tile = tl.maximum(
            tl.minimum(min_position + 1, key_end) // BLOCK_N, first_key_tile
        )
    m_i = tl.full([BLOCK_M], MIN_LOGIT, tl.float32)
    l_i = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, NUM_COLUMNS], tl.float32)
    columns = tl.arange(0, BLOCK_N)
    for is_masked in tl.static_range(1 if SLIDING_WINDOW or ATTENTION_CHUNK_SIZE else 0, 2):
        if is_masked:
            query_positions = tl.load(positions + query)
        for key_tile in range(
            first_masked_tile if is_masked else first_key_tile,
            tl.cdiv(key_end, BLOCK_N) if is_masked else first_masked_tile,
        ):
            start = key_tile * BLOCK_N
            key_positions = start + columns
            # An unwritten slot may hold NaN, which even a weight of 0 would propagate.
            if is_masked:
                mask = (key_positions >= key_start) & (key_positions < key_end)
            else:
                mask = tl.full([BLOCK_N], 1, tl.int1)
            if BLOCK_SIZE > 0 and BLOCK_SIZE % BLOCK_N == 0:  # the key tile lies in one block
                block_id = tl.load(block_table + start // BLOCK_SIZE)
                base = block_id.to(tl.int64) * cache_strides[0]
                base += start % BLOCK_SIZE * cache_strides[1]
                key_offsets = columns * cache_strides[1]
            else:
                base = 0
                key_offsets = get_offsets(
                    block_table, key_positions, mask, cache_strides, BLOCK_SIZE
                )
            k = load_rows(key_cache + base, key_offsets, mask, HEAD_SIZE, NUM_COLUMNS).to(q.dtype)
            products = _multiply_rows(q, k)
            if NUM_TAIL_COLUMNS:
                k_tail = _load_tail(
                    key_cache + base, key_offsets, mask, HEAD_SIZE, NUM_COLUMNS, NUM_TAIL_COLUMNS
                ).to(q.dtype)
                products = _multiply_rows(q_tail, k_tail, products)
            logits, factor = _compute_logits(products, scale, SOFTCAP)
            if is_masked:
                is_visible = _is_visible(
                    query_positions[:, None],
                    key_positions[None, :],
                    SLIDING_WINDOW,
                    ATTENTION_CHUNK_SIZE,
                )
                logits = tl.where(is_visible, logits, float("-inf"))
            m_new = tl.maximum(m_i, tl.max(logits, 1) * factor)
            weights = tl.exp2(logits * factor - m_new[:, None])
            alpha = tl.exp2(m_i - m_new)
            l_i = l_i * alpha + tl.sum(weights, 1)
            m_i = m_new
            if value_cache is None:
                v = k
            else:
                v = load_rows(value_cache + base, key_offsets, mask, HEAD_SIZE, NUM_COLUMNS)
            acc *= alpha[:, None]
            acc = tl.dot(weights.to(q.dtype), v.to(q.dtype), acc, input_precision="ieee")
            if NUM_TAIL_COLUMNS:  # the tail may have latent columns, not only rotary ones
                tail_acc *= alpha[:, None]
                tail_acc = tl.dot(weights.to(q.dtype), k_tail, tail_acc, input_precision="ieee")

    l_i = tl.maximum(l_i, 1.0e-30)  # it is 0 if no key in the range is visible to the row
    row_lse = m_i + tl.log2(l_i)
    normalizer = 1 / l_i
    if sinks is not None and partial_index < 0:  # `merge_kernel` adds those of a split tile
        row_lse = _add_sinks(row_lse, sinks, head)
        normalizer = tl.exp2(m_i - row_lse)
    if scales is not None:
        normalizer *= tl.load(scales + kv_head + (0 if value_cache is None else NUM_KV_HEADS))
    acc *= normalizer[:, None]
    if NUM_TAIL_COLUMNS:
        tail_acc *= normalizer[:, None]
    if partial_index < 0:
        tl.store(lse + query * (NUM_GROUPS * GROUP_SIZE) + head, row_lse, mask=row_mask)
        offsets = query.to(tl.int64) * out_strides[0] + head.to(tl.int64) * out_strides[1]
        store_rows(out, offsets, row_mask, acc, HEAD_SIZE, NUM_COLUMNS)
        if NUM_TAIL_COLUMNS:
            _store_tail(out, offsets, row_mask, tail_acc, HEAD_SIZE, NUM_COLUMNS, NUM_TAIL_COLUMNS)
    else:
        partial_rows = (partial_index * NUM_GROUPS + group) * BLOCK_M + rows
        tl.store(partial_lse + partial_rows, row_lse, mask=row_mask)
        starts = partial_rows * HEAD_SIZE
        store_rows(partial_out, starts, row_mask, acc, HEAD_SIZE, NUM_COLUMNS)
        if NUM_TAIL_COLUMNS:
            _store_tail(
                partial_out, starts, row_mask, tail_acc, HEAD_SIZE, NUM_COLUMNS, NUM_TAIL_COLUMNS
            )


@triton.jit(do_not_specialize=["needs_output"])
def merge_kernel(
    lse, sinks, items,  # items: of `schedule.MergeItem`
    out, out_strides, partial_out, partial_lse, needs_output,
    NUM_GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr, HEAD_SIZE: tl.constexpr,
    HEAD_SIZE_PADDED: tl.constexpr, BLOCK_M: tl.constexpr, MERGE_ROWS: tl.constexpr,
):  # fmt: skip
    """Merge the partial results of a split tile, weighted by their lse.

    Grid: (BLOCK_M // MERGE_ROWS, NUM_GROUPS, num_items).
    """
    group = tl.program_id(1)
    item = items + tl.program_id(2) * ITEM_SIZE
    first_query, num_queries = tl.load(item), tl.load(item + 1)
    partial_index, num_splits, is_scored = tl.load(item + 2), tl.load(item + 3), tl.load(item + 4)
    first_row = tl.program_id(0) * MERGE_ROWS
    if first_row >= num_queries * GROUP_SIZE or needs_output + is_scored == 0:
        return
    rows = first_row + tl.arange(0, MERGE_ROWS)
    query, head, row_mask = _get_rows(rows, first_query, num_queries, group, GROUP_SIZE)
    partial_rows = (partial_index * NUM_GROUPS + group) * BLOCK_M + rows
    splits = tl.arange(0, MAX_SPLITS)[:, None]
    split_lse = tl.load(
        partial_lse + splits * (NUM_GROUPS * BLOCK_M) + partial_rows[None, :],
        mask=(splits < num_splits) & row_mask[None, :],
        other=MIN_LOGIT,
    )
    max_lse = tl.max(split_lse, 0)
    row_lse = max_lse + tl.log2(tl.sum(tl.exp2(split_lse - max_lse[None, :]), 0))
    if sinks is not None:
        row_lse = _add_sinks(row_lse, sinks, head)
    acc = tl.zeros([MERGE_ROWS, HEAD_SIZE_PADDED], tl.float32)
    for split in tl.range(num_splits, loop_unroll_factor=4):
        split_rows = partial_rows + split * (NUM_GROUPS * BLOCK_M)
        weight = tl.exp2(tl.load(partial_lse + split_rows, mask=row_mask, other=0.0) - row_lse)
        split_out = load_rows(
            partial_out, split_rows * HEAD_SIZE, row_mask, HEAD_SIZE, HEAD_SIZE_PADDED
        )
        acc += tl.where(row_mask, weight, 0.0)[:, None] * split_out
    tl.store(lse + query * (NUM_GROUPS * GROUP_SIZE) + head, row_lse, mask=row_mask)
    offsets = query.to(tl.int64) * out_strides[0] + head.to(tl.int64) * out_strides[1]
    store_rows(out, offsets, row_mask, acc, HEAD_SIZE, HEAD_SIZE_PADDED)


@triton.jit
def score_kernel(
    queries, query_strides, key_cache, value_cache, cache_strides, scales, scale,
    block_tables, positions, lse,
    items,  # of `schedule.ScoreItem`, terminated by one with no queries
    scores,  # int64, in units of 1 / SCORE_UNIT
    NUM_KV_HEADS: tl.constexpr, NUM_GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr, NUM_COLUMNS: tl.constexpr, NUM_TAIL_COLUMNS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, SLIDING_WINDOW: tl.constexpr, ATTENTION_CHUNK_SIZE: tl.constexpr,
    SOFTCAP: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Add each key's attention weights to `scores`. Grid: (any, NUM_GROUPS)."""
    group = tl.program_id(1)
    kv_head = group // (NUM_GROUPS // NUM_KV_HEADS)
    key_cache += kv_head.to(tl.int64) * cache_strides[2]
    if scales is not None:
        scale *= tl.load(scales + kv_head)
    item = items
    while tl.load(item + 1) > 0:
        first_query, num_queries = tl.load(item), tl.load(item + 1)
        block_table = block_tables + tl.load(item + 2)
        key_start, key_end = tl.load(item + 3), tl.load(item + 4)
        seq_scores = scores + tl.load(item + 5)
        query, head, row_mask = _get_rows(
            tl.arange(0, BLOCK_M), first_query, num_queries, group, GROUP_SIZE
        )
        offsets = query.to(tl.int64) * query_strides[0] + head.to(tl.int64) * query_strides[1]
        q = load_rows(queries, offsets, row_mask, HEAD_SIZE, NUM_COLUMNS)
        if NUM_TAIL_COLUMNS:
            q_tail = _load_tail(
                queries, offsets, row_mask, HEAD_SIZE, NUM_COLUMNS, NUM_TAIL_COLUMNS
            )
        query_positions = tl.load(positions + query)
        row_lse = tl.load(lse + query * (NUM_GROUPS * GROUP_SIZE) + head)
        row_lse = tl.where(row_mask, row_lse, float("inf"))
        first_key_tile = key_start // BLOCK_N + tl.program_id(0)
        for key_tile in range(first_key_tile, tl.cdiv(key_end, BLOCK_N), tl.num_programs(0)):
            key_positions = key_tile * BLOCK_N + tl.arange(0, BLOCK_N)
            mask = (key_positions >= key_start) & (key_positions < key_end)
            key_offsets = get_offsets(block_table, key_positions, mask, cache_strides, BLOCK_SIZE)
            k = load_rows(key_cache, key_offsets, mask, HEAD_SIZE, NUM_COLUMNS)
            # Transposed, so that the sum over rows stays within each warp.
            products = _multiply_rows(k.to(q.dtype), q)
            if NUM_TAIL_COLUMNS:
                k_tail = _load_tail(
                    key_cache, key_offsets, mask, HEAD_SIZE, NUM_COLUMNS, NUM_TAIL_COLUMNS
                )
                products = _multiply_rows(k_tail.to(q.dtype), q_tail, products)
            logits, factor = _compute_logits(products, scale, SOFTCAP)
            is_visible = _is_visible(
                query_positions[None, :],
                key_positions[:, None],
                SLIDING_WINDOW,
                ATTENTION_CHUNK_SIZE,
            )
            weights = tl.where(is_visible, tl.exp2(logits * factor - row_lse[None, :]), 0.0)
            fixed_point_scores = (tl.sum(weights, 1) * SCORE_UNIT).to(tl.int64)
            tl.atomic_add(seq_scores + key_positions, fixed_point_scores, mask=mask, sem="relaxed")
        item += ITEM_SIZE
