"""The interface of an attention adapter."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from kvblend.blend.batch import BatchAttention
from kvblend.blend.copy import ChunkCopy
from kvblend.blend.offset_update import OffsetUpdate, apply_with_torch
from kvblend.blend.pages import Pages, Positions
from kvblend.blend.rotation import Rope
from kvblend.codecs import PackedKV
from kvblend.device import to_device
from kvblend.packing import split_layers, unpack_kv

_MAX_SCORE_ELEMENTS = 2**22  # the most attention weights that `received` holds at once
_MAX_ROTATED_ELEMENTS = 2**17  # per matrix product, so that it fits in a CPU's cache


@dataclass(frozen=True)
class AttentionSpec:
    """The attention parameters of one layer."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None  # a query attends to this many keys, its own included
    soft_cap: float | None = None  # logits become cap * tanh(logits / cap)
    # A query attends only to keys with the same `position // attention_chunk_size`.
    attention_chunk_size: int | None = None
    # [heads], on the device: one more logit in each softmax, which has no value. Specs that differ
    # only in these numbers are equal, so that their layers share masks and schedules.
    sinks: Tensor | None = field(default=None, compare=False, repr=False)
    has_sinks: bool = field(init=False)
    is_latent: bool = False  # MLA: the keys are also the values, and are stored once

    def __post_init__(self) -> None:
        object.__setattr__(self, "has_sinks", self.sinks is not None)

    def get_first_key(self, position: int) -> int:
        """The position of the first key that a query at `position` attends to."""
        first_key = max(0, position + 1 - self.window) if self.window else 0
        if size := self.attention_chunk_size:
            return max(first_key, position // size * size)
        return first_key

    def make_mask(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        """[num_queries, num_keys], true where the query must not attend to the key."""
        mask = make_attention_mask(query_positions, key_positions, self.window)
        if size := self.attention_chunk_size:
            mask |= key_positions < (query_positions // size * size)[:, None]
        return mask


def make_attention_mask(
    query_positions: Tensor, key_positions: Tensor, window: int | None
) -> Tensor:
    """[num_queries, num_keys], true where the query must not attend to the key."""
    distance = query_positions[:, None] - key_positions
    return (distance < 0) | (distance >= window) if window else distance < 0


def compute_softmax(logits: Tensor, sinks: Tensor | None) -> Tensor:
    """The weights on the keys. logits: [..., num_queries, num_keys]; sinks: [...], one per head."""
    if sinks is None:
        return logits.softmax(-1)
    lse = logits.logsumexp(-1, keepdim=True).logaddexp(sinks[..., None, None].to(logits.dtype))
    return (logits - lse).exp_()


class Attention(ABC):
    """Causal attention for queries at scattered positions of one sequence.

    An adapter is a subclass. One instance is used for all layers of one forward pass, so masks and
    tables are built once. The queries' own KV is in `pages` before any call. No method
    synchronises with the device, and no result may depend on a slot past the last query.
    """

    priority: ClassVar[int]  # among about equally fast adapters, the highest is selected
    variant_of: ClassVar[type[Attention] | None] = None  # set on the classes of `list_variants`

    def __init__(self, pages: Pages, positions: Positions) -> None:
        self.pages = pages
        self.positions = positions
        self.end = int(positions[-1]) + 1
        pages.check_bounds(int(positions[0]), self.end)
        if (np.diff(positions) <= 0).any():
            raise ValueError(f"positions must be strictly ascending, got {positions}")
        self.device_positions = to_device(positions, pages.device)
        self._score_masks: dict[tuple[int, AttentionSpec], Tensor] = {}

    @classmethod
    @abstractmethod
    def why_unusable(
        cls, spec: AttentionSpec, dtype: torch.dtype, device: torch.device
    ) -> str | None:
        """The reason and the remedy, or None if this adapter supports such a layer."""

    @classmethod
    def list_variants(
        cls, specs: Sequence[AttentionSpec], dtype: torch.dtype, device: torch.device
    ) -> list[type[Attention]]:
        """Subclasses with distinct names, such as one for each tile size. Start-up times each."""
        return [cls]

    @classmethod
    def create_batch(
        cls, specs: Sequence[AttentionSpec], max_num_tokens: int, max_seq_len: int
    ) -> BatchAttention:
        """The object through which a runner's forward passes use this adapter."""
        return BatchAttention(cls, specs, max_num_tokens, max_seq_len)

    @abstractmethod
    def attend(self, layer: int, spec: AttentionSpec, queries: Tensor, out: Tensor) -> None:
        """Write `out`. Both tensors: [num_queries, num_heads, head_size], last axis contiguous.

        If `spec.is_latent`, the rotary dimensions at the end of `out` may have any finite values.
        """

    def received(self, layer: int, spec: AttentionSpec, queries: Tensor) -> Tensor:
        """Attention weights on each key, summed over heads and queries: float32 [end].

        queries: [num_queries, num_heads, head_size], those at the last `num_queries` positions.
        The weights on `spec.sinks` count for no key. It changes neither `queries` nor `pages`.
        """
        num_queries = len(queries)
        keys = self.pages.read(self.pages.keys[layer], self.end).permute(1, 2, 0)
        grouped_queries = queries.unflatten(1, (spec.kv_heads, -1)).permute(1, 2, 0, 3)
        if (mask := self._score_masks.get((num_queries, spec))) is None:
            key_positions = torch.arange(self.end, device=keys.device)
            mask = spec.make_mask(self.device_positions[-num_queries:], key_positions)
            self._score_masks[num_queries, spec] = mask
        scores = torch.zeros(self.end, device=keys.device)
        # A step takes several KV heads, or some of the query heads of one.
        num_queries_per_kv = spec.heads // spec.kv_heads
        num_heads_per_step = max(1, _MAX_SCORE_ELEMENTS // (num_queries * self.end))
        num_kv_heads_per_step = max(1, num_heads_per_step // num_queries_per_kv)
        for first_kv_head, first_head in product(
            range(0, spec.kv_heads, num_kv_heads_per_step),
            range(0, num_queries_per_kv, num_heads_per_step),
        ):
            kv_heads = slice(first_kv_head, first_kv_head + num_kv_heads_per_step)
            heads = (kv_heads, slice(first_head, first_head + num_heads_per_step))
            logits = torch.bmm(grouped_queries[heads].flatten(1, 2), keys[kv_heads])
            logits = logits.float().mul_(spec.scale)
            if spec.soft_cap:
                logits.div_(spec.soft_cap).tanh_().mul_(spec.soft_cap)
            logits = logits.view(-1, num_queries, self.end).masked_fill_(mask, -torch.inf)
            sinks = spec.sinks
            if sinks is not None:
                sinks = sinks.view(spec.kv_heads, -1)[heads].flatten()
            scores += compute_softmax(logits, sinks).sum((0, 1))
        return scores

    @classmethod
    def place(cls, pages: Pages, start: int, kv: Tensor, rotation: Tensor) -> None:
        """Write stored KV to `pages` from position `start` on, with each key `k` as `k @ rotation`.

        kv: [num_layers, 2, num_kv_heads, num_tokens, head_size], on the host or the device, and
        possibly a slice along the layer and token axes.
        rotation: float32 [num_layers, head_size, head_size], on the device.

        If `pages.is_latent`, axis 1 of `kv` has size 1, and `rotation` may be smaller: it then
        applies to the last dimensions of each key.
        """
        if kv.shape[1] != len(pages.caches):
            raise ValueError(f"kv.shape[1] must be {len(pages.caches)}, not {kv.shape[1]}")
        end = start + kv.shape[3]
        pages.check_bounds(start, end)
        rotation = rotation.to(kv.dtype)
        if pages.buffer is not None and kv.device == pages.device:
            num_layers_per_step = max(1, _MAX_ROTATED_ELEMENTS // max(1, kv[0, 0].numel()))
            target = pages.buffer[:, :, :, start:end]
            for first_layer in range(0, len(kv), num_layers_per_step):
                layers = slice(first_layer, first_layer + num_layers_per_step)
                target[layers, 0] = _rotate_keys(kv[layers, 0], rotation[layers, None])
            target[:, 1:] = kv[:, 1:]
            return
        block_offsets = pages.get_block_offsets(np.arange(start, end))
        for layer, layer_rotation in enumerate(rotation):
            layer_kv = kv[layer].to(pages.device, non_blocking=True)
            keys, values = _rotate_keys(layer_kv[0], layer_rotation), layer_kv[-1]
            pages.write(layer, block_offsets, keys.transpose(0, 1), values.transpose(0, 1))

    @classmethod
    def copy_chunks(cls, copies: Sequence[ChunkCopy], rope: Rope, layers: range) -> None:
        """Write `layers` of each copy's source to its target.

        A source other than pages is on the device, and contains only `layers`.
        """
        if not copies:
            return
        pages = copies[0].target
        first_dimension = rope.first_rotary_dimension if pages.is_latent else 0
        rotations = rope.get_rotations(
            [copy.shift for copy in copies], pages.device, first_dimension
        )
        for copy, rotation in zip(copies, rotations, strict=True):
            start, source, target = copy.source_start, copy.source, copy.target
            parts: Iterable[tuple[range, Tensor]]
            if isinstance(source, Tensor):
                parts = [(layers, source[:, :, :, start : start + copy.num_tokens])]
            elif isinstance(source, PackedKV):
                parts = _unpack_layers(source, start, copy.num_tokens, layers, target.dtype)
            else:
                parts = _read_layers(source, start, copy.num_tokens, layers)
            for part_layers, kv in parts:
                layer_slice = slice(part_layers.start, part_layers.stop)
                cls.place(
                    target.select_layers(part_layers), copy.target_start, kv, rotation[layer_slice]
                )

    @classmethod
    def add_offset(cls, update: OffsetUpdate, rope: Rope) -> None:
        """Apply `update` to all layers of its target."""
        apply_with_torch(update, rope)


def _rotate_keys(keys: Tensor, rotation: Tensor) -> Tensor:
    """Multiply the last `rotation.shape[-1]` dimensions of `keys` by `rotation`."""
    if first_dimension := keys.shape[-1] - rotation.shape[-1]:
        return torch.cat([keys[..., :first_dimension], keys[..., first_dimension:] @ rotation], -1)
    return keys @ rotation


def _unpack_layers(
    packed: PackedKV, start: int, num_tokens: int, layers: range, dtype: torch.dtype
) -> Iterator[tuple[range, Tensor]]:
    shape = (*packed.shape[:3], num_tokens, packed.shape[4])
    for rows in split_layers(shape, packed.data.device):
        yield layers[rows], unpack_kv(packed[rows], slice(start, start + num_tokens)).to(dtype)


def _read_layers(
    pages: Pages, start: int, num_tokens: int, layers: range
) -> Iterator[tuple[range, Tensor]]:
    """Read one layer at a time, which bounds the temporary memory."""
    num_kv_heads, head_size = pages.keys[0].shape[2:]
    for layer in layers:
        shape = (1, len(pages.caches), num_kv_heads, num_tokens, head_size)
        kv = torch.empty(shape, dtype=pages.dtype, device=pages.device)
        yield range(layer, layer + 1), pages.copy_to(start, kv, range(layer, layer + 1))
