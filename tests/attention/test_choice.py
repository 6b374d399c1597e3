"""The default adapter, and the error message for an adapter that is unusable."""

import sys
from dataclasses import replace

import pytest
import torch

from kvblend.blend.adapter_registry import list_usable_adapters
from kvblend.blend.attention import AttentionSpec
from kvblend.errors import UnsupportedError
from kvblend_attention import flash_attn, triton
from kvblend_attention.sdpa import SdpaAdapter
from tests.attention.fakes import patch_cuda_device

SPEC = AttentionSpec(heads=32, kv_heads=8, head_size=128, scale=0.09)
SOFT_CAP_SPEC = replace(SPEC, soft_cap=50.0)
CUDA, CPU = torch.device("cuda"), torch.device("cpu")


@pytest.fixture(autouse=True)
def patch_gpu_with_only_triton(monkeypatch):
    patch_cuda_device(monkeypatch)
    monkeypatch.setattr(triton, "find_spec", lambda name: True)
    for name in ("vllm.v1.attention.backends.fa_utils", "flash_attn", "xformers.ops.fmha"):
        monkeypatch.setitem(sys.modules, name, None)
    flash_attn.find_varlen_function.cache_clear()
    yield
    flash_attn.find_varlen_function.cache_clear()


def test_the_default_on_a_gpu_is_triton_and_the_fallback_is_sdpa(monkeypatch):
    assert (
        list_usable_adapters(None, [SPEC, SOFT_CAP_SPEC], torch.bfloat16, CUDA)[0]
        is triton.TritonAdapter
    )
    patch_cuda_device(monkeypatch, capability=(7, 5))
    assert list_usable_adapters(None, [SOFT_CAP_SPEC], torch.float16, CUDA)[0] is SdpaAdapter
    patch_cuda_device(monkeypatch)
    monkeypatch.setattr(triton, "find_spec", lambda name: None)
    assert list_usable_adapters(None, [SPEC], torch.bfloat16, CUDA)[0] is SdpaAdapter
    with pytest.raises(UnsupportedError, match="pip install triton"):
        list_usable_adapters("triton", [SPEC], torch.bfloat16, CUDA)


@pytest.mark.parametrize(
    ("name", "spec", "dtype", "device", "expected_message"),
    [
        ("triton", SPEC, torch.bfloat16, CPU, "needs an NVIDIA GPU.*omit the setting"),
        ("triton", replace(SPEC, head_size=576), torch.bfloat16, CUDA, "up to 512, not 576"),
        ("flash_attn", SPEC, torch.float32, CUDA, "load the model in bfloat16"),
        (
            "flash_attn",
            SOFT_CAP_SPEC,
            torch.bfloat16,
            CUDA,
            "vLLM: .*PyTorch: .*pip install flash-attn",
        ),
        ("xformers", SPEC, torch.bfloat16, CUDA, "pip install xformers"),
        ("xformers", SOFT_CAP_SPEC, torch.bfloat16, CUDA, "logit soft cap; use `triton`"),
        ("flash", SPEC, torch.bfloat16, CUDA, "choose from flash_attn, "),
    ],
)
def test_the_error_for_an_unusable_adapter_has_the_reason_and_the_remedy(
    name, spec, dtype, device, expected_message
):
    with pytest.raises(UnsupportedError, match=expected_message):
        list_usable_adapters(name, [spec], dtype, device)


def test_flash_attn_is_unusable_if_varlen_attn_has_no_block_table(monkeypatch):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", lambda query, key, value: None)
    with pytest.raises(UnsupportedError, match="PyTorch: `varlen_attn` has no `block_table`"):
        list_usable_adapters("flash_attn", [SPEC], torch.bfloat16, CUDA)
