"""The chunks that a worker holds for requests whose blends have not started."""

from collections.abc import Mapping, Sequence

from kvblend.blend.blender import Prefetches
from kvblend.blend.loader import ChunkLoader, are_all_done
from kvblend.chunk import ChunkInfo
from kvblend.matching.index import Hit


class PrefetchTable:
    """A future keeps its chunk in memory, also if no tier admits it. All ranks have equal keys."""

    def __init__(self, loader: ChunkLoader) -> None:
        self._loader = loader
        self._prefetches: dict[str, Prefetches] = {}  # by request id; empty once its blend runs
        self._unreported_req_ids: list[str] = []

    def start_loads(self, infos_by_request: Mapping[str, Sequence[ChunkInfo]]) -> None:
        """A request whose blend has started is skipped, since that loads its own chunks."""
        self._unreported_req_ids += infos_by_request
        req_ids = [each for each in infos_by_request if each not in self._prefetches]
        infos = {info.key: info for each in req_ids for info in infos_by_request[each]}
        futures = dict(zip(infos, self._loader.load_chunks(list(infos.values())), strict=True))
        for request_id in req_ids:
            keys = (info.key for info in infos_by_request[request_id])
            self._prefetches[request_id] = {key: futures[key] for key in keys}

    def take_prefetches(self, request_id: str, hits: Sequence[Hit]) -> Prefetches:
        """Call at the start of each blend, and `release` at its end. It restarts failed loads."""
        prefetches, self._prefetches[request_id] = self._prefetches.get(request_id, {}), {}
        failed_keys = {key for key, load in prefetches.items() if load.done() and not load.result()}
        if failed_keys:
            # Not left to the blend: the keys would then differ between the ranks.
            infos = {hit.info.key: hit.info for hit in hits if hit.info.key in failed_keys}
            futures = self._loader.load_chunks(list(infos.values()))
            prefetches.update(zip(infos, futures, strict=True))
        return prefetches

    def release(self, request_id: str) -> None:
        self._prefetches.pop(request_id, None)

    def take_loaded_keys(self) -> dict[str, set[str]]:
        """The chunks of each request whose loads have ended, or were taken, since the last call."""
        keys_by_request: dict[str, set[str]] = {}
        loading_req_ids: list[str] = []
        for request_id in self._unreported_req_ids:
            loads = self._prefetches.get(request_id, {})
            if are_all_done(list(loads.values())):
                keys_by_request[request_id] = {key for key, load in loads.items() if load.result()}
            else:
                loading_req_ids.append(request_id)
        self._unreported_req_ids = loading_req_ids
        return keys_by_request
