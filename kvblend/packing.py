"""Quantising KV to a packed codec and back, on any device and without synchronisation.

A row, which is one token's key or value in one head, has one step size. Keys are first normalised
per channel, because a few channels are outliers. The statistics come from the chunk's first tokens,
which every hit contains, so the KV that is served for a prefix never depends on later tokens.
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from kvblend.chunk import MIN_CHUNK_TOKENS
from kvblend.codecs import VALUE_BITS, PackedKV, PackedLayout
from kvblend.device import to_device

# Of the head's mean variance. It bounds the scale of a channel that varies only in later tokens.
_VARIANCE_FLOOR = 0.25
_MIN_SCALE = 2.0**-20
_MIN_STEP = 2.0**-100
_CPU_MAX_ELEMENTS, _DEVICE_MAX_ELEMENTS = 2**18, 2**23


def pack_kv(kv: Tensor, codec: str) -> PackedKV:
    """kv: [num_layers, 1 or 2, num_kv_heads, num_tokens, head_size]."""
    layout = PackedLayout.from_shape(codec, tuple(kv.shape))
    data = kv.new_zeros((len(kv), kv.shape[2], layout.nbytes), dtype=torch.uint8)
    packed, keys = PackedKV(data, layout), kv[:, 0].float()
    variances, means = torch.var_mean(keys[:, :, :MIN_CHUNK_TOKENS], 2, correction=0)
    variances += _VARIANCE_FLOOR * variances.mean(-1, keepdim=True)
    offsets = _view_floats(packed, "channel_offsets").copy_(means)
    scales = _view_floats(packed, "channel_scales").copy_(variances.sqrt_().clamp_(_MIN_SCALE))
    keys = (keys - offsets[:, :, None].float()).div_(scales[:, :, None].float())
    _write_rows(packed, "key", layout.key_bits, keys)
    if layout.num_parts == 2:
        _write_rows(packed, "value", VALUE_BITS, kv[:, 1].float())
    return packed


def unpack_kv(packed: PackedKV, tokens: slice = slice(None)) -> Tensor:
    """float32 [num_layers, 1 or 2, num_kv_heads, num_selected_tokens, head_size]."""
    num_layers, num_parts, num_kv_heads, num_tokens, head_size = packed.shape
    shape = (num_parts, num_layers, num_kv_heads, len(range(num_tokens)[tokens]), head_size)
    kv = packed.data.new_empty(shape, dtype=torch.float32)
    _read_rows(packed, "key", packed.layout.key_bits, tokens, kv[0])
    offsets = _view_floats(packed, "channel_offsets")[:, :, None].float()
    scales = _view_floats(packed, "channel_scales")[:, :, None].float()
    torch.addcmul(offsets, kv[0], scales, out=kv[0])
    if num_parts == 2:
        _read_rows(packed, "value", VALUE_BITS, tokens, kv[1])
    return kv.transpose(0, 1)


def split_layers(shape: tuple[int, ...], device: torch.device) -> list[slice]:
    """Ranges of axis 0 to convert at once. It bounds temporary memory, to a CPU's cache size."""
    max_elements = _CPU_MAX_ELEMENTS if device.type == "cpu" else _DEVICE_MAX_ELEMENTS
    step = max(1, max_elements // math.prod(shape[1:]))
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


@cache
def get_hadamard_matrix(size: int, device: torch.device) -> Tensor:
    """float32 [size, size] of 1 and -1, by Sylvester's construction. Its square is `size` * I."""
    indices = np.arange(size)
    return to_device((-1.0) ** np.bitwise_count(indices[:, None] & indices), device).float()


def _view_floats(packed: PackedKV, section: str) -> Tensor:
    return packed.data[..., packed.layout.sections[section]].view(torch.bfloat16)


def _view_rows(packed: PackedKV, part: str) -> tuple[Tensor, Tensor]:
    """The codes and the steps of `part`, each [num_layers, num_kv_heads, num_tokens, any]."""
    codes = packed.data[..., packed.layout.sections[f"{part}_codes"]]
    steps = _view_floats(packed, f"{part}_steps")
    return codes.unflatten(2, (packed.layout.num_tokens, -1)), steps[..., None]


def _write_rows(packed: PackedKV, part: str, num_bits: int, rows: Tensor) -> None:
    """rows: float32 [num_layers, num_kv_heads, num_tokens, head_size]."""
    if num_bits == 4:
        size = packed.layout.hadamard_size
        blocks = rows.reshape(-1, size) @ (get_hadamard_matrix(size, rows.device) / size)
        rows = blocks.view(rows.shape)
    (target, steps), half_range = _view_rows(packed, part), 2 ** (num_bits - 1)
    steps.copy_(rows.abs().amax(-1, keepdim=True).div_(half_range).clamp_(_MIN_STEP))
    codes = (rows / steps.float()).add_(half_range).clamp_(0, 2 * half_range - 1).to(torch.uint8)
    if num_bits == 4:
        low, high = pad(codes, (0, codes.shape[-1] % 2)).chunk(2, -1)
        codes = low | (high << 4)
    target.copy_(codes)


def _read_rows(packed: PackedKV, part: str, num_bits: int, tokens: slice, out: Tensor) -> None:
    codes, steps = (each[:, :, tokens] for each in _view_rows(packed, part))
    rows = out
    if num_bits == 4:
        codes = torch.cat([codes & 15, codes >> 4], -1)[..., : out.shape[-1]]
        rows = torch.empty_like(out)
    rows.copy_(codes).sub_(2 ** (num_bits - 1) - 0.5).mul_(steps.float())
    if num_bits == 4:
        size = packed.layout.hadamard_size
        matrix = get_hadamard_matrix(size, out.device)
        torch.mm(rows.view(-1, size), matrix, out=out.view(-1, size))
