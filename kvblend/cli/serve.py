"""`kvblend serve`."""

import logging
import math
import os
from typing import Annotated

import typer
from typer import Option

from kvblend.cli.command import check_variable_not_empty
from kvblend.cli.common import exit_on_error
from kvblend.errors import ConfigError

# Independent of XDG_CACHE_HOME, since existing stores are at this path.
_DEFAULT_DISK_PATH = "~/.cache/kvblend"


def _validate_positive(value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and 0 < value <= 10**9):
        raise typer.BadParameter(f"must be above 0 and at most 1e9, got {value:g}")
    return value


def _validate_non_negative(value: float) -> float | None:
    return value and _validate_positive(value)


def run_service(
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = 8470,
    host: Annotated[
        str, Option(help="An address other than loopback needs a token.")
    ] = "127.0.0.1",
    disk_path: Annotated[str, Option(help="A directory on a local disk.")] = _DEFAULT_DISK_PATH,
    disk_gib: Annotated[
        float, Option(callback=_validate_positive, help="The disk tier's capacity.")
    ] = 64,
    ram_gib: Annotated[
        float, Option(callback=_validate_non_negative, help="The RAM cache's capacity.")
    ] = 4,
    tenant_gib: Annotated[
        float | None, Option(callback=_validate_positive, help="Each tenant's quota on disk.")
    ] = None,
    max_chunk_gib: Annotated[
        float, Option(callback=_validate_positive, help="The maximum size of a chunk.")
    ] = 2,
    ttl_seconds: Annotated[
        float | None, Option(callback=_validate_positive, help="A chunk's TTL, from its last save.")
    ] = None,
    redis_url: Annotated[
        str | None, Option(envvar="KVBLEND_REDIS_URL", help="A Redis to use as a secondary tier.")
    ] = None,
    s3_url: Annotated[
        str | None, Option(envvar="KVBLEND_S3_URL", help="An S3 bucket to use as a secondary tier.")
    ] = None,
    tls_cert: Annotated[str | None, Option(help="A PEM certificate chain, for HTTPS.")] = None,
    tls_key: Annotated[
        str | None, Option(help="The PEM private key, if not in --tls-cert.")
    ] = None,
) -> None:
    """Run a KV store that engines share. If KVBLEND_STORE_TOKEN is set, clients must send it."""
    from kvblend.service.options import ServiceOptions
    from kvblend.store.base import GIB
    from kvblend.store.tiers.service_protocol import TOKEN_VARIABLE

    logging.basicConfig(format="%(asctime)s %(message)s")
    with exit_on_error():
        check_variable_not_empty(TOKEN_VARIABLE)
        options = ServiceOptions(
            host=host,
            port=port,
            disk_path=disk_path,
            disk_bytes=int(disk_gib * GIB),
            ram_bytes=int(ram_gib * GIB),
            tenant_bytes=None if tenant_gib is None else int(tenant_gib * GIB),
            max_chunk_bytes=int(max_chunk_gib * GIB),
            ttl_seconds=ttl_seconds,
            redis_url=redis_url,
            s3_url=s3_url,
            token=os.environ.get(TOKEN_VARIABLE),
            tls_cert=tls_cert,
            tls_key=tls_key,
        )
        try:
            from kvblend.service import server
        except ImportError as error:
            raise ConfigError(f"{error}: pip install 'kvblend[service]'") from None
        server.serve(options, lambda url: typer.echo(f"kvblend is serving at {url}"))
