"""The codecs of stored KV, and the size and layout of their bytes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, Literal, get_args

from kvblend.utils import cdiv

if TYPE_CHECKING:
    from torch import Tensor

CodecName = Literal["lossless", "int8", "compact", "dense"]  # by descending precision
# The tensors of a chunk, by name. A further tensor of a kind has a suffix, as in `kv.1`.
#   kv: [num_layers, 2 (keys, values), num_kv_heads, num_tokens, head_size], of layers of one shape
#   latent: [num_layers, 1, 1, num_tokens, head_size], of MLA layers
#   transition, state, conv: [num_layers, num_segments, ...], of recurrent layers
type Shapes = Mapping[str, tuple[int, ...]]

# The packed codecs. Their KV stays quantised in every tier, until it is written to pages.
KEY_BITS: Mapping[str, int] = {"compact": 8, "dense": 4}
VALUE_BITS = 4
SECTION_ALIGNMENT = 16  # bytes
_MAX_HADAMARD_SIZE = 64


@dataclass(frozen=True)
class PackedLayout:
    """The bytes of one KV head in one layer. docs/codecs.md defines how they are decoded."""

    key_bits: int
    num_parts: int  # 2, or 1 for latent KV, which is stored as keys
    num_tokens: int
    head_size: int

    @staticmethod
    @lru_cache(maxsize=8192)  # for its cached properties
    def from_shape(codec: str, shape: tuple[int, ...]) -> PackedLayout:
        """`shape` is that of a `kv` or `latent` tensor of `Shapes`."""
        return PackedLayout(KEY_BITS[codec], shape[1], shape[3], shape[4])

    @cached_property
    def sections(self) -> dict[str, slice]:
        """Byte ranges. The codes are unsigned integers, and the other sections are bfloat16."""
        num_value_rows = self.num_tokens * (self.num_parts - 1)
        sizes = {
            "channel_offsets": 2 * self.head_size,
            "channel_scales": 2 * self.head_size,
            "key_steps": 2 * self.num_tokens,
            "key_codes": self.num_tokens * cdiv(self.head_size * self.key_bits, 8),
            "value_steps": 2 * num_value_rows,
            "value_codes": num_value_rows * cdiv(self.head_size * VALUE_BITS, 8),
        }
        starts = accumulate(map(_align, sizes.values()), initial=0)
        return {
            name: slice(start, start + size)
            for (name, size), start in zip(sizes.items(), starts, strict=False)
        }

    @cached_property
    def nbytes(self) -> int:
        return _align(self.sections["value_codes"].stop)

    @property
    def hadamard_size(self) -> int:
        """Rows of 4 bits are stored after a Hadamard transform of each block of this size."""
        return math.gcd(self.head_size, _MAX_HADAMARD_SIZE)


@dataclass(frozen=True, eq=False)
class PackedKV:
    """A `kv` or `latent` tensor of `Shapes` in a packed codec. Indexing selects layers."""

    data: Tensor  # uint8 [num_layers, num_kv_heads, layout.nbytes]
    layout: PackedLayout

    def __getitem__(self, layers: slice) -> PackedKV:
        return PackedKV(self.data[layers], self.layout)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the decoded tensor."""
        (num_layers, num_kv_heads, _), layout = self.data.shape, self.layout
        return num_layers, layout.num_parts, num_kv_heads, layout.num_tokens, layout.head_size


type StoredKV = Tensor | PackedKV


def get_data(kv: StoredKV) -> Tensor:
    """The tensor that has the bytes of `kv`. Axis 0 is the layers."""
    return kv.data if isinstance(kv, PackedKV) else kv


def replace_data(kv: StoredKV, data: Tensor) -> StoredKV:
    """`kv`, with its bytes in `data`."""
    return PackedKV(data, kv.layout) if isinstance(kv, PackedKV) else data


def has_token_axis(name: str) -> bool:
    """Whether axis 3 of the tensor `name` is the chunk's tokens. Only those can be quantised."""
    return name.startswith(("kv", "latent"))


def list_readable_codecs(codec: CodecName) -> list[CodecName]:
    """`codec`, and then the more precise ones. An engine is served chunks of no other codec."""
    codecs = get_args(CodecName)
    return list(codecs[codecs.index(codec) :: -1])


def count_tensor_bytes(name: str, shape: tuple[int, ...], itemsize: int, codec: str) -> int:
    """The size in a memory tier. `itemsize` is that of the model's dtype."""
    if codec in KEY_BITS and has_token_axis(name):
        return shape[0] * shape[2] * PackedLayout.from_shape(codec, shape).nbytes
    return math.prod(shape) * itemsize


def count_memory_bytes(shapes: Shapes, itemsize: int, codec: str) -> int:
    """The size of a chunk's tensors in a memory tier, where `int8` is not quantised."""
    return sum(count_tensor_bytes(name, shapes[name], itemsize, codec) for name in shapes)


def _align(num_bytes: int) -> int:
    return cdiv(num_bytes, SECTION_ALIGNMENT) * SECTION_ALIGNMENT
