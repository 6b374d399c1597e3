"""Defaults of the server client, in a module that `kvblend --help` can import quickly."""

DEFAULT_URL = "http://localhost:8000"
DEFAULT_TIMEOUT_SECONDS = 600
