"""The service's start-up options."""

import re
from dataclasses import dataclass, field

from kvblend.errors import ConfigError
from kvblend.store.tiers.service_protocol import TOKEN_PATTERN, TOKEN_VARIABLE, is_loopback


@dataclass(frozen=True, kw_only=True)
class ServiceOptions:
    host: str
    port: int
    disk_path: str
    disk_bytes: int
    ram_bytes: int
    tenant_bytes: int | None
    max_chunk_bytes: int
    ttl_seconds: float | None
    redis_url: str | None = field(repr=False)
    s3_url: str | None = field(default=None, repr=False)
    token: str | None = field(repr=False)
    tls_cert: str | None
    tls_key: str | None

    def __post_init__(self) -> None:
        if not self.token and not is_loopback(self.host):
            raise ConfigError(
                f"{self.host!r} is not a loopback address, and stored KV is as sensitive as its "
                f"text: set {TOKEN_VARIABLE} to a secret first"
            )
        if self.token and not re.fullmatch(TOKEN_PATTERN, self.token):
            raise ConfigError(f"{TOKEN_VARIABLE} must be printable ASCII without spaces")
        if self.tls_key and not self.tls_cert:
            raise ConfigError("--tls-key requires --tls-cert")
