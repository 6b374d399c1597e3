"""The arguments of `warm`, and the files that they contain."""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from kvblend.warm.names import escape_component, get_path_name, is_within

STDIN = Path("-")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".mdx", ".rst", ".adoc", ".org", ".tex")
OTHER_FILE_TYPE = "other file type"
# Read as text, a table would become one document that contains all rows.
_TABLE_SUFFIXES = (".csv", ".tsv")


@dataclass(frozen=True)
class SkippedDocument:
    location: str
    reason: str  # a key of the summary's `skipped` counts
    error_message: str | None = None  # set if the skip is an error to report to the user
    path_name: str | None = None  # the file or directory that was not stored completely


@dataclass(frozen=True)
class SourceFile:
    path: Path
    name: str | None  # None for a stream without `--name`
    num_bytes: int | None  # None for a stream
    is_argument: bool


class Source:
    """A directory, a file or a stream."""

    def __init__(self, path: Path, name: str | None = None) -> None:
        """`name` replaces the absolute path in the names of the documents."""
        self.path = path
        self.is_directory = path != STDIN and os.path.isdir(path)  # noqa: PTH112 (never raises)
        self.is_stream = not self.is_directory and _is_stream(path)
        if name is not None:
            self.name: str | None = escape_component(name.rstrip("/") or name)
        else:
            self.name = None if self.is_stream else get_path_name(path)

    def list_files(self) -> Iterator[SourceFile | SkippedDocument]:
        """In a fixed order, without hidden files and directories."""
        if self.is_directory:
            yield from self._walk_directory()
        elif self.path.suffix.lower() in _TABLE_SUFFIXES:
            error_message = "tables are not supported; convert the rows to JSONL"
            yield SkippedDocument(str(self.path), OTHER_FILE_TYPE, error_message, self.name)
        else:
            num_bytes = None if self.is_stream else _get_file_size(self.path)
            yield SourceFile(self.path, self.name, num_bytes, is_argument=True)

    def includes_file(self, path_name: str) -> bool:
        """Whether `list_files` would yield a file of this name, if it existed."""
        if not (self.name and self.is_directory):
            return path_name == self.name
        relative_path = PurePosixPath(path_name.removeprefix(f"{self.name}/"))
        return (
            is_within(path_name, self.name)
            and relative_path.suffix.lower() in JSON_SUFFIXES + TEXT_SUFFIXES
            and not any(map(_is_hidden, relative_path.parts))
        )

    def _walk_directory(self) -> Iterator[SourceFile | SkippedDocument]:
        errors: list[OSError] = []
        # `Path.walk` lists a link to a directory among the files.
        for directory, subdirectories, file_names in self.path.walk(on_error=errors.append):
            subdirectories[:] = sorted(name for name in subdirectories if not _is_hidden(name))
            for path in (directory / name for name in sorted(file_names) if not _is_hidden(name)):
                name, num_bytes = self._get_file_name(path), _get_file_size(path)
                # Opening a named pipe would block indefinitely.
                if self.includes_file(name) and num_bytes is not None:
                    yield SourceFile(path, name, num_bytes, is_argument=False)
                else:
                    yield SkippedDocument(str(path), OTHER_FILE_TYPE, path_name=name)
        for error in errors:
            name = self._get_file_name(Path(error.filename))
            yield SkippedDocument(str(error.filename), "unreadable", error.strerror, name)

    def _get_file_name(self, path: Path) -> str:
        parts = map(escape_component, path.relative_to(self.path).parts)
        return "/".join([self.name or "", *parts])


def _is_hidden(file_name: str) -> bool:
    return file_name.startswith(".")


def _is_stream(path: Path) -> bool:
    """The name of a file descriptor, such as /dev/stdin, does not identify its content."""
    parent = os.path.realpath(path.parent)
    is_descriptor = parent in ("/dev", "/dev/fd") or parent.startswith("/proc/")
    return path == STDIN or is_descriptor or _get_file_size(path) is None


def _get_file_size(path: Path) -> int | None:
    """The size in bytes, or None if it is not a regular file."""
    try:
        status = path.stat()
    except OSError:
        return 0  # the error is reported when the file is read
    return status.st_size if stat.S_ISREG(status.st_mode) else None
