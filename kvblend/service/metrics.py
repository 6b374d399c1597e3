"""The Prometheus metrics at /metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvblend.service.limits import InflightBytesLimiter
from kvblend.service.storage import ServiceStorage

_TIER_METRICS = {  # by field of `TierStats`
    "chunks": (GaugeMetricFamily, "Chunks stored"),
    "bytes": (GaugeMetricFamily, "Bytes stored in RAM and on disk"),
    "hits": (CounterMetricFamily, "Chunks served"),
    "hit_bytes": (CounterMetricFamily, "Bytes served"),
    "errors": (CounterMetricFamily, "Calls that failed"),
}


class ServiceMetrics(Collector):
    def __init__(self, storage: ServiceStorage, limiter: InflightBytesLimiter) -> None:
        self._storage = storage
        self._limiter = limiter
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self.request_seconds = Histogram(
            "kvblend_service_request_seconds",
            "Request latency",
            ["route", "status"],
            buckets=(0.001, 0.01, 0.03, 0.1, 0.3, 1, 3, 10),
            registry=self._registry,
        )

    def render_text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats_by_tier = self._storage.get_stats()
        for field, (family_type, description) in _TIER_METRICS.items():
            family = family_type(f"kvblend_service_{field}", description, labels=["tier"])
            for name, stats in stats_by_tier.items():
                family.add_metric([name], getattr(stats, field))
            yield family
        description = "Bytes of chunks that are being received or sent"
        yield GaugeMetricFamily(
            "kvblend_service_transit_bytes", description, self._limiter.used_bytes
        )
