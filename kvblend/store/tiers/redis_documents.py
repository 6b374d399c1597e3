"""Documents' records in Redis.

They take two Redis keys in total, so saving a document does not change the key count that
`KeyTracker` watches. Neither has a TTL, so a volatile-* policy evicts neither.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import batched

from kvblend.store.documents.table import DocumentTable
from kvblend.store.entries import MAX_BATCH_SIZE
from kvblend.store.tiers.redis_client import RedisClient

# The braces put both in one slot of a cluster.
_RECORDS_NAME = "kvblend:1:{documents}:records"  # a hash
_OWNERS_NAME = "kvblend:1:{documents}:owners"  # a sorted set of "CHUNK_KEY:RECORD_KEY"

# ARGV: the record's key, its expected and its new value, the chunk keys to remove and to add.
# Redis lets a script exceed maxmemory after its first write, which only a new record must not.
_SWAP_SCRIPT = """
if (redis.call('hget', KEYS[1], ARGV[1]) or '') ~= ARGV[2] then return 0 end
if ARGV[2] ~= '' then redis.call('hdel', KEYS[1], ARGV[1]) end
if ARGV[3] ~= '' then redis.call('hset', KEYS[1], ARGV[1], ARGV[3]) end
for key in string.gmatch(ARGV[4], '%S+') do redis.call('zrem', KEYS[2], key .. ':' .. ARGV[1]) end
for key in string.gmatch(ARGV[5], '%S+') do
    redis.call('zadd', KEYS[2], 0, key .. ':' .. ARGV[1])
end
return 1
"""


class RedisDocumentTable(DocumentTable):
    def __init__(self, client: RedisClient) -> None:
        self._client = client

    def count_documents(self) -> int:
        with self._client.translate_errors() as client:
            return client.hlen(_RECORDS_NAME)

    def get_owners(self, chunk_keys: Collection[str]) -> dict[str, set[str]]:
        owners: dict[str, set[str]] = {}
        for key_batch in batched(chunk_keys, MAX_BATCH_SIZE, strict=False):
            with self._client.translate_errors():
                replies = self._client.execute_batch(
                    [("ZRANGEBYLEX", _OWNERS_NAME, f"[{key}:", f"({key};") for key in key_batch]
                )
            for key, members in zip(key_batch, replies, strict=True):
                if members:
                    owners[key] = {member.decode().partition(":")[2] for member in members}
        return owners

    def list_owned_keys(self) -> set[str]:
        keys: set[str] = set()
        start = b"-"
        with self._client.translate_errors() as client:
            while members := client.zrangebylex(_OWNERS_NAME, start, "+", 0, 10 * MAX_BATCH_SIZE):
                keys.update(member.decode().partition(":")[0] for member in members)
                start = b"(" + members[-1]
        return keys

    def _read_rows(self, record_keys: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        for key_batch in batched(record_keys, MAX_BATCH_SIZE, strict=False):
            with self._client.translate_errors() as client:
                rows = client.hmget(_RECORDS_NAME, key_batch)
            yield from ((key, row) for key, row in zip(key_batch, rows, strict=True) if row)

    def _scan_rows(self) -> Iterator[tuple[str, bytes]]:
        seen_keys = set()  # a scan can return a field twice
        with self._client.translate_errors() as client:
            for key, row in client.hscan_iter(_RECORDS_NAME, count=MAX_BATCH_SIZE):
                if key not in seen_keys:
                    seen_keys.add(key)
                    yield key.decode("latin-1"), row

    def _swap_row(
        self, key: str, expected: bytes, new: bytes, removed_keys: set[str], added_keys: set[str]
    ) -> bool:
        arguments = (key, expected, new, " ".join(removed_keys), " ".join(added_keys))
        with self._client.translate_errors() as client:
            return bool(client.eval(_SWAP_SCRIPT, 2, _RECORDS_NAME, _OWNERS_NAME, *arguments))
