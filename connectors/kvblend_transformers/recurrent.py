"""Interception of Transformers' gated delta net and Mamba2 layers.

Such a module calls its convolution and its scan as global functions of its modeling file. A pass
runs the module's own `forward` with other globals, so no other model of that class is affected.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from kvblend.blend.recurrent.spec import RecurrentSpec
from kvblend_transformers.overrides import override_attribute

_CONVOLUTION = "causal_conv1d_forward"
_GATED_DELTA_SCAN, _MAMBA2_SCAN = "torch_chunk_gated_delta_rule", "mamba2_scan_forward"
_FUSED_MAMBA2 = "mamba2_split_conv1d_scan_combined"  # a result of None selects the unfused path
_MAX_BETA = 2.0  # of a gated delta net that allows negative eigenvalues


def _get_forward(module: Any) -> Any:
    return inspect.unwrap(type(module).forward)


def _list_called_names(module: object) -> tuple[str, ...]:
    forward = _get_forward(module)
    return forward.__code__.co_names if isinstance(forward, FunctionType) else ()


def is_recurrent_layer(module: object) -> bool:
    names = _list_called_names(module)
    return _CONVOLUTION in names and (_GATED_DELTA_SCAN in names or _MAMBA2_SCAN in names)


class RecurrentLayer:
    def __init__(self, module: Any) -> None:
        self.module, self._forward = module, _get_forward(module)
        self.cache_index: int = module.layer_idx
        is_delta_rule = _GATED_DELTA_SCAN in _list_called_names(module)
        self.spec = (_get_gated_delta_spec if is_delta_rule else _get_mamba2_spec)(module)

    def intercept(
        self, on_recurrent: Callable[[Tensor, Tensor, Tensor | None, Tensor], None]
    ) -> AbstractContextManager[None]:
        """`on_recurrent` is a `RecurrentCallback` without its layer index."""
        spec, conv_inputs = self.spec, list[Tensor]()

        def skip_convolution(_: object, inputs: Tensor, *args: object, **kwargs: object) -> Tensor:
            conv_inputs.append(inputs[0].T)
            return inputs

        def run_scan(dt: Tensor, beta: Tensor | None) -> Tensor:
            inputs = conv_inputs.pop()
            out = inputs.new_empty(len(inputs), spec.num_value_heads, spec.value_size)
            on_recurrent(inputs, dt, beta, out)
            return out[None]

        def scan_gated_delta(*_: object, g: Tensor, beta: Tensor, **__: object) -> object:
            """The module has applied its activations to the gates, so this inverts the spec's."""
            dt = -g[0].float()
            dt = dt + (-torch.expm1(-dt)).log()
            return run_scan(dt, (beta[0].float() / _MAX_BETA).logit()), None

        def scan_mamba2(*args: Any, **_: object) -> Tensor:
            dt = args[4]  # after the module, x, B and C
            return run_scan(dt[0], None).flatten(2)

        kernels = {
            _CONVOLUTION: skip_convolution,
            _GATED_DELTA_SCAN: scan_gated_delta,
            _MAMBA2_SCAN: scan_mamba2,
            _FUSED_MAMBA2: lambda *args, **kwargs: None,
        }
        original = self._forward
        forward = FunctionType(
            original.__code__,
            original.__globals__ | kernels,
            argdefs=original.__defaults__,
            closure=original.__closure__,
            kwdefaults=original.__kwdefaults__,
        )
        return override_attribute(self.module, "forward", MethodType(forward, self.module))


def _get_gated_delta_spec(module: Any) -> RecurrentSpec:
    """With these `A` and `dt_bias`, the log decay is `-softplus(dt)`."""
    ones = torch.ones(module.num_v_heads, device=module.conv1d.weight.device)
    return RecurrentSpec(
        kind="gated_delta",
        num_key_heads=module.num_k_heads,
        num_value_heads=module.num_v_heads,
        key_size=module.head_k_dim,
        value_size=module.head_v_dim,
        conv_weight=module.conv1d.weight.detach().flatten(1),
        conv_bias=module.conv1d.bias,
        A=-ones,
        is_a_log=False,
        dt_bias=torch.zeros_like(ones),
        beta_scale=_MAX_BETA,
    )


def _get_mamba2_spec(module: Any) -> RecurrentSpec:
    return RecurrentSpec(
        kind="mamba2",
        num_key_heads=module.n_groups,
        num_value_heads=module.num_heads,
        key_size=module.ssm_state_size,
        value_size=module.head_dim,
        conv_weight=module.conv1d.weight.detach().flatten(1),
        conv_bias=module.conv1d.bias,
        A=module.A_log,
        dt_bias=module.dt_bias,
        D=module.D,
        dt_limit=(module.time_step_limit[0], module.time_step_limit[1]),
    )
