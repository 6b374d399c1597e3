from functools import partial
from types import SimpleNamespace

from kvblend.store.base import TierStats
from kvblend.usage import SkipReason, build_usage


def make_stats():
    from kvblend_vllm.metrics import KVBlendConnectorStats

    return KVBlendConnectorStats()


def test_aggregation_adds_counters_and_keeps_the_last_gauge_without_changing_its_inputs():
    first, second = make_stats(), make_stats()
    first.record_request(build_usage(100, None, 80, 8))
    first.record("indexed_chunks", 5)
    second.record_request(build_usage(50, SkipReason.NO_MATCH))
    second.record("indexed_chunks", 3)
    before = first.reduce()
    assert first.aggregate(second).reduce() == {
        "kvblend_blended": 1,
        "kvblend_no_match": 1,
        "kvblend_prompt_tokens": 150,
        "kvblend_matched_tokens": 80,
        "kvblend_recomputed_tokens": 8,
        "kvblend_indexed_chunks": 3,
    }
    assert first.reduce() == before


def test_tier_totals_are_recorded_as_increments():
    stats = make_stats()
    previous = {"host": TierStats(bytes=9, hits=2, hit_bytes=20)}
    current = {"host": TierStats(bytes=4, hits=5, hit_bytes=50), "disk": TierStats(errors=1)}
    stats.record_tiers(current, previous)
    assert stats.data == {
        "tier_bytes": {"host": 4, "disk": 0},
        "tier_hits": {"host": 3, "disk": 0},
        "tier_hit_bytes": {"host": 30, "disk": 0},
        "tier_errors": {"host": 0, "disk": 1},
    }


def test_every_counter_series_starts_at_zero_and_no_gauge_does():
    from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

    from kvblend_vllm.metrics import METRICS, KVBlendPromMetrics

    registry = CollectorRegistry()
    metric_types = {each: partial(each, registry=registry) for each in (Counter, Gauge, Histogram)}
    config = SimpleNamespace(kv_transfer_config=None)
    KVBlendPromMetrics(config, metric_types, ["engine"], {0: ["0"], 1: ["1"]})

    def get_value(name, **labels):
        return registry.get_sample_value(f"vllm:kvblend_{name}", {"engine": "1", **labels})

    for outcome in ("blended", *SkipReason):
        assert get_value("requests_total", outcome=outcome) == 0
    assert get_value("prompt_tokens_total") == get_value("audits_total", quality="high") == 0
    has_samples = {family.name: bool(family.samples) for family in registry.collect()}
    assert has_samples == {
        f"vllm:kvblend_{name}": not each.is_gauge for name, each in METRICS.items()
    }
