"""Starting and stopping the service."""

import asyncio
import ctypes
import signal
import ssl
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from aiohttp import web

from kvblend.errors import ConfigError
from kvblend.service.api import ServiceApi
from kvblend.service.options import ServiceOptions
from kvblend.service.storage import ServiceStorage
from kvblend.store.tiers.disk import DiskTier
from kvblend.store.tiers.factory import open_redis, open_s3
from kvblend.store.tiers.service_protocol import KEEPALIVE_TIMEOUT_SECONDS

SHUTDOWN_TIMEOUT_SECONDS = 10  # for the active requests
_NUM_THREADS = 32
_MALLOC_OPTIONS = {-1: 2**26, -3: 2**22}  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, in bytes


def serve(options: ServiceOptions, on_ready: Callable[[str], None]) -> None:
    """Run until SIGINT or SIGTERM. Calls `on_ready` with the URL once the socket is listening."""
    _configure_malloc()
    ssl_context = _create_ssl_context(options)
    secondaries = [
        open_tier(url, options.ttl_seconds)
        for open_tier, url in ((open_redis, options.redis_url), (open_s3, options.s3_url))
        if url
    ]
    disk = DiskTier(
        options.disk_path, options.disk_bytes, options.ttl_seconds, options.tenant_bytes
    )
    with closing(ServiceStorage(options.ram_bytes, disk, secondaries)) as storage:
        asyncio.run(_run_server(ServiceApi(storage, options), options, ssl_context, on_ready))


async def _run_server(
    api: ServiceApi,
    options: ServiceOptions,
    ssl_context: ssl.SSLContext | None,
    on_ready: Callable[[str], None],
) -> None:
    loop, stopped = asyncio.get_running_loop(), asyncio.Event()
    loop.set_default_executor(ThreadPoolExecutor(_NUM_THREADS))
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(signal_number, stopped.set)
    runner = web.AppRunner(
        api.build_application(),
        access_log=None,
        auto_decompress=False,
        keepalive_timeout=KEEPALIVE_TIMEOUT_SECONDS,
        lingering_time=2,  # so that a client that is still sending can read the error response
        read_bufsize=2**19,
        shutdown_timeout=1,
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, options.host, options.port, ssl_context=ssl_context).start()
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"cannot listen on {options.host}:{options.port}: {error}") from None
        host = f"[{options.host}]" if ":" in options.host else options.host
        on_ready(f"{'https' if ssl_context else 'http'}://{host}:{runner.addresses[0][1]}")
        await stopped.wait()
        with suppress(TimeoutError):
            await asyncio.wait_for(api.drain_requests(), SHUTDOWN_TIMEOUT_SECONDS)
    finally:
        await runner.cleanup()


def _configure_malloc() -> None:
    """Make glibc reuse the memory of socket reads, which it would unmap and fault in each time."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, value in _MALLOC_OPTIONS.items():
            mallopt(option, value)


def _create_ssl_context(options: ServiceOptions) -> ssl.SSLContext | None:
    if not options.tls_cert:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(options.tls_cert, options.tls_key)
    except OSError as error:
        raise ConfigError(f"cannot load --tls-cert and --tls-key: {error}") from None
    return context
