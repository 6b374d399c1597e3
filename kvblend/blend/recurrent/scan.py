"""The chunkwise-parallel scan of a recurrent layer, in float32.

A token with decay `a` maps the state of a head, [key_size, value_size], to `a * ssm + outer(k, u)`,
and its output is `q @ ssm` of the new state. Its update `u` is `beta * v` in Mamba2, and
`beta * (v - a * k @ ssm)` under the delta rule. Within a block of rows, the updates and the outputs
are affine in the state before the block (the WY form), with coefficients that do not depend on it.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from kvblend.blend.recurrent.spec import RecurrentSpec

# Smaller factors become 0. Their products would be denormal numbers, which are slow on a CPU.
_MIN_DECAY = 1e-15


def apply_segment(ssm: Tensor, transition: Tensor, state: Tensor) -> Tensor:
    """Add the transition of `ssm` to `state`, and return that. Shapes are as in `RecurrentSpec`."""
    if transition.shape[-1] == 1:
        return state.addcmul_(transition, ssm)
    return state.baddbmm_(transition, ssm)


class AffineMap:
    """The effect of consecutive rows on the state of one layer."""

    def __init__(self, spec: RecurrentSpec, device: torch.device) -> None:
        self.transition = torch.empty(spec.transition_shape, dtype=torch.float32, device=device)
        self.state = torch.empty(spec.ssm_shape, dtype=torch.float32, device=device)

    def set_identity(self) -> None:
        self.transition.zero_().diagonal(dim1=1, dim2=2).fill_(1)
        self.state.zero_()

    def copy_to(self, transition: Tensor, state: Tensor) -> None:
        values = (functional.hardshrink(self.transition, _MIN_DECAY), self.state)
        for target, value in zip((transition, state), values, strict=True):
            # Converted on the device: the host would have to wait for the copy.
            target.copy_(value.to(target.dtype).contiguous(), non_blocking=True)


class BlockScan:
    """Blocks of consecutive rows. Only `advance` and `extend_map` are sequential.

    Call `advance` once for each block, and then `compute_outputs`.
    """

    def __init__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        log_decays: Tensor,
        betas: Tensor,
        *,
        is_delta_rule: bool,
    ) -> None:
        """A row whose log decay and beta are 0 is padding, which leaves the state unchanged.

        queries, keys: [num_blocks, num_key_heads, block_size, key_size]
        values: [num_blocks, num_value_heads, block_size, value_size]
        log_decays, betas: [num_blocks, num_value_heads, block_size]
        """
        num_blocks, num_key_heads, size, key_size = keys.shape
        self._block_size, self._is_delta_rule = size, is_delta_rule
        # From here on, heads have two dimensions: the key head, and the value heads that share it.
        values, log_decays, betas = (
            tensor.unflatten(1, (num_key_heads, -1)) for tensor in (values, log_decays, betas)
        )
        queries, keys = queries.unsqueeze(2), keys.unsqueeze(2)
        start_decays = _exponentiate(log_decays.cumsum(-1)).unsqueeze(-1)
        pair_decays = _compute_pair_decays(log_decays)

        # Rows of `_weights @ ssm + _results`: the updates if they depend on `ssm`, then the part of
        # the outputs that comes from `ssm`.
        num_result_rows = 2 * size if is_delta_rule else size
        weights = keys.new_empty(*values.shape[:3], num_result_rows, key_size)
        results = keys.new_zeros(*values.shape[:3], num_result_rows, values.shape[-1])
        torch.mul(queries, start_decays, out=weights[..., -size:, :])
        if is_delta_rule:
            mixing = _solve_delta_rule(keys, betas)
            mixed_keys = mixing.flatten(2, 3) @ keys.squeeze(2)
            torch.mul(
                mixed_keys.unflatten(2, (-1, size)), -start_decays, out=weights[..., :size, :]
            )
            updates = results[..., :size, :].copy_((mixing * pair_decays) @ values)
        else:
            updates = (values * betas.unsqueeze(-1)).contiguous()
        self._weights, self._results = weights.flatten(1, 2), results.flatten(1, 2)
        self._updates = updates.flatten(1, 2)
        self._decayed_keys = (keys * pair_decays[..., -1, :, None]).flatten(1, 2).mT
        self._block_decays = start_decays[..., -1, :].reshape(num_blocks, -1, 1, 1)
        self._scores = pair_decays.mul_(queries @ keys.mT).flatten(1, 2)

    def advance(self, block: int, ssm: Tensor) -> None:
        """Update `ssm`, [num_value_heads, key_size, value_size], from before to after `block`."""
        self._results[block].baddbmm_(self._weights[block], ssm)
        self._add_updates(block, ssm, self._updates[block])

    def extend_map(self, block: int, affine_map: AffineMap) -> None:
        """Append `block` to `affine_map`. It must be called before `advance` for that block."""
        transition, state, updates = affine_map.transition, affine_map.state, self._updates[block]
        if self._is_delta_rule:
            weights = self._weights[block, :, : self._block_size]
            self._add_updates(block, transition, weights @ transition)
            updates = updates.baddbmm(weights, state)
        else:
            transition.mul_(self._block_decays[block])
        self._add_updates(block, state, updates)

    def compute_outputs(self) -> Tensor:
        """[num_blocks, num_value_heads, block_size, value_size]."""
        return (self._scores @ self._updates).add_(self._results[:, :, -self._block_size :])

    def _add_updates(self, block: int, ssm: Tensor, updates: Tensor) -> None:
        ssm.mul_(self._block_decays[block]).baddbmm_(self._decayed_keys[block], updates)


def _exponentiate(log_decays: Tensor) -> Tensor:
    """In place."""
    decays = log_decays.clamp_(min=math.log(_MIN_DECAY) - 1).exp_()
    return functional.threshold(decays, _MIN_DECAY, 0.0, inplace=True)


def _compute_pair_decays(log_decays: Tensor) -> Tensor:
    """[..., size] -> [..., size, size]: at (i, j) the decay of rows (j, i], or 0 if j > i.

    Each entry is a sum of its own. A difference of prefix sums would lose the small terms that
    follow a large one.
    """
    terms = log_decays.unsqueeze(-1).expand(*log_decays.shape, log_decays.shape[-1])
    return _exponentiate(terms.tril(-1).cumsum_(-2)).tril_()


def _solve_delta_rule(keys: Tensor, betas: Tensor) -> Tensor:
    """The matrix that maps a block's values to its updates, from a zero state and without decay.

    keys: [..., 1, size, key_size]. betas: [..., num_heads, size]. With decay, the matrix is this
    one times the pair decays, element by element.
    """
    system = (keys @ keys.mT) * betas.unsqueeze(-1)
    return torch.linalg.solve_triangular(
        system, betas.diag_embed(), upper=False, unitriangular=True
    )
