"""Argument checks and compile-time arguments that all launches share."""

from functools import cache

import torch
from torch import Tensor

from kvblend.blend.pages import Pages


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


def pad_head_size(head_size: int) -> int:
    """Triton requires tile sizes that are powers of two, and `tl.dot` requires at least 16."""
    return max(16, next_power_of_2(head_size))


def get_static_block_size(pages: Pages) -> int:
    """0 for a single-block buffer, so that its variable length does not cause recompilation."""
    return pages.block_size if len(pages.keys[0]) > 1 else 0


def get_fp8_max(pages: Pages) -> float:
    return torch.finfo(pages.keys[0].dtype).max if pages.quantization else 0.0


def on_device(device: torch.device) -> torch.cuda.device:
    """Triton launches on the current device, wherever its arguments are."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


@cache
def get_num_sms(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def check_tensor(
    tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    """Kernels do not check their arguments, so a wrong one would corrupt other sequences' KV."""
    actual = (tuple(tensor.shape), tensor.stride(-1), tensor.dtype, tensor.device)
    if actual != (expected := (shape, 1, dtype, device)):
        raise ValueError(f"(shape, last stride, dtype, device) must be {expected}, not {actual}")
