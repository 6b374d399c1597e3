"""Measure how long an engine takes to list a large store, and how much memory that needs.

python -m benchmarks.listing [--tokens 200 600] [--chunks 1000000] [--tiers disk service redis]

Only each tier's index is filled, because a listing reads no KV. Each measurement runs in a new
process, from opening a `ChunkRegistry` until it has indexed every chunk. Meanwhile that process
matches a prompt 10 times a second, as a scheduler would. Peak RSS includes one more scan of the
keys, which an engine repeats each minute.
"""

import argparse
import multiprocessing
import re
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import batched
from pathlib import Path

import msgspec
import numpy as np

from kvblend.chunk import ChunkInfo, compute_digest, get_tenant_id
from kvblend.config import Settings
from kvblend.matching.registry import ChunkRegistry
from kvblend.store.base import GIB, TierUnavailableError
from kvblend.store.entries import MAX_BATCH_SIZE, ChunkEntry
from kvblend.store.tiers.disk import STORE_DIRECTORY_NAME, DiskTier
from kvblend.store.tiers.redis import get_chunk_name
from kvblend.store.tiers.service import ServiceTier
from tests.utils.servers import Redis, Service
from tests.utils.wait import wait_until

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TENANT = get_tenant_id(None)
PROMPT_TOKENS, NUM_PROMPTS, REQUEST_INTERVAL_SECONDS = 16_000, 50, 0.1
COLUMNS = {
    "seconds": "{:.1f}",
    "CPU s": "{:.1f}",
    "RSS GiB": "{:.2f}",
    "peak GiB": "{:.2f}",
    "file GiB": "{:.2f}",
    "busy p50 ms": "{:.1f}",
    "busy max ms": "{:.0f}",
    "first ms": "{:.2f}",
    "again ms": "{:.2f}",
}
LEGEND = f"""RSS and peak are added to the process; file is its unlinked temporary file.
Times in ms match {PROMPT_TOKENS:,} tokens. busy: from a request's arrival during the listing.
first, again: the median afterwards, for chunks that were never matched, and for the same again."""


def load_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(TOKENIZER)


def open_registry(settings: Settings, tokenizer) -> closing[ChunkRegistry]:
    return closing(ChunkRegistry(settings, tokenizer, ["listing"], 8192))


def generate_token_ids(batch_index: int, num_tokens: int) -> np.ndarray:
    """[MAX_BATCH_SIZE, num_tokens]"""
    rng = np.random.default_rng(batch_index)
    return rng.integers(128_000, size=(MAX_BATCH_SIZE, num_tokens), dtype=np.int32)


def generate_entries(model: str, num_chunks: int, num_tokens: int) -> Iterator[ChunkEntry]:
    for batch_index in range(num_chunks // MAX_BATCH_SIZE):
        for token_ids in generate_token_ids(batch_index, num_tokens):
            document = compute_digest(token_ids[:8].tobytes())
            info = ChunkInfo(model, TENANT, document, token_ids.tobytes())
            yield ChunkEntry.from_info(info, 1, time.time())


def fill_disk(directory: Path, entries: Iterator[ChunkEntry]) -> None:
    """The secondary indices are built afterwards, which takes a fraction of the time."""
    with closing(DiskTier(str(directory), GIB)) as tier:
        tier.get_usage()
    with closing(sqlite3.connect(directory / STORE_DIRECTORY_NAME / "index.sqlite")) as connection:
        connection.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -500000"
        )
        query = "SELECT name, sql FROM sqlite_master WHERE type = 'index' AND sql IS NOT NULL"
        indices = dict(connection.execute(query))
        connection.executescript("".join(f"DROP INDEX {name};" for name in indices))
        columns = (*ChunkEntry.__struct_fields__, "used", "expires", "ready")
        connection.executemany(
            f"INSERT INTO chunks ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})",
            ((*msgspec.structs.astuple(each), each.stored, float("inf"), 1) for each in entries),
        )
        connection.executescript(";".join([*indices.values(), "PRAGMA journal_mode = WAL"]))


def fill_redis(server: Redis, entries: Iterator[ChunkEntry]) -> None:
    connection = server.admin.connection_pool.get_connection()
    for entry_batch in batched(entries, MAX_BATCH_SIZE, strict=False):
        commands = [
            ("HSET", get_chunk_name(each.key), "entry", msgspec.msgpack.encode(each), "stored", 1)
            for each in entry_batch
        ]
        connection.send_packed_command(connection.pack_commands(commands))
        for _ in commands:
            connection.read_response()


@contextmanager
def start_tier(name: str, directory: Path, entries: Iterator[ChunkEntry]) -> Iterator[Settings]:
    """The disk tier and the service share one index."""
    if name == "redis":
        with Redis(directory) as redis:
            fill_redis(redis, entries)
            yield Settings(redis_url=redis.url)
        return
    if not (directory / STORE_DIRECTORY_NAME).exists():
        fill_disk(directory, entries)
    if name == "disk":
        yield Settings(disk_path=str(directory))
        return
    with Service(directory) as service, closing(ServiceTier(service.url)) as tier:
        wait_until(lambda: count_chunks(tier), timeout=60)  # the service lists its disk first
        yield Settings(store_url=service.url)


def count_chunks(tier: ServiceTier) -> int:
    with suppress(TierUnavailableError):
        return tier.count_chunks()
    return 0


def read_memory_gib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


def get_unlinked_gib() -> float:
    statuses = [path.stat() for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return sum(status.st_size for status in statuses if not status.st_nlink) / GIB


def time_match(registry: ChunkRegistry, prompt: np.ndarray) -> float:
    start = time.perf_counter()
    hits = registry.find_hits(prompt, TENANT, "passage")
    seconds = time.perf_counter() - start
    assert sum(map(len, hits)) == len(prompt)
    return seconds


def measure_listing(settings: Settings, num_chunks: int, num_tokens: int) -> list[float]:
    """The values of `COLUMNS`."""
    tokenizer = load_tokenizer()
    busy_prompt, *prompts = (
        generate_token_ids(batch_index, num_tokens)[-PROMPT_TOKENS // num_tokens :].flatten()
        for batch_index in range(num_chunks // MAX_BATCH_SIZE)[-NUM_PROMPTS:]
    )
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    initial_gib, delays = read_memory_gib("VmRSS"), []
    start, cpu_start = time.perf_counter(), time.process_time()
    with open_registry(settings, tokenizer) as registry:
        while registry.num_chunks < num_chunks:
            arrival_time = time.perf_counter() + REQUEST_INTERVAL_SECONDS
            time.sleep(REQUEST_INTERVAL_SECONDS)
            registry.apply_shared_tier_events()
            registry.find_hits(busy_prompt, TENANT, "passage")
            delays.append(time.perf_counter() - arrival_time)
        seconds = [time.perf_counter() - start, time.process_time() - cpu_start]
        match_times = [[time_match(registry, prompt) for _ in range(2)] for prompt in prompts]
        for name, state in registry._catalog._states.items():
            state.key_tracker._scan_deadline = 0
            registry._catalog.poll_tier(name)
        memory = [read_memory_gib(field) - initial_gib for field in ("VmRSS", "VmHWM")]
        times = [np.median(delays), max(delays), *np.median(match_times, axis=0)]
        return [*seconds, *memory, get_unlinked_gib(), *(1000 * each for each in times)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    tier_names = ["disk", "service", "redis"]
    parser.add_argument("--tokens", type=int, nargs="+", default=[200, 600], help="in a chunk")
    parser.add_argument("--chunks", type=int, default=1_000_000, help="a multiple of 1,000")
    parser.add_argument("--tiers", nargs="+", choices=tier_names, default=tier_names)
    arguments = parser.parse_args()
    if arguments.chunks < 2 * MAX_BATCH_SIZE or arguments.chunks % MAX_BATCH_SIZE:
        parser.error(f"--chunks must be a multiple of 1,000 from 2,000 up, got {arguments.chunks}")
    with open_registry(Settings(), load_tokenizer()) as registry:
        model = registry.namespaces["passage"].model_id
    print(f"{arguments.chunks:,} chunks. {LEGEND}\n")
    print(f"{'tier':8}{'tokens':>7}" + "".join(f"{column:>13}" for column in COLUMNS))
    context = multiprocessing.get_context("spawn")
    for num_tokens in arguments.tokens:
        with tempfile.TemporaryDirectory() as directory:
            for name in arguments.tiers:
                entries = generate_entries(model, arguments.chunks, num_tokens)
                with (
                    start_tier(name, Path(directory), entries) as settings,
                    ProcessPoolExecutor(1, context) as executor,
                ):
                    future = executor.submit(
                        measure_listing, settings, arguments.chunks, num_tokens
                    )
                    cells = map(str.format, COLUMNS.values(), future.result(), strict=True)
                    row = "".join(cell.rjust(13) for cell in cells)
                    print(f"{name:8}{num_tokens:7}{row}", flush=True)


if __name__ == "__main__":
    main()
