"""The fixed cost of a blend, on a 36-layer model whose arithmetic is negligible.

What remains is host time, which a GPU would not shorten. From the repository's root:
python -m benchmarks.overhead [--enforce-eager]
"""

import random
import statistics
import sys
import tempfile
import time

from benchmarks.checkpoint import FIRST_WORD_ID, SHAPES, write_checkpoint
from benchmarks.offline import start_engine

SHAPE = "qwen3-narrow"
PASSAGE_TOKENS, NUM_ROUNDS = 150, 41
rng = random.Random(0)


def make_text(num_tokens):
    return rng.choices(range(FIRST_WORD_ID, SHAPES[SHAPE][1]["vocab_size"]), k=num_tokens)


def measure_requests(engine):
    """Median milliseconds for one output token. The kinds of request take turns."""
    passages = [make_text(PASSAGE_TOKENS) for _ in range(2)]
    engine.store(passages)

    def make_prompt():
        return make_text(16) + passages[1] + passages[0] + make_text(16)

    requests = {
        "stock, a prompt of one token": lambda: (make_text(1), {"enabled": False}),
        "stock, two passages": lambda: (make_prompt(), {"enabled": False}),
        "blend, two passages, ratio 0.1": lambda: (make_prompt(), {"recompute_ratio": 0.1}),
    }
    times = {name: [] for name in requests}
    for _ in range(NUM_ROUNDS):
        for name, make_request in requests.items():
            tokens, options = make_request()
            request = engine.make_request(
                tokens, max_tokens=1, sampling={"logprobs": None}, **options
            )
            start = time.perf_counter()
            (output,) = engine.llm.generate(*request, use_tqdm=False)
            times[name].append(time.perf_counter() - start)
            num_matched = output.kv_transfer_params["kvblend"]["matched_tokens"]
            if (num_matched > PASSAGE_TOKENS) != ("recompute_ratio" in options):
                raise RuntimeError(f"{name}: {num_matched} tokens matched")
            engine.drain_background_jobs()
    return {name: 1e3 * statistics.median(seconds) for name, seconds in times.items()}


def main():
    with tempfile.TemporaryDirectory() as directory:
        write_checkpoint(SHAPE, directory)
        arguments = {"enforce_eager": "--enforce-eager" in sys.argv, "kv_cache_memory_bytes": 2**27}
        with start_engine(directory, **arguments) as engine:
            medians = measure_requests(engine)
    *baselines, blend = medians.values()
    for name, milliseconds in medians.items():
        print(f"{name:<34}{milliseconds:7.1f} ms")
    print("blend / stock: " + " and ".join(f"{blend / baseline:.2f}" for baseline in baselines))


if __name__ == "__main__":
    main()
