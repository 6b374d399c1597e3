"""The internals of vLLM's gated delta net and Mamba2 layers, and of their state cache."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.models.utils import extract_layer_index
from vllm.utils.torch_utils import _resolve_layer_name

from kvblend.blend.recurrent.spec import RecurrentCallback, RecurrentSpec
from kvblend.errors import UnsupportedError

# By name, so that other models need not import these classes and their kernels.
_GATED_DELTA_CLASS_NAME, _MAMBA2_CLASS_NAME = "QwenGatedDeltaNetAttention", "MambaMixer2"


class RecurrentLayer(Protocol):
    """The attributes that both of vLLM's classes have."""

    prefix: str  # the layer's name in the forward context and in the KV cache groups
    kv_cache: Sequence[Tensor]  # the convolution's states and the SSM states, by block id


def is_recurrent_layer(module: object) -> bool:
    """Whether `module` is any Mamba-type layer, including those that kvblend refuses."""
    return isinstance(module, MambaBase)


def list_recurrent_layers(config: VllmConfig) -> list[RecurrentLayer]:
    """In execution order. Raises `UnsupportedError` for a layer that kvblend cannot blend."""
    modules = config.compilation_config.static_forward_context.values()
    layers = [module for module in modules if is_recurrent_layer(module)]
    for layer in layers:
        if reason := _find_unsupported_reason(layer, config):
            raise UnsupportedError(
                f"kvblend cannot run with {type(layer).__name__} layers: {reason}"
            )
    return sorted(layers, key=lambda layer: extract_layer_index(layer.prefix))


def count_state_elements(config: VllmConfig) -> int:
    """Of one sequence in all recurrent layers of this worker; 0 before the model is loaded."""
    modules = config.compilation_config.static_forward_context.values()
    layers = filter(is_recurrent_layer, modules)
    return sum(math.prod(shape) for layer in layers for shape in layer.get_state_shape())


def _find_unsupported_reason(layer: Any, config: VllmConfig) -> str | None:
    if type(layer).__name__ not in (_GATED_DELTA_CLASS_NAME, _MAMBA2_CLASS_NAME):
        return (
            "of the Mamba-type layers, it implements the recurrence of only "
            f"{_GATED_DELTA_CLASS_NAME} and {_MAMBA2_CLASS_NAME}"
        )
    if config.cache_config.use_replayssm:
        return "--use-replayssm keeps part of their state in ring buffers"
    if getattr(layer, "ssm_state_quantized", False):
        dtype = config.cache_config.mamba_ssm_cache_dtype
        return f"--mamba-ssm-cache-dtype {dtype} quantizes their state"
    if layer.activation not in ("silu", "swish"):
        return f"their convolution's activation is {layer.activation!r}, not 'silu'"
    if _is_gated_delta(layer) and layer._forward_method not in (
        layer.forward_cuda,
        layer.forward_cpu,
    ):
        return f"it cannot intercept {layer._forward_method.__name__}"
    return None


def _is_gated_delta(layer: object) -> bool:
    return type(layer).__name__ == _GATED_DELTA_CLASS_NAME


def _calls_cpu_op(layer: Any) -> bool:
    return _is_gated_delta(layer) and layer._forward_method == layer.forward_cpu


def get_recurrent_spec(layer: Any) -> RecurrentSpec:
    """This TP rank's part of the layer. Its tensors share memory with the model's weights."""
    conv = layer.conv1d
    # vLLM's CPU build may reorder `weight` for its kernel, and then keeps the original.
    conv_weight = getattr(conv, "_cpu_unpacked_conv_weight", conv.weight).detach().flatten(1)
    if _is_gated_delta(layer):
        return RecurrentSpec(
            kind="gated_delta",
            num_key_heads=layer.num_k_heads // layer.tp_size,
            num_value_heads=layer.num_v_heads // layer.tp_size,
            key_size=layer.head_k_dim,
            value_size=layer.head_v_dim,
            conv_weight=conv_weight,
            conv_bias=conv.bias,
            A=layer.A_log,
            dt_bias=layer.dt_bias,
            beta_scale=getattr(layer, "beta_scale", 1.0),
        )
    return RecurrentSpec(
        kind="mamba2",
        num_key_heads=layer.n_groups // layer.tp_size,
        num_value_heads=layer.num_heads // layer.tp_size,
        key_size=layer.ssm_state_size,
        value_size=layer.head_dim,
        conv_weight=conv_weight,
        conv_bias=conv.bias,
        A=layer.A,
        dt_bias=layer.dt_bias,
        D=layer.D,
        is_a_log=False,
    )


class _RecurrentLayerProxy:
    """Replaces a layer in the forward context. vLLM's custom ops call these methods by name."""

    def __init__(self, layer: Any, layer_index: int, on_recurrent: RecurrentCallback) -> None:
        self._layer, self._on_recurrent = layer, partial(on_recurrent, layer_index)

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        self._on_recurrent(mixed_qkv, a, b, core_attn_out)

    def _forward_core_fused_norm_packed(
        self, mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor
    ) -> None:
        """The entry point under speculative decoding on CUDA. It includes the gated norm."""
        layer = self._layer
        mixed_qkv, gate = mixed_qkvz.tensor_split([layer.conv_dim // layer.tp_size], -1)
        b, a = layer.split_ba(ba)
        self._forward_core(mixed_qkv, b, a, core_attn_out)
        core_attn_out.copy_(layer.norm(core_attn_out, gate.reshape(core_attn_out.shape)))

    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        """Mamba2's entry point. `projected_states` may start with the norm's gate."""
        layer = self._layer
        sizes = [layer.tped_conv_size, layer.tped_dt_size]
        conv_inputs, dt = projected_states[:, -sum(sizes) :].split(sizes, -1)
        self._on_recurrent(conv_inputs, dt, None, output.unflatten(1, (-1, layer.head_dim)))


@contextmanager
def intercept_recurrent_layers(
    layers: Sequence[RecurrentLayer], on_recurrent: RecurrentCallback
) -> Iterator[dict[str, object]]:
    """Yields proxies for `no_compile_layers`, which call `on_recurrent` in place of the kernels.

    Within the block, the model may run only in a forward context that has these proxies.
    """
    with ExitStack() as stack:
        if any(map(_calls_cpu_op, layers)):
            # This op calls no method of the layer. The dispatcher consults `BackendSelect` before
            # the op's CPU kernel, in a compiled model too.
            library = stack.enter_context(torch.library._scoped_library("vllm", "IMPL"))
            library.impl("cpu_gdn_attention_core", _call_proxy, "BackendSelect")
        yield {
            layer.prefix: _RecurrentLayerProxy(layer, layer_index, on_recurrent)
            for layer_index, layer in enumerate(layers)
        }


def _call_proxy(
    mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: object
) -> None:
    proxy = get_forward_context().no_compile_layers[_resolve_layer_name(layer_name)]
    proxy._forward_core(mixed_qkv, b, a, core_attn_out)


def read_state(layer: RecurrentLayer, block_id: int) -> tuple[Tensor, Tensor]:
    """A copy of a block's state, in the cache's dtypes.

    Returns conv: [conv_kernel_size - 1, conv_dim], ssm: [num_value_heads, key_size, value_size].
    """
    conv, ssm = _view_state(layer, block_id)
    return conv.clone(), ssm.clone()


def write_state(layer: RecurrentLayer, block_id: int, conv: Tensor, ssm: Tensor) -> None:
    """Set a block's state as a prefill leaves it. The shapes are those of `read_state`."""
    for target, source in zip(_view_state(layer, block_id), (conv, ssm), strict=True):
        target.copy_(source)


def _view_state(layer: Any, block_id: int) -> tuple[Tensor, Tensor]:
    conv, ssm = (cache[block_id] for cache in layer.kv_cache)
    if is_conv_state_dim_first():
        conv = conv.T
    conv = conv[: layer.conv_kernel_size - 1]  # the rest is for speculative tokens
    # The cache has the shape [num_value_heads, value_size, key_size]. The CPU op's own kernels,
    # which take only bfloat16, use its memory with the last two sizes exchanged.
    if _calls_cpu_op(layer) and layer.model_config.dtype == torch.bfloat16:
        return conv, ssm.view(ssm.mT.shape)
    return conv, ssm.mT
