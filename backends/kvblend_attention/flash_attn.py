"""FlashAttention, from vLLM's bundle (2, 3 or 4), PyPI's flash-attn or PyTorch, in that order.

The three differ in their arguments' names and order, and in their paging. Each has a wrapper here,
which passes all arguments by keyword.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from inspect import signature

import numpy as np
import torch
from torch import Tensor

from kvblend.blend.attention import AttentionSpec
from kvblend.device import to_device
from kvblend.errors import UnsupportedError
from kvblend_attention.requirements import HALF_DTYPES, get_unsupported_gpu_reason
from kvblend_attention.segmented import Kernel, SegmentedAttention, SeqLens

BLOCK_SIZE = 256  # the smallest block size that all three accept; it divides `SEGMENT_SIZE`


@dataclass(frozen=True)
class FlashAttentionMetadata:
    """The arguments of a call besides q, k and v. All tensors are int32, on the device."""

    cu_seqlens_q: Tensor  # [num_seqs + 1]
    cu_seqlens_k: Tensor  # [num_seqs + 1]; with `block_table`, only its differences are used
    max_seqlen_q: int
    max_seqlen_k: int
    softmax_scale: float
    softcap: float  # 0 disables it
    causal: bool
    window_size: tuple[int, int] = (-1, -1)  # the keys to the left and right of a query; -1 is all
    block_table: Tensor | None = None  # [num_seqs, num_blocks]
    seqused_k: Tensor | None = None  # [num_seqs]; only with `block_table`


type VarlenFunction = Callable[
    [FlashAttentionMetadata, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]
]


def load_from_vllm(spec: AttentionSpec) -> VarlenFunction:
    from vllm.v1.attention.backends.fa_utils import get_flash_attn_version
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    version = get_flash_attn_version(head_size=spec.head_size)
    if version is None:
        raise ImportError("it has no FlashAttention for this GPU")

    def run_varlen(
        metadata: FlashAttentionMetadata, q: Tensor, k: Tensor, v: Tensor
    ) -> tuple[Tensor, Tensor]:
        return flash_attn_varlen_func(
            q=q,
            k=k,
            v=v,
            cu_seqlens_q=metadata.cu_seqlens_q,
            cu_seqlens_k=metadata.cu_seqlens_k if metadata.block_table is None else None,
            seqused_k=metadata.seqused_k,
            max_seqlen_q=metadata.max_seqlen_q,
            max_seqlen_k=metadata.max_seqlen_k,
            softmax_scale=metadata.softmax_scale,
            softcap=metadata.softcap,
            causal=metadata.causal,
            window_size=list(metadata.window_size),
            block_table=metadata.block_table,
            return_softmax_lse=True,
            fa_version=version,
        )

    return run_varlen


def load_from_pypi(spec: AttentionSpec) -> VarlenFunction:
    from flash_attn import flash_attn_varlen_func

    def run_varlen(
        metadata: FlashAttentionMetadata, q: Tensor, k: Tensor, v: Tensor
    ) -> tuple[Tensor, Tensor]:
        out, lse, _ = flash_attn_varlen_func(
            q=q,
            k=k,
            v=v,
            cu_seqlens_q=metadata.cu_seqlens_q,
            cu_seqlens_k=metadata.cu_seqlens_k,
            max_seqlen_q=metadata.max_seqlen_q,
            max_seqlen_k=metadata.max_seqlen_k,
            softmax_scale=metadata.softmax_scale,
            softcap=metadata.softcap,
            causal=metadata.causal,
            window_size=metadata.window_size,
            block_table=metadata.block_table,
            return_attn_probs=True,  # returns the lse; without dropout, it allocates no matrix
        )
        return out, lse

    return run_varlen


def load_from_torch(spec: AttentionSpec) -> VarlenFunction:
    from torch.nn.attention.varlen import AuxRequest, varlen_attn

    if "block_table" not in signature(varlen_attn).parameters:  # as in torch 2.11
        raise ImportError(f"`varlen_attn` has no `block_table` in torch {torch.__version__}")
    if spec.soft_cap:
        raise ImportError("it does not support a logit soft cap")

    def run_varlen(
        metadata: FlashAttentionMetadata, q: Tensor, k: Tensor, v: Tensor
    ) -> tuple[Tensor, Tensor]:
        out, lse = varlen_attn(
            query=q,
            key=k,
            value=v,
            cu_seq_q=metadata.cu_seqlens_q,
            cu_seq_k=metadata.cu_seqlens_k,
            seqused_k=metadata.seqused_k,
            max_q=metadata.max_seqlen_q,
            max_k=metadata.max_seqlen_k,
            scale=metadata.softmax_scale,
            window_size=(metadata.window_size[0], 0 if metadata.causal else -1),
            block_table=metadata.block_table,
            enable_gqa=True,
            return_aux=AuxRequest(lse=True),
        )
        return out, lse

    return run_varlen


SOURCES = {"vLLM": load_from_vllm, "flash-attn": load_from_pypi, "PyTorch": load_from_torch}


@cache
def find_varlen_function(spec: AttentionSpec) -> VarlenFunction | str:
    """The function of the first source that supports `spec`, or the reason why none does."""
    reasons = []
    for name, load in SOURCES.items():
        try:
            return load(spec)
        except ImportError as error:
            reasons.append(f"{name}: {error}")
    return f"no FlashAttention is usable ({'; '.join(reasons)}); run `pip install flash-attn`"


class FlashAttentionAdapter(SegmentedAttention):
    priority = 6  # below `sdpa`, because its calls are untested on a GPU

    @classmethod
    def why_unusable(
        cls, spec: AttentionSpec, dtype: torch.dtype, device: torch.device
    ) -> str | None:
        if reason := get_unsupported_gpu_reason(spec, dtype, device, HALF_DTYPES):
            return reason
        result = find_varlen_function(spec)
        return result if isinstance(result, str) else None

    def build_intra_segment_kernel(self, seq_lens: SeqLens, spec: AttentionSpec) -> Kernel:
        window_size = (spec.window - 1, 0) if spec.window else (-1, -1)
        return partial(
            self._get_varlen_function(spec),
            self._bind_metadata(seq_lens, spec)(causal=True, window_size=window_size),
        )

    def build_prefix_kernel(self, seq_lens: SeqLens, spec: AttentionSpec) -> Kernel:
        # Sequences can share keys only through a block table, so the keys are viewed as blocks.
        block_ids = np.arange(seq_lens.key_lens.max() // BLOCK_SIZE, dtype=np.int32)
        metadata = self._bind_metadata(seq_lens, spec)(
            causal=False,
            block_table=to_device(
                np.tile(block_ids, (len(seq_lens.key_lens), 1)), self.pages.device
            ),
            seqused_k=to_device(seq_lens.key_lens.astype(np.int32), self.pages.device),
        )
        varlen_function = self._get_varlen_function(spec)
        return lambda q, k, v: varlen_function(
            metadata, q, *(tensor.unflatten(0, (-1, BLOCK_SIZE)) for tensor in (k, v))
        )

    def _bind_metadata(
        self, seq_lens: SeqLens, spec: AttentionSpec
    ) -> Callable[..., FlashAttentionMetadata]:
        """`FlashAttentionMetadata` with the arguments that both kernels share already bound."""
        cu_seqlens_q, cu_seqlens_k = (
            to_device(np.cumsum([0, *lengths], dtype=np.int32), self.pages.device)
            for lengths in (seq_lens.query_lens, seq_lens.key_lens)
        )
        max_seqlens = (seq_lens.max_seqlen_q, int(seq_lens.key_lens.max()))
        return partial(
            FlashAttentionMetadata,
            cu_seqlens_q,
            cu_seqlens_k,
            *max_seqlens,
            spec.scale,
            spec.soft_cap or 0.0,
        )

    @staticmethod
    def _get_varlen_function(spec: AttentionSpec) -> VarlenFunction:
        if isinstance(varlen_function := find_varlen_function(spec), str):
            raise UnsupportedError(f"attention adapter `flash_attn`: {varlen_function}")
        return varlen_function
