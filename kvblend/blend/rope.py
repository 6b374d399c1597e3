"""Measurement of the model's RoPE frequencies.

A token that attends only to itself has the same hidden state at every position, so its keys
differ between positions by the rotation alone. Measuring that needs no knowledge of RoPE
variants, and works whichever module applies them.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from kvblend.blend.engine import Engine, StopForward
from kvblend.blend.reference import attend_to_self
from kvblend.blend.rotation import Rope
from kvblend.errors import UnsupportedError

_FIRST_POSITION = 1  # DeepSeek's MTP module masks its input at position 0


def compute_single_token_kv(
    engine: Engine, token_ids: Sequence[int], positions: Sequence[int]
) -> list[Tensor]:
    """KV of each token alone at each position, on the host. For each layer group:

    float32 [num_layers, 2, num_positions, num_tokens * num_kv_heads, head_size].
    """
    rows = torch.cartesian_prod(torch.tensor(positions), torch.tensor(token_ids)).to(engine.device)
    layer_kvs: list[list[Tensor]] = [[] for _ in engine.attention_specs]

    def record_kv(layer: int, _: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
        layer_kvs[layer].append(torch.stack([keys, values]))
        if layer == len(layer_kvs) - 1:
            raise StopForward
        attend_to_self(values, out)

    batches = rows.split(engine.max_num_batched_tokens)
    for batch_rows in batches:
        engine.run_model(batch_rows[:, 1].contiguous(), batch_rows[:, 0].contiguous(), record_kv)
    if any(len(kvs) != len(batches) for kvs in layer_kvs):
        raise UnsupportedError(
            "the model does not run each attention layer exactly once: the numbers of calls in "
            f"{len(batches)} forward passes are {[len(kvs) for kvs in layer_kvs]}"
        )
    group_kvs = (
        torch.stack([torch.cat(layer_kvs[layer], 1) for layer in group.layers]).float().cpu()
        for group in engine.layout.groups
    )
    return [kv.view(len(kv), 2, len(positions), -1, kv.shape[-1]) for kv in group_kvs]


def measure_ropes(engine: Engine, token_ids: Sequence[int]) -> list[Rope]:
    """Fit each layer group's frequencies to power-of-two shifts. The self-check tests others."""
    max_shift = engine.max_model_len - 1 - _FIRST_POSITION
    shifts = [0] + [2**power for power in range(max_shift.bit_length())]
    positions = [_FIRST_POSITION + shift for shift in shifts]
    group_kvs = compute_single_token_kv(engine, token_ids, positions)
    return [_fit_rope(kv[:, 0], shifts) for kv in group_kvs]


def _fit_rope(keys: Tensor, shifts: list[int]) -> Rope:
    """keys: [num_layers, num_positions, num_samples, head_size]."""
    pair_indices = min(
        _generate_pairings(keys.shape[-1]), key=lambda pairs: _compute_norm_error(keys, pairs)
    )
    points = torch.complex(keys, keys[..., pair_indices])
    # [num_layers, num_positions, head_size]
    angles = (points * points[:, :1].conj()).sum(2).angle().double()
    frequencies = torch.zeros_like(angles[:, 0])
    # Phase unwrapping. Each shift is twice the previous one, so the current estimate determines
    # its number of whole revolutions, and the angle's rounding error is divided by twice as much.
    for shift, angle in list(zip(shifts, angles.unbind(1), strict=True))[1:]:
        num_revolutions = ((frequencies * shift - angle) / (2 * math.pi)).round()
        frequencies = (angle + 2 * math.pi * num_revolutions) / shift
    return Rope(pair_indices, frequencies)


def _generate_pairings(head_size: int) -> Iterator[Tensor]:
    """Candidates for `Rope.pair_indices`: interleaved, or two halves at either end of the head.

    A pair may have a frequency of 0. The first two candidates, which pair all dimensions, thus also
    cover partial interleaved RoPE (GLM) and proportional RoPE (Gemma 4).
    """
    dimensions = torch.arange(head_size)
    yield (dimensions ^ 1).clamp(max=head_size - 1)
    for half_size in range(head_size // 2, 1, -1):
        yield torch.cat([dimensions[: 2 * half_size].roll(half_size), dimensions[2 * half_size :]])
        if start := head_size - 2 * half_size:
            yield torch.cat([dimensions[:start], dimensions[start:].roll(half_size)])


def _compute_norm_error(keys: Tensor, pair_indices: Tensor) -> float:
    """Near 0 for the correct pairing, because a rotation preserves the norm of each pair."""
    # The first position, and the two largest, at which the most pairs have rotated measurably.
    squares = keys[:, [0, -2, -1], 0].square()
    squared_norms = squares + squares.gather(-1, pair_indices.expand_as(squares))
    return float((squared_norms - squared_norms[:, :1]).abs().sum())
