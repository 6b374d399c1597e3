"""Ids, keys and chunk boundaries equal the values that version 0.1.0 computed."""

from contextlib import closing

import pytest

from kvblend.chunk import get_tenant_id
from kvblend.config import Settings
from kvblend.matching.chunking import chunk_document
from kvblend.matching.namespace import build_namespaces, compute_files_digest
from kvblend.matching.registry import ChunkRegistry
from tests.compatibility.format_v1 import CHECKPOINT, IDENTIFIERS, freeze_config_dict

FINGERPRINT = IDENTIFIERS["vllm_fingerprint"]


def test_tenant_ids():
    for cache_salt, expected in IDENTIFIERS["tenants"]:
        assert get_tenant_id(cache_salt) == expected


def test_files_digest():
    paths = [CHECKPOINT / "model.safetensors", CHECKPOINT / "config.json"]
    assert compute_files_digest(paths[:1]) == IDENTIFIERS["weight_files"]
    assert (
        compute_files_digest(paths) == compute_files_digest(paths[::-1]) == IDENTIFIERS["two_files"]
    )


def test_transformers_model_fingerprint(model):
    from kvblend_transformers.identity import compute_model_fingerprints

    assert IDENTIFIERS["transformers_fingerprint"] in compute_model_fingerprints(model)


def test_vllm_model_fingerprint():
    from vllm.config import ModelConfig, VllmConfig

    from kvblend_vllm.identity import compute_model_fingerprints

    config = VllmConfig(model_config=ModelConfig(str(CHECKPOINT), dtype="float32"))
    with freeze_config_dict(config.model_config.hf_config, "vllm"):
        assert FINGERPRINT in compute_model_fingerprints(config)


@pytest.mark.parametrize("codec_name", ["lossless", "int8"])
def test_namespace_ids(tokenizer, codec_name):
    by_preamble = build_namespaces(FINGERPRINT, tokenizer, 1024, codec_name)
    actual = {preamble: namespace.model_id for preamble, namespace in by_preamble.items()}
    assert actual == IDENTIFIERS["vllm_namespaces"][codec_name]


def test_default_settings_match_the_namespaces_of_both_codecs(tokenizer):
    with closing(ChunkRegistry(Settings(), tokenizer, [FINGERPRINT], 1024)) as registry:
        for by_preamble in IDENTIFIERS["vllm_namespaces"].values():
            for preamble, model_id in by_preamble.items():
                assert model_id in registry.list_model_ids(preamble)


@pytest.mark.parametrize("expected", IDENTIFIERS["documents"])
def test_chunk_boundaries_document_ids_and_chunk_keys(tokenizer, expected):
    namespace = build_namespaces(FINGERPRINT, tokenizer, expected["max_positions"], "lossless")[
        "bos"
    ]
    text_ids = tokenizer.encode(IDENTIFIERS["text"], add_special_tokens=False)
    token_ids = [
        tokenizer.bos_token_id,
        *text_ids * expected["num_repeats"],
        tokenizer.eos_token_id,
    ]
    chunks = chunk_document(token_ids, tokenizer, namespace, get_tenant_id(expected["cache_salt"]))
    assert namespace.max_chunk_tokens == expected["max_chunk_size"]
    assert [len(chunk) for chunk in chunks] == expected["chunk_sizes"]
    assert tokenizer.decode(chunks[0].token_ids[:6].tolist()) == expected["first_chunk_start"]
    assert tokenizer.decode(chunks[-1].token_ids[-6:].tolist()) == expected["last_chunk_end"]
    assert {chunk.document for chunk in chunks} == {expected["id"]}
    assert [chunk.key for chunk in chunks] == expected["keys"]
    assert [chunk.with_tp_rank(1).key for chunk in chunks] == expected["rank_1_keys"]
