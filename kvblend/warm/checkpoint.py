"""The progress file, which lists the documents that an unfinished run has stored."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from kvblend.chunk import compute_digest
from kvblend.utils import get_cache_directory


class Checkpoint:
    """Each line has the digest of a text, and the document id of each of its prompts.

    I/O errors are ignored: a lost file only repeats work.
    """

    def __init__(self, run_key: str) -> None:
        """A run resumes an earlier one only if they have the same `run_key`."""
        self._path = get_cache_directory() / "kvblend-warm" / compute_digest(run_key)
        self.ids_by_digest: dict[str, list[str]] = {}  # written by earlier runs
        with suppress(OSError, UnicodeError):
            # A truncated line has no newline, and may lack some of its ids.
            lines = self._path.read_text("ascii").splitlines(keepends=True)
            rows = (line.split() for line in lines if line.endswith("\n"))
            self.ids_by_digest = {row[0]: row[1:] for row in rows if row[1:]}

    def add_documents(self, ids_by_digest: Mapping[str, Sequence[str]]) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._path.open("a", encoding="ascii") as file:
                file.writelines(
                    f"{digest} {' '.join(ids)}\n" for digest, ids in ids_by_digest.items()
                )

    def discard(self) -> None:
        self.ids_by_digest = {}
        with suppress(OSError):
            self._path.unlink()
