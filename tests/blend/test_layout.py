"""Layer groups, and copies between them and a chunk's tensors."""

import random
from dataclasses import replace

import pytest
import torch

from kvblend.blend import upload
from kvblend.blend.attention import AttentionSpec
from kvblend.blend.copier import Copier, SequenceCopy
from kvblend.blend.layout import ModelLayout
from kvblend.blend.rotation import Rope
from kvblend.codecs import KEY_BITS
from kvblend.errors import UnsupportedError
from kvblend.packing import pack_kv, unpack_kv
from kvblend_attention.sdpa import SdpaAdapter
from tests.attention.toy_engine import ToyEngine

SMALL, WIDE = AttentionSpec(4, 2, 8, 1.0, window=16), AttentionSpec(4, 1, 16, 1.0)
LATENT = AttentionSpec(4, 1, 24, 1.0, is_latent=True)


def make_random_engine(seed):
    rng = random.Random(seed)
    specs = rng.choices([SMALL, SMALL, WIDE, LATENT], k=rng.randint(1, 20))
    group_ids = {layer: rng.randrange(3) for layer in range(len(specs))}
    engine = ToyEngine(torch.device("cpu"), torch.float32)
    engine.layout = ModelLayout([*specs, specs[0]], {len(specs): 0}, group_ids)
    return engine


def make_identity_rope(group):
    head_size = group.specs[0].head_size
    return Rope(torch.arange(head_size) ^ 1, torch.zeros(len(group.layers), head_size).double())


@pytest.mark.parametrize("is_uploaded", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_each_layer_receives_its_own_row_however_the_layers_are_grouped(seed, is_uploaded):
    engine = make_random_engine(seed)
    layout, cache = engine.layout, engine.allocate_cache(12)
    ropes = list(map(make_identity_rope, layout.groups))
    copier = Copier(layout, [SdpaAdapter] * len(ropes), ropes)
    stored = {name: tensor.normal_() for name, tensor in engine.allocate_kv(5).items()}
    copies = [SequenceCopy(stored, 0, cache, 7, 5)]
    if is_uploaded:
        upload.Uploader(engine, copier.copy).start(copies, is_overlapped=False)
    else:
        copier.copy(copies)
    for name, layers in layout.tensor_layers.items():
        for kv, layer in zip(stored[name].transpose(2, 3), layers, strict=True):
            assert torch.equal(cache.read_keys(layer, 12)[7:], kv[0])
            assert torch.equal(cache.read_values(layer, 12)[7:], kv[-1])
    assert torch.equal(cache.read_keys(layout.all_layers[-1], 12)[7:], cache.read_keys(0, 12)[7:])
    torch.testing.assert_close(cache.copy_to(7, engine.allocate_kv(5)), stored, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(10))
def test_one_upload_takes_packed_and_lossless_chunks(seed):
    engine = make_random_engine(seed)
    layout, cache = engine.layout, engine.allocate_cache(21)
    ropes = list(map(make_identity_rope, layout.groups))
    copier = Copier(layout, [SdpaAdapter] * len(ropes), ropes)
    stored = {name: tensor.normal_() for name, tensor in engine.allocate_kv(7).items()}
    sources = [{name: pack_kv(stored[name], codec) for name in stored} for codec in KEY_BITS]
    expected = [{name: unpack_kv(source[name]) for name in stored} for source in sources]
    copies = [
        SequenceCopy(source, 0, cache, 7 * index, 7)
        for index, source in enumerate([*sources, stored])
    ]
    upload.Uploader(engine, copier.copy).start(copies, is_overlapped=False)
    actual = [cache.copy_to(copy.target_start, engine.allocate_kv(7)) for copy in copies]
    torch.testing.assert_close(actual, [*expected, stored])


def test_layers_of_one_shape_are_one_tensor_as_in_format_1():
    specs = [SMALL, SMALL, replace(SMALL, window=None)] * 2
    layout = ModelLayout(specs, kv_cache_group_ids=dict(enumerate([0, 1, 2] * 2)))
    assert layout.get_kv_shapes(30) == {"kv": (6, 2, 2, 30, 8)}
    assert len(layout.list_runs(layout.all_layers)) == len(layout.groups) == 3


def test_shared_layers_are_not_stored():
    layout = ModelLayout([SMALL, WIDE, LATENT, SMALL, WIDE], {3: 0, 4: 1})
    shapes = {"kv": (1, 2, 2, 9, 8), "kv.1": (1, 2, 1, 9, 16), "latent": (1, 1, 1, 9, 24)}
    assert (layout.get_kv_shapes(9), layout.last_owner) == (shapes, 2)


@pytest.mark.parametrize(
    ("specs", "targets"),
    [([SMALL, replace(SMALL, window=8)], {1: 0}), ([SMALL] * 2, {0: 1}), ([], {})],
)
def test_a_layer_that_cannot_run_as_its_target_is_refused(specs, targets):
    with pytest.raises(UnsupportedError):
        ModelLayout(specs, targets)
