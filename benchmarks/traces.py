"""Tokens computed for seeded traces, with kvblend and with prefix caching alone.

From the repository's root: python -m benchmarks.traces [NUM_REQUESTS [SEED]]
"""

import sys
import tempfile
from itertools import product

from tests.utils.traces import TRACES, replay_traces, save_trace_model


def main(num_requests=200, seed=1):
    with tempfile.TemporaryDirectory() as directory:
        cases = list(product(TRACES, (1, 8)))
        results = replay_traces(save_trace_model(directory), cases, num_requests, seed)
    print("| Trace | Concurrency | Stock tokens | Request path | Background |\n" + "|---" * 5 + "|")
    for (name, concurrency), (stock, blended) in results.items():
        total = stock.request_path
        ratios = f"{blended.request_path / total:.3f} | {blended.background / total:.3f}"
        print(f"| {name} | {concurrency} | {total:,} | {ratios} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
