"""Reserving device memory for the device tier and for a blend's workspace.

By default vLLM 0.36 grows its cache into all the memory that is free after warm-up, and only then
creates the connector. Until then, each worker holds kvblend's memory as one tensor.
"""

from typing import TYPE_CHECKING

import torch

from kvblend.blend.graphs import MAX_CAPTURE_SIZE
from kvblend.config import Settings
from kvblend.errors import ConfigError
from kvblend.store.base import GIB
from kvblend_vllm.compat.recurrent import count_state_elements
from kvblend_vllm.compat.worker import uses_cuda_graphs

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Staged uploads, attention's buffers, and the CUDA graphs themselves. The activations of a pass
# outside a graph fit in vLLM's own headroom.
WORKSPACE_BYTES = 3 * GIB // 4
# With recurrent layers: the jobs that run at once, blocking and in the background. A job holds
# its current and initial state, and either two checkpoints or the map of one segment.
MAX_RECURRENT_JOBS, MAX_RECURRENT_BACKGROUND_JOBS = 3, 1
_NUM_STATES_PER_JOB = 4
_HEADROOM_RATIO = 0.05  # of the device, for what vLLM allocates while it serves


def estimate_graph_bytes(config: VllmConfig) -> int:
    """The activations that our CUDA graphs keep: those of the largest, in its widest layer."""
    if not uses_cuda_graphs(config):
        return 0
    model = config.model_config
    hidden_size = model.get_hidden_size()
    mlp_size = getattr(model.hf_text_config, "intermediate_size", None)
    mlp_size = mlp_size if isinstance(mlp_size, int) else 4 * hidden_size
    width = 8 * hidden_size + 4 * mlp_size // config.parallel_config.tensor_parallel_size
    num_tokens = min(MAX_CAPTURE_SIZE, config.scheduler_config.max_num_batched_tokens)
    return num_tokens * width * model.dtype.itemsize


def estimate_recurrent_bytes(config: VllmConfig) -> int:
    num_states = (MAX_RECURRENT_JOBS + MAX_RECURRENT_BACKGROUND_JOBS) * _NUM_STATES_PER_JOB
    return num_states * count_state_elements(config) * torch.float32.itemsize


class MemoryReservation:
    def __init__(self) -> None:
        self.tensor: torch.Tensor | None = None
        self._is_released = False

    def reserve(self, settings: Settings, device: torch.device, config: VllmConfig | None) -> None:
        """Does nothing after `release`. vLLM makes some calls without a current `config`."""
        num_bytes = int(settings.device_gib * GIB) + WORKSPACE_BYTES
        num_bytes += (
            estimate_graph_bytes(config) + estimate_recurrent_bytes(config) if config else 0
        )
        if self._is_released or (self.tensor is not None and self.tensor.nbytes >= num_bytes):
            return
        self.tensor = None
        if device.type == "cuda":
            torch.cuda.empty_cache()
        try:
            self.tensor = torch.empty(num_bytes, dtype=torch.uint8, device=device)
        except RuntimeError as error:
            raise ConfigError(f"kvblend setting `device_gib` does not fit: {error}") from None

    def release(self, settings: Settings, device: torch.device) -> None:
        """Free the tensor. If `reserve` was never called, check that enough memory is free."""
        was_reserved, self.tensor, self._is_released = self.tensor is not None, None, True
        if device.type != "cuda":
            return
        torch.cuda.empty_cache()  # otherwise only the current stream could reuse the memory
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        required_bytes = settings.device_gib * GIB + _HEADROOM_RATIO * total_bytes
        if settings.device_gib and not was_reserved and free_bytes < required_bytes:
            max_utilization = max(0, 0.98 - required_bytes / total_bytes)
            raise ConfigError(
                f"kvblend setting `device_gib`: vLLM leaves only {free_bytes / GIB:.1f} GiB of the "
                f"device free; pass --gpu-memory-utilization {max_utilization:.2f} or less"
            )


MEMORY_RESERVATION = MemoryReservation()
