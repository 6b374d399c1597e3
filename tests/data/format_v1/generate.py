"""Write the format version 1 fixtures. Runs only against commit 0de8dd2; see README.md.

This script uses that commit's internal names, so exclude it from renames.
"""

import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import msgspec
import torch
from kvblend.document import document_chunks
from kvblend.identity import _PASSAGE, files_digest, namespaces
from kvblend.store.disk import DiskTier
from kvblend.store.redis import RedisTier
from kvblend.store.shared import Selector
from safetensors.torch import save_file
from tests.store.servers import Redis
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast
from vllm.config import ModelConfig, VllmConfig

import kvblend
import kvblend_transformers.identity
import kvblend_vllm.identity
from kvblend.bench.results import CaseResult, Load, Results, Setup, Trial
from kvblend.bench.summary import summarise
from kvblend.chunk import Chunk, ChunkInfo, as_tokens, digest, tenant_id
from kvblend.config import Explanation, Span, Usage
from kvblend.store import codec

COMMIT = "0de8dd2"
OUTPUT_DIRECTORY = Path(sys.argv[1]).absolute()
CHECKPOINT = OUTPUT_DIRECTORY / "checkpoint"
DOCUMENT = (
    "\ufeff  The compiler reads 128 source files, builds a dependency graph, and writes one "
    "object file for each module. The linker then resolves the symbols.\n\n"
)


def write_json(name, value):
    (OUTPUT_DIRECTORY / name).write_text(json.dumps(value, indent=1) + "\n")


def write_checkpoint():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=352,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([DOCUMENT, _PASSAGE], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(CHECKPOINT)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=1024,
        initializer_range=0.1,
        bos_token_id=0,
        eos_token_id=1,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(CHECKPOINT)
    return tokenizer


def get_config_dict(config):
    return config.to_dict() | {"_name_or_path": "checkpoint"}


def write_stores(model, tokenizer, server):
    disk_path = str(OUTPUT_DIRECTORY / "disk")
    # Before the deletions, which KVBlend would replicate to the other store.
    settings = {"disk_path": disk_path, "redis_url": server.url}
    with kvblend_transformers.KVBlend(model, tokenizer, **settings) as blend:
        document_id = blend.store(DOCUMENT)
    disk, redis = DiskTier(disk_path, 2**30), RedisTier(server.url)
    # Only its pin keeps a chunk with this TTL readable.
    ttl_tiers = [DiskTier(disk_path, 2**30, 2), RedisTier(server.url, 2)]
    names, decoded_kv = {}, {}
    for index, (name, cache_salt, shard, dtype) in enumerate(
        [
            ("lossless", None, 0, torch.bfloat16),
            ("int8", None, 0, torch.float16),
            ("second_tenant", "tenant-b", 0, torch.float32),
            ("rank_1", None, 1, torch.bfloat16),
            ("pinned", None, 0, torch.bfloat16),
            ("deleted_on_disk", None, 0, torch.bfloat16),
            ("deleted_in_redis", None, 0, torch.bfloat16),
        ]
    ):
        token_bytes = as_tokens(list(range(1000 * index, 1000 * index + 16))).tobytes()
        tenant = tenant_id(cache_salt)
        document = digest("document", tenant, token_bytes)
        info = ChunkInfo(digest("synthetic"), tenant, document, token_bytes, shard)
        kv = ((torch.arange(512) * 37 + index) % 251 - 125).div(16).view(2, 2, 2, 16, 4).to(dtype)
        record = codec.encode(Chunk(info, kv), quantise=name == "int8")
        names[info.key] = name
        decoded_kv[name] = codec.decode(record).clone()
        for tier in ttl_tiers if name == "pinned" else [disk, redis]:
            tier.put(record)
            if name == "pinned":
                tier.pin([info.key], True)
        if name == "int8":
            save_file({"kv": kv}, OUTPUT_DIRECTORY / "int8_input.safetensors")
        if tier := {"deleted_on_disk": disk, "deleted_in_redis": redis}.get(name):
            assert tier.delete(Selector(info.model, tenant, document)) == 1
    (entry,) = disk.select(Selector(document=document_id))
    names[entry.key] = "document"
    decoded_kv["document"] = codec.decode(disk.get(entry.key)).clone()
    save_file(decoded_kv, OUTPUT_DIRECTORY / "decoded_kv.safetensors")
    contents = {
        tier.name: {
            "entries": {names[entry.key]: entry for entry in tier.select(Selector())},
            "deletions": tier.deletions(None).deletions,
        }
        for tier in (disk, redis)
    }
    write_json("contents.json", msgspec.to_builtins(contents))
    for tier in (disk, redis, *ttl_tiers):
        tier.close()
    server.admin.save()
    with closing(sqlite3.connect(f"{disk_path}/kvblend-1/index.sqlite")) as connection:
        assert connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0] == 0
    return document_id


def get_identifiers(model, tokenizer):
    vllm_config = VllmConfig(model_config=ModelConfig(str(CHECKPOINT), dtype="float32"))
    fingerprint = kvblend_vllm.identity.model_digest(vllm_config)
    token_ids = tokenizer.encode(DOCUMENT, add_special_tokens=False)
    documents = []
    for num_repeats, max_positions, cache_salt in [
        (1, 1024, None),
        (2, 64, "tenant-b"),
        (80, 2**15, None),  # longer than MAX_CHUNK_TOKENS
    ]:
        namespace = namespaces(fingerprint, tokenizer, max_positions, "lossless")["bos"]
        tenant = tenant_id(cache_salt)
        chunks = document_chunks([0, *token_ids * num_repeats, 1], tokenizer, namespace, tenant)
        documents.append(
            {
                "num_repeats": num_repeats,
                "max_positions": max_positions,
                "cache_salt": cache_salt,
                "id": chunks[0].document,
                "max_chunk_size": namespace.max_chunk_tokens,
                "chunk_sizes": [len(chunk) for chunk in chunks],
                "first_chunk_start": tokenizer.decode(chunks[0].tokens[:6].tolist()),
                "last_chunk_end": tokenizer.decode(chunks[-1].tokens[-6:].tolist()),
                "keys": [chunk.key for chunk in chunks],
                "rank_1_keys": [chunk.for_shard(1).key for chunk in chunks],
            }
        )
    write_json(
        "config_dicts.json",
        {
            "transformers": get_config_dict(model.config),
            "vllm": get_config_dict(vllm_config.model_config.hf_config),
        },
    )
    warm_arguments = [["http://127.0.0.1:8000", "tiny"], "tenant-b", [Path("/-")], "both"]
    return {
        "text": DOCUMENT,
        "tenants": [[salt, tenant_id(salt)] for salt in (None, "", "tenant-b", "\xe9\ud800")],
        "weight_files": files_digest([CHECKPOINT / "model.safetensors"]),
        "two_files": files_digest([CHECKPOINT / "model.safetensors", CHECKPOINT / "config.json"]),
        "transformers_fingerprint": kvblend_transformers.identity.model_digest(model),
        "vllm_fingerprint": fingerprint,
        "vllm_namespaces": {
            codec_name: {
                preamble: namespace.model
                for preamble, namespace in namespaces(
                    fingerprint, tokenizer, 1024, codec_name
                ).items()
            }
            for codec_name in ("lossless", "int8")
        },
        "documents": documents,
        "warm_progress_file": f"kvblend-warm/{digest(ascii(warm_arguments))}",
        "warm_progress_line": digest("A document."),
    }


def write_benchmark():
    explanation = Explanation([Span(4, 84, "disk", "d")], [4], [0.5], 0, {"load": 0.25})
    stock = Usage(prompt_tokens=100, matched_tokens=0, recomputed_tokens=0, reason="disabled")
    blended = Usage(
        prompt_tokens=100,
        matched_tokens=80,
        recomputed_tokens=10,
        error="e",
        document="d",
        stored_tokens=80,
        stored_bytes=1024,
        explanation=explanation,
    )
    trials = {
        "stock": Trial(2.0, stock, "a", 1.0, 0.0),
        "fast": Trial(0.5, blended, "b", 0.5, 0.25),
    }
    results = Results(
        command="kvblend bench cases.jsonl --model tiny --methods fast",
        model="tiny",
        engine="synthetic",
        setup=Setup(layout="plain", instruction="Answer.", metric="f1", answer_tokens=14, seed=0),
        methods=["stock", "fast"],
        cases=[CaseResult("cases:0", ["a"], trials)],
        loads={"stock": Load(4.0, 5, 0, [stock]), "fast": Load(1.0, 5, 80, [blended])},
    )
    results.save(OUTPUT_DIRECTORY / "bench.json")
    write_json("bench_rows.json", msgspec.to_builtins(summarise(results)))


def main():
    checkout = Path(kvblend.__file__).parents[1]
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=checkout, text=True)
    if not head.startswith(COMMIT):
        sys.exit(f"kvblend must be imported from commit {COMMIT}, got {head[:7]} in {checkout}")
    OUTPUT_DIRECTORY.mkdir()
    tokenizer = write_checkpoint()
    model = AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)
    identifiers = get_identifiers(model, tokenizer)
    with tempfile.TemporaryDirectory() as redis_directory, Redis(redis_directory) as server:
        identifiers["stored_document"] = write_stores(model, tokenizer, server)
        shutil.copy(Path(redis_directory, "dump.rdb"), OUTPUT_DIRECTORY)
    write_json("identifiers.json", identifiers)
    write_benchmark()


if __name__ == "__main__":
    main()
