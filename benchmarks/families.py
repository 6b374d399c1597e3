"""Time to first token of a blend against full prefill, for each model family.

The models have random weights, 8 layers of width 512, and the published models' proportions and
windows. From the repository's root, with the native build:

    python -m benchmarks.families RESULTS.jsonl [--families NAME ...] [--lengths 4096 16384]

A later run skips the rows that RESULTS.jsonl already has.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.offline import start_engine
from tests.utils.families import FAMILIES
from tests.utils.families.family import PerLayer
from tests.utils.models import random_token_ids

DOCUMENT_TOKENS, NUM_QUESTION_TOKENS = 500, 32
RATIOS = (0.05, 0.1)  # the default budgets of `fast` and `balanced`
COMMON_CONFIG = {
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "max_position_embeddings": 32768,
    "initializer_range": 0.02,
}
GATED_DELTA_NET = {
    "layer_types": PerLayer(["linear_attention"] * 3 + ["full_attention"]),
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
CONFIGS = {
    "qwen3_vl": {},
    "gpt_oss": {
        "num_attention_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "intermediate_size": 768,
    },
    "llama4": {"attention_chunk_size": 8192, "no_rope_layers": PerLayer([1, 1, 1, 0])},
    "gemma4": {
        "layer_types": PerLayer(["sliding_attention"] * 3 + ["full_attention"]),
        "sliding_window": 512,
        "global_head_dim": 256,
        "num_kv_shared_layers": 4,
    },
    "qwen3_5": GATED_DELTA_NET,
    "nemotron_h": {
        "layers_block_type": PerLayer(
            [
                "linear_attention",
                "mlp",
                "linear_attention",
                "full_attention",
                "mlp",
                "linear_attention",
                "mlp",
                "linear_attention",
            ]
        ),
        "intermediate_size": 2560,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "moe_intermediate_size": 512,
    },
}


def measure_length(engine, num_tokens, num_prompts):
    documents = [
        random_token_ids(DOCUMENT_TOKENS, 1000 * num_tokens + index)
        for index in range(num_tokens // DOCUMENT_TOKENS)
    ]
    usages = [reply.usage for reply in engine.store(documents)]
    methods = {"prefill": {"enabled": False}} | {
        ratio: {"recompute_ratio": ratio} for ratio in RATIOS
    }
    seconds, computed_ratios = {name: [] for name in methods}, {}
    for seed in range(num_prompts):
        shuffled = random.Random(seed).sample(documents, len(documents))
        prompt = random_token_ids(16, seed) + [token for each in shuffled for token in each]
        prompt += random_token_ids(NUM_QUESTION_TOKENS, 100 + seed)
        for name, options in methods.items():
            assert engine.llm.reset_prefix_cache()
            start = time.perf_counter()
            usage = engine.generate(prompt, max_tokens=1, **options).usage
            seconds[name].append(time.perf_counter() - start)
            assert name == "prefill" or usage["matched_tokens"] > 0.9 * len(prompt), usage
            num_reused = usage["matched_tokens"] - usage["recomputed_tokens"]
            computed_ratios[name] = 1 - num_reused / len(prompt)
    return {
        "prefill_seconds": statistics.median(seconds["prefill"]),
        "speedups": {
            ratio: [
                full / blend for full, blend in zip(seconds["prefill"], seconds[ratio], strict=True)
            ]
            for ratio in RATIOS
        },
        "computed_ratios": {ratio: computed_ratios[ratio] for ratio in RATIOS},
        "bytes_per_token": sum(usage["stored_bytes"] for usage in usages)
        / sum(usage["stored_tokens"] for usage in usages),
    }


def measure_family(name, lengths, num_prompts):
    family = FAMILIES[name]
    arguments = family.engine_arguments | {
        "max_model_len": max(lengths) + 256,
        "kv_cache_memory_bytes": 2**31,
        "gpu_memory_utilization": 0.2,
    }
    with tempfile.TemporaryDirectory() as directory:
        model = family.save(directory, **COMMON_CONFIG | CONFIGS[name])
        with start_engine(model, {"audit_share": 0}, **arguments) as engine:
            measure_length(engine, 2 * DOCUMENT_TOKENS, 1)  # a warm-up
            dtype = str(engine.llm.llm_engine.model_config.dtype).removeprefix("torch.")
            for num_tokens in lengths:
                row = {"family": name, "num_tokens": num_tokens, "dtype": dtype}
                yield row | measure_length(engine, num_tokens, num_prompts)


def format_row(row):
    blends = [
        f"{statistics.median(speedups):.1f}x ({row['computed_ratios'][ratio]:.0%})"
        for ratio, speedups in row["speedups"].items()
    ]
    cells = [row["family"], row["dtype"], row["num_tokens"], f"{row['prefill_seconds']:.1f} s"]
    return " | ".join(map(str, [*cells, *blends, f"{row['bytes_per_token']:,.0f}"]))


def read_rows(path):
    return list(map(json.loads, path.read_text().splitlines()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--families", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--lengths", nargs="+", type=int, default=[4096, 16384])
    parser.add_argument("--prompts", type=int, default=2)
    arguments = parser.parse_args()
    arguments.results.touch()
    done = {(row["family"], row["num_tokens"]) for row in read_rows(arguments.results)}
    for name in arguments.families:
        lengths = [length for length in arguments.lengths if (name, length) not in done]
        for row in measure_family(name, lengths, arguments.prompts) if lengths else ():
            with arguments.results.open("a") as file:
                print(json.dumps(row), file=file)
    print(f"family | dtype | tokens | prefill | speed-up (computed) at {RATIOS} | bytes per token")
    print(*map(format_row, read_rows(arguments.results)), sep="\n")


if __name__ == "__main__":
    main()
