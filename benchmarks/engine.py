"""What kvblend does to a running engine, beyond what `kvblend bench` shows.

From the repository's root: python -m benchmarks.engine {misses,stalls,learning,tiers} CASES.jsonl
"""

import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoTokenizer

from benchmarks.offline import start_engine
from kvblend.bench.cases import read_cases
from tests.utils.models import SMOL, random_token_ids, save_tiny_model
from tests.utils.servers import Redis, Service
from tests.utils.wait import wait_until

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DTYPE = "bfloat16" if torch.cpu.get_capabilities().get("avx512_bf16") else "float32"
ENGINE = {"dtype": DTYPE, "max_model_len": 5888, "kv_cache_memory_bytes": 2_400_000_000}
TOKENIZER = AutoTokenizer.from_pretrained(SMOL)


def tokenize_passages(case):
    return [TOKENIZER.encode(passage) for passage in case.passages]


def make_prompt(case):
    text = "\n\n".join(
        [*case.passages, f"Question: {case.question}\nAnswer with a few words only."]
    )
    system = {"role": "system", "content": "Answer the question from the passages."}
    messages = [system, {"role": "user", "content": text}]
    return TOKENIZER.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def measure_misses(cases):
    """The fraction of all-miss traffic's time that is spent in the connector's methods.

    Two engines would differ by more than this from noise settings.
    """
    from kvblend_vllm.connector import KVBlendConnector

    durations = []

    def add_timer(method):
        def call(*args, **kwargs):
            started = time.perf_counter()
            result = method(*args, **kwargs)
            durations.append(time.perf_counter() - started)
            return result

        return call

    with start_engine(SMOL, {"learn": True}, **ENGINE) as engine, ExitStack() as patches:
        engine.store(tokenize_passages(cases[0]))
        for name, method in list(vars(KVBlendConnector).items()):
            if callable(method) and not name.startswith("_"):
                patches.enter_context(patch.object(KVBlendConnector, name, add_timer(method)))
        started = time.perf_counter()
        engine.generate_batch(
            [engine.make_request(random_token_ids(1000, seed), max_tokens=16) for seed in range(16)]
        )
        total = time.perf_counter() - started
    print(f"{sum(durations):.3f} s of {total:.1f} s in the connector: {sum(durations) / total:.2%}")


def measure_stalls(cases):
    """The longest pause in one request's decoding while another's prompt is processed."""
    with start_engine(SMOL, **ENGINE) as engine:
        engine.store(tokenize_passages(cases[0]))
        llm_engine = engine.llm.llm_engine
        for name, options in 2 * [("prefill", {"enabled": False}), ("blend", {})]:
            engine.llm.reset_prefix_cache()
            llm_engine.add_request(
                "decoding", *engine.make_request(random_token_ids(8, 0), max_tokens=999)
            )
            llm_engine.step()
            llm_engine.add_request(
                name, *engine.make_request(make_prompt(cases[0]), max_tokens=1, **options)
            )
            times = [time.perf_counter()]
            while name not in [output.request_id for output in llm_engine.step()]:
                times.append(time.perf_counter())
            pause = max(b - a for a, b in pairwise([*times, time.perf_counter()]))
            print(f"{name}: longest pause {pause:.2f} s")
            llm_engine.abort_request(["decoding"])
            engine.drain_background_jobs()


def measure_learning(cases):
    """Cases back to back, with no warm-up and no idle step. Matching needs no real weights."""
    with tempfile.TemporaryDirectory() as directory:
        model = save_tiny_model(directory, overrides={"max_position_embeddings": 6400})
        with start_engine(model, {"learn": True}, max_model_len=6400) as engine:
            usages = [
                engine.generate(make_prompt(case), recompute_ratio=0.15).usage for case in cases
            ]
    for start, end in ((0, 50), (50, 60), (50, 100), (100, 200)):
        if window := usages[start:end]:
            ratio = sum(usage["matched_tokens"] for usage in window) / sum(
                usage["prompt_tokens"] for usage in window
            )
            print(f"requests {start + 1}-{end}: {ratio:.1%} of prompt tokens matched")


def measure_ttft(case, settings, should_store):
    tokens = make_prompt(case)

    def measure_request():
        engine.llm.reset_prefix_cache()
        started = time.perf_counter()
        usage = engine.generate(tokens, max_tokens=1).usage
        return usage["matched_tokens"] > 0.9 * len(tokens) and time.perf_counter() - started

    with start_engine(LARGE, settings, **ENGINE) as engine:
        if should_store:
            engine.store(tokenize_passages(case))
        wait_until(measure_request, 120)
        return statistics.median(measure_request() for _ in range(3))


def measure_tiers(cases):
    """Time to first token from each tier, with no memory tier in front of the shared ones."""
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        redis = stack.enter_context(Redis(Path(directory)))
        service = stack.enter_context(Service(Path(directory) / "service"))
        # A process for each engine, since a stopped one does not free its memory.
        pool = stack.enter_context(ProcessPoolExecutor(1, max_tasks_per_child=1))
        shared = {
            "disk_path": f"{directory}/disk",
            "redis_url": redis.url,
            "store_url": service.url,
        }
        host = pool.submit(measure_ttft, cases[0], shared, True).result()
        print(f"host: {host:.2f} s")
        variants = {name: {name: value, "host_gib": 0} for name, value in shared.items()}
        for name, settings in (variants | {"host, lossless": {"codec": "lossless"}}).items():
            seconds = pool.submit(measure_ttft, cases[0], settings, name not in shared).result()
            print(f"{name}: {seconds:.2f} s, {seconds / host:.2f} of host")


if __name__ == "__main__":
    parts = {
        "misses": measure_misses,
        "stalls": measure_stalls,
        "learning": measure_learning,
        "tiers": measure_tiers,
    }
    for name in sys.argv[1].split(","):
        parts[name](read_cases(Path(sys.argv[2])))
