"""A redis-py client for one server or a cluster, and zero-copy reads of large values."""

import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from kvblend.errors import ConfigError
from kvblend.store.base import TierError, TierFullError, TierUnavailableError

SOCKET_TIMEOUT_SECONDS = 2  # for each socket operation
_MAX_PIPELINED_PARTS = 4  # the server buffers each reply, and more would overflow its CPU cache
_FULL_MESSAGE = "Redis is full; set a maxmemory-policy that evicts"


class RedisClient:
    """Connects on first use, and detects whether the server belongs to a cluster."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._options: dict[str, Any] = {
            "protocol": 2,
            "socket_timeout": SOCKET_TIMEOUT_SECONDS,
            "socket_connect_timeout": SOCKET_TIMEOUT_SECONDS,
            "retry": Retry(NoBackoff(), 0),
        }
        self._lock = threading.Lock()
        self._client: Any = None
        try:
            self._seed_node = redis.Redis.from_url(url, **self._options)
            pool = self._seed_node.connection_pool
            pool.connection_class(**pool.connection_kwargs)  # rejects unknown options
            # redis-py silently defaults to localhost and database 0 if it cannot parse them.
            parts = urlsplit(url)
            is_tcp = parts.hostname and re.fullmatch("/?[0-9]*", parts.path)
            if not (is_tcp or parts.scheme == "unix") or "decode_responses" in parts.query:
                raise ValueError
        except ValueError, TypeError, redis.RedisError:
            raise ConfigError(  # redis-py's message can contain the password
                "kvblend setting `redis_url`: expected redis://[USER:PASSWORD@]HOST[:PORT][/DB], "
                "rediss://... or unix://PATH, with special characters percent-encoded and only "
                "redis-py's connection options after `?`"
            ) from None

    def connect(self) -> Any:
        """A `Redis` or a `RedisCluster`."""
        if client := self._client:
            return client
        try:
            hello = self._seed_node.execute_command("HELLO", 2)
        except redis.ResponseError as error:
            if "unknown command" not in str(error):
                raise
            raise TierError("the server has no HELLO command: use Redis 6.0 or later") from None
        client = self._seed_node
        if b"cluster" in hello:
            client = redis.RedisCluster.from_url(
                self._url,
                require_full_coverage=False,
                dynamic_startup_nodes=False,
                **self._options,
            )
        with self._lock:
            self._client = self._client or client
            return self._client

    @contextmanager
    def translate_errors(self) -> Iterator[Any]:
        """Yields the redis-py client, and re-raises its errors as `TierError`."""
        errors = redis.exceptions
        try:
            yield self.connect()
        except errors.OutOfMemoryError as error:
            raise TierFullError(_FULL_MESSAGE) from error
        except (errors.ClusterDownError, errors.RedisClusterException) as error:
            self.close()  # the next call rediscovers the nodes
            raise TierUnavailableError(f"Redis: {error}") from error
        except errors.ResponseError as error:
            # Inside a script, Redis 6 reports both as generic errors.
            if "OOM command" in str(error):
                raise TierFullError(_FULL_MESSAGE) from error
            if isinstance(error, errors.ReadOnlyError) or "READONLY" in str(error):
                self.close()  # after a failover, new connections reach the new primary
                raise TierUnavailableError(f"Redis: {error}") from error
            raise TierError(f"Redis: {error}") from error
        except (errors.RedisError, OSError) as error:
            raise TierUnavailableError(f"Redis: {error}") from error

    def get_node(self, name: str) -> redis.Redis:
        client = self.connect()
        if client is self._seed_node:
            return self._seed_node
        return client.get_redis_connection(client.get_node_from_key(name))

    def get_primaries(self) -> list[redis.Redis]:
        client = self.connect()
        if client is self._seed_node:
            return [self._seed_node]
        return [client.get_redis_connection(node) for node in client.get_primaries()]

    def execute_batch(self, commands: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Run commands that have one key each, in one round trip to each node."""
        indices_by_node = defaultdict(list)
        for index, command in enumerate(commands):
            indices_by_node[self.get_node(command[1])].append(index)
        replies: list[Any] = [None] * len(commands)
        for node, indices in indices_by_node.items():
            pipeline = node.pipeline(transaction=False)
            for index in indices:
                pipeline.execute_command(*commands[index])
            for index, reply in zip(indices, pipeline.execute(raise_on_error=False), strict=True):
                if isinstance(reply, Exception):  # the client follows a redirection, or raises
                    reply = self.connect().execute_command(*commands[index])
                replies[index] = reply
        return replies

    def close(self) -> None:
        with self._lock:
            client, self._client = self._client, None
        if client not in (None, self._seed_node):
            client.close()
        self._seed_node.connection_pool.disconnect()


class PartStream:
    """The fields `indices` of a hash as one stream of bytes, which ends early at a missing one.

    redis-py opens and authenticates the connection. The replies are read here, because its
    parsers copy each value twice before it could be copied to its final buffer.
    """

    def __init__(self, node: redis.Redis, name: str, indices: range) -> None:
        self._pool = node.connection_pool
        connection: Any = self._pool.get_connection()
        self._connection = connection
        self._replies = connection._sock.makefile("rb", 64)
        self._name = name
        self._indices = indices
        self._num_requested = 0
        self._num_started = 0
        self._remaining_bytes = 0  # of the current part

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._replies.close()
        if error_type or self._remaining_bytes or self._num_started != self._num_requested:
            self._connection.disconnect()  # it has unread replies
        self._pool.release(self._connection)

    def read_into(self, view: memoryview) -> int:
        if not self._remaining_bytes and not self._start_next_part():
            return 0
        num_bytes = self._replies.readinto(view[: self._remaining_bytes])
        self._remaining_bytes -= num_bytes
        if not num_bytes or (not self._remaining_bytes and self._replies.read(2) != b"\r\n"):
            raise redis.ConnectionError("the connection was lost inside a reply")
        return num_bytes

    def _start_next_part(self) -> bool:
        if not self._indices[self._num_started :]:
            return False
        if self._num_requested - self._num_started <= _MAX_PIPELINED_PARTS // 2:
            indices = self._indices[self._num_requested : self._num_started + _MAX_PIPELINED_PARTS]
            commands = [("HGET", self._name, index) for index in indices]
            packed = self._connection.pack_commands(commands)
            self._connection.send_packed_command(packed, check_health=False)
            self._num_requested += len(commands)
        line = self._replies.readline(256)
        self._num_started += 1
        if line in (b"$-1\r\n", b"$0\r\n"):
            return False
        if line.startswith(b"-"):
            raise redis.ResponseError(line[1:].strip().decode("latin-1"))
        if not (line.startswith(b"$") and line.endswith(b"\r\n") and line[1:-2].isdigit()):
            raise redis.ConnectionError("the connection was lost between replies")
        self._remaining_bytes = int(line[1:-2])
        return self._remaining_bytes > 0
