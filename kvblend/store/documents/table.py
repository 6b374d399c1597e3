"""Where a tier keeps its documents' records."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence

import msgspec

from kvblend.store.documents.types import Document

type Swap = tuple[Document | None, Document | None]  # the expected and the new record
type RowSwap = tuple[str, bytes, bytes, set[str], set[str]]  # the arguments of `_swap_row`

_decode_document = msgspec.msgpack.Decoder(Document).decode


class DocumentTable(ABC):
    """Records by `Document.key`, and an index from each chunk's key to its records' keys."""

    def get_documents(self, record_keys: Sequence[str]) -> dict[str, Document]:
        return dict(self._decode_rows(self._read_rows(record_keys)))

    def list_documents(self) -> Iterator[Document]:
        return (document for _, document in self._decode_rows(self._scan_rows()))

    def swap_document(self, expected: Document | None, new: Document | None) -> bool:
        """Atomically replace `expected` by `new`. Returns False if the record is another."""
        return self._swap_row(*_encode_swap(expected, new))

    def swap_documents(self, swaps: Sequence[Swap]) -> list[bool]:
        """`swap_document` for each of `swaps`, which have different keys."""
        return self._swap_rows([_encode_swap(*swap) for swap in swaps]) if swaps else []

    @abstractmethod
    def count_documents(self) -> int: ...

    @abstractmethod
    def get_owners(self, chunk_keys: Collection[str]) -> dict[str, set[str]]:
        """The record keys of each of `chunk_keys` that is in a record."""

    @abstractmethod
    def list_owned_keys(self) -> set[str]:
        """The keys of the chunks that are in a record."""

    @abstractmethod
    def _read_rows(self, record_keys: Sequence[str]) -> Iterable[tuple[str, bytes]]: ...

    @abstractmethod
    def _scan_rows(self) -> Iterable[tuple[str, bytes]]: ...

    @abstractmethod
    def _swap_row(
        self, key: str, expected: bytes, new: bytes, removed_keys: set[str], added_keys: set[str]
    ) -> bool:
        """An empty value is an absent row. It must succeed in a full tier if `new` is empty."""

    def _swap_rows(self, swaps: Sequence[RowSwap]) -> list[bool]:
        """A table with slow writes overrides this to write once."""
        return [self._swap_row(*swap) for swap in swaps]

    def _decode_rows(self, rows: Iterable[tuple[str, bytes]]) -> Iterator[tuple[str, Document]]:
        """Removes a corrupt row, so that its chunks become a document without a name."""
        for key, row in rows:
            try:
                yield key, _decode_document(row)
            except msgspec.DecodeError, UnicodeError:
                self._swap_row(key, row, b"", self.list_owned_keys(), set())


def _encode_swap(expected: Document | None, new: Document | None) -> RowSwap:
    document = new or expected
    assert document
    expected_row, new_row = (msgspec.msgpack.encode(d) if d else b"" for d in (expected, new))
    old_keys, new_keys = (d.owned_keys if d else set() for d in (expected, new))
    return document.key, expected_row, new_row, old_keys - new_keys, new_keys
