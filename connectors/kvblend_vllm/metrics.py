"""kvblend's metrics on vLLM's /metrics and in its periodic log line."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from kvblend.config import Quality
from kvblend.store.base import TierStats
from kvblend.usage import SkipReason, Usage


@dataclass(frozen=True)
class MetricSpec:
    help: str
    label: str | None = None
    label_values: Sequence[str] = ("",)  # of a counter: the series that start at 0
    is_gauge: bool = False


_REASONS = [reason.value for reason in SkipReason]
_TIERS = ("device", "host", "disk", "redis", "service", "s3")
METRICS = {
    "requests": MetricSpec(
        "Finished requests: blended, or why nothing was reused.", "outcome", ("blended", *_REASONS)
    ),
    "prompt_tokens": MetricSpec("Prompt tokens of finished requests."),
    "matched_tokens": MetricSpec(
        "Prompt tokens served from stored chunks, recomputed ones included."
    ),
    "recomputed_tokens": MetricSpec("Matched tokens that were recomputed."),
    "skipped_tokens": MetricSpec("Stored tokens that were not reused.", "reason", _REASONS),
    "forward_tokens": MetricSpec(
        "Tokens of kvblend's own forward passes: blends, encodes and audits.",
        "queue",
        ("request_path", "background"),
    ),
    "phase_seconds": MetricSpec(
        "Time in each phase of a blend, waiting included.",
        "phase",
        ("load", "place", "select", "repair"),
    ),
    "stored_chunks": MetricSpec(
        "Chunks saved to the tiers: stored, learned or failed.",
        "outcome",
        ("stored", "learned", "failed"),
    ),
    "tier_hits": MetricSpec("Chunks loaded from each tier by TP rank 0.", "tier", _TIERS),
    "tier_hit_bytes": MetricSpec("Bytes loaded from each tier by TP rank 0.", "tier", _TIERS),
    "tier_errors": MetricSpec(
        "Errors of each tier; each caused a miss or a failed write.", "tier", _TIERS
    ),
    "tier_bytes": MetricSpec(
        "Bytes that TP rank 0 holds in each memory tier.", "tier", is_gauge=True
    ),
    "indexed_chunks": MetricSpec("Chunks that a prompt can match.", is_gauge=True),
    "audits": MetricSpec(
        "Blends that were compared with full prefill.", "quality", get_args(Quality)
    ),
    "audit_divergence": MetricSpec(
        "Sum of the audits' mean KL from full prefill, in nats.", "quality", get_args(Quality)
    ),
    "repair_boost": MetricSpec(
        "Factor by which audits scaled the budget.", "quality", is_gauge=True
    ),
}


@dataclass
class KVBlendConnectorStats(KVConnectorStats):
    """The values since the last report, as `data[metric][label value]`."""

    def record(self, name: str, value: float, label: str = "") -> None:
        series = self.data.setdefault(name, {})
        series[label] = value if METRICS[name].is_gauge else series.get(label, 0) + value

    def record_request(self, usage: Usage) -> None:
        self.record("requests", 1, usage.reason or "blended")
        for name in ("prompt_tokens", "matched_tokens", "recomputed_tokens"):
            self.record(name, getattr(usage, name))
        for reason, num_tokens in (usage.skipped_tokens or {}).items():
            self.record("skipped_tokens", num_tokens, reason)

    def record_audit(self, quality: str, kl_divergence: float, budget_multiplier: float) -> None:
        self.record("audits", 1, quality)
        self.record("audit_divergence", max(0, kl_divergence), quality)
        self.record("repair_boost", budget_multiplier, quality)

    def record_tiers(
        self, current: Mapping[str, TierStats], previous: Mapping[str, TierStats]
    ) -> None:
        for tier, stats in current.items():
            self.record("tier_bytes", stats.bytes, tier)
            for name in ("hits", "hit_bytes", "errors"):
                previous_total = getattr(previous.get(tier), name, 0)
                self.record(f"tier_{name}", getattr(stats, name) - previous_total, tier)

    def reset(self) -> None:
        self.data.clear()

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> KVBlendConnectorStats:
        # A new object: vLLM passes the same `data` to each of its loggers.
        total = KVBlendConnectorStats()
        for name, series in (*self.data.items(), *other.data.items()):
            for label, value in series.items():
                total.record(name, value, label)
        return total

    def reduce(self) -> dict[str, float]:
        requests = self.data.get("requests", {})
        summary = {f"kvblend_{outcome}": count for outcome, count in requests.items()}
        for name in ("prompt_tokens", "matched_tokens", "recomputed_tokens", "indexed_chunks"):
            if name in self.data:
                summary[f"kvblend_{name}"] = self.data[name][""]
        return summary


class KVBlendPromMetrics(KVConnectorPromMetrics):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._families = {}
        for name, metric in METRICS.items():
            labels = [*self._labelnames, *filter(None, [metric.label])]
            metric_type = self._gauge_cls if metric.is_gauge else self._counter_cls
            mode = {"multiprocess_mode": "mostrecent"} if metric.is_gauge else {}
            self._families[name] = metric_type(
                name=f"vllm:kvblend_{name}", documentation=metric.help, labelnames=labels, **mode
            )
        # `rate()` omits the first increment of a series that was never scraped at 0.
        zeros = {
            name: dict.fromkeys(metric.label_values, 0)
            for name, metric in METRICS.items()
            if not metric.is_gauge
        }
        for engine_idx in self.per_engine_labelvalues:
            self.observe(zeros, engine_idx)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine_labels = self.per_engine_labelvalues[engine_idx]
        for name, series in transfer_stats_data.items():
            for label, value in series.items():
                child = self._families[name].labels(*engine_labels, *filter(None, [label]))
                (child.set if METRICS[name].is_gauge else child.inc)(value)
