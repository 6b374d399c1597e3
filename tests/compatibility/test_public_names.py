"""Settings, options, responses, metrics and Python names that version 0.1.0 published.

Names are in strings, so that renaming an identifier does not also update its test.
"""

import ast
import inspect
import json
import pkgutil
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from kvblend.blend.pages import Pages
from kvblend.config import Options, Settings, parse_config
from kvblend.store.base import TierStats
from kvblend.usage import SKIP_REASON_DESCRIPTIONS, SkipReason, Usage
from tests.compatibility.format_v1 import IDENTIFIERS

SETTINGS = {
    "quality": ["fast", "balanced", "high"],
    "learn": [False],
    "audit_share": [0.5],
    "attention": ["sdpa"],
    "device_gib": [1],
    "host_gib": [1],
    "disk_path": ["chunks"],
    "disk_gib": [1],
    "redis_url": ["redis://127.0.0.1"],
    "store_url": ["http://127.0.0.1"],
    "store_token": ["token"],
    "codec": ["lossless", "int8"],
    "ttl_seconds": [60],
}
OPTIONS = {
    "enabled": [False],
    "quality": ["fast", "balanced", "high"],
    "recompute_ratio": [0.5],
    "selector": ["question", "cacheblend", "cacheblend-gradual", "heads", "none"],
    "preamble": ["passage", "bos"],
    "store": [True],
    "explain": [True],
}
USAGE = {
    "prompt_tokens": 100,
    "matched_tokens": 80,
    "recomputed_tokens": 10,
    "reason": "no_match",
    "error": "message",
    "document": "id",
    "stored_tokens": 80,
    "stored_bytes": 1024,
    "explanation": {
        "spans": [{"start": 4, "end": 84, "tier": "disk", "document": "id"}],
        "repaired": [4],
        "scores": [0.5],
        "prefix_cached": 0,
        "seconds": {"load": 0.25},
    },
}
# Sample name after `vllm:kvblend_`, labels, value.
METRIC_SAMPLES = [
    ("requests_total", {"outcome": "blended"}, 1),
    ("prompt_tokens_total", {}, 100),
    ("matched_tokens_total", {}, 80),
    ("recomputed_tokens_total", {}, 10),
    ("tier_bytes", {"tier": "host"}, 2),
    ("tier_hits_total", {"tier": "host"}, 3),
    ("tier_hit_bytes_total", {"tier": "host"}, 4),
    ("tier_errors_total", {"tier": "host"}, 5),
    ("phase_seconds_total", {"phase": "load"}, 1),
    ("stored_chunks_total", {"outcome": "stored"}, 1),
    ("indexed_chunks", {}, 1),
    ("audits_total", {"quality": "fast"}, 1),
    ("audit_divergence_total", {"quality": "fast"}, 1),
    ("repair_boost", {"quality": "fast"}, 1),
]
# Import path, and the leading parameters of its signature.
SIGNATURES = {
    "kvblend_transformers:KVBlend": "model tokenizer max_positions",
    "kvblend_transformers:KVBlend.store": "self document cache_salt",
    "kvblend_transformers:KVBlend.prefill": "self input_ids cache_salt",
    "kvblend_transformers:KVBlend.close": "self",
    "kvblend_transformers:Prefill": "cache usage",
    "kvblend.bench.cases:read_cases": "path",
    "kvblend.bench.metrics:score": "metric answer references",
    "kvblend.blend.attention:AttentionSpec": "heads kv_heads head_size scale window soft_cap",
    "kvblend.blend.attention:Attention": "pages positions",
    "kvblend.blend.attention:Attention.why_unusable": "spec dtype device",
    "kvblend.blend.attention:Attention.attend": "self layer spec queries out",
    "kvblend.blend.attention:Attention.received": "self layer spec queries",
    "kvblend.blend.attention:Attention.place": "pages start kv rotation",
}
SKIP_REASONS = """no_match prefix_cached not_faster slow_store repeated_prefix look_alike
load_failed other_connector needs_every_position not_plain_text disabled bad_option"""
# Values that only an engine or an uncommon input produces, by the package that emits them.
STRING_VALUES = {
    "kvblend_vllm": "stored,learned,failed",
    "kvblend.store": "device,host,disk,redis,service",
    "kvblend.warm": "too short,other file type,unreadable,too large",
}


@pytest.mark.parametrize(("struct_type", "fields"), [(Settings, SETTINGS), (Options, OPTIONS)])
def test_setting_and_option_names_and_values(struct_type, fields):
    for name, values in fields.items():
        for value in values:
            assert msgspec.to_builtins(parse_config(struct_type, {name: value}))[name] == value


def test_response_fields():
    assert json.loads(msgspec.json.encode(msgspec.convert(USAGE, Usage))) == USAGE


def test_skip_reason_values_each_have_a_description():
    assert set(SkipReason) == set(SKIP_REASON_DESCRIPTIONS) >= set(SKIP_REASONS.split())


def test_phase_names(model, tokenizer):
    with pkgutil.resolve_name("kvblend_transformers:KVBlend")(model, tokenizer) as blend:
        blend.store(IDENTIFIERS["text"])
        prompt = tokenizer.encode(f"Context:\n{IDENTIFIERS['text']}What does the linker do?")
        usage = msgspec.to_builtins(blend.prefill(prompt, recompute_ratio=0.2, explain=True).usage)
    assert usage["explanation"]["seconds"].keys() >= {"load", "place", "select", "repair"}


def test_connector_name_and_metrics():
    from vllm.config import KVTransferConfig
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    entry_points(group="vllm.general_plugins")["kvblend"].load()()
    transfer_config = KVTransferConfig(kv_connector="KVBlendConnector", kv_role="kv_both")
    connector = KVConnectorFactory.get_connector_class(transfer_config)
    registry = CollectorRegistry()
    metric_types = {cls: partial(cls, registry=registry) for cls in (Counter, Gauge, Histogram)}
    config = SimpleNamespace(kv_transfer_config=transfer_config)
    exporter = connector.build_prom_metrics(config, metric_types, ["engine"], {0: ["0"]})
    stats = connector.build_kv_connector_stats()
    stats.record_request(msgspec.convert(USAGE | {"reason": None}, Usage))
    stats.record_tiers({"host": TierStats(1, 2, 3, 4, 5)}, {})
    for name, labels, value in METRIC_SAMPLES[8:]:
        stats.record(name.removesuffix("_total"), value, *labels.values())
    exporter.observe(stats.data)
    for name, labels, expected in METRIC_SAMPLES:
        actual = registry.get_sample_value(f"vllm:kvblend_{name}", labels | {"engine": "0"})
        assert actual == expected, name


@pytest.mark.parametrize("package_name", STRING_VALUES)
def test_label_values_are_in_the_source(package_name):
    paths = Path(import_module(package_name).__file__).parent.rglob("*.py")
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_bytes())))
    constants = {node.value for node in nodes if isinstance(node, ast.Constant)}
    assert not set(STRING_VALUES[package_name].split(",")) - constants


@pytest.mark.parametrize("import_path", SIGNATURES)
def test_import_paths_and_parameter_names(import_path):
    expected = SIGNATURES[import_path].split()
    parameters = inspect.signature(pkgutil.resolve_name(import_path)).parameters
    assert list(parameters)[: len(expected)] == expected


def test_names_that_the_examples_use(tmp_path):
    assert issubclass(pkgutil.resolve_name("kvblend.errors:KVBlendError"), Exception)
    rows = [{"passages": ["A\n\nb"]}, {"ctxs": [{"title": "A", "text": "b"}]}]
    path = tmp_path / "cases.json"
    path.write_text(json.dumps([row | {"question": "c", "answers": ["d"]} for row in rows]))
    cases = pkgutil.resolve_name("kvblend.bench.cases:read_cases")(path)
    actual = map(attrgetter("passages", "question", "answers"), cases)
    assert list(actual) == [(("A\n\nb",), "c", ("d",))] * 2


def test_adapter_names_and_attributes():
    adapters = entry_points(group="kvblend.attention")
    assert adapters.names >= {"triton", "matmul", "sdpa", "flash_attn", "xformers"}
    base = pkgutil.resolve_name("kvblend.blend.attention:Attention")
    # A further abstract method would break third-party adapters.
    assert base.__abstractmethods__ == {"why_unusable", "attend"}
    adapter = adapters["sdpa"].load()(
        Pages.from_contiguous(torch.zeros(1, 2, 1, 8, 16)), np.array([2, 5])
    )
    read, keys, values, end = attrgetter("pages.read", "pages.keys", "pages.values", "end")(adapter)
    assert read(keys[0], end).shape == read(values[0], end).shape == (6, 1, 16)
    priority, *positions = attrgetter("priority", "positions", "device_positions")(adapter)
    assert isinstance(priority, int)
    assert [array.tolist() for array in positions] == [[2, 5], [2, 5]]
