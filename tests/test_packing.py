"""The packed codecs: their size, their error, and what their result may depend on."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvblend.chunk import MIN_CHUNK_TOKENS
from kvblend.codecs import KEY_BITS, count_memory_bytes, list_readable_codecs
from kvblend.packing import pack_kv, unpack_kv

MAX_RELATIVE_ERRORS = {8: 0.012, 4: 0.13}  # by the number of bits
property_settings = settings(max_examples=40, deadline=None, derandomize=True, database=None)
shapes = st.tuples(
    st.integers(1, 3),
    st.integers(1, 2),
    st.integers(1, 3),
    st.integers(MIN_CHUNK_TOKENS, 70),
    st.sampled_from([7, 24, 64, 80, 128, 576]),
)
codecs = st.sampled_from(list(KEY_BITS))


def draw_kv(shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@property_settings
@given(shapes, codecs, st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))
def test_the_error_is_bounded_and_the_size_is_as_stated(shape, codec, dtype):
    kv = draw_kv(shape).to(dtype)
    original = kv.clone()
    packed = pack_kv(kv, codec)
    assert torch.equal(kv, original)
    assert (packed.shape, packed.data.nbytes) == (
        shape,
        count_memory_bytes({"kv": shape}, 2, codec),
    )
    errors = (unpack_kv(packed) - kv).transpose(0, 1).flatten(1).square().mean(1).sqrt()
    for error, num_bits in zip(errors, (KEY_BITS[codec], 4), strict=False):
        assert error < MAX_RELATIVE_ERRORS[num_bits]


@property_settings
@given(shapes, codecs, st.data())
def test_a_prefix_does_not_depend_on_the_tokens_after_it(shape, codec, data):
    kv, num_tokens = draw_kv(shape), data.draw(st.integers(MIN_CHUNK_TOKENS, shape[3]))
    other = torch.cat([kv[:, :, :, :num_tokens], 50 * draw_kv(shape, 1)[:, :, :, num_tokens:]], 3)
    first, second = (unpack_kv(pack_kv(each, codec), slice(num_tokens)) for each in (kv, other))
    assert torch.equal(first, second)


@pytest.mark.parametrize("codec", KEY_BITS)
def test_outlier_channels_of_the_keys_do_not_reduce_the_precision_of_the_others(codec):
    kv = draw_kv((2, 2, 2, 300, 64))
    kv[:, 0, :, :, 3] += 200  # as from a bias of the key projection
    kv[:, 0, :, :, 4] *= 8
    errors = (unpack_kv(pack_kv(kv, codec)) - kv)[:, 0, :, :, 5:]
    assert errors.square().mean().sqrt() < 1.2 * MAX_RELATIVE_ERRORS[KEY_BITS[codec]]


@pytest.mark.parametrize("codec", KEY_BITS)
@pytest.mark.parametrize("value", [0.0, 1e-30, 60_000.0])
def test_constant_kv_stays_finite(codec, value):
    kv = torch.full((1, 2, 1, 20, 64), value)
    errors = unpack_kv(pack_kv(kv, codec)) - kv
    assert errors.square().mean().sqrt() <= 0.6 * value + 1e-20


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_a_passage_takes_at_most_the_documented_share_of_16_bits(head_size):
    shapes = {"kv": (32, 2, 8, 128, head_size)}
    full_bytes = count_memory_bytes(shapes, 2, "lossless")
    assert count_memory_bytes(shapes, 2, "compact") <= 0.4 * full_bytes
    assert count_memory_bytes(shapes, 2, "dense") <= 0.275 * full_bytes


def test_an_engine_reads_no_codec_that_is_less_precise_than_its_own():
    assert list_readable_codecs("lossless") == ["lossless"]
    assert list_readable_codecs("compact") == ["compact", "int8", "lossless"]
