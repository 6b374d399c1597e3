"""The commands and settings of docs/kubernetes/fleet.yaml, on loopback instead of a cluster."""

import json
from pathlib import Path

import pytest
import yaml

from tests.store.helpers import load_and_get_tier
from tests.utils.samples import make_chunk
from tests.utils.servers import Redis, Service

pytestmark = pytest.mark.s3

MANIFEST_PATH = Path(__file__).parents[2] / "docs/kubernetes/fleet.yaml"


def read_arguments(container_name, replacements):
    text = MANIFEST_PATH.read_text().replace("$(REDIS_PASSWORD)", "password")
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    (container,) = (
        item["spec"]["template"]["spec"]["containers"][0]
        for item in yaml.safe_load_all(text)
        if item["kind"] != "Service" and item["metadata"]["name"] == container_name
    )
    return container["args"]


def test_a_chunk_is_saved_to_all_three_tiers_and_loaded_from_each(
    tmp_path, make_empty_tier_settings, open_store, monkeypatch
):
    monkeypatch.setenv("KVBLEND_STORE_TOKEN", "token")
    redis = Redis(tmp_path, *read_arguments("redis", {}))
    redis.admin.connection_pool.connection_kwargs["password"] = "password"
    replacements = {"=0.0.0.0": "=127.0.0.1", "--disk-path=/data, ": ""}
    with redis, Service(tmp_path, *read_arguments("store", replacements), token="token") as service:
        urls = {
            "@redis:6379": f"@127.0.0.1:{redis.port}",
            "http://store:8470": service.url,
            "s3://BUCKET/kvblend": make_empty_tier_settings("s3")["s3_url"],
        }
        settings = json.loads(read_arguments("engine", urls)[-1])["kv_connector_extra_config"]
        store = open_store(host_gib=0, **settings)
        assert store.save(make_chunk(1)).result() == {}
        assert load_and_get_tier(store, 1) == "redis"
        redis.admin.flushall()
        assert load_and_get_tier(store, 1) == "service"
    assert load_and_get_tier(store, 1) == "s3"
