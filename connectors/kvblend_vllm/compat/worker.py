"""The internals of vLLM's worker: the model, its compilation and its process groups."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from vllm import __version__
from vllm.config import CUDAGraphMode, VllmConfig, get_current_vllm_config_or_none
from vllm.distributed import GraphCaptureContext, get_tp_group
from vllm.distributed.parallel_state import model_parallel_is_initialized
from vllm.model_executor.offloader import PrefetchOffloader, UVAOffloader, get_offloader
from vllm.triton_utils import HAS_TRITON

from kvblend.errors import UnsupportedError
from kvblend_vllm.compat.common import iterate_stack_locals

# These compiler passes fuse attention or the KV write with other ops.
INCOMPATIBLE_PASSES = ("fuse_attn_quant", "fuse_rope_kvcache", "fuse_qk_norm_rope_kvcache")


class TpGroup(Protocol):
    rank_in_group: int
    world_size: int
    cpu_group: torch.distributed.ProcessGroup


def get_tensor_parallel_group() -> TpGroup:
    return get_tp_group()


def is_in_worker() -> bool:
    return model_parallel_is_initialized()


def get_engine_config() -> VllmConfig | None:
    """The config that vLLM has set for this call. Under `MultiConnector`, ours is only a copy."""
    return get_current_vllm_config_or_none()


def offloads_weights_in_forward() -> bool:
    """Whether vLLM copies weights in a wrapper of each layer, which an exception removes."""
    offloader = get_offloader()
    if isinstance(offloader, UVAOffloader):
        return bool(offloader.cpu_offload_bytes) and not offloader.uva_offloading
    return isinstance(offloader, PrefetchOffloader)


def find_model_runner() -> Any:
    """No connector hook receives the model, but its runner or worker is on the call stack."""
    for owner in iterate_stack_locals("self"):
        if callable(getattr(owner, "get_model", None)):
            return getattr(owner, "model_runner", owner)
    raise UnsupportedError(f"kvblend cannot find the model in vLLM {__version__}")


def compute_logits(model: Any, hidden_states: Tensor) -> Tensor | None:
    """[num_tokens, hidden_size] -> [num_tokens, vocab_size]; may be None on TP ranks above 0."""
    return model.compute_logits(hidden_states)


def can_call_compiled(model: torch.nn.Module, config: VllmConfig) -> bool:
    """Whether vLLM has compiled `model` in a form that `ModelCaller` can use.

    vLLM drops the guards of its trace, so the arguments must be those of a text-only step.
    """
    model_config = config.model_config
    if (
        model_config.is_multimodal_model
        or model_config.uses_mrope
        or model_config.enable_prompt_embeds
    ):
        return False
    pass_config = config.compilation_config.pass_config
    if any(getattr(pass_config, name, False) for name in INCOMPATIBLE_PASSES):
        return False
    return any(
        getattr(module, "compiled", False) is True or getattr(module, "aot_compiled_fn", None)
        for module in model.modules()
    )


def uses_cuda_graphs(config: VllmConfig) -> bool:
    return config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE


def enter_graph_capture(stream: torch.cuda.Stream) -> AbstractContextManager[object]:
    """Make `stream` current, and the TP group's collectives capturable."""
    return get_tp_group().graph_capture(GraphCaptureContext(stream))


@contextmanager
def allow_jit_compilation() -> Iterator[None]:
    """Suspend vLLM's monitor of Triton compilation, which starts before a connector can warm up."""
    if not HAS_TRITON:
        yield
        return
    from triton import knobs

    hook, knobs.runtime.jit_post_compile_hook = knobs.runtime.jit_post_compile_hook, None
    try:
        yield
    finally:
        knobs.runtime.jit_post_compile_hook = hook
