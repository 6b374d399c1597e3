"""The acceptance rate of speculative decoding after an exact prefill, and after a default blend.

It needs a build of vLLM that serves speculative decoding. A second run resumes from RESULTS.jsonl.
From the repository's root:
python -m benchmarks.speculation {ngram,draft_model} CASES.jsonl RESULTS.jsonl
"""

import json
import sys
from collections import Counter
from pathlib import Path

from benchmarks.engine import DTYPE, TOKENIZER
from benchmarks.offline import start_engine
from benchmarks.prompts import make_prompts
from kvblend.bench.cases import read_cases
from tests.utils.drafters import record_drafts
from tests.utils.engines import LINEAR_COST
from tests.utils.models import SMOL

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
SPECULATIVE_CONFIGS = {
    "ngram": {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4},
    "draft_model": {"method": "draft_model", "model": SMOL},
}
NUM_SPECULATIVE_TOKENS, NUM_PROMPTS, NUM_OUTPUT_TOKENS = 3, 10, 32
OPTIONS = {"exact": {"enabled": False}, "blend": {}}


def read_rows(path, method):
    rows = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return [row for row in rows if row["method"] == method]


def measure_acceptance(method, cases, results_path):
    finished = {(row["prompt"], row["prefill"]) for row in read_rows(results_path, method)}
    passages, prompts = make_prompts(cases, TOKENIZER)
    with start_engine(
        TARGET,
        {"audit_share": 0},
        LINEAR_COST,
        dtype=DTYPE,
        max_model_len=2048,
        kv_cache_memory_bytes=2**29,
        speculative_config=SPECULATIVE_CONFIGS[method]
        | {"num_speculative_tokens": NUM_SPECULATIVE_TOKENS},
    ) as engine:
        engine.store(passages)
        for index, prompt in enumerate(prompts):
            for prefill, options in OPTIONS.items():
                if (index, prefill) in finished:
                    continue
                engine.llm.reset_prefix_cache()
                with record_drafts(engine) as counts:
                    reply = engine.generate(prompt, max_tokens=NUM_OUTPUT_TOKENS, **options)
                for name in ("prompt_tokens", "matched_tokens", "recomputed_tokens"):
                    counts[name] = reply.usage[name]
                row = {"method": method, "prompt": index, "prefill": prefill, "counts": counts}
                with results_path.open("a") as results:
                    print(json.dumps(row), file=results)


def print_summary(rows):
    for prefill in OPTIONS:
        total = sum(
            (Counter(row["counts"]) for row in rows if row["prefill"] == prefill), Counter()
        )
        rate = total["accepted_tokens"] / total["draft_tokens"]
        print(f"{prefill}: {rate:.1%} of draft tokens accepted; {dict(total)}")


if __name__ == "__main__":
    method, cases_path, results_path = sys.argv[1], *map(Path, sys.argv[2:])
    measure_acceptance(method, read_cases(cases_path)[:NUM_PROMPTS], results_path)
    print_summary(read_rows(results_path, method))
