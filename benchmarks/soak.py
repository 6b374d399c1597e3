"""Mixed traffic against a tiny model in a real vLLM engine, to find failures and memory leaks.

From the repository's root: python -m benchmarks.soak [NUM_REQUESTS]
"""

import sys
import tempfile
from pathlib import Path

from tests.utils.soak import run_soak

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        outcomes, rss_mib = run_soak(Path(directory), int(sys.argv[1]) if sys.argv[1:] else 2000)
    print(f"outcomes: {dict(outcomes)}\nresident MiB at each tenth: {rss_mib}")
