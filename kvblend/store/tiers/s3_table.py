"""A table in S3 that has atomic updates, and of which each process keeps a copy in memory.

A table is one *manifest* and the immutable *pages* that it lists. An update replaces the manifest
with a conditional PUT. A poll is one conditional GET, and loading takes one GET for each page.

The manifest itself holds the latest rows, the *tail*, so most updates write no page. A key is in
at most one page, and the tail takes precedence. A removal rewrites the key's page immediately,
because rows contain token ids and names, which must not outlive a deletion.
"""

import random
import time
import uuid
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from xxhash import xxh3_128_digest

from kvblend.store.base import TierError
from kvblend.store.batching import CallBatcher, Calls
from kvblend.store.threads import logger, map_parallel
from kvblend.store.tiers.s3_client import NUM_PARALLEL_REQUESTS, ObjectNotModifiedError, S3Client

MAX_TAIL_BYTES = 2**16
PAGE_BYTES = 2**20
UPDATE_TIMEOUT_SECONDS = 20  # while other writers keep replacing the manifest first
ORPHAN_PAGE_AGE_SECONDS = 3600  # a newer page may belong to an update that is in progress
_MAX_BACKOFF_SECONDS = 0.5
_NUM_COMMIT_IDS = 64
_CHECKSUM_BYTES = 16

type Changes[Row] = Mapping[str, Row | None]  # None removes the row
# Computes changes from the current rows. It has no I/O, and runs again after a conflict.
type Update[Row] = Callable[[Mapping[str, Row | None]], Changes[Row]]
_PageId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]


class _Manifest[Row](msgspec.Struct, frozen=True):
    commit_ids: list[bytes] = []  # of the latest updates; they also make each ETag unique
    page_sizes: dict[_PageId, int] = {}  # in bytes
    tail: dict[str, Row] = {}


class S3Table[Row]:
    """All methods are thread-safe. Concurrent calls in one process share their requests."""

    def __init__(
        self,
        client: S3Client,
        name: str,
        row_type: type[Row],
        on_changed: Callable[[str, Row | None, Row | None], None],
    ) -> None:
        """`on_changed` gets the key, the old and the new row of each change, one at a time."""
        self._client, self._on_changed = client, on_changed
        self._manifest_name, self._page_prefix = f"{name}/manifest", f"{name}/pages/"
        self._manifest_type: Any = _Manifest[row_type]  # type: ignore[valid-type]
        self._page_type: Any = dict[str, row_type]  # type: ignore[valid-type]
        self._batcher = CallBatcher(self._run_updates)
        # Only its batches change the next four attributes.
        self._etag: str | None = None
        self._manifest = _Manifest[Row]()
        self._pages: dict[str, dict[str, Row]] = {}
        self._rows: dict[str, Row] = {}

    def read_rows(self) -> dict[str, Row]:
        """Rows at least as recent as this call. Other threads change them: copy to iterate."""
        self.update_rows(lambda rows: {})
        return self._rows

    def update_rows(self, update: Update[Row]) -> Changes[Row]:
        """Apply `update` atomically, and return its changes."""
        return self._batcher.run_call(update)

    def remove_orphan_pages(self) -> None:
        """Delete the pages that a writer left behind because it failed during an update."""
        cutoff = time.time() - ORPHAN_PAGE_AGE_SECONDS
        pages = self._client.list_objects(self._page_prefix)
        if page_ids := {page_id for page_id, modified_at in pages if modified_at < cutoff}:
            self.read_rows()
            page_ids -= self._manifest.page_sizes.keys()
            self._client.delete_objects(self._page_prefix + page_id for page_id in page_ids)

    def _run_updates(self, calls: Calls[Update[Row], Changes[Row]]) -> None:
        """Commit them together. A call that has no changes does not depend on the commit."""
        deadline = time.monotonic() + UPDATE_TIMEOUT_SECONDS
        self._refresh_rows()
        while calls:
            start_time = time.monotonic()
            changes: dict[str, Row | None] = {}
            rows = ChainMap[str, Any](changes, self._rows)
            results = []
            for update, future in calls:
                result = update(rows)
                if result or changes:
                    changes |= result
                    results.append((future, result))
                else:
                    future.set_result(result)
            calls = [(update, future) for update, future in calls if not future.done()]
            if not changes or self._commit_changes(changes):
                for future, result in results:
                    future.set_result(result)
                return
            if (now := time.monotonic()) > deadline:
                raise TierError(
                    f"S3: other writers kept changing {self._manifest_name} for "
                    f"{UPDATE_TIMEOUT_SECONDS:g} s"
                )
            time.sleep(random.uniform(0, min(2 * (now - start_time), _MAX_BACKOFF_SECONDS)))
            self._refresh_rows()

    def _refresh_rows(self) -> None:
        downloaded: dict[str, dict[str, Row] | None] = {}
        etag, manifest = self._etag, self._manifest
        # A page is also absent if a writer has replaced it, so the manifest is then read again.
        with suppress(ObjectNotModifiedError):
            while True:
                etag, manifest = self._download_manifest(etag)
                page_ids = manifest.page_sizes.keys() - self._pages.keys() - downloaded.keys()
                pages = list(map_parallel(self._download_page, page_ids, NUM_PARALLEL_REQUESTS))
                downloaded |= zip(page_ids, pages, strict=True)
                if None not in pages:
                    break
        if etag != self._etag:
            for page_id in manifest.page_sizes.keys() & downloaded.keys():
                if downloaded[page_id] is None:
                    name = self._page_prefix + page_id
                    logger.warning("kvblend: the S3 object %s is missing or corrupt", name)
            self._apply_manifest(
                etag, manifest, {page_id: page or {} for page_id, page in downloaded.items()}
            )

    def _download_manifest(self, etag: str | None) -> tuple[str | None, _Manifest[Row]]:
        with self._client.open_object(self._manifest_name, if_none_match=etag) as stored:
            if stored is None:
                return None, _Manifest()
            data = stored.body.read()
        if (manifest := _decode_object(data, self._manifest_type)) is None:
            raise TierError(f"S3: {self._manifest_name} is corrupt; delete it to reset its table")
        return stored.etag, manifest

    def _download_page(self, page_id: str) -> dict[str, Row] | None:
        with self._client.open_object(self._page_prefix + page_id) as stored:
            return _decode_object(stored.body.read(), self._page_type) if stored else None

    def _commit_changes(self, changes: Changes[Row]) -> bool:
        """Returns False if another writer has replaced the manifest first."""
        tail, replaced_ids, new_pages = self._plan_pages(changes)
        sizes = self._manifest.page_sizes
        sizes = {page_id: size for page_id, size in sizes.items() if page_id not in replaced_ids}
        uploads = map_parallel(self._upload_page, new_pages.items(), NUM_PARALLEL_REQUESTS)
        sizes |= zip(new_pages, uploads, strict=True)
        commit_id = uuid.uuid4().bytes
        commit_ids = [*self._manifest.commit_ids[1 - _NUM_COMMIT_IDS :], commit_id]
        manifest = _Manifest(commit_ids, sizes, tail)
        data = _encode_object(manifest)
        if etag := self._client.swap_object(self._manifest_name, self._etag, data):
            self._apply_manifest(etag, manifest, new_pages)
        else:
            self._refresh_rows()
        unused_ids = {*replaced_ids, *new_pages} - self._manifest.page_sizes.keys()
        self._client.delete_objects(self._page_prefix + page_id for page_id in unused_ids)
        return commit_id in self._manifest.commit_ids

    def _plan_pages(
        self, changes: Changes[Row]
    ) -> tuple[dict[str, Row], set[str], dict[str, dict[str, Row]]]:
        """The new tail, the ids of the pages that are replaced, and the new pages by id."""
        pending = {**self._manifest.tail, **changes}
        tail = {key: row for key, row in pending.items() if row is not None}
        is_removal = bool(self._find_pages(pending.keys() - tail.keys()))
        if not is_removal and len(msgspec.msgpack.encode(tail)) <= MAX_TAIL_BYTES:
            return tail, set(), {}
        replaced_ids = self._find_pages(set(pending)) | {
            page_id
            for page_id, size in self._manifest.page_sizes.items()
            if size < PAGE_BYTES // 2 or not self._pages[page_id]
        }
        rows = {
            key: row
            for page_id in replaced_ids
            for key, row in self._pages[page_id].items()
            if key not in pending
        }
        return {}, replaced_ids, {uuid.uuid4().hex: page for page in _split_rows(rows | tail)}

    def _find_pages(self, keys: set[str]) -> set[str]:
        return {
            page_id for page_id, page in self._pages.items() if not page.keys().isdisjoint(keys)
        }

    def _upload_page(self, item: tuple[str, dict[str, Row]]) -> int:
        data = _encode_object(item[1])
        self._client.put_object(self._page_prefix + item[0], [memoryview(data)])
        return len(data)

    def _apply_manifest(
        self, etag: str | None, manifest: _Manifest[Row], new_pages: dict[str, dict[str, Row]]
    ) -> None:
        changes: dict[str, Row | None] = dict.fromkeys(self._manifest.tail)
        for page_id in self._pages.keys() - manifest.page_sizes.keys():
            changes |= dict.fromkeys(self._pages.pop(page_id))
        dropped_keys = changes.keys() - manifest.tail.keys()
        for page in self._pages.values() if dropped_keys else ():
            changes |= {key: page[key] for key in page.keys() & dropped_keys}
        for page_id in manifest.page_sizes.keys() - self._pages.keys():
            page = self._pages[page_id] = new_pages[page_id]
            # An unchanged row stays the same object, so that it takes memory only once.
            page |= {key: old for key, row in page.items() if (old := self._rows.get(key)) == row}
            changes |= page
        self._etag, self._manifest = etag, manifest
        for key, row in (changes | manifest.tail).items():
            if (old_row := self._rows.get(key)) != row:
                if row is None:
                    del self._rows[key]
                else:
                    self._rows[key] = row
                self._on_changed(key, old_row, row)


def _split_rows[Row](rows: dict[str, Row]) -> Iterator[dict[str, Row]]:
    page: dict[str, Row] = {}
    num_bytes = 0
    for key, row in rows.items():
        page[key] = row
        num_bytes += len(key) + len(msgspec.msgpack.encode(row))
        if num_bytes >= PAGE_BYTES:
            yield page
            page, num_bytes = {}, 0
    if page:
        yield page


def _encode_object(value: object) -> bytes:
    data = msgspec.msgpack.encode(value)
    return data + xxh3_128_digest(data)


def _decode_object(data: bytes, value_type: Any) -> Any:
    """None if `data` is corrupt."""
    body = data[:-_CHECKSUM_BYTES]
    if xxh3_128_digest(body) == data[-_CHECKSUM_BYTES:]:
        with suppress(msgspec.DecodeError, UnicodeError):
            return msgspec.msgpack.decode(body, type=value_type)
    return None
