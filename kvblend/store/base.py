"""The errors of a tier, and the results that the store returns to an engine."""

from dataclasses import dataclass
from typing import Literal

from kvblend.chunk import Chunk, ChunkInfo
from kvblend.errors import KVBlendError

GIB = 2**30


class TierError(KVBlendError):
    """An operation on a tier failed."""


class TierFullError(TierError):
    """The tier is available, but has too little free capacity for the chunk."""


class CorruptChunkError(TierError):
    """A chunk's stored bytes are missing, malformed or those of another chunk."""


class TierUnavailableError(TierError):
    """The tier is unreachable or timed out, so further calls would probably time out too."""


@dataclass(frozen=True)
class CacheEvent:
    info: ChunkInfo
    kind: Literal["added", "evicted", "deleted"]


@dataclass(frozen=True)
class LoadResult:
    chunk: Chunk
    tier: str  # "device", "host", "disk", "redis", "service" or "s3"


@dataclass(frozen=True)
class TierStats:
    """The field names are part of the metric names."""

    # Current usage.
    chunks: int = 0
    bytes: int = 0
    # Totals since start-up.
    hits: int = 0
    hit_bytes: int = 0
    errors: int = 0
