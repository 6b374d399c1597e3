"""`kvblend doctor`."""

import re
from importlib.metadata import EntryPoint, EntryPoints, version

import torch

import kvblend.blend.attention  # noqa: F401  (so that it binds the real `entry_points`)
from tests.cli.helpers import run_doctor
from tests.utils.servers import Redis, Service


def test_versions_and_adapters_are_reported():
    exit_code, output_by_name = run_doctor()
    assert exit_code == 0
    assert output_by_name["torch"] == version("torch")
    assert list(output_by_name.values()).count("usable, and selected") == 1
    assert output_by_name["sdpa"].startswith("usable")
    if not torch.cuda.is_available():
        assert output_by_name["flash_attn"].startswith("not usable: it needs an NVIDIA GPU")


def test_a_named_adapter_must_be_usable():
    exit_code, output_by_name = run_doctor("--attention", "sdpa")
    assert (exit_code, output_by_name["sdpa"]) == (0, "usable, and selected")
    exit_code, output_by_name = run_doctor("--attention", "flash")
    assert exit_code == 1 and "no such adapter" in output_by_name["failed"]


def test_each_store_is_checked(tmp_path):
    with Redis(tmp_path) as redis, Service(tmp_path / "service") as service:
        tier_flags = ["--redis-url", redis.url, "--store-url", service.url]
        exit_code, output_by_name = run_doctor(*tier_flags, "--disk-path", tmp_path / "service")
        assert exit_code == 0
        assert [output_by_name[name] for name in ("disk", "redis", "service")] == ["reachable"] * 3

        redis.kill()
        exit_code, output_by_name = run_doctor(*tier_flags, "--disk-path", tmp_path / "mistyped")
        assert exit_code == 1
        assert output_by_name["service"] == "reachable"
        assert output_by_name["redis"].startswith("failed")
        assert "there is no store" in output_by_name["disk"]
        assert not (tmp_path / "mistyped").exists()


def test_a_malformed_url_is_reported():
    exit_code, output_by_name = run_doctor("--redis-url", "nonsense")
    assert exit_code == 1 and re.match("failed: .*redis_url", output_by_name["settings"])


def test_a_model_needs_the_transformers_connector(monkeypatch):
    entry_point = EntryPoint("transformers", "kvblend_missing_module", "kvblend.engines")
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: EntryPoints([entry_point]))
    exit_code, output_by_name = run_doctor("--model", "any")
    assert exit_code == 1
    assert output_by_name["connector"].endswith("pip install 'kvblend[transformers]'`")
