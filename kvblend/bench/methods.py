"""The methods that a benchmark compares. Each is a set of request options."""

from kvblend.config import Options, parse_config
from kvblend.errors import ConfigError

STOCK = "stock"
_PUBLISHED_RATIO = 0.15
_CACHEBLEND_OPTIONS = {"preamble": "bos", "recompute_ratio": _PUBLISHED_RATIO}
_OPTIONS_BY_METHOD: dict[str, dict[str, object]] = {
    STOCK: {"enabled": False},
    "fast": {"quality": "fast"},
    "balanced": {"quality": "balanced"},
    "high": {"quality": "high"},
    "cacheblend": {"selector": "cacheblend", **_CACHEBLEND_OPTIONS},
    "cacheblend-gradual": {"selector": "cacheblend-gradual", **_CACHEBLEND_OPTIONS},
    "heads": {"selector": "heads", "recompute_ratio": _PUBLISHED_RATIO},
    "none": {"selector": "none", "recompute_ratio": 0.0},
}


def parse_methods(text: str) -> dict[str, Options]:
    """Parse a list such as `fast,ratio=0.15,none+preamble=bos`. Stock always comes first."""
    names = [STOCK, *(name.strip() for name in text.split(","))]
    return {name: _parse_method(name) for name in names}


def _parse_method(name: str) -> Options:
    raw_options: dict[str, object] = {}
    for term in name.split("+"):
        key, _, value = term.partition("=")
        if term in _OPTIONS_BY_METHOD:
            raw_options |= _OPTIONS_BY_METHOD[term]
        elif key in ("selector", "preamble"):
            raw_options[key] = value
        elif key == "ratio":
            try:
                raw_options["recompute_ratio"] = float(value)
            except ValueError:
                raise ConfigError(
                    f"--methods: ratio must be a number from 0 to 1, got {value!r}"
                ) from None
        else:
            choices = ", ".join([*_OPTIONS_BY_METHOD, "ratio=R", "selector=S", "preamble=P"])
            raise ConfigError(f"--methods: unknown method {term!r}; choose from {choices}")
    return parse_config(Options, raw_options)
