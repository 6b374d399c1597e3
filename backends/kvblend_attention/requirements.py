"""The device, dtype and head size requirements of the GPU adapters."""

import torch

from kvblend.blend.attention import AttentionSpec

MAX_HEAD_SIZE = 256  # of FlashAttention 2
HALF_DTYPES = (torch.float16, torch.bfloat16)
_REMEDY = "omit the setting `attention` to select a usable adapter"


def get_unsupported_gpu_reason(
    spec: AttentionSpec,
    dtype: torch.dtype,
    device: torch.device,
    supported_dtypes: tuple[torch.dtype, ...],
    max_head_size: int = MAX_HEAD_SIZE,
) -> str | None:
    """Checks the requirements that FlashAttention's kernels and the Triton kernels share."""
    if device.type != "cuda" or torch.version.hip:
        return f"it needs an NVIDIA GPU, and the model is not on one ({device}); {_REMEDY}"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"it needs a GPU of compute capability 8.0 or later; {_REMEDY}"
    if dtype not in supported_dtypes:
        return f"it does not support {dtype}; load the model in bfloat16 or float16"
    if spec.head_size > max_head_size or spec.head_size % 8:
        supported_sizes = f"a multiple of 8 up to {max_head_size}"
        return f"the head size must be {supported_sizes}, not {spec.head_size}; {_REMEDY}"
    return None
