"""The `target` fixture runs a test on every registered adapter, on the CPU and on any GPU."""

from dataclasses import dataclass
from importlib.metadata import entry_points

import pytest
import torch

from kvblend.blend.adapter_registry import ENTRY_POINT_GROUP
from kvblend.blend.attention import AttentionSpec
from kvblend_attention import flash_attn
from tests.attention import fakes

ADAPTERS = {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
DEFAULT_SPEC = AttentionSpec(heads=4, kv_heads=2, head_size=64, scale=0.125)
FAKES = {
    "triton": fakes.interpret_triton,
    "flash_attn:vLLM": fakes.bind_vllm,
    "flash_attn:flash-attn": fakes.bind_pypi,
    "flash_attn:PyTorch": fakes.bind_torch,
    "xformers": fakes.bind_xformers,
}
VARIANTS = [name for name in sorted(ADAPTERS) if name != "flash_attn"]
VARIANTS += [f"flash_attn:{source}" for source in flash_attn.SOURCES]


@dataclass
class Target:
    name: str
    adapter: type
    device: torch.device
    dtype: torch.dtype
    claimed_device: torch.device  # passed to `why_unusable`; CUDA if a fake runs on the CPU

    def skip_if_unusable(self, spec):
        if reason := self.adapter.why_unusable(spec, self.dtype, self.claimed_device):
            pytest.skip(reason)


def _generate_target_params():
    for variant in VARIANTS:
        # The `vllm` marker runs the test in each test environment, with each supported vLLM.
        marks = [pytest.mark.vllm] if variant.endswith("vLLM") else []
        yield pytest.param((variant, "cpu"), id=f"{variant}-cpu", marks=marks)
        yield pytest.param((variant, "cuda"), id=f"{variant}-cuda", marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def set_seed_and_check_gpu(request):
    torch.manual_seed(0)
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture
def make_target(monkeypatch):
    def make(variant, device_type):
        name, _, source = variant.partition(":")
        if source:
            monkeypatch.setattr(flash_attn, "SOURCES", {source: flash_attn.SOURCES[source]})
        adapter, device = ADAPTERS[name].load(), torch.device(device_type)
        if device_type == "cuda":
            return Target(name, adapter, device, torch.bfloat16, device)
        if variant not in FAKES:
            # float32 detects smaller errors, but an adapter need not support it.
            reason = adapter.why_unusable(DEFAULT_SPEC, torch.float32, device)
            dtype = torch.bfloat16 if reason else torch.float32
            return Target(name, adapter, device, dtype, device)
        if torch.cuda.is_available():
            pytest.skip("the real kernels are tested on the GPU")
        FAKES[variant](monkeypatch)
        fakes.patch_cuda_device(monkeypatch)
        # Triton's interpreter cannot multiply bfloat16.
        return Target(name, adapter, device, torch.float16, torch.device("cuda"))

    flash_attn.find_varlen_function.cache_clear()
    yield make
    flash_attn.find_varlen_function.cache_clear()


@pytest.fixture(params=list(_generate_target_params()))
def target(request, make_target):
    return make_target(*request.param)
