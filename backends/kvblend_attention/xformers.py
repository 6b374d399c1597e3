"""xformers, through the bias classes that its FlashAttention kernels accept."""

import torch
from torch import Tensor

from kvblend.blend.attention import AttentionSpec
from kvblend_attention.requirements import HALF_DTYPES, get_unsupported_gpu_reason
from kvblend_attention.segmented import Kernel, SegmentedAttention, SeqLens


class XformersAdapter(SegmentedAttention):
    priority = 5  # below `sdpa`, because its calls are untested on a GPU

    @classmethod
    def why_unusable(
        cls, spec: AttentionSpec, dtype: torch.dtype, device: torch.device
    ) -> str | None:
        if reason := get_unsupported_gpu_reason(spec, dtype, device, HALF_DTYPES):
            return reason
        if spec.soft_cap:
            return "it does not support a logit soft cap; use `triton` or `flash_attn`"
        try:
            from xformers.ops.fmha import memory_efficient_attention_partial  # noqa: F401
        except ImportError as error:
            return f"xformers cannot be imported ({error}); run `pip install xformers==0.0.35`"
        return None

    def build_intra_segment_kernel(self, seq_lens: SeqLens, spec: AttentionSpec) -> Kernel:
        from xformers.ops.fmha.attn_bias import BlockDiagonalMask

        block_mask = BlockDiagonalMask.from_seqlens(
            seq_lens.query_lens.tolist(), seq_lens.key_lens.tolist(), device=self.pages.device
        )
        if spec.window:
            return _build_kernel(
                block_mask.make_local_attention_from_bottomright(spec.window), spec
            )
        return _build_kernel(block_mask.make_causal_from_bottomright(), spec)

    def build_prefix_kernel(self, seq_lens: SeqLens, spec: AttentionSpec) -> Kernel:
        from xformers.ops.fmha.attn_bias import BlockDiagonalGappyKeysMask

        key_lens = seq_lens.key_lens.tolist()
        bias = BlockDiagonalGappyKeysMask.from_seqlens(
            q_seqlen=seq_lens.query_lens.tolist(),
            kv_seqstarts=[0] * len(key_lens) + key_lens[-1:],
            kv_seqlen=key_lens,
            device=self.pages.device,
        )
        bias.q_seqinfo.max_seqlen = seq_lens.max_seqlen_q
        return _build_kernel(bias, spec)


def _build_kernel(bias: object, spec: AttentionSpec) -> Kernel:
    from xformers.ops.fmha import memory_efficient_attention_partial

    def run_kernel(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        # Grouped heads are [1, num_tokens, num_kv_heads, num_queries_per_kv, head_size]. Keys and
        # values are broadcast over the fourth axis.
        grouped_queries = queries.unflatten(1, (spec.kv_heads, -1))[None]
        shape = (1, -1, *grouped_queries.shape[2:])
        out, lse = memory_efficient_attention_partial(
            query=grouped_queries,
            key=keys[None, :, :, None].expand(shape),
            value=values[None, :, :, None].expand(shape),
            attn_bias=bias,
            scale=spec.scale,
            output_dtype=queries.dtype,
        )
        return out.reshape(queries.shape), lse.flatten(0, 2)

    return run_kernel
