"""Chunks across restarts, processes and TP ranks, for the model that encoded them only."""

import time
from dataclasses import replace

import openai
import pytest

from tests.utils.engines import LINEAR_COST, assert_same_output, start_offline_engine, start_server
from tests.utils.models import random_token_ids, save_tiny_model
from tests.utils.servers import Redis
from tests.utils.wait import wait_until

pytestmark = pytest.mark.vllm

DOCUMENTS = [random_token_ids(200, seed) for seed in range(2)]
CONTROL = random_token_ids(200, 2)
RATIO = {"recompute_ratio": 0.2}


def make_prompt(seed=0):
    return random_token_ids(8, 100 + seed) + DOCUMENTS[1] + DOCUMENTS[0] + random_token_ids(12, 50)


def wait_for_hit(engine):
    """The catalog is read in the background, so a request right after start-up may miss."""

    def try_request():
        assert engine.llm.reset_prefix_cache()
        reply = engine.generate(make_prompt(), **RATIO)
        return is_full_hit(reply) and reply

    return wait_until(try_request)


def is_full_hit(reply):
    return reply.usage["matched_tokens"] > 380


def generate_with_control(engine, **options):
    """Once `CONTROL` matches from a shared tier, the catalog has listed all earlier chunks."""
    prompt = random_token_ids(8, time.time_ns()) + CONTROL + random_token_ids(12, 50)
    return engine.generate(prompt, **options)


def test_a_restart_hits_and_other_weights_or_dtypes_do_not(tmp_path):
    model, disk = save_tiny_model(tmp_path / "model"), {"disk_path": str(tmp_path / "chunks")}
    with start_offline_engine(model, disk) as engine:
        engine.store(DOCUMENTS)
        before = engine.generate(make_prompt(), **RATIO)
    with start_offline_engine(save_tiny_model(tmp_path / "copy"), disk) as engine:
        assert_same_output(wait_for_hit(engine), before)
    save_tiny_model(tmp_path / "model", seed=1)
    for other, dtype in ((model, "float32"), (str(tmp_path / "copy"), "bfloat16")):
        with start_offline_engine(other, disk | {"host_gib": 0}, dtype=dtype) as engine:
            engine.store([CONTROL])
            wait_until(lambda: generate_with_control(engine, **RATIO).usage["matched_tokens"])
            assert engine.generate(make_prompt(), **RATIO).usage["reason"] == "no_match"
            engine.store(DOCUMENTS)
            assert wait_for_hit(engine)


def test_requests_succeed_while_redis_is_down_and_hits_resume(tmp_path):
    with (
        Redis(tmp_path) as redis,
        start_offline_engine(
            save_tiny_model(tmp_path / "model"), {"redis_url": redis.url, "host_gib": 0}
        ) as engine,
    ):
        engine.store(DOCUMENTS)
        wait_for_hit(engine)
        exact = engine.generate(make_prompt(1), enabled=False, salt="exact")
        with redis.suspend():
            assert_same_output(engine.generate(make_prompt(1), **RATIO), exact)
        wait_for_hit(engine)
        redis.kill()
        assert engine.llm.reset_prefix_cache()
        assert_same_output(engine.generate(make_prompt(1), **RATIO), exact)
        assert "redis" in engine.generate(DOCUMENTS[0], store=True).usage["error"]
        redis.start()
        wait_until(
            lambda: all(
                "document" in engine.generate(document, store=True).usage for document in DOCUMENTS
            ),
            40,
        )
        wait_for_hit(engine)


@pytest.mark.matrix
@pytest.mark.native
def test_two_tp_ranks_agree_when_one_loses_its_chunk(tmp_path):
    model, chunks = save_tiny_model(tmp_path / "model"), tmp_path / "chunks"
    with start_offline_engine(model, {"codec": "compact"}) as engine:
        engine.store(DOCUMENTS)
        single_rank = engine.generate(make_prompt(), **RATIO)
        exact = engine.generate(make_prompt(1), enabled=False)

    arguments = ("--tensor-parallel-size", "2", "--enforce-eager", "--max-model-len", "1024")
    with (
        start_server(
            model,
            tmp_path,
            *arguments,
            environment={"OMP_NUM_THREADS": "1"},
            disk_path=str(chunks),
            host_gib=0,
            learn=False,  # or the damaged file might be a learned chunk's
        ) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client,
    ):

        def complete(token_ids, **options):
            body = {"kv_transfer_params": {"kvblend": options}, "ignore_eos": True}
            reply = client.completions.create(
                model=model,
                prompt=token_ids,
                max_tokens=4,
                temperature=0,
                logprobs=0,
                extra_body=body,
            )
            return reply.choices[0].logprobs.token_logprobs, reply.kv_transfer_params["kvblend"]

        assert all("document" in complete(document, store=True)[1] for document in DOCUMENTS)
        wait_until(
            lambda: complete(make_prompt(time.time_ns()), **RATIO)[1]["matched_tokens"] > 380
        )
        assert complete(make_prompt(), **RATIO)[0] == pytest.approx(single_rank.logprobs, abs=2e-3)
        damaged = sorted(chunks.rglob("*.safetensors"))[0]
        damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
        logprobs, usage = complete(make_prompt(1), recompute_ratio=1)
        assert 190 < usage["matched_tokens"] <= 200
        assert logprobs == pytest.approx(exact.logprobs, abs=2e-3)


def test_a_chunk_that_is_slow_to_load_is_computed_and_prefetched(tiny_model, tmp_path):
    disk = {"disk_path": str(tmp_path)}
    with start_offline_engine(tiny_model, disk) as engine:
        engine.store([DOCUMENTS[1], CONTROL])
    with start_offline_engine(tiny_model, disk, replace(LINEAR_COST, load_seconds=1e6)) as engine:
        engine.store(DOCUMENTS[:1])
        wait_until(lambda: generate_with_control(engine).usage["reason"] == "slow_store")
        assert 190 < engine.generate(make_prompt(0), quality="fast").usage["matched_tokens"] <= 200
        wait_until(lambda: is_full_hit(engine.generate(make_prompt(time.time_ns()))))


def test_the_wait_for_a_store_is_spent_on_prefill(tiny_model, tmp_path):
    # Loading 400 tokens takes as long as computing 300. Attention makes the blend win regardless.
    profile = replace(LINEAR_COST, load_seconds=0.76, query_key_pair_seconds=1)
    with (
        Redis(tmp_path) as redis,
        start_offline_engine(
            tiny_model, {"redis_url": redis.url, "host_gib": 0}, profile
        ) as engine,
    ):
        engine.store(DOCUMENTS)
        wait_for_hit(engine)
        llm_engine = engine.llm.llm_engine
        with redis.suspend():
            llm_engine.add_request(
                "waiting", *engine.make_request(make_prompt(1), max_tokens=1, explain=True)
            )
            for _ in range(6):
                assert not llm_engine.step()
        (output,) = wait_until(llm_engine.step)
    usage = output.kv_transfer_params["kvblend"]
    recomputed = usage["explanation"]["repaired"]
    assert set(range(16, 200)) | set(range(216, 300)) <= set(recomputed)
    assert len(recomputed) == usage["recomputed_tokens"] < usage["matched_tokens"]
