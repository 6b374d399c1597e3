"""The mean difference between a token's KV after a long context and after the preamble.

A chunk is encoded after the preamble, but used after a long context. Much of the resulting error
is one vector for each layer and KV head, in the keys' case with RoPE removed. It is measured at
start-up on fixed text, so it depends on no request.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvblend.blend.copier import Copier
from kvblend.blend.forward import ForwardRequest
from kvblend.blend.offset_passages import INSTRUCTION, PASSAGES
from kvblend.blend.offset_update import OffsetUpdate, supports_offsets
from kvblend.blend.pages import Pages, Positions
from kvblend.blend.rotation import Rope
from kvblend.blend.runner import ForwardRunner
from kvblend.blend.sequence import SequenceCache
from kvblend.blend.timing import run_forward
from kvblend.chunk import TokenIds, as_token_ids
from kvblend.device import to_device
from kvblend.matching.index import Hit
from kvblend.matching.namespace import Tokenizer, get_preamble_token_ids

_NUM_OMITTED_TOKENS = 2  # of each passage, because a chunk omits its document's first word
_NUM_SKIPPED_TOKENS = 16  # of each chunk; their error is larger, and depends on the text
_FULL_WEIGHT_POSITION = 400  # a chunk that starts earlier gets proportionally less of the offset
# The offset of other text is similar and not equal, so a fraction of it gives the least error.
_MAX_WEIGHT = 0.7


@dataclass(frozen=True)
class ContextOffset:
    copier: Copier
    # As `OffsetUpdate.offset`, by the index of the layer group. Draft layers have none.
    offsets: dict[int, Tensor]

    def add_to_hits(self, pages: SequenceCache, hits: Sequence[Hit], start: int) -> None:
        """Queue the addition to the KV of `hits`, which ascend, from position `start` on."""
        hits = [hit for hit in hits if hit.end > start]
        if not hits:
            return
        start = max(start, hits[0].start)
        weights = np.zeros(hits[-1].end - start, np.float32)
        for hit in hits:
            weight = (hit.start - hit.offset) / _FULL_WEIGHT_POSITION
            # It is negative for a hit that omits more of its chunk than the prompt has before it.
            weights[max(0, hit.start - start) : hit.end - start] = min(1, max(0, weight))
        weights *= _MAX_WEIGHT
        for index, offset in self.offsets.items():
            update = OffsetUpdate(offset, pages.groups[index], start, weights)
            self.copier.adapters[index].add_offset(update, self.copier.ropes[index])


def measure_context_offset(
    runner: ForwardRunner, copier: Copier, tokenizer: Tokenizer, scratch: SequenceCache
) -> ContextOffset | None:
    """The offset of this TP rank's heads, or None if all ranks use none. Overwrites `scratch`."""
    engine = runner.engine
    if engine.needs_calibration or not all(map(supports_offsets, scratch.groups)):
        return None
    instruction, separator, *passages = (
        as_token_ids(tokenizer.encode(text, add_special_tokens=False))
        for text in (INSTRUCTION, "\n\n", *PASSAGES)
    )
    # Not the `passage` preamble, whose effect on a chunk would then cancel out of the difference.
    context = np.concatenate([get_preamble_token_ids("bos", tokenizer), instruction, passages[0]])
    chunks_by_start = {}
    for passage in passages[1:]:
        context = np.concatenate([context, separator, passage])
        chunk = passage[_NUM_OMITTED_TOKENS:]
        chunks_by_start[len(context) - len(chunk)] = chunk
    if len(context) > min(scratch.capacity, engine.max_model_len):
        return None
    offsets = {
        index: engine.allocate_tensor(group.get_kv_shape(1)).squeeze(3).float().zero_()
        for index, group in enumerate(engine.layout.groups)
        if group.layers[0] < engine.layout.num_target_layers
    }

    def prefill(token_ids: TokenIds, start: int) -> None:
        run_forward(runner, ForwardRequest(scratch, token_ids, start + np.arange(len(token_ids))))

    def accumulate_kv(positions: Positions, scale: float) -> None:
        for index, offset in offsets.items():
            offset += scale * _sum_kv(scratch.groups[index], copier.ropes[index], positions)

    def list_positions(chunk: TokenIds, start: int) -> Positions:
        return start + np.arange(_NUM_SKIPPED_TOKENS, len(chunk))

    positions = np.concatenate(
        [list_positions(chunk, start) for start, chunk in chunks_by_start.items()]
    )
    prefill(context, 0)
    accumulate_kv(positions, 1 / len(positions))
    preamble = get_preamble_token_ids("passage", tokenizer)
    prefill(preamble, 0)
    for chunk in chunks_by_start.values():
        prefill(chunk, len(preamble))
        accumulate_kv(list_positions(chunk, len(preamble)), -1 / len(positions))
    is_finite = all(bool(offset.isfinite().all()) for offset in offsets.values())
    return ContextOffset(copier, offsets) if engine.all_reduce_and([is_finite])[0] else None


def _sum_kv(pages: Pages, rope: Rope, positions: Positions) -> Tensor:
    """float32 [num_layers, 2, num_kv_heads, head_size], with each key rotated to position 0."""
    revolutions, pair_indices = rope.get_device_tables(pages.device)
    slots = pages.get_block_offsets(positions)
    shifts = to_device(-positions, pages.device)[:, None, None]
    sums = []
    for layer, layer_revolutions in enumerate(revolutions):
        keys, values = (cache[layer][slots].float() for cache in pages.caches)
        angles = (2 * math.pi * (shifts * layer_revolutions).frac()).float()
        keys = keys * angles.cos() - keys[..., pair_indices] * angles.sin()
        sums.append(torch.stack([keys.sum(0), values.sum(0)]))
    return torch.stack(sums)
