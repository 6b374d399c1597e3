"""Bringing a target's stored documents up to date with a corpus, and counting the results."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain, islice

from kvblend.chunk import as_token_ids, compute_digest
from kvblend.config import MAX_NAME_LENGTH, Options
from kvblend.matching.chunking import TOO_SHORT_MESSAGE, split_evenly
from kvblend.usage import DocumentStatus, Usage
from kvblend.warm.checkpoint import Checkpoint
from kvblend.warm.corpus import STREAM_NAME, Corpus, Document
from kvblend.warm.line_ends import LineEnds, get_line_end_variants
from kvblend.warm.names import format_part_name, remove_part_suffix
from kvblend.warm.remote_documents import delete_names, get_statuses, list_names
from kvblend.warm.sources import OTHER_FILE_TYPE, SkippedDocument
from kvblend.warm.stale import RunRecord, find_stale_names
from kvblend.warm.targets import Target

_NOT_STORED = "not stored"
_MAX_PROMPT_TOKENS = 2**18  # within `MAX_DOCUMENT_CHUNKS`
_MAX_BASE_NAME_LENGTH = MAX_NAME_LENGTH - 10  # the rest is for the number of a part


@dataclass
class WarmSummary:
    """The result of a run. Field names are the keys of `kvblend warm --json`."""

    documents: int = 0
    tokens: int = 0
    bytes: int = 0  # of KV
    resumed: int = 0  # documents that an interrupted run had stored
    unchanged: int = 0  # of `documents`, those that the store already had
    replaced: int = 0  # of `documents`, those whose name had another text
    evicted: int = 0  # of `documents` and `resumed`, those that are incomplete after the run
    evicted_excerpts: int = 0  # of the others, those that lack some of their excerpt chunks
    removed: int = 0  # earlier documents that have left the corpus
    kept: int = 0  # earlier documents that an empty or incompletely stored source lacks
    skipped: Counter[str] = field(default_factory=Counter)  # by reason
    faults: int = 0  # skips that have an error message

    def __str__(self) -> str:
        size = f"{self.bytes / 2**20:,.1f} MiB of KV"
        lines = [f"Stored {self.documents:,} documents: {self.tokens:,} tokens, {size}"]
        templates = [
            (self.resumed, "Resumed: {:,} more were stored by an earlier run"),
            (self.unchanged, "Unchanged: {:,} of them were already stored"),
            (self.replaced, "Replaced: {:,} of them had an earlier version"),
            (self.evicted, "Evicted: {:,} of them are no longer in the store"),
            (self.evicted_excerpts, "Evicted excerpts: {:,} of them may match only as a whole"),
            (self.removed, "Removed {:,} documents that have left the corpus"),
        ]
        lines += [template.format(count) for count, template in templates if count]
        lines += [
            f"Skipped {num_skipped:,}: {reason}" for reason, num_skipped in self.skipped.items()
        ]
        return "\n".join(lines)


@dataclass(frozen=True)
class _PendingDocument:
    document: Document
    digest: str  # of the text
    is_duplicate: bool  # it is stored only so that its name also owns the chunks
    prompts: list[list[int]]  # the token ids of each request that stores a part or a variant
    part_names: list[str | None]  # of each prompt


class Warmer:
    def __init__(
        self,
        target: Target,
        checkpoint: Checkpoint,
        on_error: Callable[[SkippedDocument], None],
        line_ends: LineEnds,
        batch_size: int,
        excerpts: bool | None = None,
    ) -> None:
        """`excerpts` overrides each document's `default_excerpts`."""
        self._target, self._checkpoint, self._on_error = target, checkpoint, on_error
        self._line_ends, self._batch_size, self._excerpts = line_ends, batch_size, excerpts
        self._record = RunRecord()
        self._previous_statuses: dict[str, DocumentStatus] = {}  # by name, or id if it has none
        self._num_parts_by_name: Counter[str] = Counter()  # rows with one id share a name
        self._seen_digests: set[str] = set()
        self._seen_versions: set[tuple[str | None, str]] = set()  # (name, digest)
        self._stored_references: list[list[str]] = []  # the parts' names or ids, by document
        self.summary = WarmSummary()  # always current, so also valid after an interruption
        self.other_file_locations: list[str] = []  # skipped without an error message

    def store_corpus(self, corpus: Corpus, on_progress: Callable[[], None]) -> None:
        """Stale documents are deleted last, so that a renamed document keeps its chunks."""
        prefixes = {source.name or STREAM_NAME for source in corpus.sources}
        previous_names = set(list_names(self._target, prefixes))
        resumed_ids = chain.from_iterable(self._checkpoint.ids_by_digest.values())
        self._previous_statuses = get_statuses(
            self._target, chain(previous_names, resumed_ids), excerpts=True
        )
        batch: list[_PendingDocument] = []
        for entry in corpus:
            if isinstance(entry, SkippedDocument):
                self._record_failure(entry)
            elif pending := self._prepare_document(entry):
                batch.append(pending)
            if sum(len(pending.prompts) or 1 for pending in batch) >= self._batch_size:
                self._store_batch(batch)
                batch = []
            if not batch:
                on_progress()
        self._store_batch(batch)
        on_progress()
        self._remove_stale_documents(corpus, previous_names)
        self._count_evicted_documents()
        if _NOT_STORED not in self.summary.skipped:
            self._checkpoint.discard()

    def _prepare_document(self, document: Document) -> _PendingDocument | None:
        """None if the document needs no request."""
        self._record.add_document(document.path_name, is_empty=not document.text.strip())
        if not document.text.strip():
            self.summary.skipped["empty"] += 1
            return None
        if document.name and len(document.name) > _MAX_BASE_NAME_LENGTH:
            self._record_store_error(
                document,
                f"its name exceeds {_MAX_BASE_NAME_LENGTH:,} characters; pass a shorter --name",
            )
            return None
        digest = compute_digest(document.text)
        if (document.name, digest) in self._seen_versions:
            self.summary.skipped["duplicate"] += 1
            return None
        is_duplicate = digest in self._seen_digests
        self._seen_digests.add(digest)
        self._seen_versions.add((document.name, digest))
        if not is_duplicate and self._resume_document(document, digest):
            return None
        prompts = self._build_prompts(document)
        part_names = self._get_next_part_names(document, len(prompts))
        self._num_parts_by_name[document.name or ""] += len(prompts)
        return _PendingDocument(document, digest, is_duplicate, prompts, part_names)

    def _resume_document(self, document: Document, digest: str) -> bool:
        """Whether an interrupted run has stored `document`, and the target still has it."""
        document_ids = self._checkpoint.ids_by_digest.get(digest, [])
        part_names = self._get_next_part_names(document, len(document_ids))
        if not (document_ids and self._was_stored(part_names, document_ids)):
            return False
        self._num_parts_by_name[document.name or ""] += len(document_ids)
        self._record.add_stored_names(document.path_name, filter(None, part_names))
        self._stored_references.append(_get_references(part_names, document_ids))
        self.summary.resumed += 1
        return True

    def _was_stored(self, part_names: list[str | None], document_ids: list[str]) -> bool:
        """Whether every tier had these parts when the run began."""
        statuses = map(self._previous_statuses.get, _get_references(part_names, document_ids))
        return all(
            status and status.document == document_id and not status.missing_tiers
            for status, document_id in zip(statuses, document_ids, strict=True)
        )

    def _get_next_part_names(self, document: Document, num_parts: int) -> list[str | None]:
        if document.name is None:
            return [None] * num_parts
        start = self._num_parts_by_name[document.name]
        return [format_part_name(document.name, start + index) for index in range(num_parts)]

    def _build_prompts(self, document: Document) -> list[list[int]]:
        line_ends = self._line_ends if document.is_whole_file else "keep"
        max_num_tokens = min(self._target.max_model_len - 1, _MAX_PROMPT_TOKENS)
        return [
            part.tolist()
            for text in get_line_end_variants(document.text, line_ends)
            for part in split_evenly(as_token_ids(self._target.tokenize(text)), max_num_tokens)
        ]

    def _get_excerpts(self, document: Document) -> bool | None:
        return document.default_excerpts if self._excerpts is None else self._excerpts

    def _store_batch(self, batch: list[_PendingDocument]) -> None:
        requests = [
            (prompt, Options(store=True, name=name, excerpts=self._get_excerpts(pending.document)))
            for pending in batch
            for prompt, name in zip(pending.prompts, pending.part_names, strict=True)
        ]
        all_usages = iter(self._target.send_prompts(requests))
        ids_by_digest = {}
        for pending in batch:
            usages = list(islice(all_usages, len(pending.prompts)))
            self._record_result(pending, usages)
            if usages and all(usage.document and not usage.error for usage in usages):
                ids_by_digest[pending.digest] = [usage.document or "" for usage in usages]
        if ids_by_digest:
            self._checkpoint.add_documents(ids_by_digest)

    def _record_result(self, pending: _PendingDocument, usages: list[Usage]) -> None:
        parts = [part for part in zip(pending.part_names, usages, strict=True) if part[1].document]
        part_names = [name for name, _ in parts]
        document_ids = [usage.document or "" for _, usage in parts]
        if parts:
            self._record.add_stored_names(pending.document.path_name, filter(None, part_names))
        errors = (usage.error for usage in usages if usage.error not in (None, TOO_SHORT_MESSAGE))
        if error_message := next(errors, None):
            self._record_store_error(pending.document, error_message)
        elif pending.is_duplicate:
            self.summary.skipped["duplicate"] += 1
        elif not parts:
            self.summary.skipped["too short"] += 1
        else:
            self._stored_references.append(_get_references(part_names, document_ids))
            self.summary.documents += 1
            self.summary.tokens += sum(usage.stored_tokens or 0 for usage in usages)
            self.summary.bytes += sum(usage.stored_bytes or 0 for usage in usages)
            self.summary.unchanged += self._was_stored(part_names, document_ids)
            self.summary.replaced += any(
                status.document not in (None, usage.document)
                for name, usage in parts
                if name and (status := self._previous_statuses.get(name))
            )

    def _record_store_error(self, document: Document, error_message: str) -> None:
        if document.name:
            self._record.failed_names.add(document.name)
        self._record_failure(
            SkippedDocument(document.location, _NOT_STORED, error_message, document.path_name)
        )

    def _record_failure(self, skipped: SkippedDocument) -> None:
        self.summary.skipped[skipped.reason] += 1
        if skipped.path_name:
            self._record.incomplete_paths.add(skipped.path_name)
        if skipped.error_message:
            self.summary.faults += 1
            self._on_error(skipped)
        elif skipped.reason == OTHER_FILE_TYPE:
            self.other_file_locations.append(skipped.location)

    def _remove_stale_documents(self, corpus: Corpus, previous_names: Iterable[str]) -> None:
        stale = find_stale_names(previous_names, corpus.sources, corpus.field, self._record)
        current_names = set(map(remove_part_suffix, self._record.stored_names))
        self.summary.kept = len(set(map(remove_part_suffix, stale.unconfirmed)))
        delete_names(self._target, stale.removable)
        self.summary.removed = len(set(map(remove_part_suffix, stale.removable)) - current_names)

    def _count_evicted_documents(self) -> None:
        incomplete = self._find_incomplete_documents(self._stored_references, excerpts=True)
        self.summary.evicted = len(self._find_incomplete_documents(incomplete, excerpts=False))
        self.summary.evicted_excerpts = len(incomplete) - self.summary.evicted

    def _find_incomplete_documents(
        self, reference_lists: list[list[str]], *, excerpts: bool
    ) -> list[list[str]]:
        """The references of each document that has a part which no tier has completely."""
        references = chain.from_iterable(reference_lists)
        statuses = get_statuses(self._target, references, excerpts=excerpts)
        return [each for each in reference_lists if not all(statuses[part].tiers for part in each)]


def _get_references(part_names: list[str | None], document_ids: list[str]) -> list[str]:
    """What the request option `check` takes: each part's name, or its id if it has none."""
    return [name or document_id for name, document_id in zip(part_names, document_ids, strict=True)]
