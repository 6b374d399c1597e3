"""Time to first token, and each kernel's time and lower bound, on a model like Llama-3.1-8B.

The weights are random, so this needs no network and does not measure quality. The lower bounds
come from the throughput of a large copy and a large matrix product, measured in the same run.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, LlamaConfig

from kvblend.blend.adapter_registry import probe_adapters
from kvblend.blend.attention import Attention, AttentionSpec
from kvblend.blend.copier import Copier, SequenceCopy
from kvblend.blend.forward import ForwardRequest, Scoring
from kvblend.blend.layout import ModelLayout
from kvblend.blend.pages import Pages
from kvblend.blend.rotation import Rope
from kvblend.blend.sequence import SequenceCache
from kvblend.blend.upload import Uploader
from kvblend.codecs import StoredKV, get_data, replace_data
from kvblend.packing import pack_kv
from kvblend.store.base import GIB
from kvblend_transformers import KVBlend

DTYPE = torch.bfloat16
RECOMPUTE_RATIOS = (0.05, 0.15)
SYSTEM_TOKENS = QUESTION_TOKENS = 32
BLOCK_SIZE = 64  # vLLM's default on a GPU
NUM_ROUNDS = 3
TARGET_TOKENS = 16384
TARGET_SPEEDUPS = {0.05: 10, 0.15: 5}  # from device memory, on an H100
TARGET_HOST_TIME_RATIO = 1.2  # times the larger of the blend from device memory and the transfer


@dataclass(frozen=True)
class BenchmarkConfig:
    spec: AttentionSpec
    num_layers: int
    intermediate_size: int
    vocab_size: int
    lengths: tuple[int, ...]
    document_tokens: int
    matrix_size: int  # of the square matrices in `measure_throughput`

    def get_kv_bytes(self, num_tokens: int) -> int:
        layer_bytes = 2 * self.spec.kv_heads * self.spec.head_size * DTYPE.itemsize
        return num_tokens * self.num_layers * layer_bytes


FULL = BenchmarkConfig(
    AttentionSpec(32, 8, 128, 128**-0.5), 32, 14336, 128256, (4096, 16384, 32768), 512, 8192
)
SMALL = BenchmarkConfig(AttentionSpec(4, 2, 32, 32**-0.5), 2, 256, 256, (256, 512), 128, 256)


@dataclass(frozen=True)
class Throughput:
    flops: float
    device_bytes_per_second: float  # read plus written
    host_bytes_per_second: float  # from pinned memory to the device


class CharacterTokenizer:
    """A tokenizer for a model that has none."""

    bos_token_id = 1
    all_special_ids = (1,)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return list(map(ord, text))

    def decode(self, token_ids: list[int]) -> str:
        return "".join(map(chr, token_ids))


def create_random_model(
    config: BenchmarkConfig, device: torch.device, dtype: torch.dtype = DTYPE
) -> Any:
    llama_config = LlamaConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.spec.heads * config.spec.head_size,
        intermediate_size=config.intermediate_size,
        num_hidden_layers=config.num_layers,
        num_attention_heads=config.spec.heads,
        num_key_value_heads=config.spec.kv_heads,
        max_position_embeddings=max(config.lengths),
        rope_parameters={"rope_type": "default", "rope_theta": 500_000.0},
    )
    with device:
        return AutoModelForCausalLM.from_config(llama_config, dtype=dtype).eval()


def random_token_ids(num_tokens: int) -> Tensor:
    return torch.randint(ord("!"), ord("~"), (num_tokens,))


def measure_seconds(call: Callable[[], object], device: torch.device, num_calls: int = 1) -> float:
    """The median time per call, after a warm-up round. It includes the launch overhead."""
    round_seconds = []
    for _ in range(1 + NUM_ROUNDS):
        torch.get_device_module(device).synchronize()
        start_time = time.perf_counter()
        for _ in range(num_calls):
            call()
        torch.get_device_module(device).synchronize()
        round_seconds.append((time.perf_counter() - start_time) / num_calls)
    return statistics.median(round_seconds[1:])


def measure_throughput(config: BenchmarkConfig, device: torch.device) -> Throughput:
    size = config.matrix_size
    first, second = torch.randn(2, size, size, dtype=DTYPE, device=device)
    host = torch.zeros(size, size, dtype=DTYPE, pin_memory=device.type == "cuda")
    return Throughput(
        2 * size**3 / measure_seconds(lambda: first @ second, device, 8),
        2 * first.nbytes / measure_seconds(lambda: second.copy_(first), device, 8),
        host.nbytes / measure_seconds(lambda: second.copy_(host, non_blocking=True), device, 8),
    )


def measure_kernels(
    adapter: type[Attention],
    config: BenchmarkConfig,
    throughput: Throughput,
    device: torch.device,
    num_tokens: int,
) -> Iterator[tuple[str, float, float]]:
    """Yields (step, seconds, lower bound in seconds), on shuffled blocks in vLLM's layout.

    Attention includes the write of the queries' KV, and uses the adapter's fastest variant.
    """
    spec, randn = config.spec, partial(torch.randn, dtype=DTYPE, device=device)
    num_blocks = num_tokens // BLOCK_SIZE
    shape = (config.num_layers, num_blocks, spec.kv_heads, BLOCK_SIZE, 2 * spec.head_size)
    keys, values = randn(shape).transpose(2, 3).split(spec.head_size, dim=-1)
    pages = Pages(keys.unbind(), values.unbind(), torch.randperm(num_blocks).numpy())
    layer_read_seconds = (
        config.get_kv_bytes(num_tokens) / config.num_layers / throughput.device_bytes_per_second
    )

    def estimate_compute_seconds(positions: np.ndarray) -> float:
        return 4 * spec.heads * spec.head_size * int((positions + 1).sum()) / throughput.flops

    patterns = {
        f"attend, {ratio:.0%}": np.sort(
            torch.randperm(num_tokens)[: round(ratio * num_tokens)].numpy()
        )
        for ratio in RECOMPUTE_RATIOS
    }
    patterns["attend, question"] = question = np.arange(num_tokens - QUESTION_TOKENS, num_tokens)
    variants = adapter.list_variants([spec], DTYPE, device)

    def measure_layer(variant: type[Attention], positions: np.ndarray, is_scored: bool) -> float:
        queries, out = randn(2, len(positions), spec.heads, spec.head_size)
        tensors = (queries, *randn(2, len(positions), spec.kv_heads, spec.head_size), out)
        scoring = Scoring(0, torch.zeros(num_tokens, device=device)) if is_scored else None
        batch = variant.create_batch([spec], len(positions), num_tokens)
        batch.prepare([ForwardRequest(pages, positions, positions, scoring=scoring)])
        forward = partial(batch.forward, 0, tensors, is_scored=is_scored, needs_output=True)
        return measure_seconds(forward, device, 8)

    for step, positions in patterns.items():
        seconds = min(measure_layer(variant, positions, False) for variant in variants)
        yield step, seconds, max(estimate_compute_seconds(positions), layer_read_seconds)
    seconds = min(measure_layer(variant, question, True) for variant in variants)
    # Scoring reads the keys once more.
    lower_bound = 1.5 * max(estimate_compute_seconds(question), layer_read_seconds)
    yield "received, with attend", seconds, lower_bound

    size = config.document_tokens
    chunks = randn(num_tokens // size, config.num_layers, 2, spec.kv_heads, size, spec.head_size)
    frequencies = torch.zeros(config.num_layers, spec.head_size, dtype=torch.float64)
    rope = Rope(torch.arange(spec.head_size).roll(spec.head_size // 2), frequencies)

    layout = ModelLayout([spec] * config.num_layers)
    copier, cache = Copier(layout, [adapter], [rope]), SequenceCache(layout, (pages,))

    uploader = Uploader(SimpleNamespace(device=device, dtype=DTYPE, layout=layout), copier.copy)

    def list_copies(sources: list[StoredKV]) -> list[SequenceCopy]:
        return [
            SequenceCopy({"kv": kv}, 0, cache, index * size, size)
            for index, kv in enumerate(sources)
        ]

    def copy_to_host(kv: StoredKV) -> StoredKV:
        data = get_data(kv)
        host = torch.empty(data.shape, dtype=data.dtype, pin_memory=device.type == "cuda")
        return replace_data(kv, host.copy_(data))

    for codec in ("lossless", "compact"):
        sources = [kv if codec == "lossless" else pack_kv(kv, codec) for kv in chunks]
        num_bytes = sum(get_data(kv).nbytes for kv in sources)
        seconds = measure_seconds(partial(copier.copy, list_copies(sources)), device)
        lower_bound = (num_bytes + chunks.nbytes) / throughput.device_bytes_per_second
        yield f"place {codec}, from device", seconds, lower_bound
        uploads = list_copies(list(map(copy_to_host, sources)))
        seconds = measure_seconds(partial(uploader.start, uploads, is_overlapped=False), device)
        yield f"place {codec}, from host", seconds, num_bytes / throughput.host_bytes_per_second


def run_full_prefill(model: Any, prompt: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return model(prompt[None].to(model.device), logits_to_keep=1).logits


def run_blended_prefill(model: Any, blend: KVBlend, prompt: Tensor, ratio: float) -> Tensor:
    prefill = blend.prefill(prompt, recompute_ratio=ratio)
    if prefill.usage.matched_tokens < 0.7 * len(prompt):
        raise RuntimeError(f"the documents were not reused: {prefill.usage}")
    remainder = prompt[None, prefill.cache.get_seq_length() :].to(model.device)
    return model(remainder, cache=prefill.cache, logits_to_keep=1).logits


def measure_blends(
    model: Any,
    adapter: str,
    tier: str,
    config: BenchmarkConfig,
    documents: list[Tensor],
    prompts: list[Tensor],
) -> dict[tuple[int, float], float]:
    """Seconds to the first token's logits, by prompt length and recompute ratio."""
    capacities: dict[str, Any] = {"device_gib": 0.0, "host_gib": 0.0}
    capacities[f"{tier}_gib"] = 1.1 * config.get_kv_bytes(max(config.lengths)) / GIB
    with KVBlend(model, CharacterTokenizer(), attention=adapter, **capacities) as blend:
        for document in documents:
            blend.store(document.tolist())
        return {
            (len(prompt), ratio): measure_seconds(
                partial(run_blended_prefill, model, blend, prompt, ratio), model.device
            )
            for prompt in prompts
            for ratio in RECOMPUTE_RATIOS
        }


def make_prompts(config: BenchmarkConfig) -> tuple[list[Tensor], list[Tensor]]:
    """The documents, and for each length a prompt that has some of them in reverse order."""
    size = config.document_tokens
    documents = list(random_token_ids(max(config.lengths) - size).split(size))
    prompts = []
    for length in config.lengths:
        remainder = random_token_ids(size - SYSTEM_TOKENS - QUESTION_TOKENS)
        body = [*documents[: length // size - 1][::-1], remainder]
        prompts.append(
            torch.cat([random_token_ids(SYSTEM_TOKENS), *body, random_token_ids(QUESTION_TOKENS)])
        )
        documents.append(remainder)
    return documents, prompts


def print_table_header(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def report_blends(
    names: list[str], config: BenchmarkConfig, throughput: Throughput, device: torch.device
) -> None:
    model = create_random_model(config, device)
    documents, prompts = make_prompts(config)
    prefill_seconds = {
        len(prompt): measure_seconds(partial(run_full_prefill, model, prompt), device)
        for prompt in prompts
    }
    print_table_header(
        "Time to first token",
        *("adapter", "tokens", "recomputed", "full prefill, ms", "from device, ms", "speed-up"),
        *("from host, ms", "transfer, ms", "host / larger of device and transfer", "H100 targets"),
    )
    for name in names:
        device_seconds, host_seconds = (
            measure_blends(model, name, tier, config, documents, prompts)
            for tier in ("device", "host")
        )
        for (num_tokens, ratio), seconds in device_seconds.items():
            transfer_seconds = config.get_kv_bytes(num_tokens) / throughput.host_bytes_per_second
            speedup = prefill_seconds[num_tokens] / seconds
            host_time_ratio = host_seconds[num_tokens, ratio] / max(seconds, transfer_seconds)
            is_met_by_tier = {
                "device": speedup >= TARGET_SPEEDUPS[ratio],
                "host": host_time_ratio <= TARGET_HOST_TIME_RATIO,
            }
            target_status = ", ".join(
                f"{tier} {'met' if is_met else 'missed'}" for tier, is_met in is_met_by_tier.items()
            )
            print_row(
                name,
                num_tokens,
                f"{ratio:.0%}",
                format_milliseconds(prefill_seconds[num_tokens]),
                format_milliseconds(seconds),
                f"{speedup:.1f}x",
                format_milliseconds(host_seconds[num_tokens, ratio]),
                format_milliseconds(transfer_seconds),
                f"{host_time_ratio:.2f}",
                target_status if num_tokens == TARGET_TOKENS else "",
            )


def format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.3f}" if seconds < 0.01 else f"{seconds * 1000:.1f}"


@torch.inference_mode()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model, which a CPU can run")
    config = SMALL if parser.parse_args(arguments).small else FULL
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu" and config is FULL:
        parser.error("there is no CUDA device; --small runs on a CPU")
    torch.manual_seed(0)
    throughput = measure_throughput(config, device)
    print(f"# {torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU'}\n")
    print(
        f"torch {torch.__version__}, transformers {version('transformers')}. Throughput: "
        f"{throughput.flops / 1e12:.2f} TFLOP/s, "
        f"{throughput.device_bytes_per_second / 1e9:.0f} GB/s on the device, "
        f"{throughput.host_bytes_per_second / 1e9:.0f} GB/s from the host."
    )
    adapters = {}
    for name, result in probe_adapters([config.spec], DTYPE, device).items():
        if isinstance(result, str):
            print(f"\nSkipped `{name}`: {result}.")
        else:
            adapters[name] = result
    if not adapters:
        parser.error("no attention adapter is usable; is kvblend installed?")
    # The default adapter runs first, so that its results are printed even if another one crashes.
    names = sorted(adapters, key=lambda name: -adapters[name].priority)
    report_blends(names, config, throughput, device)
    num_tokens = min(TARGET_TOKENS, max(config.lengths))
    title = f"Kernels at {num_tokens} tokens (`place`: all layers; other steps: one layer)"
    print_table_header(title, "adapter", "step", "ms", "lower bound, ms", "time / lower bound")
    for name in names:
        for step, seconds, lower_bound in measure_kernels(
            adapters[name], config, throughput, device, num_tokens
        ):
            print_row(
                name,
                step,
                format_milliseconds(seconds),
                format_milliseconds(lower_bound),
                f"{seconds / lower_bound:.1f}",
            )


if __name__ == "__main__":
    main()
