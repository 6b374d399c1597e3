"""The parameters of a recurrent layer, and the shapes of the tensors that a chunk stores for it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from kvblend.errors import UnsupportedError
from kvblend.planning.segments import get_segment_bounds

# (recurrent layer index, conv_inputs, dt, beta, out). It writes `out`.
#   conv_inputs: [num_rows, conv_dim], before the convolution
#   dt: [num_rows, num_value_heads], before the bias and softplus; a gated delta net's `a`
#   beta: [num_rows, num_value_heads], before the sigmoid; a gated delta net's `b`, else None
#   out: [num_rows, num_value_heads, value_size], before the gated norm
type RecurrentCallback = Callable[[int, Tensor, Tensor, Tensor | None, Tensor], None]


@dataclass(frozen=True, kw_only=True)
class RecurrentSpec:
    """One recurrent layer, or one TP rank's part of it.

    The convolution's channels are (queries, keys, values) in a gated delta net, and (values, keys,
    queries) in Mamba2, which calls them x, B and C. Consecutive value heads share a key head.
    The tensors are the model's own, on its device, and take no part in comparisons.
    """

    kind: Literal["gated_delta", "mamba2"]
    num_key_heads: int  # Mamba2's groups
    num_value_heads: int
    key_size: int  # Mamba2's state size
    value_size: int
    conv_weight: Tensor = field(compare=False, repr=False)  # [conv_dim, conv_kernel_size]
    conv_bias: Tensor | None = field(default=None, compare=False, repr=False)  # [conv_dim]
    # [num_value_heads] each. A token multiplies the state by exp(A * softplus(dt + dt_bias)).
    A: Tensor = field(compare=False, repr=False)
    dt_bias: Tensor = field(compare=False, repr=False)
    D: Tensor | None = field(default=None, compare=False, repr=False)  # adds D * values to `out`
    is_a_log: bool = True  # whether the field `A` holds log(-A), as checkpoints do
    dt_limit: tuple[float, float] = (0.0, math.inf)  # clamps the result of the softplus
    beta_scale: float = 1.0  # multiplies the result of the sigmoid; 2 allows negative eigenvalues

    @property
    def is_delta_rule(self) -> bool:
        return self.kind == "gated_delta"

    @property
    def conv_shape(self) -> tuple[int, int]:
        """Of the convolution's state: its last `conv_kernel_size - 1` inputs, oldest first."""
        conv_dim, conv_kernel_size = self.conv_weight.shape
        return conv_kernel_size - 1, conv_dim

    @property
    def ssm_shape(self) -> tuple[int, int, int]:
        return self.num_value_heads, self.key_size, self.value_size

    @property
    def transition_shape(self) -> tuple[int, int, int]:
        """A matrix for each head under the delta rule, and otherwise a scalar."""
        size = self.key_size if self.is_delta_rule else 1
        return self.num_value_heads, size, size


def get_common_spec(specs: Sequence[RecurrentSpec]) -> RecurrentSpec:
    """The first of `specs`. Raises `UnsupportedError` if another differs in kind or in shape."""
    layouts = {(spec.kind, spec.conv_shape, spec.ssm_shape) for spec in specs}
    if len(layouts) > 1:
        raise UnsupportedError(
            "kvblend cannot run with recurrent layers that differ in (kind, conv_shape, "
            f"ssm_shape): {sorted(layouts)}"
        )
    return specs[0]


def get_segment_shapes(
    specs: Sequence[RecurrentSpec], num_tokens: int
) -> dict[str, tuple[int, ...]]:
    """The tensors that a chunk of `num_tokens` stores, in the model's dtype. It may store none."""
    bounds = get_segment_bounds(num_tokens)
    if not specs or not bounds:
        return {}
    spec, leading_shape = get_common_spec(specs), (len(specs), len(bounds) - 1)
    return {
        "transition": leading_shape + spec.transition_shape,
        "state": leading_shape + spec.ssm_shape,
        "conv": leading_shape + spec.conv_shape,
    }
