"""PyTorch's `scaled_dot_product_attention`, which supports every layer on every device."""

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.functional import scaled_dot_product_attention as sdpa

from kvblend.blend.attention import Attention, AttentionSpec, compute_softmax
from kvblend.blend.pages import Pages, Positions
from kvblend_attention.key_blocks import KEYS_PER_BLOCK, KeyBlock, list_key_blocks

# Small tiles skip more of the keys after their last query; large ones need fewer launches.
_CPU_TILE_SIZE, _ACCELERATOR_TILE_SIZE = 256, 1024
# The most elements of [num_heads, num_rows, num_keys] that a tile materialises: the logits with a
# soft cap, and the mask with latent KV.
_MAX_TILE_ELEMENTS = 2**26
_MAX_CACHED_MASK_BYTES = 2**28  # masks beyond this size are rebuilt for each layer
_MASK_ROW_ALIGNMENT = 16  # elements; the CUDA kernels copy or reject an unaligned mask
_NUM_SINK_DIMENSIONS = 8  # 2 are used; the CUDA kernels need a head size that is a multiple of 8


class SdpaAdapter(Attention):
    """Processes one tile of queries at a time, over the range of keys that it attends to.

    On a CPU, whose fused kernel also returns the log-sum-exp, it processes blocks of keys instead.
    """

    priority = 10

    def __init__(self, pages: Pages, positions: Positions) -> None:
        super().__init__(pages, positions)
        self._masks: dict[tuple[int, int, AttentionSpec], Tensor] = {}
        self._key_blocks: dict[tuple[AttentionSpec, int], list[KeyBlock]] = {}

    @classmethod
    def why_unusable(
        cls, spec: AttentionSpec, dtype: torch.dtype, device: torch.device
    ) -> str | None:
        return None

    def attend(self, layer: int, spec: AttentionSpec, queries: Tensor, out: Tensor) -> None:
        # The fused kernels that accept a mask do not support grouped heads. The KV heads therefore
        # become the batch axis, and a stride of 0 broadcasts each over its query heads. Creating
        # a view costs as much as a small attention call, so each tensor uses one `as_strided`.
        keys, values = self.pages.read_kv(layer, self.end)
        is_causal = (
            len(self.positions) == self.end
            and spec.get_first_key(self.end - 1) == 0
            and not (spec.soft_cap or spec.has_sinks or spec.is_latent)
        )
        if is_causal:
            tiles = [(slice(0, self.end), slice(0, self.end))]
        elif self._can_use_key_blocks(spec):
            self._attend_by_key_block(spec, queries, keys, values, out)
            return
        else:
            tiles = self._list_tiles(spec, queries.is_cpu)
        for rows, key_range in tiles:
            q = _view_queries(queries, rows, spec)
            k, v = _view_keys(keys, key_range, spec), _view_keys(values, key_range, spec)
            if is_causal:
                result = sdpa(q, k, v, is_causal=True, scale=spec.scale)
            else:
                mask = self._get_mask(rows, key_range, spec, q.dtype)
                result = _attend_with_mask(q, k, v, mask, spec)
            _view_queries(out, rows, spec).copy_(result)

    def _can_use_key_blocks(self, spec: AttentionSpec) -> bool:
        is_fused = self.pages.device.type == "cpu" and not (spec.soft_cap or spec.is_latent)
        return is_fused and self.end > KEYS_PER_BLOCK

    def _attend_by_key_block(
        self, spec: AttentionSpec, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor
    ) -> None:
        """Merge the blocks' results by their log-sum-exp (lse). A sink is a block of value 0."""
        target = _view_queries(out, slice(0, len(queries)), spec)
        merged, merged_lse = torch.zeros(target.shape), torch.full(target.shape[:3], -torch.inf)
        if spec.sinks is not None:
            merged_lse.copy_(spec.sinks.view(spec.kv_heads, -1, 1))
        for block in self._get_key_blocks(spec, len(queries)):
            k, v = _view_keys(keys, block.keys, spec), _view_keys(values, block.keys, spec)
            masked_end = block.rows.start + len(block.mask)
            for rows, mask in (
                (slice(block.rows.start, masked_end), block.mask),
                (slice(masked_end, block.rows.stop), None),
            ):
                if rows.start < rows.stop:
                    result, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                        _view_queries(queries, rows, spec), k, v, attn_mask=mask, scale=spec.scale
                    )
                    row_lse = merged_lse[:, :, rows]
                    merged[:, :, rows].lerp_(result.float(), (lse - row_lse).sigmoid_()[..., None])
                    torch.logaddexp(row_lse, lse, out=row_lse)
        target.copy_(merged)

    def _get_key_blocks(self, spec: AttentionSpec, num_queries: int) -> list[KeyBlock]:
        """The blocks of keys that the last `num_queries` positions attend to."""
        if (blocks := self._key_blocks.get((spec, num_queries))) is None:
            blocks = list_key_blocks(spec, self.positions[-num_queries:], self.pages.dtype)
            self._key_blocks[spec, num_queries] = blocks
        return blocks

    def _list_tiles(self, spec: AttentionSpec, is_cpu: bool) -> list[tuple[slice, slice]]:
        """Each tile's rows of `queries`, and the key positions that any of them attends to."""
        tile_size = _CPU_TILE_SIZE if is_cpu else _ACCELERATOR_TILE_SIZE
        if spec.soft_cap or spec.is_latent:
            tile_size = max(1, min(tile_size, _MAX_TILE_ELEMENTS // (spec.heads * self.end)))
        tiles = []
        for start in range(0, len(self.positions), tile_size):
            stop = min(start + tile_size, len(self.positions))
            first_key = spec.get_first_key(self.positions.item(start))
            tiles.append((slice(start, stop), slice(first_key, self.positions.item(stop - 1) + 1)))
        return tiles

    def _get_mask(
        self, rows: slice, key_range: slice, spec: AttentionSpec, dtype: torch.dtype
    ) -> Tensor:
        """The additive mask of one tile: [num_rows, num_keys], and a column of 0 for the sinks."""
        if (mask := self._masks.get((rows.start, rows.stop, spec))) is not None:
            return mask
        key_positions = torch.arange(key_range.start, key_range.stop, device=self.pages.device)
        is_masked = spec.make_mask(self.device_positions[rows], key_positions)
        shape = (len(is_masked), len(key_positions) + spec.has_sinks)
        mask = _allocate_mask(shape, dtype, self.pages.device).zero_()
        mask[:, : len(key_positions)].masked_fill_(is_masked, -torch.inf)
        if sum(cached_mask.nbytes for cached_mask in self._masks.values()) < _MAX_CACHED_MASK_BYTES:
            self._masks[rows.start, rows.stop, spec] = mask
        return mask


def _allocate_mask(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised tensor whose rows are aligned."""
    row_stride = shape[-1] + -shape[-1] % _MASK_ROW_ALIGNMENT
    return torch.empty(*shape[:-1], row_stride, dtype=dtype, device=device)[..., : shape[-1]]


def _view_queries(tensor: Tensor, rows: slice, spec: AttentionSpec) -> Tensor:
    """View `rows` of [num_queries, num_heads, head_size] by KV head.

    Returns [num_kv_heads, num_queries_per_kv, num_rows, head_size].
    """
    row_stride, head_stride, _ = tensor.stride()
    num_queries_per_kv = spec.heads // spec.kv_heads
    shape = (spec.kv_heads, num_queries_per_kv, rows.stop - rows.start, spec.head_size)
    offset = tensor.storage_offset() + rows.start * row_stride
    return tensor.as_strided(
        shape, (num_queries_per_kv * head_stride, head_stride, row_stride, 1), offset
    )


def _view_keys(tensor: Tensor, rows: slice, spec: AttentionSpec) -> Tensor:
    """View `rows` of [num_keys, num_kv_heads, head_size] in the layout of `_view_queries`."""
    row_stride, head_stride, _ = tensor.stride()
    shape = (spec.kv_heads, spec.heads // spec.kv_heads, rows.stop - rows.start, spec.head_size)
    offset = tensor.storage_offset() + rows.start * row_stride
    return tensor.as_strided(shape, (head_stride, 0, row_stride, 1), offset)


def _attend_with_mask(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, spec: AttentionSpec) -> Tensor:
    """Attention for one tile, in the layout of `_view_queries`."""
    sinks = None if spec.sinks is None else spec.sinks.view(spec.kv_heads, -1)
    if spec.soft_cap:  # no fused PyTorch kernel supports it
        logits = (q @ k.mT).float().mul_(spec.scale / spec.soft_cap).tanh_().mul_(spec.soft_cap)
        return compute_softmax(logits.add_(mask[:, : k.shape[2]]), sinks).to(v.dtype) @ v
    if sinks is not None:
        q, k, v = _append_sink_key(q, k, v, sinks.float() / spec.scale)
    if spec.is_latent:
        # All query heads become rows of one head, so the kernel reads each key once for them all.
        head_masks = _allocate_mask((q.shape[1], *mask.shape), mask.dtype, mask.device)
        mask = head_masks.copy_(mask).flatten(0, 1)
        result = sdpa(q.flatten(1, 2)[:, None], k[:, :1], v[:, :1], mask, scale=spec.scale)
        result = result[:, 0].unflatten(1, q.shape[1:3])
    else:
        result = sdpa(q, k, v, mask, scale=spec.scale)
    return result if sinks is None else result[..., : spec.head_size]


def _append_sink_key(
    q: Tensor, k: Tensor, v: Tensor, products: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Add a key whose value is 0, and whose dot product with each head's queries is `products`.

    products: float32 [num_kv_heads, num_queries_per_kv]. They go in new dimensions of the queries,
    which only the new key reads, so that all heads still share one mask. Two dimensions hold a
    product's rounded value and its rounding error, because bfloat16 has only 8 significant bits.
    """
    head_size = q.shape[-1]
    products = products.clamp(min=torch.finfo(torch.float16).min)[..., None]  # -inf * 0 is NaN
    q = pad(q, (0, _NUM_SINK_DIMENSIONS))
    q[..., head_size] = products
    q[..., head_size + 1] = products - q[..., head_size]
    k, v = (pad(tensor[:, :1], (0, _NUM_SINK_DIMENSIONS, 0, 1)) for tensor in (k, v))
    k[:, :, -1, head_size:] = 1
    return q, k.expand(-1, q.shape[1], -1, -1), v.expand(-1, q.shape[1], -1, -1)
