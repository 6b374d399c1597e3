"""The stored format and its codecs."""

import io
import json

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from xxhash import xxh3_128

from kvblend.chunk import Chunk
from kvblend.codecs import KEY_BITS, count_memory_bytes, has_token_axis
from kvblend.packing import pack_kv
from kvblend.store.base import CorruptChunkError
from kvblend.store.format import codec
from kvblend.store.format.record import parse_header, read_record
from tests.utils.samples import is_bitwise_equal, make_chunk, make_chunk_info, make_record

FLOAT_DTYPES = [torch.bfloat16, torch.float16, torch.float32]
fuzz_settings = settings(max_examples=200, deadline=None, derandomize=True, database=None)
SAMPLE = make_record(1)
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.text(max_size=8)
    | st.sampled_from(["I8", "F32"]),
    lambda inner: st.lists(inner, max_size=6),
    max_leaves=6,
)


def parse_record(data, key=SAMPLE.info.key):
    return read_record(io.BytesIO(data).readinto, key)


@pytest.mark.parametrize("dtype", [*FLOAT_DTYPES, torch.float8_e4m3fn, torch.uint8])
def test_lossless_keeps_every_bit_and_safetensors_reads_it(dtype):
    original = make_chunk(1, num_tokens=17, dtype=dtype)
    data = codec.encode(original).data.tobytes()
    assert is_bitwise_equal(codec.decode(parse_record(data, original.info.key)).kv, original.kv)
    assert is_bitwise_equal(safetensors.torch.load(data)["kv"], original.kv)
    assert data[-16:] == xxh3_128(data[:-16]).digest()


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_int8_error_is_at_most_one_quantisation_step_per_channel(dtype):
    original = make_chunk(1, num_tokens=256, dtype=dtype)
    original.kv[..., 3] *= 200  # an outlier channel must not reduce the precision of the others
    original.kv[..., 4] = 0
    encoded = codec.encode(original, quantise=True)
    assert encoded.nbytes < original.kv.numel() * 1.05
    decoded = codec.decode(parse_record(encoded.data.tobytes(), original.info.key)).kv
    step = original.kv.float().abs().amax(3, keepdim=True) / 127
    assert decoded.dtype == dtype
    assert ((decoded.float() - original.kv.float()).abs() <= step * 1.01).all()
    tensors = safetensors.torch.load(encoded.data.tobytes())
    assert torch.equal(tensors["kv"] * tensors["scales"], decoded)


@pytest.mark.parametrize("value", [torch.inf, torch.nan, 65504])
def test_kv_that_int8_cannot_represent_is_stored_losslessly(value):
    original = make_chunk(1, dtype=torch.float16)
    original.kv[0, 0, 0, 0, 0] = value
    assert is_bitwise_equal(codec.decode(codec.encode(original, quantise=True)).kv, original.kv)


def test_a_chunk_under_another_key_is_rejected():
    with pytest.raises(CorruptChunkError, match="key mismatch"):
        parse_record(SAMPLE.data.tobytes(), make_chunk_info(2).key)


def test_kv_must_have_a_row_for_each_token():
    with pytest.raises(CorruptChunkError, match="tokens"):
        codec.encode(Chunk(make_chunk_info(1, num_tokens=17), make_chunk(1).kv))


def test_a_bit_flip_in_any_byte_of_the_header_or_checksum_is_detected():
    for position in [*range(len(SAMPLE.header.raw) + 64), *range(-32, 0)]:
        data = SAMPLE.data.copy()
        data[position] ^= 1 << position % 8
        with pytest.raises(CorruptChunkError):
            parse_record(data)


@fuzz_settings
@given(st.integers(0, SAMPLE.nbytes - 1), st.binary(max_size=40))
def test_a_truncated_chunk_with_any_suffix_is_detected(num_bytes, suffix):
    data = SAMPLE.data[:num_bytes].tobytes() + suffix
    if not data.startswith(SAMPLE.data.tobytes()):
        with pytest.raises(CorruptChunkError):
            parse_record(data)


@fuzz_settings
@given(st.sampled_from([SAMPLE, codec.encode(make_chunk(1, codec="compact"))]), st.data())
def test_a_changed_header_is_rejected_or_describes_the_same_tensor(sample, data):
    header = json.loads(sample.header.raw[8:])
    section = header[data.draw(st.sampled_from(sorted(header)))]
    name = data.draw(st.sampled_from([*section, "extra"]))
    if isinstance(section.get(name), list) and data.draw(st.booleans()):
        section[name][data.draw(st.integers(0, len(section[name]) - 1))] = data.draw(st.integers())
    else:
        section[name] = data.draw(json_values)
    try:
        parsed = parse_header(bytes(8) + json.dumps(header).encode())
    except CorruptChunkError:
        return
    assert (parsed.tensors, parsed.shapes) == (sample.header.tensors, sample.header.shapes)


def make_mixed_chunk(dtype, num_tokens, head_size):
    shapes = {
        "kv": (3, 2, 2, num_tokens, 8),
        "kv.1": (1, 2, 1, num_tokens, 16),
        "latent": (1, 1, 1, num_tokens, head_size),
        "transition": (2, 1, 4),
        "state": (2, 1, 4, 3, 5),
        "conv": (2, 1, 3, 7),
    }
    values = torch.randn(
        count_memory_bytes(shapes, 1, "lossless"), generator=torch.Generator().manual_seed(0)
    )
    return Chunk(make_chunk_info(1, num_tokens), values.to(dtype), shapes)


@settings(fuzz_settings, max_examples=40)
@given(st.sampled_from(FLOAT_DTYPES), st.integers(16, 40), st.integers(1, 9), st.booleans())
def test_format_2_keeps_each_tensor_and_quantises_only_kv(dtype, num_tokens, head_size, quantise):
    original = make_mixed_chunk(dtype, num_tokens, head_size)
    data = codec.encode(original, quantise).data.tobytes()
    assert json.loads(data[8 : data.index(b"}}") + 2])["__metadata__"]["format"] == "kvblend-2"
    decoded, stored = (
        codec.decode(parse_record(data, original.info.key)),
        safetensors.torch.load(data),
    )
    assert list(decoded.shapes.items()) == list(original.shapes.items())
    for name, expected in original.tensors.items():
        if quantise and name in ("kv", "kv.1", "latent"):
            assert stored[name].dtype == torch.int8
            assert torch.allclose(decoded.tensors[name], expected, atol=0.05)
        else:
            assert is_bitwise_equal(decoded.tensors[name], expected)
            assert is_bitwise_equal(stored[name], expected)


def pack_chunk(chunk, codec_name):
    parts = [
        (pack_kv(tensor, codec_name).data if has_token_axis(name) else tensor)
        .flatten()
        .view(torch.uint8)
        for name, tensor in chunk.tensors.items()
    ]
    return Chunk.from_buffer(chunk.info, torch.cat(parts), chunk.shapes, chunk.kv.dtype, codec_name)


@settings(fuzz_settings, max_examples=40)
@given(
    st.sampled_from(FLOAT_DTYPES),
    st.integers(16, 40),
    st.integers(1, 9),
    st.sampled_from(list(KEY_BITS)),
)
def test_a_packed_chunk_is_stored_as_it_is_and_names_its_codec(dtype, num_tokens, head_size, name):
    lossless = make_mixed_chunk(dtype, num_tokens, head_size)
    original = pack_chunk(lossless, name)
    data = codec.encode(original).data.tobytes()
    record = parse_record(data, original.info.key)
    decoded = codec.decode(record)
    assert (record.header.codec, decoded.packing) == (name, original.packing)
    assert list(decoded.shapes.items()) == list(original.shapes.items())
    assert torch.equal(decoded.kv, original.kv)
    assert decoded.kv.data_ptr() == record.payload.ctypes.data
    stored = safetensors.torch.load(data)
    assert torch.equal(stored["latent"], decoded.tensors["latent"].data)
    assert is_bitwise_equal(stored["state"], lossless.tensors["state"])
    assert is_bitwise_equal(decoded.tensors["state"], lossless.tensors["state"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"kvblend-2", b"kvblend-1"),
        (b'"compact"', b'"dense"'),
        (b'"compact"', b'"int8"'),
        (b'"compact"', b'"other"'),
        (b'"8,16,4"', b'"8,16"'),
        (b'"8,16,4"', b'"8,16,4,4"'),
        (b'"8,16,4"', b'"8,32,4"'),
        (b',"head_sizes":"8,16,4"', b""),
        (b'"dtype":"F32","head', b'"dtype":"U8","head'),
        (b'"latent"', b'"kv.2"'),
    ],
)
def test_a_packed_chunk_whose_metadata_contradicts_its_tensors_is_rejected(old, new):
    raw = codec.encode(pack_chunk(make_mixed_chunk(torch.float32, 16, 4), "compact")).header.raw
    assert old in raw
    with pytest.raises(CorruptChunkError):
        parse_header(raw.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"kvblend-2", b"kvblend-1"), (b"kvblend-2", b"kvblend-3"), (b'"conv"', b'"cone"')],
)
def test_an_unknown_tensor_or_a_wrong_format_name_is_rejected(old, new):
    raw = codec.encode(make_mixed_chunk(torch.float32, 16, 4)).header.raw
    with pytest.raises(CorruptChunkError):
        parse_header(raw.replace(old, new))
