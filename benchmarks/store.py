"""Measure the shared tiers on this machine, against servers that it starts on loopback.

python -m benchmarks.store throughput [--lmcache PATH]   tokens of KV per second, loaded and saved
python -m benchmarks.store codec                         the 8-bit codec's error on real KV
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple, get_args
from unittest.mock import patch

import numpy as np
import torch

from kvblend.chunk import Chunk, ChunkInfo, as_token_ids, compute_digest
from kvblend.codecs import KEY_BITS, CodecName
from kvblend.config import Settings
from kvblend.packing import pack_kv
from kvblend.store.base import LoadResult
from kvblend.store.format import codec
from kvblend.store.tiered_store import TieredStore
from kvblend.store.tiers import service as service_tier
from kvblend.store.tiers.factory import open_tiers
from tests.utils.servers import Redis, Service

CPU = torch.device("cpu")
MODEL = compute_digest("model")
NUM_TOKENS = 600  # a typical passage
KV_SHAPE = (24, 2, 32, NUM_TOKENS, 64)  # SmolLM2-1.7B
BYTES_PER_TOKEN = 2 * 24 * 2 * 32 * 64
NUM_CHUNKS = 4
NUM_ROUNDS = 5


def make_chunk_info(seed: int, num_tokens: int = NUM_TOKENS) -> ChunkInfo:
    token_ids = as_token_ids(np.arange(num_tokens) + seed)
    return ChunkInfo(MODEL, compute_digest("tenant"), compute_digest(seed), token_ids.tobytes())


class Rates(NamedTuple):
    """Tokens per second, each the median of `NUM_ROUNDS` rounds."""

    load: float
    save: float
    bytes_per_token: float = BYTES_PER_TOKEN  # as stored


def make_chunks(codec_name: CodecName) -> list[Chunk]:
    """As an engine's encoder passes them to the store. Each has its own memory."""
    layer = torch.randn(1, *KV_SHAPE[1:], dtype=torch.bfloat16)
    data = pack_kv(layer, codec_name).data if codec_name in KEY_BITS else layer.view(torch.uint8)
    buffers = (data.flatten().repeat(KV_SHAPE[0]) for _ in range(NUM_CHUNKS))
    return [
        Chunk.from_buffer(make_chunk_info(seed), buffer, {"kv": KV_SHAPE}, layer.dtype, codec_name)
        for seed, buffer in enumerate(buffers)
    ]


def measure_store(
    chunks: list[Chunk], settings: Settings, reset: Callable[[], object] = lambda: None
) -> Rates:
    """Each round removes the chunks from the tier, calls `reset`, saves them and loads them."""
    infos, load_seconds, save_seconds = [chunk.info for chunk in chunks], [], []
    keys = [info.key for info in infos]
    with closing(TieredStore(settings, CPU)) as store, closing(open_tiers(settings)[0]) as tier:
        for _ in range(NUM_ROUNDS + 1):  # the first warms up
            tier.remove(keys)
            reset()
            start = time.perf_counter()
            errors = [future.result() for future in [store.save(chunk) for chunk in chunks]]
            save_seconds.append(time.perf_counter() - start)
            assert not any(errors), errors
            start = time.perf_counter()
            results = [future.result() for future in store.load(infos)]
            load_seconds.append(time.perf_counter() - start)
            for result, chunk in zip(results, chunks, strict=True):
                check_loaded_chunk(result, chunk, settings.codec)
            del results, result
        num_bytes = sum(entry.nbytes for entry in tier.lookup(keys))
        tier.remove(keys)
    num_tokens = sum(map(len, infos))
    load, save = (num_tokens / statistics.median(each[1:]) for each in (load_seconds, save_seconds))
    return Rates(load, save, num_bytes / num_tokens)


def check_loaded_chunk(result: LoadResult | None, chunk: Chunk, codec_name: CodecName) -> None:
    """The store has verified the checksum, so a sample suffices."""
    assert result and result.chunk.packing == chunk.packing
    loaded, saved = (each.kv.flatten()[-(2**16) :].float() for each in (result.chunk, chunk))
    assert (loaded - saved).abs().max() <= (0.05 if codec_name == "int8" else 0)


def measure_lmcache(program: str, server: Redis, num_workers: int, directory: Path) -> Rates:
    """LMCache's own benchmark, with 4 MiB values. Each round saves new keys."""
    adapter = {"type": "resp", "host": "127.0.0.1", "port": server.port, "num_workers": num_workers}
    sizes = ["--num-keys", "48", "--data-size-kb", "4096"]
    rounds = ["--rounds", str(NUM_ROUNDS), "--warmup-rounds", "1"]
    report = directory / "lmcache.json"
    command = [program, "bench", "l2", "--l2-adapter", json.dumps(adapter), *sizes, *rounds]
    subprocess.run(
        [*command, "--format", "json", "--output", report],
        env=os.environ | {"LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1"},
        check=True,
        capture_output=True,
    )
    server.admin.flushall()
    sections = {
        section.get("operation"): section
        for section in json.loads(report.read_text())["metrics"].values()
        if isinstance(section, dict)
    }

    def get_rate(section: dict[str, float]) -> float:
        assert section["total_success"] == section["total_keys"]
        num_tokens = section["keys_per_round"] * 2**22 / BYTES_PER_TOKEN
        return num_tokens / (section["duration_p50_ms"] / 1000)

    return Rates(get_rate(sections["Load"]), get_rate(sections["Store"]))


def measure_synced_writes(directory: Path) -> float:
    """Bytes per second of plain concurrent writes with `fsync`, which bound saves to the disk."""
    data, seconds = os.urandom(48 * 2**20), []

    def write_file(index: int) -> None:
        with (directory / f"plain-{index}").open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    with ThreadPoolExecutor(NUM_CHUNKS) as executor:
        for _ in range(NUM_ROUNDS):
            start = time.perf_counter()
            list(executor.map(write_file, range(NUM_CHUNKS)))
            seconds.append(time.perf_counter() - start)
            for path in directory.glob("plain-*"):
                path.unlink()
    return NUM_CHUNKS * len(data) / statistics.median(seconds)


def measure_tiers(directory: Path, lmcache: str | None) -> Iterator[tuple[str, str, Rates]]:
    """Yields the tier, the codec and their rates. The default codec is first."""
    with Redis(directory) as redis, Service(directory / "service") as service:
        if lmcache:
            runs = [measure_lmcache(lmcache, redis, workers, directory) for workers in (2, 8)]
            yield "LMCache, Redis", "", Rates(*map(max, *runs, strict=True))
        for name in dict.fromkeys([Settings().codec, *reversed(get_args(CodecName))]):
            chunks, make_settings = make_chunks(name), partial(Settings, host_gib=0, codec=name)
            settings = make_settings(redis_url=redis.url)
            # After a flush, Redis faults in new memory for each save, as it does for LMCache's.
            yield "Redis", name, measure_store(chunks, settings, redis.admin.flushall)
            settings = make_settings(store_url=service.url)
            with patch.object(service_tier, "is_loopback", lambda host: False):
                rates = measure_store(chunks, settings)
            yield "service, HTTP", name, rates
            yield "service, same host", name, measure_store(chunks, settings)
            settings = make_settings(disk_path=str(directory / "disk"))
            yield "disk", name, measure_store(chunks, settings)


def report_throughput(directory: Path, lmcache: str | None) -> None:
    """GB/s counts stored bytes. A ratio to LMCache compares tokens per second of loads."""
    row_format = "{:20}{:10}{:>14}{:>7}{:>9}{:>15}{:>7}{:>11}"
    titles = ["load tokens/s", "GB/s", "/LMCache", "save tokens/s", "GB/s", "save/load"]
    print(row_format.format("tier", "codec", *titles))
    baseline = None
    for tier, name, (load, save, bytes_per_token) in measure_tiers(directory, lmcache):
        baseline = baseline or (lmcache and load)
        loads, saves = (
            (f"{rate:,.0f}", f"{rate * bytes_per_token / 1e9:.2f}") for rate in (load, save)
        )
        ratio = f"{load / baseline:.2f}" if baseline else ""
        print(
            row_format.format(tier, name, *loads, ratio, *saves, f"{save / load:.2f}"), flush=True
        )
    print(f"Plain writes with fsync: {measure_synced_writes(directory) / 1e9:.2f} GB/s")


def report_codec_error(model_name: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = (Path(__file__).parents[1] / "LICENSE").read_text()
    token_ids = AutoTokenizer.from_pretrained(model_name)(" ".join(text.split())).input_ids
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16)
    num_preamble_tokens = 64  # a chunk excludes the preamble, which has the attention sink
    with torch.inference_mode():
        _, cache = model(torch.tensor([token_ids[: num_preamble_tokens + NUM_TOKENS]])).to_tuple()
    layers = [torch.cat([layer.keys, layer.values]) for layer in cache.layers]
    kv = torch.stack(layers)[:, :, :, num_preamble_tokens:].contiguous()
    record = codec.encode(Chunk(make_chunk_info(0), kv), quantise=True)
    error = codec.decode(record).kv.float() - kv.float()
    by_layer = error.flatten(2).norm(dim=2) / kv.float().flatten(2).norm(dim=2)
    print(f"size: {record.nbytes / kv.nbytes:.1%} of lossless")
    for name, relative in zip(("keys", "values"), by_layer.T, strict=True):
        print(f"{name}: relative RMS error {relative.mean():.2%}, worst layer {relative.max():.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=["throughput", "codec"])
    parser.add_argument("--lmcache", help="the `lmcache` program, in an environment of its own")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--directory", help="where the disk tier and the service keep their files")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
        if arguments.benchmark == "throughput":
            report_throughput(Path(directory), arguments.lmcache)
        else:
            report_codec_error(arguments.model)


if __name__ == "__main__":
    main()
