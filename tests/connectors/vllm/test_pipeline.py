"""Pipeline parallelism on real vLLM workers, compared with stock vLLM and with a single worker."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from safetensors import safe_open

from kvblend.planning.audit_policy import AuditPolicy
from tests.connectors.vllm.helpers import (
    RATIO,
    A,
    B,
    C,
    get_blender,
    make_pipeline_arguments,
    make_prompt,
)
from tests.utils.engines import IS_NATIVE, LINEAR_COST, assert_same_output, start_offline_engine
from tests.utils.families import FAMILIES
from tests.utils.models import make_tiny_model, save_tiny_model
from tests.utils.soak import assert_all_outcomes_occurred, run_soak
from tests.utils.wait import wait_until

pytestmark = [pytest.mark.vllm, pytest.mark.native, pytest.mark.matrix]

NUM_LAYERS = 8
LAYER_BYTES_PER_TOKEN = 2 * 2 * 32 * 4
SELECTORS = ("question", "cacheblend", "heads")


@contextmanager
def use_partition(partition):
    from vllm import envs

    envs.disable_envs_cache()  # an earlier engine in this process has enabled it
    with patch.dict(os.environ, VLLM_PP_LAYER_PARTITION=partition):
        yield
    envs.disable_envs_cache()


@contextmanager
def start_pipeline(model, partition, settings=None, **arguments):
    arguments |= make_pipeline_arguments(partition.count(",") + 1)
    with use_partition(partition), start_offline_engine(model, settings, **arguments) as engine:
        engine.llm.collective_rpc(import_faults().use_linear_cost)
        yield engine


def import_faults():
    from tests.connectors.vllm import pipeline_faults

    return pipeline_faults


@pytest.fixture(autouse=True)
def bind_to_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), layers=NUM_LAYERS)


def run_blends(engine, selectors=SELECTORS):
    """A reply for each selector, all from one batch."""
    replies = engine.generate_batch(
        [
            engine.make_request(make_prompt(B, A, seed=seed), selector=selector, **RATIO)
            for seed, selector in enumerate(selectors)
        ]
    )
    assert all(reply.usage["matched_tokens"] > 380 for reply in replies)
    return replies


def run_audit(engine):
    with patch.object(AuditPolicy, "record", autospec=True) as record:
        engine.generate(make_prompt(A, B, seed=20))
        engine.drain_background_jobs()
    return record.call_args.args[-1]


def get_expected_results(model, selectors=SELECTORS, **arguments):
    """Stock vLLM's reply, and a single worker's blends and audit."""
    with start_offline_engine(model, kv_transfer_config=None, **arguments) as engine:
        stock = engine.generate(make_prompt(B, A))
    with start_offline_engine(model, {"audit_share": 1}, LINEAR_COST, **arguments) as engine:
        get_blender().context_offset = None  # as in a pipeline
        engine.store([A, B])
        return stock, run_blends(engine, selectors), run_audit(engine)


def assert_expected_results(engine, expected_results, selectors=SELECTORS):
    stock, blends, kl_divergence = expected_results
    assert blends[0].logprobs != pytest.approx(stock.logprobs, abs=0.01)
    for actual, expected in zip(run_blends(engine, selectors), blends, strict=True):
        assert_same_output(actual, expected)
    assert_same_output(engine.generate(make_prompt(B, A), enabled=False), stock)
    assert run_audit(engine) == pytest.approx(kl_divergence, rel=0.01)
    assert engine.llm.reset_prefix_cache()
    recomputed = engine.generate(make_prompt(B, A), recompute_ratio=1)
    assert recomputed.usage["recomputed_tokens"] > 380
    assert_same_output(recomputed, stock)


def list_chunk_files(directory, num_layers):
    def count_layers(path):
        with safe_open(path, "pt") as file:
            return file.get_slice("kv").get_shape()[0]

    return [path for path in directory.rglob("*.safetensors") if count_layers(path) == num_layers]


def wait_for_hit(engine):
    """The catalog is read in the background."""

    def try_request():
        assert engine.llm.reset_prefix_cache()
        reply = engine.generate(make_prompt(B, A), **RATIO)
        return reply.usage["matched_tokens"] > 380 and reply

    return wait_until(try_request)


@pytest.mark.timeout(1200)
def test_two_stages_blend_as_one_worker_does_and_restart(model, tmp_path, subtests):
    faults, expected_results = import_faults(), get_expected_results(model)
    stock, blends, _ = expected_results
    disk = {"disk_path": str(tmp_path)}
    # It holds three documents of the first stage, and two of the second.
    host_gib = 2.2 * len(A) * 5 * LAYER_BYTES_PER_TOKEN / 2**30
    settings = disk | {"audit_share": 1, "host_gib": host_gib}
    with start_pipeline(model, "3,5", settings, max_num_batched_tokens=128) as engine:
        engine.store([A, B])
        with subtests.test("no stage has a context offset"):
            assert engine.llm.collective_rpc(faults.has_context_offset) == [False, False]
        with subtests.test("results"):
            assert_expected_results(engine, expected_results)
        if IS_NATIVE:
            with subtests.test("compiled"):
                engine.llm.collective_rpc(faults.use_compiled_model)
                assert engine.llm.reset_prefix_cache()
                assert_same_output(run_blends(engine)[0], blends[0])
        with subtests.test("a chunk that one stage evicts leaves all"):
            engine.drain_background_jobs()
            engine.store([C])
            assert engine.llm.collective_rpc(faults.count_host_chunks) == [2, 2]
        with subtests.test("new weights on one stage"):
            engine.pause("abort")
            engine.resume()
            assert engine.generate(make_prompt(A, B), **RATIO).usage["matched_tokens"] > 380
            engine.pause("abort")
            engine.llm.collective_rpc(faults.update_last_stage)
            engine.resume()
            assert engine.generate(make_prompt(A, B), **RATIO).usage["reason"] == "no_match"
            assert engine.llm.collective_rpc(faults.count_host_chunks) == [0, 0]
        with subtests.test("stages that form different batches stop the engine"):
            engine.llm.collective_rpc(faults.shrink_batches_on_last_stage)
            with pytest.raises(RuntimeError, match="have formed different batches"):
                engine.store([A])

    with start_pipeline(model, "3,5", disk | {"host_gib": 0}) as engine:
        with subtests.test("restart"):
            assert_same_output(wait_for_hit(engine), blends[0])
        for num_layers in (5, 3):
            with subtests.test("a failed load on one stage", num_layers=num_layers):
                for path in list_chunk_files(tmp_path, num_layers):
                    path.write_bytes(path.read_bytes()[:-1] + b"?")
                engine.store([A])
                assert engine.llm.reset_prefix_cache()
                reply = engine.generate(make_prompt(B, A), recompute_ratio=1)
                assert 190 < reply.usage["matched_tokens"] <= 200
                assert_same_output(reply, stock)
                engine.store([B])
                assert_same_output(wait_for_hit(engine), blends[0])
        with subtests.test("a deletion removes all shards"):
            engine.store([make_prompt(C)], name="deleted")
            num_files = [len(list_chunk_files(tmp_path, count)) for count in (3, 5)]
            assert engine.generate([1], delete=["deleted"]).usage["deleted_documents"]
            remaining = [len(list_chunk_files(tmp_path, count)) for count in (3, 5)]
            assert remaining == [count - 1 for count in num_files]
        with subtests.test("a failed pass stops the engine"):
            engine.llm.collective_rpc(faults.fail_passes_on_last_stage)
            with pytest.raises(RuntimeError, match="out of memory"):
                engine.generate(make_prompt(A, B, seed=30), **RATIO)


def test_two_stages_of_two_tp_ranks(model):
    expected_results = get_expected_results(model)
    with start_pipeline(model, "5,3", {"audit_share": 1}, tensor_parallel_size=2) as engine:
        engine.store([A, B])
        assert_expected_results(engine, expected_results)


@pytest.mark.parametrize(
    ("name", "partition", "selectors"),
    [
        ("qwen3_vl", "2,2", SELECTORS),
        ("deepseek_v3", "2,2", SELECTORS),
        ("gpt_oss", "1,3", ("question",)),  # the first stage has no layer of one KV cache group
        ("gpt_oss", "4,4", ("question", "cacheblend-gradual")),
    ],
)
def test_model_families(name, partition, selectors, tmp_path):
    family = FAMILIES[name]
    arguments = family.engine_arguments | (
        {"language_model_only": False} if name == "qwen3_vl" else {}
    )
    num_layers = sum(map(int, partition.split(",")))
    # vLLM 0.32 cannot load DeepSeek V3's tied embeddings in a pipeline.
    model = family.save(tmp_path, num_hidden_layers=num_layers, tie_word_embeddings=False)
    expected_results = get_expected_results(model, selectors, **arguments)
    with start_pipeline(model, partition, {"audit_share": 1}, **arguments) as engine:
        engine.store([A, B])
        assert_expected_results(engine, expected_results, selectors)


def make_context_free_model(num_layers):
    """Every layer attends, but its KV depends on no context, so that a blend is exact.

    Layers write only the second half of the hidden state, and keys and values read only the first.
    A large epsilon makes the norms linear.
    """
    model = make_tiny_model("llama", {"rms_norm_eps": 1e6}, layers=num_layers)
    with torch.no_grad():
        model.model.norm.weight.fill_(1e3)
        for layer in model.model.layers:
            attention = layer.self_attn
            layer.input_layernorm.weight.fill_(1e3)
            layer.post_attention_layernorm.weight.fill_(1e3)
            attention.o_proj.weight[:64] = layer.mlp.down_proj.weight[:64] = 0
            for projection in (attention.k_proj, attention.v_proj):
                projection.weight[:, :64] *= 14
                projection.weight[:, 64:] = 0
            attention.q_proj.weight[:, :64] *= 14
    return model


def test_soak_with_three_stages(tmp_path):
    outcomes, _ = run_soak(tmp_path, 120, make_context_free_model(3), **make_pipeline_arguments(3))
    assert_all_outcomes_occurred(outcomes)


def test_a_failed_self_check_on_the_last_stage_stops_all_stages(model):
    extension = f"{import_faults().__name__}.WrongRopeOnLastStage"
    with (
        pytest.raises(RuntimeError, match=r"pipeline stage 1: .* self-check failed: KV rotated"),
        start_pipeline(model, "4,4", worker_extension_cls=extension),
    ):
        pass


@pytest.mark.parametrize(
    ("name", "reason"), [("nemotron_h", "recurrent layers"), ("gemma4", "layers that share KV")]
)
def test_unsupported_layers_stop_start_up(name, reason, tmp_path):
    family = FAMILIES[name]
    model = family.save(tmp_path, num_hidden_layers=8)
    with (
        pytest.raises(RuntimeError, match=f"pipeline parallelism and {reason}"),
        start_pipeline(model, "4,4", **family.engine_arguments),
    ):
        pass


def test_each_partition_has_its_own_fingerprint(model):
    from vllm import EngineArgs

    from kvblend_vllm.identity import compute_model_fingerprints
    from tests.utils.engines import configure_in_process_vllm

    fingerprints = []
    for partition in ("8", "3,5", "5,3", "3,3,2"):
        with use_partition(partition), configure_in_process_vllm():
            arguments = EngineArgs(model, **make_pipeline_arguments(partition.count(",") + 1))
            fingerprints += compute_model_fingerprints(arguments.create_engine_config())
    assert len(set(fingerprints)) == len(fingerprints) >= 4
