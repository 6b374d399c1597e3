# mypy: disable-error-code="no-untyped-def"
# Triton reads annotations as types of its own, so kernel arguments are not annotated.
"""`kvblend.packing.unpack_kv` for a tile of one head, as device functions of the copy kernel."""

import triton
import triton.language as tl

from kvblend.codecs import SECTION_ALIGNMENT

MIN_HADAMARD_SIZE = 16  # `tl.dot` takes no smaller matrix
_ALIGNMENT = tl.constexpr(SECTION_ALIGNMENT)


@triton.jit
def load_packed_kv(
    layer_data,  # uint8 [num_kv_heads, PackedLayout.nbytes]
    head, num_tokens, rows, mask,
    HEAD_SIZE: tl.constexpr, HEAD_SIZE_PADDED: tl.constexpr,
    KEY_BITS: tl.constexpr, HADAMARD_SIZE: tl.constexpr, IS_LATENT: tl.constexpr,
):  # fmt: skip
    """Keys and values, each float32 [len(rows), HEAD_SIZE_PADDED]. Latent KV is returned twice."""
    # The sizes of `PackedLayout.sections`. HEAD_SIZE is a multiple of MIN_HADAMARD_SIZE.
    steps_bytes = _align(2 * num_tokens)
    key_bytes = 4 * HEAD_SIZE + steps_bytes + _align(num_tokens * (HEAD_SIZE * KEY_BITS // 8))
    value_bytes = 0 if IS_LATENT else steps_bytes + _align(num_tokens * (HEAD_SIZE // 2))
    data = layer_data + head * (key_bytes + value_bytes)
    columns = tl.arange(0, HEAD_SIZE_PADDED)
    offsets = _load_bfloat16(data, columns, columns < HEAD_SIZE)
    scales = _load_bfloat16(data + 2 * HEAD_SIZE, columns, columns < HEAD_SIZE)
    keys = _load_rows(
        data + 4 * HEAD_SIZE, steps_bytes, rows, mask,
        HEAD_SIZE, HEAD_SIZE_PADDED, KEY_BITS, HADAMARD_SIZE,
    )  # fmt: skip
    keys = keys * scales[None, :] + offsets[None, :]
    values = keys
    if not IS_LATENT:
        values = _load_rows(
            data + key_bytes, steps_bytes, rows, mask, HEAD_SIZE, HEAD_SIZE_PADDED, 4, HADAMARD_SIZE
        )
    return keys, values


@triton.jit
def _align(num_bytes):
    return (num_bytes + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


@triton.jit
def _load_bfloat16(data, indices, mask):
    """As float32, whose upper half it is."""
    bits = tl.load(data.to(tl.pointer_type(tl.uint16)) + indices, mask=mask, other=0)
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _load_rows(
    data, steps_bytes, rows, mask,
    HEAD_SIZE: tl.constexpr, HEAD_SIZE_PADDED: tl.constexpr,
    NUM_BITS: tl.constexpr, HADAMARD_SIZE: tl.constexpr,
):  # fmt: skip
    """`data` points to a section of steps, which the codes follow."""
    row_bytes: tl.constexpr = HEAD_SIZE * NUM_BITS // 8
    columns = tl.arange(0, HEAD_SIZE_PADDED)[None, :]
    pointers = data + steps_bytes + rows[:, None] * row_bytes + columns % row_bytes
    codes = tl.load(pointers, mask=mask[:, None] & (columns < HEAD_SIZE), other=0)
    if NUM_BITS == 8:
        levels = codes.to(tl.float32) - 127.5
    else:
        # The levels and the matrix are exact in float16, so tensor cores add no error.
        levels = tl.where(columns < row_bytes, codes & 15, codes >> 4).to(tl.float32) - 7.5
        num_blocks: tl.constexpr = rows.shape[0] * HEAD_SIZE_PADDED // HADAMARD_SIZE
        blocks = tl.reshape(levels.to(tl.float16), (num_blocks, HADAMARD_SIZE))
        blocks = tl.dot(blocks, _make_hadamard_matrix(HADAMARD_SIZE))
        levels = tl.reshape(blocks, (rows.shape[0], HEAD_SIZE_PADDED))
    return levels * _load_bfloat16(data, rows, mask)[:, None]


@triton.jit
def _make_hadamard_matrix(SIZE: tl.constexpr):
    """-1 where the two indices have an odd number of set bits in common. SIZE is at most 256."""
    bits = tl.arange(0, SIZE)[:, None] & tl.arange(0, SIZE)[None, :]
    bits ^= bits >> 4
    bits ^= bits >> 2
    bits ^= bits >> 1
    return (1 - 2 * (bits & 1)).to(tl.float16)
