"""How much a shared tier can hold, and how much can be written to it without an eviction."""

import math
import os
import shutil
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from kvblend.config import Settings
from kvblend.store.base import GIB, TierError, TierUnavailableError
from kvblend.store.database import translate_disk_errors
from kvblend.store.tiers.disk import MIN_FREE_BYTES, DiskTier
from kvblend.store.tiers.service import ServiceTier
from kvblend.store.tiers.service_protocol import TOKEN_VARIABLE


@dataclass(frozen=True)
class Capacity:
    total_bytes: float  # infinite without a limit
    free_bytes: float
    limit_name: str  # what determines `total_bytes`


UNLIMITED = Capacity(math.inf, math.inf, "no limit")


def get_disk_capacity(disk_path: str, disk_gib: float) -> Capacity:
    """It creates no file. Raises `TierError`."""
    with closing(DiskTier(disk_path, 0, is_read_only=True)) as tier, translate_disk_errors():
        used_bytes = tier.get_usage()[1]
        free_bytes = max(0, shutil.disk_usage(Path(disk_path).expanduser()).free - MIN_FREE_BYTES)
    if used_bytes + free_bytes < disk_gib * GIB:
        return Capacity(used_bytes + free_bytes, free_bytes, "the file system's free space")
    return Capacity(disk_gib * GIB, max(0, disk_gib * GIB - used_bytes), "disk_gib")


def get_service_capacity(disk_path: str, disk_bytes: int, redis_url: str | None) -> Capacity | None:
    """A service's disk has every chunk. A write also goes to its Redis, and could evict there."""
    capacity = get_disk_capacity(disk_path, disk_bytes / GIB)
    redis_capacity = get_redis_capacity(redis_url) if redis_url else UNLIMITED
    return redis_capacity and replace(
        capacity, free_bytes=min(capacity.free_bytes, redis_capacity.free_bytes)
    )


def fetch_service_capacity(settings: Settings) -> Capacity | None:
    """None if the service at `settings.store_url` does not report it. Raises `TierError`."""
    token = settings.store_token or os.environ.get(TOKEN_VARIABLE)
    with closing(ServiceTier(settings.store_url or "", token)) as tier:
        tier.check_connection()
        with suppress(TierError):  # an older service has no such route
            return msgspec.convert(tier.read_capacity(), Capacity | None)
    return None


def get_redis_capacity(url: str) -> Capacity | None:
    """None if the user may not run INFO. Raises `TierError`.

    Chunks spread evenly over a cluster, so its smallest node limits it. A few chunks can all go to
    one node, so `free_bytes` is that of the fullest.
    """
    from kvblend.store.tiers.redis_client import RedisClient

    with closing(RedisClient(url)) as client:
        try:
            with client.translate_errors():
                nodes = [node.info("memory") for node in client.get_primaries()]
        except TierUnavailableError:
            raise
        except TierError:
            return None
    limits = [node.get("maxmemory") or node.get("total_system_memory", 0) for node in nodes]
    if not all(limits):
        return None
    free_bytes = min(limit - node["used_memory"] for limit, node in zip(limits, nodes, strict=True))
    has_maxmemory = all(node.get("maxmemory") for node in nodes)
    limit_name = "maxmemory" if has_maxmemory else "its machine's memory, without maxmemory"
    return Capacity(min(limits) * len(nodes), max(0, free_bytes), limit_name)
