"""Attention on a CPU as matrix products over blocks of keys.

torch's fused CPU kernel uses bfloat16 dot-product instructions only on CPUs with AMX, while its
matrix products use them on any CPU that has them. Softmax is invariant to a shift of a row's
logits, so each row is shifted by a logit that is likely to be its largest. The blocks' weights can
then be summed without rescaling, and the largest logits are near zero, where bfloat16 is precise.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvblend.blend.attention import AttentionSpec
from kvblend_attention.key_blocks import KEYS_PER_BLOCK, KeyBlock
from kvblend_attention.sdpa import SdpaAdapter

_LOGITS_PER_CALL = 2**22  # with fewer, the overhead of a call would dominate
_LOG2_E = math.log2(math.e)
# If a row's weights sum to more, its shift was too small and sums may overflow; `sdpa` is used.
_MAX_WEIGHT_SUM = 2.0**64
# `received` holds all of its weights at once. Above this count, it uses the base implementation.
_MAX_RECEIVED_LOGITS = 2**25


class MatmulAdapter(SdpaAdapter):
    priority = 20

    @classmethod
    def why_unusable(
        cls, spec: AttentionSpec, dtype: torch.dtype, device: torch.device
    ) -> str | None:
        if device.type != "cpu":
            return "it is tuned for CPUs; use `sdpa` or `triton`"
        if dtype != torch.bfloat16 or not torch.cpu.get_capabilities().get("avx512_bf16"):
            return "it needs bfloat16 on a processor with AVX-512 BF16; use `sdpa`"
        return None

    def attend(self, layer: int, spec: AttentionSpec, queries: Tensor, out: Tensor) -> None:
        keys, values = (tensor.transpose(0, 1) for tensor in self.pages.read_kv(layer, self.end))
        shifted_queries = self._append_shift(spec, _view_by_kv_head(queries, spec), keys)
        result = _view_by_kv_head(out, spec)
        value_sums, weight_sums = torch.zeros(result.shape), _weigh_sinks(spec, shifted_queries)
        for heads, block, weights in self._compute_weights(spec, shifted_queries, keys):
            flat_weights = weights.flatten(1, 2)
            weighted_values = torch.bmm(flat_weights, values[heads, block.keys])
            value_sums[heads, block.rows] += weighted_values.unflatten(1, weights.shape[1:3])
            weight_sums[heads, block.rows] += weights.sum(-1)
        if weight_sums.max() < _MAX_WEIGHT_SUM:
            result.copy_(value_sums.div_(weight_sums[..., None]))
        else:
            super().attend(layer, spec, queries, out)

    def received(self, layer: int, spec: AttentionSpec, queries: Tensor) -> Tensor:
        if len(queries) * spec.heads * self.end > _MAX_RECEIVED_LOGITS:
            return super().received(layer, spec, queries)
        keys = self.pages.read(self.pages.keys[layer], self.end).transpose(0, 1)
        shifted_queries = self._append_shift(spec, _view_by_kv_head(queries, spec), keys)
        block_weights = list(self._compute_weights(spec, shifted_queries, keys))
        weight_sums = _weigh_sinks(spec, shifted_queries)
        for heads, block, weights in block_weights:
            weight_sums[heads, block.rows] += weights.sum(-1)
        if not weight_sums.max() < _MAX_WEIGHT_SUM:
            return super().received(layer, spec, queries)
        normalizers, received = weight_sums.reciprocal_().to(queries.dtype), torch.zeros(self.end)
        for heads, block, weights in block_weights:
            received[block.keys] += normalizers[heads, block.rows].flatten() @ weights.flatten(0, 2)
        return received

    def _compute_weights(
        self, spec: AttentionSpec, shifted_queries: Tensor, keys: Tensor
    ) -> Iterator[tuple[slice, KeyBlock, Tensor]]:
        """Yields the unnormalised weights of the queries at the last positions, block by block.

        Each item has a slice of the KV heads, the block, and a tensor of shape
        [num_sliced_heads, num_rows, num_queries_per_kv, num_keys].
        """
        _, num_queries, num_queries_per_kv, padded_size = shifted_queries.shape
        heads_per_call = max(
            1, _LOGITS_PER_CALL // (num_queries * num_queries_per_kv * KEYS_PER_BLOCK)
        )
        # The keys' two extra columns are 1, so the product adds the shift in the queries' columns.
        key_buffer = keys.new_ones(min(heads_per_call, spec.kv_heads), KEYS_PER_BLOCK, padded_size)
        scale = spec.scale / spec.soft_cap if spec.soft_cap else spec.scale * _LOG2_E
        for block in self._get_key_blocks(spec, num_queries):
            for head in range(0, spec.kv_heads, heads_per_call):
                heads = slice(head, head + heads_per_call)
                block_queries = shifted_queries[heads, block.rows]
                block_keys = keys[heads, block.keys]
                padded_keys = key_buffer[: len(block_keys), : block_keys.shape[1]]
                padded_keys[..., : spec.head_size] = block_keys
                logits = keys.new_empty(*block_queries.shape[:3], block_keys.shape[1])
                logits.flatten(1, 2).baddbmm_(
                    block_queries.flatten(1, 2), padded_keys.mT, beta=0, alpha=scale
                )
                if spec.soft_cap:
                    logits = logits.float().tanh_().mul_(spec.soft_cap * _LOG2_E)
                logits[:, : len(block.mask)] += block.mask[:, None]
                yield heads, block, logits.exp2_().to(keys.dtype)

    def _append_shift(self, spec: AttentionSpec, queries: Tensor, keys: Tensor) -> Tensor:
        """Append each row's negated shift to `queries`, as two bfloat16 columns that sum to it.

        queries: [num_kv_heads, num_queries, num_queries_per_kv, head_size]. Two columns cost no
        more than one, because the bfloat16 dot-product instructions process pairs.
        """
        shifted_queries = pad(queries, (0, 2)).contiguous()
        if not spec.soft_cap:
            float_queries = queries.float()
            diagonal_keys = keys[:, self.device_positions[-queries.shape[1] :], None]
            shift = (float_queries * diagonal_keys).sum(-1)
            if spec.get_first_key(self.end - 1) == 0:  # the first token often has the largest logit
                shift = shift.maximum((float_queries * keys[:, :1, None]).sum(-1))
            shifted_queries[..., -2] = -shift
            shifted_queries[..., -1] = -shift - shifted_queries[..., -2]
        return shifted_queries


def _weigh_sinks(spec: AttentionSpec, shifted_queries: Tensor) -> Tensor:
    """Each row's unnormalised weight on its sink, or 0 without sinks.

    Returns float32 [num_kv_heads, num_queries, num_queries_per_kv].
    """
    if spec.sinks is None:
        return torch.zeros(shifted_queries.shape[:3])
    negated_shift = shifted_queries[..., -2:].float().sum(-1)
    return (spec.sinks.view(spec.kv_heads, 1, -1).float() + negated_shift * spec.scale).exp_()


def _view_by_kv_head(tensor: Tensor, spec: AttentionSpec) -> Tensor:
    """Split the query heads of [num_queries, num_heads, head_size] by KV head.

    Returns a view: [num_kv_heads, num_queries, num_queries_per_kv, head_size].
    """
    return tensor.unflatten(1, (spec.kv_heads, -1)).transpose(0, 1)
