"""The size of each packed codec, and its effect on the default blend's KL from full prefill.

A second run resumes from RESULTS.jsonl. From the repository's root:
python -m benchmarks.codec MODEL NUM_CASES CASES.jsonl RESULTS.jsonl
"""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DynamicCache

from benchmarks.prompts import make_prompts
from kvblend.bench.cases import read_cases
from kvblend.bench.intervals import bootstrap_ratio_interval
from kvblend.bench.table import format_estimate
from kvblend.blend.audit import compute_mean_kl_divergence
from kvblend.chunk import as_token_ids
from kvblend.codecs import KEY_BITS, count_memory_bytes
from kvblend_transformers import KVBlend
from kvblend_transformers.audit import ExactAnswer
from kvblend_transformers.stock import StockModel

CODECS = ("lossless", *KEY_BITS)
MAX_POSITIONS = 4096


def read_rows(path, model_name):
    rows = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return [row for row in rows if row["model"] == model_name]


def measure_case(model, blenders, prompt):
    exact = ExactAnswer(StockModel(model), as_token_ids(prompt), DynamicCache(), MAX_POSITIONS)
    prefills = {codec: blender.prefill(prompt) for codec, blender in blenders.items()}
    assert all(prefill.usage.matched_tokens for prefill in prefills.values())
    logprobs = {codec: exact.compute_logprobs(prefills[codec].cache) for codec in CODECS}
    references = {"exact": exact.logprobs, "lossless": logprobs["lossless"]}
    return {
        name: {
            codec: float(compute_mean_kl_divergence(reference, logprobs[codec])) for codec in CODECS
        }
        for name, reference in references.items()
    }


def measure_cases(model_name, passages, prompts, results_path):
    finished = {row["case"] for row in read_rows(results_path, model_name)}
    if finished >= set(range(len(prompts))):
        return
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    with ExitStack() as stack:
        blenders = {
            codec: stack.enter_context(KVBlend(model, tokenizer, codec=codec)) for codec in CODECS
        }
        for blender in blenders.values():
            for passage in passages:
                blender.store(passage)
        for index, prompt in enumerate(prompts):
            if index not in finished:
                row = {"model": model_name, "case": index} | measure_case(model, blenders, prompt)
                with results_path.open("a") as results:
                    print(json.dumps(row), file=results)


def print_summary(rows, config, passages):
    head_size = config.hidden_size // config.num_attention_heads
    shapes = [
        {"kv": (config.num_hidden_layers, 2, config.num_key_value_heads, len(passage), head_size)}
        for passage in passages
    ]
    sizes = {codec: sum(count_memory_bytes(each, 2, codec) for each in shapes) for codec in CODECS}
    baseline = np.array([row["exact"]["lossless"] for row in rows])
    print(f"{len(rows)} cases, passages of {np.mean(list(map(len, passages))):.0f} tokens")
    for codec in CODECS:
        divergences = np.array([row["exact"][codec] for row in rows])
        ratio = divergences.mean() / baseline.mean()
        interval = bootstrap_ratio_interval(divergences, baseline, np.mean)
        print(
            f"{codec}: size {sizes[codec] / sizes['lossless']:.3f} of 16 bits; "
            f"KL {divergences.mean():.4f}, {format_estimate(ratio, interval, '.3f')} "
            f"times that of lossless; from the lossless blend "
            f"{np.mean([row['lossless'][codec] for row in rows]):.4f}"
        )


if __name__ == "__main__":
    model_name, num_cases, cases_path, results_path = *sys.argv[1:3], *map(Path, sys.argv[3:])
    cases = read_cases(cases_path)[: int(num_cases)]
    passages, prompts = make_prompts(cases, AutoTokenizer.from_pretrained(model_name))
    measure_cases(model_name, passages, prompts, results_path)
    rows = read_rows(results_path, model_name)
    print_summary(rows, AutoConfig.from_pretrained(model_name), passages)
