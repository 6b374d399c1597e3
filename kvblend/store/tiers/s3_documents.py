"""Documents' records in S3. Each process derives the index from chunks to records in memory."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

import msgspec

from kvblend.store.documents.table import DocumentTable, RowSwap
from kvblend.store.documents.types import Document
from kvblend.store.tiers.s3_client import S3Client
from kvblend.store.tiers.s3_table import S3Table


class S3DocumentTable(DocumentTable):
    def __init__(self, client: S3Client) -> None:
        self.table = S3Table(client, "documents", bytes, self._update_owners)
        # By chunk key. A value is replaced, never mutated, so reads need no lock.
        self._owners: dict[str, tuple[str, ...]] = {}

    def count_documents(self) -> int:
        return len(self.table.read_rows())

    def get_owners(self, chunk_keys: Collection[str]) -> dict[str, set[str]]:
        if chunk_keys:
            self.table.read_rows()
        return {key: set(owners) for key in chunk_keys if (owners := self._owners.get(key))}

    def list_owned_keys(self) -> set[str]:
        self.table.read_rows()
        return set(self._owners)

    def _read_rows(self, record_keys: Sequence[str]) -> list[tuple[str, bytes]]:
        rows = self.table.read_rows() if record_keys else {}
        return [(key, row) for key in record_keys if (row := rows.get(key))]

    def _scan_rows(self) -> Iterable[tuple[str, bytes]]:
        return self.table.read_rows().copy().items()

    def _swap_row(
        self, key: str, expected: bytes, new: bytes, removed_keys: set[str], added_keys: set[str]
    ) -> bool:
        return self._swap_rows([(key, expected, new, removed_keys, added_keys)])[0]

    def _swap_rows(self, swaps: Sequence[RowSwap]) -> list[bool]:
        changes = self.table.update_rows(
            lambda rows: {
                key: new or None
                for key, expected, new, *_ in swaps
                if (rows.get(key) or b"") == expected
            }
        )
        return [key in changes for key, *_ in swaps]

    def _update_owners(self, record_key: str, old_row: bytes | None, new_row: bytes | None) -> None:
        old_keys, new_keys = _get_owned_keys(old_row), _get_owned_keys(new_row)
        for key in new_keys - old_keys:
            self._owners[key] = (*self._owners.get(key, ()), record_key)
        for key in old_keys - new_keys:
            if owners := tuple(owner for owner in self._owners[key] if owner != record_key):
                self._owners[key] = owners
            else:
                del self._owners[key]


def _get_owned_keys(row: bytes | None) -> set[str]:
    with suppress(msgspec.DecodeError, UnicodeError):
        if row:
            return msgspec.msgpack.decode(row, type=Document).owned_keys
    return set()
