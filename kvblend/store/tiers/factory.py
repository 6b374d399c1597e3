"""Creates the shared tiers that the settings configure."""

import os
from contextlib import closing

from kvblend.config import Settings
from kvblend.errors import ConfigError
from kvblend.store.base import GIB, TierError
from kvblend.store.tiers.disk import DiskTier
from kvblend.store.tiers.service import ServiceTier
from kvblend.store.tiers.service_protocol import TOKEN_VARIABLE
from kvblend.store.tiers.shared import SharedTier


def open_tiers(settings: Settings) -> list[SharedTier]:
    """In lookup order. Contacts no server, and may create the disk tier's directory."""
    tiers: list[SharedTier] = []
    if settings.disk_path:
        capacity_bytes = int(settings.disk_gib * GIB)
        tiers.append(
            DiskTier(
                settings.disk_path,
                capacity_bytes,
                settings.ttl_seconds,
                is_read_only=settings.read_only,
            )
        )
    if settings.redis_url:
        tiers.append(
            open_redis(settings.redis_url, settings.ttl_seconds, is_read_only=settings.read_only)
        )
    if settings.store_url:
        token = settings.store_token or os.environ.get(TOKEN_VARIABLE)
        tiers.append(ServiceTier(settings.store_url, token, is_read_only=settings.read_only))
    if settings.s3_url:
        tiers.append(
            open_s3(settings.s3_url, settings.ttl_seconds, is_read_only=settings.read_only)
        )
    return tiers


def open_redis(url: str, ttl: float | None, *, is_read_only: bool = False) -> SharedTier:
    try:
        from kvblend.store.tiers.redis import RedisTier
    except ImportError:
        raise ConfigError("kvblend setting `redis_url`: pip install 'kvblend[redis]'") from None
    return RedisTier(url, ttl, is_read_only=is_read_only)


def open_s3(url: str, ttl: float | None, *, is_read_only: bool = False) -> SharedTier:
    try:
        from kvblend.store.tiers.s3 import S3Tier
    except ImportError:
        raise ConfigError("kvblend setting `s3_url`: pip install 'kvblend[s3]'") from None
    return S3Tier(url, ttl, is_read_only=is_read_only)


def check_tiers(settings: Settings) -> dict[str, str | None]:
    """Contact each configured shared tier. Returns {tier name: error message, or None}."""
    errors: dict[str, str | None] = {}
    for tier in open_tiers(settings):
        with closing(tier):
            try:
                tier.check_connection()
                errors[tier.name] = None
            except TierError as error:
                errors[tier.name] = str(error)
    return errors
