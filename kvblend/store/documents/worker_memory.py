"""The workers' memory as the scheduler knows it: the only tier of an engine without shared ones."""

from collections.abc import Callable, Collection, Sequence

from kvblend.chunk import ChunkInfo
from kvblend.store.documents.tombstones import Tombstones
from kvblend.store.entries import ChunkEntry, Deletion


class WorkerMemory:
    """Implements `ChunkTier` for TP rank 0. Memory has no pins, sizes, save times or log.

    The owner updates `infos`. Other threads read it without a lock, in single operations.
    """

    def __init__(
        self,
        invalidate: Callable[[Sequence[ChunkInfo]], None],
        on_deleted: Callable[[Tombstones], None],
    ) -> None:
        self.infos: dict[str, ChunkInfo] = {}  # by key
        self._invalidate, self._on_deleted = invalidate, on_deleted

    def count_chunks(self) -> int:
        return len(self.infos)

    def list_keys(self) -> list[str]:
        return list(self.infos)

    def lookup(self, keys: Sequence[str]) -> list[ChunkEntry]:
        return [ChunkEntry.from_info(info, 0, 1) for info in self._get_infos(keys)]

    def refresh_ttl(self, key: str) -> bool:
        return key in self.infos

    def pin(self, keys: Sequence[str], pinned: bool) -> None:
        pass

    def remove(self, keys: Sequence[str]) -> None:
        self._invalidate(self._get_infos(keys))

    def prepare_deletion(self) -> None:
        pass

    def publish_deletions(self, deletions: Collection[Deletion]) -> None:
        self._on_deleted(Tombstones(deletions))

    def _get_infos(self, keys: Sequence[str]) -> list[ChunkInfo]:
        return list(filter(None, map(self.infos.get, keys)))
