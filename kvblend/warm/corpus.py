"""Reading documents from text files, JSON files and streams."""

import io
import json
import os
import re
import sys
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from typing import BinaryIO

from kvblend.chunk import compute_digest
from kvblend.json_records import InvalidRecord, JsonRecord, read_json_records
from kvblend.warm.names import DEFAULT_FIELD, format_row_name
from kvblend.warm.sources import (
    JSON_SUFFIXES,
    OTHER_FILE_TYPE,
    STDIN,
    TEXT_SUFFIXES,
    SkippedDocument,
    Source,
    SourceFile,
)

MAX_DOCUMENT_BYTES = 2**24
STREAM_NAME = "stdin"  # replaces the path in the names of a stream's rows
_DEFAULT_ID_FIELDS = ("id", "_id")
_NO_SUCH_FIELD = "no such field"
_NUM_DIGEST_DIGITS = 16
_JSON_START = re.compile(
    rb"""\s*+(?:
        \{(?![{%#])                            # an object, but not a template tag
        | (?:\[\s*)++(?:\{|"|\]\s*\Z)          # an array, but not "[a link]" or "[1] a reference"
        | (?:"(?:[^"\\\n]|\\.)*+"\s*+){2,}+\Z  # one string per line
        # Objects after comments, a Markdown fence or log lines, which are then reported as errors.
        | (?:(?:(?:\#|//).*\n\s*)++|```.*\n)\[?\s*\{\s*"
        | (?:.*\n\s*+){1,5}(?:\[?\{".*+\s*+)++\Z
    )""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Document:
    location: str  # a file, or a record of one
    text: str
    is_whole_file: bool = False
    name: str | None = None
    path_name: str | None = None  # the name of its file

    @property
    def default_excerpts(self) -> bool | None:
        """The request option `excerpts`. A file may be split later, and a record may be a part."""
        return self.is_whole_file or None


type CorpusEntry = Document | SkippedDocument


class Corpus:
    """An iterable of documents, which holds one file or top-level JSON value in memory."""

    def __init__(
        self, sources: Sequence[Source], field: str = DEFAULT_FIELD, id_field: str | None = None
    ) -> None:
        self.sources, self.field, self._id_field = sources, field, id_field
        self._files = [file for source in sources for file in source.list_files()]
        sizes = [file.num_bytes for file in self._files if isinstance(file, SourceFile)]
        self.num_total_bytes = None if None in sizes else sum(filter(None, sizes))
        self.num_read_bytes = 0

    def __iter__(self) -> Iterator[CorpusEntry]:
        for file in self._files:
            if isinstance(file, SkippedDocument):
                yield file
            else:
                path_name = file.name or STREAM_NAME
                yield from (replace(entry, path_name=path_name) for entry in self._read_file(file))

    def _read_file(self, file: SourceFile) -> Iterator[CorpusEntry]:
        path = file.path
        location = "standard input" if path == STDIN else str(path)
        try:
            with nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb") as stream:
                version = None if file.num_bytes is None else _get_file_version(stream)
                yield from self._read_stream(file, location, stream)
                if version and version != _get_file_version(stream):
                    yield SkippedDocument(location, "unreadable", "it changed while it was read")
        except OSError as error:
            yield SkippedDocument(location, "unreadable", error.strerror or str(error))

    def _read_stream(
        self, file: SourceFile, location: str, stream: BinaryIO
    ) -> Iterator[CorpusEntry]:
        suffix = file.path.suffix.lower()
        head = stream.read(MAX_DOCUMENT_BYTES + 1)
        is_json = suffix in JSON_SUFFIXES or (
            suffix not in TEXT_SUFFIXES and _JSON_START.match(head.removeprefix(BOM_UTF8))
        )
        if not is_json:
            self.num_read_bytes += len(head)
            yield _parse_text_file(file, location, head)
            return
        lines = self._count_bytes(chain(io.BytesIO(head + stream.readline()), stream))
        entries = self._parse_records(file, location, read_json_records(lines))
        if suffix == ".json" and not file.is_argument:
            entries = _ignore_unless_corpus(location, list(entries))
        is_empty = True
        for entry in entries:
            is_empty = False
            yield entry
        if is_empty:
            yield Document(location, "")

    def _count_bytes(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        for line in lines:
            self.num_read_bytes += len(line)
            yield line

    def _parse_records(
        self, file: SourceFile, file_location: str, records: Iterable[JsonRecord | InvalidRecord]
    ) -> Iterator[CorpusEntry]:
        for record in records:
            location = f"{file_location}, {record.location}"
            if isinstance(record, InvalidRecord):
                yield SkippedDocument(location, "unreadable", record.error_message)
                continue
            field = None if isinstance(record.value, str) else self.field
            try:
                rows = list(self._extract_rows(record.value, field, None))
            except LookupError as error:
                yield SkippedDocument(location, _NO_SUCH_FIELD, str(error))
            except RecursionError:
                yield SkippedDocument(location, "unreadable", "nested too deeply")
            else:
                for text, row_id in rows or [("", None)]:
                    yield self._parse_row(file, location, text.removeprefix("\ufeff"), row_id)

    def _extract_rows(
        self, value: object, field: str | None, row_id: str | None
    ) -> Iterator[tuple[str, str | None]]:
        """Yield each text under the dotted path `field`, with the id of the nearest object."""
        if isinstance(value, list):
            for item in value:
                yield from self._extract_rows(item, field, row_id)
        elif field is None and isinstance(value, str):
            if self._id_field and row_id is None:
                raise LookupError(f"no id under --id-field {self._id_field!r}")
            yield value, row_id
        elif field is not None and isinstance(value, dict):
            key, subfield = _split_field(field, value)
            if key not in value:
                keys = ", ".join(value)[:200] or "none"
                raise LookupError(f"no text under --field {self.field!r} (available keys: {keys})")
            id_fields = [self._id_field] if self._id_field else _DEFAULT_ID_FIELDS
            row_ids = filter(None, (_get_row_id(value, id_field) for id_field in id_fields))
            yield from self._extract_rows(value[key], subfield, next(row_ids, row_id))
        else:
            excerpt = json.dumps(value, ensure_ascii=False)[:40]
            raise LookupError(f"no text under --field {self.field!r} (found {excerpt})")

    def _parse_row(
        self, file: SourceFile, location: str, text: str, row_id: str | None
    ) -> CorpusEntry:
        try:
            if len(text.encode()) > MAX_DOCUMENT_BYTES:
                return _skip_large_document(location)
        except UnicodeEncodeError as error:
            error_message = f"the text has an unpaired surrogate at character {error.start}"
            return SkippedDocument(location, "unreadable", error_message)
        digest = compute_digest(text)[:_NUM_DIGEST_DIGITS]
        if file.name:
            # A line number would change the names of all later rows when a row is inserted.
            name = format_row_name(file.name, self.field, row_id or digest)
        elif row_id:
            # Two streams may have the same ids, unless the user has declared that ids are names.
            stream_name = STREAM_NAME if self._id_field else f"{STREAM_NAME}:{digest}"
            name = format_row_name(stream_name, self.field, row_id)
        else:
            name = None
        return Document(location, text, name=name)


def _ignore_unless_corpus(location: str, entries: list[CorpusEntry]) -> Iterator[CorpusEntry]:
    """A directory's .json file in which no record has the field is metadata, and not an error."""
    reasons = {entry.reason if isinstance(entry, SkippedDocument) else None for entry in entries}
    if reasons == {_NO_SUCH_FIELD}:
        yield SkippedDocument(location, OTHER_FILE_TYPE)
    else:
        yield from entries


def _split_field(field: str, record: dict[str, object]) -> tuple[str, str | None]:
    """The first key of a dotted path and the rest. A key that contains a dot takes precedence."""
    key, _, subfield = (field, "", "") if field in record else field.partition(".")
    return key, subfield or None


def _get_row_id(record: dict[str, object], id_field: str) -> str | None:
    key, subfield = _split_field(id_field, record)
    value = record.get(key)
    if subfield:
        return _get_row_id(value, subfield) if isinstance(value, dict) else None
    if isinstance(value, float) and value.is_integer():  # pandas writes 7.0 if any id is missing
        value = int(value)
    if value is None or isinstance(value, str):
        return value or None
    return json.dumps(value, sort_keys=True)


def _parse_text_file(file: SourceFile, location: str, data: bytes) -> CorpusEntry:
    if len(data) > MAX_DOCUMENT_BYTES:
        return _skip_large_document(location)
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        return SkippedDocument(location, "unreadable", f"not UTF-8 at byte {error.start}")
    if "\0" in text:
        return SkippedDocument(location, "unreadable", "not UTF-8 text: contains NUL bytes")
    return Document(location, text, is_whole_file=True, name=file.name)


def _skip_large_document(location: str) -> SkippedDocument:
    return SkippedDocument(location, "too large", f"larger than {MAX_DOCUMENT_BYTES >> 20} MiB")


def _get_file_version(stream: BinaryIO) -> tuple[int, int]:
    status = os.fstat(stream.fileno())
    return status.st_size, status.st_mtime_ns
