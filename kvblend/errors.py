"""The base classes of kvblend's errors."""


class KVBlendError(Exception):
    """An error whose message is for the user: it names the cause and, if any, the fix."""


class ConfigError(KVBlendError, ValueError):
    """A setting or a request option is unknown or out of range."""


class UnsupportedError(KVBlendError):
    """This model or engine configuration cannot be blended correctly."""
