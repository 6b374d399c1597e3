"""`kvblend doctor --corpus`."""

import json
import re
from contextlib import closing

import pytest
import torch
from transformers import AutoConfig

from kvblend.chunk import get_tenant_id
from kvblend.cli.sizing import describe_fit, describe_rate
from kvblend.config import Options, Settings
from kvblend.errors import ConfigError
from kvblend.matching.chunking import chunk_document
from kvblend.matching.namespace import build_namespaces
from kvblend.matching.registry import ChunkRegistry
from kvblend.store.capacity import Capacity, get_disk_capacity
from kvblend.store.format import codec
from kvblend.store.probe import ChunkFormat
from kvblend.store.tiers.factory import open_tiers
from kvblend.warm import corpus_size
from kvblend.warm.corpus import Corpus
from kvblend.warm.sources import Source
from kvblend_transformers.check import check_config, count_prefill_flops
from tests.cli.helpers import run_doctor, run_kvblend
from tests.cli.test_doctor_config import cache_package_metadata  # noqa: F401  (a fixture)
from tests.clients.fakes import MODELS_RESPONSE, start_fake_server
from tests.utils.models import load_smol_tokenizer
from tests.utils.samples import make_record
from tests.utils.servers import S3, Redis, Service

TEXTS = [" ".join(f"word{row * index % 97}" for index in range(30 + row)) for row in range(1, 41)]
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


def save_config(directory, model_type, **fields):
    AutoConfig.for_model(model_type, **fields).save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module")
def corpus_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "rows.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in [*TEXTS, TEXTS[0]]))
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    load_smol_tokenizer().save_pretrained(directory)
    return save_config(directory, "llama", **SIZES, **HEADS)


@pytest.fixture
def run_sizing(model, corpus_path):
    return lambda *flags: run_doctor("--model", model, "--corpus", corpus_path, *flags)


def list_chunks():
    tokenizer = load_smol_tokenizer()
    namespace = build_namespaces(None, tokenizer, 2048, "compact")["passage"]
    documents = (tokenizer.encode(text, add_special_tokens=False) for text in TEXTS)
    tenant = get_tenant_id(None)
    return [info for ids in documents for info in chunk_document(ids, tokenizer, namespace, tenant)]


def open_tier(**settings):
    return closing(open_tiers(Settings(**settings))[0])


def test_each_tier_is_sized_and_left_as_it_was(run_sizing, tmp_path):
    (disk_path := tmp_path / "disk").mkdir()
    with Redis(tmp_path, "--maxmemory", "64mb") as redis, open_tier(redis_url=redis.url) as tier:
        tier.put(record := make_record(1))
        exit_code, rows = run_sizing(
            *("--redis-url", redis.url, "--disk-path", disk_path, "--prefill-rate", 1),
            *("--set", "codec=lossless", "--set", "disk_gib=0.001", "--tensor-parallel-size", 4),
        )
        assert tier.list_keys() == [record.info.key]
    assert (exit_code, list(disk_path.iterdir())) == (0, [])
    num_tokens = sum(map(len, list_chunks()))
    assert rows["corpus"] == f"40 documents, {num_tokens:,} tokens in 40 chunks"
    kv_mib = num_tokens * 4 * (2 * 2 * 1 * 16 * 2) / 2**20  # 4 ranks have a copy of one head each
    assert kv_mib < float(rows["size"].split(" MiB")[0]) < 1.3 * kv_mib
    assert rows["disk size"].startswith("too small: 1.0 MiB (disk_gib)")
    assert re.fullmatch(r"holds the corpus, .* of 64.0 MiB \(maxmemory\)", rows["redis size"])
    for name in ("host", "disk", "redis"):
        assert rows[f"{name} speed"].startswith("beats prefill")


def test_a_redis_that_could_evict_is_not_written_to(run_sizing, tmp_path):
    with Redis(tmp_path, "--maxmemory-policy", "volatile-lfu") as redis:
        redis.admin.execute_command("ACL", "SETUSER", "u", "on", ">p", "~*", "+@all", "-info")
        restricted_url = redis.url.replace("//", "//u:p@")
        for flags, maxmemory, expected_reason in [
            (["--redis-url", redis.url], 1, "it is so full"),
            (["--redis-url", restricted_url], 0, "its free space is unknown"),
            (["--redis-url", redis.url, "--set", "read_only=true"], 0, "read_only"),
        ]:
            redis.admin.config_set("maxmemory", maxmemory)
            exit_code, rows = run_sizing(*flags, "--prefill-rate", 1, "--set", "host_gib=0")
            assert (exit_code, "host speed" in rows) == (0, False)
            assert rows["redis speed"].startswith(f"not measured: {expected_reason}")
        assert redis.admin.info()["rdb_changes_since_last_save"] == 0
        redis.kill()
        exit_code, rows = run_sizing("--redis-url", redis.url, "--prefill-rate", 1e12)
    assert exit_code == 1 and rows["redis speed"].startswith("failed")
    assert rows["host speed"].startswith("does not beat prefill")


def test_a_service_reports_its_capacity_and_is_left_without_chunks(run_sizing, tmp_path):
    with Service(tmp_path, "--disk-gib", 1) as service, open_tier(store_url=service.url) as tier:
        exit_code, rows = run_sizing("--store-url", service.url, "--prefill-rate", 1)
        assert (exit_code, tier.list_keys()) == (0, [])
    assert rows["service size"].endswith("of 1.0 GiB (disk_gib)")
    assert rows["service speed"].startswith("beats prefill")


@pytest.mark.s3
def test_s3_is_measured_and_left_without_chunks(run_sizing, tmp_path):
    with S3(tmp_path) as server:
        exit_code, rows = run_sizing("--s3-url", server.url, "--prefill-rate", 1)
        assert (exit_code, server.list_etags("chunks/")) == (0, {})
    assert rows["s3 size"].endswith("no capacity limit")
    assert rows["s3 speed"].startswith("beats prefill")


def test_a_server_is_measured_with_prompts_that_no_cache_has(run_sizing):
    with start_fake_server() as server:
        server.responses += [MODELS_RESPONSE, (200, {"max_model_len": 101}), *[(200, {})] * 3]
        exit_code, rows = run_sizing("--url", server.url, "--set", "host_gib=0")
    bodies = [json.loads(request.body) for request in server.requests[2:]]
    assert (exit_code, len({body["cache_salt"] for body in bodies})) == (0, 3)
    assert {len(body["prompt"]) for body in bodies} == {100}
    assert rows["prefill"].endswith("measured on m with 100-token prompts")


def test_without_a_server_the_prefill_rate_is_labelled_an_estimate(run_sizing):
    exit_code, rows = run_sizing("--set", "host_gib=0")
    assert exit_code == 0 and "an estimate" in rows["prefill"]


def test_flops_count_only_the_active_experts(model, tmp_path):
    attention_weights, mlp_weights, norm_weights = 2 * 64 * (64 + 32), 3 * 64 * 96, 5 * 64
    attention_flops = 2 * 4 * 4 * 16 * 50
    dense_flops = 2 * (2 * (attention_weights + mlp_weights) + norm_weights) + attention_flops
    assert count_prefill_flops(model, 99) == dense_flops
    experts = {"num_local_experts": 8, "num_experts_per_tok": 2}
    moe = save_config(tmp_path, "mixtral", **SIZES, **HEADS, **experts)
    assert count_prefill_flops(moe, 99) == dense_flops + 2 * 2 * (mlp_weights + 8 * 64)


def test_bad_input_is_reported(run_sizing, model, tmp_path):
    exit_code, rows = run_sizing("--tensor-parallel-size", 3)
    assert exit_code == 1 and "cannot divide 4 heads" in rows["not sized"]
    exit_code, rows = run_doctor("--model", model, "--corpus", tmp_path / "mistyped")
    assert exit_code == 1 and "mistyped: No such file" in rows["not sized"]
    assert run_kvblend("doctor", "--corpus", tmp_path).exit_code == 2
    assert run_kvblend("doctor", "--prefill-rate", 5).exit_code == 2
    assert run_kvblend("doctor", "--set", "codec=none").exit_code == 1


@pytest.mark.parametrize(
    ("limit_name", "limit"), [("MAX_SAMPLE_TEXTS", 10), ("MAX_SAMPLE_CHARACTERS", 4000)]
)
def test_a_large_corpus_is_sampled(limit_name, limit, corpus_path, monkeypatch):
    monkeypatch.setattr(corpus_size, limit_name, limit)
    corpus = Corpus([Source(corpus_path)])
    size = corpus_size.measure_corpus(corpus, "both", load_smol_tokenizer(), 4096)
    assert size.num_texts == 40 and 5 < size.num_sampled_texts < 20
    assert size.num_tokens == pytest.approx(sum(map(len, list_chunks())), rel=0.05)


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_the_sized_excerpt_chunks_are_those_that_an_engine_stores(tmp_path, is_recurrent):
    tokenizer, text = load_smol_tokenizer(), "\n\n".join([TEXTS[0]] * 40)  # equal excerpt chunks
    (path := tmp_path / "manual.txt").write_text(text)
    size = corpus_size.measure_corpus(
        Corpus([Source(path)]), "keep", tokenizer, 4096, is_recurrent=is_recurrent
    )
    registry = ChunkRegistry(Settings(), tokenizer, [], 8192, is_recurrent=is_recurrent)
    with closing(registry):
        infos = registry.chunk_document(tokenizer.encode(text), get_tenant_id(None), "passage")
        expected = [info.token_bytes for info in registry.chunk_excerpts(infos, None, 1)]
    assert [excerpt.tobytes() for excerpt in size.sample_excerpts] == expected
    assert bool(expected) != is_recurrent


@pytest.mark.parametrize("codec_name", ["lossless", "int8", "compact", "dense"])
def test_the_predicted_sizes_are_those_of_a_real_chunk(codec_name):
    shapes = {"kv": (2, 2, 3, 50, 16), "state": (1, 1, 2, 4, 4)}
    shapes |= {"transition": (1, 1, 2, 1, 1), "conv": (1, 1, 3, 8)}
    chunk_format = ChunkFormat(50, shapes, torch.bfloat16, codec_name)
    chunk = chunk_format.make_chunk()
    assert chunk.nbytes == chunk_format.memory_bytes
    assert codec.encode(chunk, codec_name == "int8").nbytes == chunk_format.record_bytes


def test_ranks_divide_recurrent_heads_and_replicate_a_latent(tmp_path):
    def get_shapes(model_type, tp_size):
        verdict = check_config(save_config(tmp_path, model_type), None)
        return verdict.get_chunk_shapes(512, tp_size)

    assert get_shapes("deepseek_v3", 8) == get_shapes("deepseek_v3", 1)
    assert get_shapes("qwen3_next", 4) == {
        "kv": (12, 2, 1, 512, 256),
        "transition": (36, 2, 8, 128, 128),
        "state": (36, 2, 8, 128, 128),
        "conv": (36, 2, 3, 2048),
    }
    with pytest.raises(ConfigError):
        get_shapes("qwen3_next", 3)


def test_the_file_system_limits_a_disk_tier(tmp_path):
    with open_tier(disk_path=str(tmp_path)) as tier:
        tier.put(record := make_record(1))
    assert get_disk_capacity(str(tmp_path), 0.01).free_bytes == 0.01 * 2**30 - record.nbytes
    assert get_disk_capacity(str(tmp_path), 2**20).limit_name == "the file system's free space"


def test_verdicts_allow_for_recomputation_and_never_round_up_to_a_fit():
    assert describe_rate(21_000, 20_000, Options()) == (
        "does not beat prefill: it loads 21,000 tokens/s, and would need 76,920"
    )
    assert describe_rate(100_000, 20_000, Options()).endswith("about 94% of prefill's time")
    assert "hold 99.9% of" in describe_fit(2**30 + 1, Capacity(2**30, 0, "disk_gib"))
