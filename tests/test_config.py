import pytest

from kvblend.config import Options, Settings, parse_config
from kvblend.errors import ConfigError


def test_defaults():
    settings, options = parse_config(Settings, {}), parse_config(Options, {})
    assert (settings.quality, settings.has_shared_tier) == ("balanced", False)
    assert (options.enabled, options.store, options.explain) == (True, False, False)


@pytest.mark.parametrize("key", ["disk_path", "redis_url", "store_url", "s3_url"])
def test_shared_tiers(key):
    assert parse_config(Settings, {key: "somewhere"}).has_shared_tier


@pytest.mark.parametrize(
    ("config_type", "key", "value"),
    [
        (Settings, "host_gb", 1),
        (Settings, "host_gib", -1),
        (Settings, "host_gib", float("inf")),
        (Settings, "device_gib", "1"),
        (Settings, "quality", "best"),
        (Settings, "ttl_seconds", 0),
        (Options, "enabled", "false"),
        (Options, "recompute_ratio", 1.01),
        (Options, "recompute_ratio", float("nan")),
        (Options, "recompute_ratio", True),
        (Options, "selector", ["question"]),
        (Options, "host_gib", 1),
    ],
)
def test_an_error_names_the_key(config_type, key, value):
    with pytest.raises(ConfigError, match=key):
        parse_config(config_type, {key: value})


@pytest.mark.parametrize("raw", [None, [], "fast", 1, {1: 2}, {"x" * 10**6: 1}], ids=type)
def test_any_other_input_gets_a_short_error(raw):
    with pytest.raises(ConfigError) as raised:
        parse_config(Options, raw)
    assert len(str(raised.value)) < 400


@pytest.mark.parametrize("raw", [{"quality": "\ud800"}, {"\ud800": 1}])
def test_text_that_is_not_unicode_is_a_config_error(raw):
    with pytest.raises(ConfigError):
        parse_config(Options, raw)


def test_a_long_value_does_not_hide_its_key():
    with pytest.raises(ConfigError, match="quality"):
        parse_config(Options, {"quality": "x" * 1000})
