"""A chunk of stored KV, and its key in every tier."""

import math
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from kvblend.codecs import (
    KEY_BITS,
    CodecName,
    PackedKV,
    PackedLayout,
    Shapes,
    StoredKV,
    count_tensor_bytes,
    has_token_axis,
)

if TYPE_CHECKING:
    import torch
    from torch import Tensor

TokenIds = NDArray[np.int32]  # [num_tokens]

# These decide chunk boundaries, so changing them changes the keys of stored documents.
MIN_CHUNK_TOKENS = 16
MAX_CHUNK_TOKENS = 4096


def as_token_ids(values: Sequence[int] | TokenIds) -> TokenIds:
    """Raises `OverflowError` if a value does not fit in int32."""
    if isinstance(values, list):
        # Five times as fast as numpy's conversion, which handles values outside [0, 2**31).
        with suppress(OverflowError, TypeError):
            unsigned = array("I")
            unsigned.fromlist(values)
            if (token_ids := np.frombuffer(unsigned, np.int32)).min(initial=0) == 0:
                values = token_ids
    return np.asarray(values, dtype="<i4")


def decode_token_ids(token_bytes: bytes) -> TokenIds:
    """A read-only view of `token_bytes`, which are little-endian int32."""
    return np.frombuffer(token_bytes, dtype="<i4")


def compute_digest(*parts: object) -> str:
    """A 256-bit hash of `parts`, in hex, that is the same in every process."""
    return blake3(msgspec.msgpack.encode(parts, order="deterministic")).hexdigest()


def get_tenant_id(cache_salt: str | None) -> str:
    """`cache_salt` is a secret, so only its digest is stored."""
    return compute_digest("tenant", (cache_salt or "").encode(errors="surrogatepass"))


def get_document_id(tenant: str, token_bytes: bytes) -> str:
    return compute_digest("document", tenant, token_bytes)


@dataclass(frozen=True)
class ChunkInfo:
    """A chunk's metadata. `model`, `tenant` and `document` are results of `compute_digest`."""

    model: str  # covers all that determines KV besides the tokens: weights, dtype, preamble, ...
    tenant: str
    document: str  # the first document that contained the chunk; it is not part of `key`
    token_bytes: bytes  # the token ids, as little-endian int32
    tp_rank: int = 0  # whose KV heads the chunk holds; plus `pp_rank * tp_size` in a pipeline

    @cached_property
    def key(self) -> str:
        return compute_digest("chunk", self.model, self.tenant, self.tp_rank, self.token_bytes)

    @property
    def token_ids(self) -> TokenIds:
        return decode_token_ids(self.token_bytes)

    def __len__(self) -> int:
        return len(self.token_bytes) // 4

    def with_tp_rank(self, tp_rank: int) -> ChunkInfo:
        return self if tp_rank == self.tp_rank else replace(self, tp_rank=tp_rank)


@dataclass(frozen=True)
class Packing:
    codec: CodecName  # a key of `KEY_BITS`
    dtype: torch.dtype  # the model's, in which the tensors without a token axis remain


@dataclass(frozen=True)
class Chunk:
    """A chunk's KV, as computed after the preamble. `kv` is read-only and contiguous.

    Tiers move `kv` as one buffer. It is the tensor named `kv`, or with `shapes` the concatenation
    of those tensors. With `packing`, its dtype is uint8.
    """

    info: ChunkInfo
    kv: Tensor
    shapes: Shapes | None = None
    packing: Packing | None = None

    @classmethod
    def from_buffer(
        cls,
        info: ChunkInfo,
        buffer: Tensor,
        shapes: Shapes,
        dtype: torch.dtype,
        codec: CodecName = "lossless",
    ) -> Chunk:
        """A view of `buffer`: uint8 [count_memory_bytes(shapes, dtype.itemsize, codec)]."""
        if codec in KEY_BITS:
            return cls(info, buffer, shapes, Packing(codec, dtype))
        if shapes.keys() == {"kv"}:
            return cls(info, buffer.view(dtype).view(shapes["kv"]))
        return cls(info, buffer.view(dtype), shapes)

    @property
    def nbytes(self) -> int:
        return self.kv.nbytes + len(self.info.token_bytes)

    @property
    def tensors(self) -> dict[str, StoredKV]:
        """Views of `kv`, by name."""
        if self.shapes is None:
            return {"kv": self.kv}
        if self.packing:
            return _split_packed(self.kv, self.shapes, self.packing)
        parts = self.kv.view(-1).split([math.prod(shape) for shape in self.shapes.values()])
        items = zip(self.shapes.items(), parts, strict=True)
        return {name: part.view(shape) for (name, shape), part in items}


def _split_packed(buffer: Tensor, shapes: Shapes, packing: Packing) -> dict[str, StoredKV]:
    codec, dtype = packing.codec, packing.dtype
    sizes = [count_tensor_bytes(name, shapes[name], dtype.itemsize, codec) for name in shapes]
    return {
        name: PackedKV(part.view(shape[0], shape[2], -1), PackedLayout.from_shape(codec, shape))
        if has_token_axis(name)
        else part.view(dtype).view(shape)
        for (name, shape), part in zip(shapes.items(), buffer.split(sizes), strict=True)
    }
