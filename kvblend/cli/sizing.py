"""The `Sizing` section of `kvblend doctor`: a corpus's size, and each tier's capacity and speed."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from msgspec.structs import replace

from kvblend.bench.prefill_rate import PROMPT_TOKENS, measure_matmul_flops, measure_server_rate
from kvblend.chunk import MAX_CHUNK_TOKENS
from kvblend.config import Options, Settings
from kvblend.errors import KVBlendError
from kvblend.matching.namespace import build_namespaces
from kvblend.planning.budget import estimate_num_recompute_tokens
from kvblend.store.base import GIB
from kvblend.store.capacity import (
    UNLIMITED,
    Capacity,
    fetch_service_capacity,
    get_disk_capacity,
    get_redis_capacity,
)
from kvblend.store.probe import ChunkFormat, count_probe_chunks, measure_load_rate
from kvblend.warm.corpus import Corpus
from kvblend.warm.corpus_size import CorpusSize, measure_corpus
from kvblend.warm.line_ends import LineEnds
from kvblend.warm.sources import Source

if TYPE_CHECKING:
    from kvblend_transformers.verdict import Verdict

_TIER_SETTINGS = {"disk": "disk_path", "redis": "redis_url", "service": "store_url", "s3": "s3_url"}


@dataclass(frozen=True, kw_only=True)
class SizingRequest:
    """The values of the command's options."""

    model: str
    max_positions: int | None
    sources: Sequence[Path]
    field: str
    line_ends: LineEnds
    settings: Settings
    tp_size: int
    url: str | None
    api_key: str | None
    prefill_rate: float | None


class SizingReport:
    """Calls `print_row` with a row's name and text as soon as it has them."""

    def __init__(
        self,
        request: SizingRequest,
        connector: Any,
        device: torch.device,
        print_row: Callable[[str, str], None],
    ) -> None:
        """Raises `KVBlendError` if the model's config cannot be read, or describes no layers."""
        self._request, self._device, self._print_row = request, device, print_row
        self._check = connector.check
        self._verdict: Verdict = self._check.check_config(request.model, request.max_positions)
        if not self._verdict.layers:
            raise KVBlendError(f"the model's size is unknown: {self._verdict.reason}")
        self._get_format(MAX_CHUNK_TOKENS)  # rejects `tp_size` before the corpus is read

    def print_rows(self) -> bool:
        """Returns whether no tier failed. Raises `KVBlendError` for any other failure."""
        settings, tp_size = self._request.settings, self._request.tp_size
        corpus = self._measure_corpus()
        counts = Counter(map(len, corpus.sample_chunks + corpus.sample_excerpts))
        formats = [(self._get_format(length), count) for length, count in counts.items()]
        scale = corpus.scale * tp_size
        memory_bytes = scale * sum(each.memory_bytes * count for each, count in formats)
        shared_bytes = scale * sum(each.record_bytes * count for each, count in formats)
        size = f"{_format_bytes(shared_bytes)} with the {settings.codec} codec"
        if settings.codec == "int8":
            size += f" in a shared tier, and {_format_bytes(memory_bytes)} in memory"
        self._print_row("size", size + f", for {tp_size} TP ranks together" * (tp_size > 1))
        prefill_rate = self._get_prefill_rate(corpus)
        mean_format = self._get_format(round(corpus.num_tokens / corpus.num_chunks))
        tier_names = [name for name, key in _TIER_SETTINGS.items() if getattr(settings, key)]
        has_failed = False
        for name in ["host"] * bool(settings.host_gib) + tier_names:
            try:
                capacity = self._get_capacity(name)
                num_bytes = memory_bytes if name == "host" else shared_bytes
                self._print_row(f"{name} size", describe_fit(num_bytes, capacity))
                speed = self._describe_speed(name, capacity, mean_format, prefill_rate)
            except KVBlendError as error:
                speed, has_failed = f"failed: {error}", True
            self._print_row(f"{name} speed", speed)
        return not has_failed

    def _get_format(self, num_tokens: int) -> ChunkFormat:
        shapes = self._verdict.get_chunk_shapes(num_tokens, self._request.tp_size)
        return ChunkFormat(num_tokens, shapes, self._verdict.dtype, self._request.settings.codec)

    def _measure_corpus(self) -> CorpusSize:
        request = self._request
        tokenizer = self._check.load_tokenizer(request.model)
        max_model_len = self._verdict.max_model_len or 2 * MAX_CHUNK_TOKENS
        namespaces = build_namespaces(None, tokenizer, max_model_len, request.settings.codec)
        corpus = measure_corpus(
            Corpus(list(map(Source, request.sources)), request.field),
            request.line_ends,
            tokenizer,
            namespaces["passage"].max_chunk_tokens,
            tp_size=request.tp_size,
            is_recurrent=any(layer.recurrent for layer in self._verdict.layers),
        )
        text = (
            f"{corpus.num_texts:,} documents, {corpus.num_tokens:,} tokens in "
            f"{corpus.num_chunks:,} chunks"
        )
        if corpus.sample_excerpts:
            text += f", plus {corpus.num_excerpt_chunks:,} excerpt chunks"
        if corpus.num_sampled_texts < corpus.num_texts:
            text += f", estimated from a sample of {corpus.num_sampled_texts:,} documents"
        self._print_row("corpus", text)
        if skipped := [f"{reason}: {count:,}" for reason, count in corpus.skipped.items()]:
            self._print_row("skipped", ", ".join(skipped))
        return corpus

    def _get_prefill_rate(self, corpus: CorpusSize) -> float:
        request = self._request
        if request.prefill_rate:
            rate, source = request.prefill_rate, "from --prefill-rate"
        elif request.url:
            token_ids = np.concatenate(corpus.sample_chunks)
            rate, model, num_tokens = measure_server_rate(request.url, request.api_key, token_ids)
            source = f"measured on {model} with {num_tokens:,}-token prompts"
        else:
            flops = self._check.count_prefill_flops(request.model, PROMPT_TOKENS)
            device_flops = measure_matmul_flops(self._device, self._verdict.dtype)
            rate = request.tp_size * device_flops / flops
            source = (
                f"an estimate from {flops / 1e9:,.2f} GFLOP per token and {request.tp_size} x "
                f"{device_flops / 1e9:,.0f} GFLOP/s of matmul on {self._device}; "
                "pass --url to measure it"
            )
        self._print_row("prefill", f"{rate:,.0f} tokens/s, {source}")
        return rate

    def _get_capacity(self, tier_name: str) -> Capacity | None:
        settings = self._request.settings
        match tier_name:
            case "host":
                num_bytes = settings.host_gib * GIB * self._request.tp_size
                return Capacity(num_bytes, math.inf, "host_gib of all workers")
            case "disk":
                return get_disk_capacity(settings.disk_path or "", settings.disk_gib)
            case "redis":
                return get_redis_capacity(settings.redis_url or "")
            case "service":
                return fetch_service_capacity(settings)
        return UNLIMITED

    def _describe_speed(
        self, tier_name: str, capacity: Capacity | None, chunk: ChunkFormat, prefill_rate: float
    ) -> str:
        settings, is_shared = self._request.settings, tier_name != "host"
        if settings.read_only and is_shared:
            return "not measured: read_only forbids writing probe chunks"
        if capacity is None:
            return "not measured: its free space is unknown, so probe chunks could evict others"
        if not (num_chunks := count_probe_chunks(chunk, capacity.free_bytes)):
            return "not measured: it is so full that a probe chunk could evict others"
        other_tiers = {key: None for name, key in _TIER_SETTINGS.items() if name != tier_name}
        rate = measure_load_rate(replace(settings, **other_tiers), chunk, num_chunks, self._device)
        # The ranks share a tier's bandwidth, but each has its own link to its device.
        rate /= self._request.tp_size if is_shared else 1
        return describe_rate(rate, prefill_rate, Options(quality=settings.quality))


def describe_fit(num_bytes: float, capacity: Capacity | None) -> str:
    if capacity is None:
        return "unknown: the server does not report its capacity"
    if capacity.total_bytes == math.inf:
        return "holds the corpus: it has no capacity limit"
    limit = f"{_format_bytes(capacity.total_bytes)} ({capacity.limit_name})"
    if num_bytes <= capacity.total_bytes:
        return f"holds the corpus, which takes {num_bytes / capacity.total_bytes:.1%} of {limit}"
    percentage = math.floor(1000 * capacity.total_bytes / num_bytes) / 10
    return f"too small: {limit} hold {percentage:g}% of the corpus"


def describe_rate(load_rate: float, prefill_rate: float, options: Options) -> str:
    """A blend loads every token, and then recomputes some of them."""
    recompute_ratio = estimate_num_recompute_tokens(PROMPT_TOKENS, options) / PROMPT_TOKENS
    time_ratio = prefill_rate / load_rate + recompute_ratio
    if time_ratio < 1:
        return (
            f"beats prefill: it loads {load_rate:,.0f} tokens/s, so a blend takes about "
            f"{time_ratio:.0%} of prefill's time"
        )
    return (
        f"does not beat prefill: it loads {load_rate:,.0f} tokens/s, and would need "
        f"{prefill_rate / (1 - recompute_ratio):,.0f}"
    )


def _format_bytes(num_bytes: float) -> str:
    exponent = min(4, max(2, int(math.log(max(num_bytes, 1), 1024))))
    return f"{num_bytes / 1024**exponent:,.1f} {'MGT'[exponent - 2]}iB"
