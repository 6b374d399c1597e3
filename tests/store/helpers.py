"""Assertions that several of the store's test modules share."""

from typing import get_args

import pytest
import torch

from kvblend.codecs import CodecName
from kvblend.config import Settings
from kvblend.store.arena import Arena
from tests.utils.samples import is_bitwise_equal, make_chunk, make_chunk_info
from tests.utils.wait import wait_until

S3_KIND = pytest.param("s3", marks=pytest.mark.s3)


def list_codec_cases(*kinds, slow=()):
    """Parameters (kind of tier, codec). `make test` has the default codec, without `slow` kinds."""

    def get_marks(kind, codec):
        if kind == "s3":
            return [pytest.mark.s3]
        return [] if codec == Settings().codec and kind not in slow else [pytest.mark.matrix]

    return [
        pytest.param(kind, codec, marks=get_marks(kind, codec))
        for kind in dict.fromkeys([*kinds, *slow])
        for codec in get_args(CodecName)
    ]


def has_saved_kv(loaded, saved, codec):
    if codec == "int8":
        return torch.allclose(loaded.kv, saved.kv, atol=0.05, rtol=0)
    return loaded.packing == saved.packing and is_bitwise_equal(loaded.kv, saved.kv)


def load_and_get_tier(store, seed, codec="lossless", **labels):
    """Load a sample chunk and verify it. Returns the name of the tier that hit, or None."""
    result = store.load([make_chunk_info(seed, **labels)])[0].result()
    if result:
        assert result.chunk.info == make_chunk_info(seed, **labels)
        assert has_saved_kv(result.chunk, make_chunk(seed, codec=codec, **labels), codec)
    return result and result.tier


def assert_next_events(catalog, **seeds_by_kind):
    """Wait for the catalog's next events, and assert that they are these, in any order."""
    expected = {
        (make_chunk_info(seed), kind) for kind, seeds in seeds_by_kind.items() for seed in seeds
    }
    actual = []

    def has_all_events():
        actual.extend((event.info, event.kind) for event in catalog.take_events())
        return len(actual) >= len(expected)

    wait_until(has_all_events)
    assert set(actual) == expected


def poll_until_keys_equal(key_tracker, expected_keys):
    """Poll until `key_tracker.keys` is `expected_keys`. Each poll must return its changes."""
    reported_keys = set(key_tracker.keys)

    def has_expected_keys():
        for key, is_present in key_tracker.poll().items():
            (reported_keys.add if is_present else reported_keys.remove)(key)
        assert reported_keys == key_tracker.keys
        return key_tracker.keys == expected_keys

    wait_until(has_expected_keys)


def inject_arena(monkeypatch, num_bytes):
    """Give every new store this unpinned arena, because a CPU engine has none."""
    arena = Arena(num_bytes)
    monkeypatch.setattr("kvblend.store.local_cache.create_arena", lambda *_: arena)
    return arena
