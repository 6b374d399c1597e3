"""Time `vllm serve` with kvblend against stock `vllm serve`, over HTTP, on random weights.

python -m benchmarks.serve [--shape SHAPE] [--parts PARTS] [flags of `vllm serve`]

The two servers run one after the other. Prompts are token ids: a new system prompt, so that the
prefix cache never hits, stored documents in random order, and a new question. Random weights
attend almost uniformly, so `default` spends the largest budget of its preset.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import aclosing
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

from benchmarks.checkpoint import FIRST_WORD_ID, SHAPES
from benchmarks.server import start_server

DOCUMENT_TOKENS, SYSTEM_TOKENS, QUESTION_TOKENS = 500, 40, 32
NUM_CLIENTS = 16
RATIOS = {"5%": {"recompute_ratio": 0.05}, "10%": {"recompute_ratio": 0.1}}
METHODS = RATIOS | {"default": {}}


class Workload:
    def __init__(self, shape, lengths, repeats):
        self.lengths, self.repeats = lengths, repeats
        self._words = range(FIRST_WORD_ID, SHAPES[shape][1]["vocab_size"])
        self._random = random.Random(0)
        num_documents = max(lengths) // DOCUMENT_TOKENS
        self.documents = [self.make_text(DOCUMENT_TOKENS) for _ in range(num_documents)]

    def make_text(self, num_tokens):
        return self._random.choices(self._words, k=num_tokens)

    def make_prompt(self, length, *, is_stored=True):
        """`length` tokens of documents, between a system prompt and a question."""
        documents = self._random.sample(self.documents, length // DOCUMENT_TOKENS)
        body = [token for document in documents for token in document]
        body = body if is_stored else self.make_text(length)
        return self.make_text(SYSTEM_TOKENS) + body + self.make_text(QUESTION_TOKENS)

    def get_nearest_length(self, length):
        return min(self.lengths, key=lambda candidate: abs(candidate - length))


async def measure_median(server, workload, length, options, *, is_stored=True, reset=False):
    """Milliseconds, and the last reply's counts. Two requests warm the server up first."""
    replies = []
    for _ in range(2 + workload.repeats):
        if reset:
            await server.reset_prefix_cache()
        prompt = workload.make_prompt(length, is_stored=is_stored)
        replies.append(await server.complete(prompt, **options))
    return 1e3 * statistics.median(reply.seconds for reply in replies[2:]), replies[-1].usage


async def measure_latency(server, workload, stock):
    if stock is None:
        return {n: (await measure_median(server, workload, n, {}))[0] for n in workload.lengths}
    print_header(
        "Time to first token, ms",
        "tokens",
        "stock",
        *METHODS,
        "default: what it did",
        "nothing stored",
    )
    for length in workload.lengths:
        cells = []
        for options in METHODS.values():
            milliseconds, usage = await measure_median(server, workload, length, options)
            cells.append(format_speedup(milliseconds, stock[length]))
        share = usage["recomputed_tokens"] / max(1, usage["matched_tokens"])
        miss, _ = await measure_median(server, workload, length, {}, is_stored=False)
        outcome = usage.get("reason") or f"{share:.0%} recomputed"
        print_row(
            length, f"{stock[length]:.1f}", *cells, outcome, format_speedup(miss, stock[length])
        )
    return None


async def measure_tiers(server, workload, stock):
    phases = ("load", "place", "select", "repair")
    print_header(
        "Where the chunks are, 10% recomputed, ms", "tokens", "tier", "first token", *phases
    )
    for length in filter(None, workload.lengths):
        for reset in (False, True):
            milliseconds, _ = await measure_median(
                server, workload, length, RATIOS["10%"], reset=reset
            )
            if reset:
                await server.reset_prefix_cache()
            reply = await server.complete(
                workload.make_prompt(length), explain=True, **RATIOS["10%"]
            )
            explanation = reply.usage["explanation"]
            tiers = sorted({span["tier"] for span in explanation["spans"]})
            times = (f"{1e3 * explanation['seconds'][phase]:.1f}" for phase in phases)
            print_row(length, "+".join(tiers), f"{milliseconds:.1f}", *times)
        await load_all_documents(server, workload)
    return


async def measure_throughput(server, workload, stock):
    length = workload.get_nearest_length(4000)

    async def measure(num_requests, max_tokens, options):
        prompts = [workload.make_prompt(length) for _ in range(num_requests)]

        async def run_client():
            while prompts:
                await server.complete(prompts.pop(), max_tokens, **options)

        start = time.perf_counter()
        await asyncio.gather(*(run_client() for _ in range(NUM_CLIENTS)))
        return num_requests / (time.perf_counter() - start)

    num_requests = 8 * workload.repeats
    if stock is None:
        return {size: await measure(num_requests, size, {}) for size in (1, 64)}
    title = f"Requests a second, {length} tokens, {NUM_CLIENTS} clients"
    print_header(title, "output tokens", "stock", *METHODS)
    for size, baseline in stock.items():
        rates = [await measure(2 * num_requests, size, options) for options in METHODS.values()]
        print_row(size, f"{baseline:.1f}", *(f"{x:.1f} ({x / baseline:.1f}x)" for x in rates))
    return None


async def measure_stall(server, workload, stock):
    """The gaps between one request's tokens while long prompts arrive."""
    length = workload.get_nearest_length(16_000)

    async def send_prompts():
        for _ in range(3):
            await asyncio.sleep(0.1)
            await server.complete(workload.make_prompt(length), **RATIOS["10%"])

    sender, times = None, []
    async with aclosing(server.stream_token_times(workload.make_text(50), 10_000)) as stream:
        async for arrival in stream:
            times.append(arrival)
            sender = sender or asyncio.create_task(send_prompts())
            if sender.done():
                break
    await sender
    gaps = [1e3 * (later - earlier) for earlier, later in pairwise(times)]
    result = (f"{statistics.median(gaps):.1f}", f"{max(gaps):.0f}")
    if stock is not None:
        print_header(f"Gaps in decoding beside {length}-token prompts, ms", "", "median", "longest")
        print_row("stock", *stock)
        print_row("10%", *result)
    return result


async def check_parity(server, workload, stock):
    """The first token's top logprobs, which must not depend on the tier or on batching."""
    prompts = [workload.make_prompt(workload.get_nearest_length(2000)) for _ in range(8)]

    async def run(options, *, is_concurrent=False, is_from_host=False):
        await server.reset_prefix_cache()
        if not is_from_host:
            await load_all_documents(server, workload)
        requests = [server.complete(prompt, logprobs=20, **options) for prompt in prompts]
        if is_concurrent:
            return await asyncio.gather(*requests)
        replies = []
        for request in requests:
            replies.append(await request)
            if is_from_host:
                await server.reset_prefix_cache()
        return replies

    def compare(replies, references):
        return statistics.mean(
            abs(reply.top_logprobs.get(token, min(reply.top_logprobs.values())) - logprob)
            for reply, reference in zip(replies, references, strict=True)
            for token, logprob in reference.top_logprobs.items()
        )

    exact, stitched = await run({"enabled": False}), await run({"recompute_ratio": 0})
    print_header("Mean error of the first token's top 20 logprobs", "run", "against", "error")
    limit = compare(stitched, exact)
    print_row("ratio 0", "no blend", f"{limit:.4f}")
    print_row("ratio 0.5", "no blend", f"{compare(await run({'recompute_ratio': 0.5}), exact):.4f}")
    tenth = await run(RATIOS["10%"])
    errors = {
        ("no blend, concurrent", "no blend"): compare(
            await run({"enabled": False}, is_concurrent=True), exact
        ),
        ("ratio 1", "no blend"): compare(await run({"recompute_ratio": 1}), exact),
        ("ratio 1, concurrent", "no blend"): compare(
            await run({"recompute_ratio": 1}, is_concurrent=True), exact
        ),
        ("10%, from the host", "10%"): compare(await run(RATIOS["10%"], is_from_host=True), tenth),
        ("10%, from the host, concurrent", "10%"): compare(
            await run(RATIOS["10%"], is_concurrent=True, is_from_host=True), tenth
        ),
    }
    for names, error in errors.items():
        print_row(*names, f"{error:.4f}")
    if not max(errors.values()) < limit / 2:
        raise RuntimeError("an error that should be rounding is half of that at ratio 0, or more")
    return


PARTS = {
    "latency": measure_latency,
    "throughput": measure_throughput,
    "stall": measure_stall,
    "tiers": measure_tiers,
    "parity": check_parity,
}
PARTS_WITH_BASELINE = {"latency", "throughput", "stall"}


async def load_all_documents(server, workload):
    """A hit moves a chunk from the host to the device tier."""
    await server.complete(workload.make_prompt(max(workload.lengths)), recompute_ratio=0)


def format_speedup(milliseconds, baseline):
    return f"{milliseconds:.1f} ({baseline / milliseconds:.2f}x)"


def print_header(title, *columns):
    print(f"\n## {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


async def run_benchmark(arguments, flags, directory):
    checkpoint = directory / arguments.shape
    if not checkpoint.exists():
        # In a process of its own, which leaves the device's memory free.
        command = [sys.executable, "-m", "benchmarks.checkpoint", arguments.shape, checkpoint]
        subprocess.run(command, check=True, capture_output=True)
    workload = Workload(arguments.shape, arguments.lengths, arguments.repeats)
    baselines = {part: {} for part in arguments.parts}
    if parts := [part for part in arguments.parts if part in PARTS_WITH_BASELINE]:
        async with start_server(checkpoint, directory / "stock.log", flags) as server:
            baselines |= {part: await PARTS[part](server, workload, None) for part in parts}
    log_path = directory / "kvblend.log"
    async with start_server(checkpoint, log_path, flags, arguments.settings) as server:
        print(f"# {arguments.shape} {' '.join(flags)}\n")
        replies = await asyncio.gather(
            *(server.complete(document, store=True) for document in workload.documents)
        )
        if failures := [reply.usage for reply in replies if "document" not in reply.usage]:
            raise RuntimeError(f"a document was not stored: {failures[0]}")
        for part in arguments.parts:
            await PARTS[part](server, workload, baselines[part])
    lines = [line.partition("] ")[2] for line in log_path.read_text().splitlines()]
    print("\n" + "\n".join(line for line in lines if line.startswith("kvblend ")))
    if any(
        re.match("kvblend (could not (blend|run)|does not use .*Error)", line) for line in lines
    ):
        raise RuntimeError(f"a blend or an execution mode failed; see {log_path}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    lengths = [0, 500, 1000, 2000, 4000, 16_000, 32_000]
    parser.add_argument("--lengths", nargs="+", type=int, default=lengths, help="of the documents")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--settings", type=json.loads, default={}, help="kvblend's, as JSON")
    parser.add_argument("--directory", type=Path, help="keeps the checkpoint and the logs")
    arguments, flags = parser.parse_known_args(argv)
    if not find_spec("vllm"):
        print("vLLM is not installed, so `vllm serve` is not timed.")
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.directory or Path(temporary_directory)
        directory.mkdir(parents=True, exist_ok=True)
        asyncio.run(run_benchmark(arguments, flags, directory))


if __name__ == "__main__":
    main()
