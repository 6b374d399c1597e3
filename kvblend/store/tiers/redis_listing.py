"""Pipelines a long sequence of reads, so that Redis serves a batch while the last is processed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import redis

from kvblend.store.tiers.redis_client import RedisClient


def stream_hash_fields(
    client: RedisClient, name_batches: Iterable[Sequence[str]], fields: Sequence[str]
) -> Iterator[list[list[bytes | None]]]:
    """For each batch, the reply to HMGET for each name. An error reads as an absent hash.

    Names and fields must be ASCII. It packs the commands itself, which redis-py takes longer for
    than the server takes to run them.
    """
    packed_fields = "".join(f"${len(field)}\r\n{field}\r\n" for field in fields)
    head = f"*{2 + len(fields)}\r\n$5\r\nHMGET\r\n"
    connections: dict[redis.Redis, Any] = {}

    def send_batch(names: Sequence[str]) -> list[Any]:
        """Returns the connection that has each name's reply."""
        nodes = list(map(client.get_node, names))
        commands_by_node = defaultdict(list)
        for node, name in zip(nodes, names, strict=True):
            commands_by_node[node].append(f"{head}${len(name)}\r\n{name}\r\n{packed_fields}")
        for node, commands in commands_by_node.items():
            if node not in connections:
                connections[node] = node.connection_pool.get_connection()
                stack.callback(node.connection_pool.release, connections[node])
                stack.callback(connections[node].disconnect)  # it may have unread replies
            connections[node].send_packed_command(["".join(commands).encode()], check_health=False)
        return [connections[node] for node in nodes]

    def read_reply(connection: Any) -> list[bytes | None]:
        try:
            return connection.read_response()
        except redis.ResponseError:
            return [None] * len(fields)

    with client.translate_errors(), ExitStack() as stack:
        unread: list[Any] = []
        for names in name_batches:
            replies = list(map(read_reply, unread))
            unread = send_batch(names)
            if replies:
                yield replies
        if unread:
            yield list(map(read_reply, unread))
