"""A SQLite file of the disk tier: its connection, transactions and recovery."""

import errno
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvblend.store.base import TierError, TierFullError, TierUnavailableError

_BUSY_TIMEOUT_SECONDS = 5


class Database:
    """One connection, which is reopened when another process replaces or removes the file."""

    def __init__(
        self,
        path: Path | None,
        create_schema: Callable[[sqlite3.Connection], None],
        *,
        is_read_only: bool = False,
        is_lazy: bool = False,
    ) -> None:
        """`create_schema` runs in a transaction, and must set `user_version`.

        With `path` None the database is in memory. With `is_lazy`, a read does not create the file.
        """
        self._path, self._create_schema = path, create_schema
        self._is_read_only, self._is_lazy = is_read_only, is_lazy
        self._lock = threading.Lock()  # held for as long as the connection is in use
        self._connection: sqlite3.Connection | None = None
        self._file_id: object = None  # of the connection's file; None if it is in memory

    @contextmanager
    def connect(self, *, is_write: bool = False) -> Iterator[sqlite3.Connection]:
        """Exclude this object's other threads, without starting a transaction.

        If the file turns out to be corrupt, it is unlinked, and the next call recreates it.
        """
        if is_write and self._is_read_only:
            raise TierError("the disk tier is read-only")
        with self._lock, translate_disk_errors():
            try:
                yield self._ensure_connection(is_write)
            except sqlite3.DatabaseError as error:
                if _get_error_code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                    self._unlink_files()
                raise

    @contextmanager
    def begin_write(self, durable: bool = False) -> Iterator[sqlite3.Connection]:
        """A transaction that also excludes other processes. If `durable`, its commit is synced."""
        with self.connect(is_write=True) as connection, connection:
            connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    def truncate_wal(self) -> None:
        with self.connect() as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        with self._lock:
            self._close_connection()

    def _ensure_connection(self, is_write: bool) -> sqlite3.Connection:
        file_id = self._get_file_id()
        can_create = not self._is_read_only and (is_write or not self._is_lazy)
        path = self._path if file_id or can_create else None  # a missing file reads as empty
        if self._connection and self._file_id == file_id and (file_id or not path):
            return self._connection
        self._close_connection()
        if path is None:
            uri = ":memory:"
        elif self._is_read_only:
            # Without a WAL file there is no writer, and `mode=ro` would create that file.
            uri = path.as_uri() + ("?mode=ro" if self._has_wal() else "?immutable=1")
        else:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            uri = path.as_uri()
        connection = sqlite3.connect(
            uri,
            timeout=_BUSY_TIMEOUT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        self._file_id = self._get_file_id() if path and not file_id else file_id
        try:
            if not (path and self._is_read_only):
                self._initialise_database(connection)
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        return connection

    def _initialise_database(self, connection: sqlite3.Connection) -> None:
        # Processes that start together race to enable WAL, and the busy timeout does not apply.
        deadline = time.monotonic() + _BUSY_TIMEOUT_SECONDS
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:
                if _get_error_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        connection.execute("PRAGMA secure_delete = ON")  # token ids reveal the document's text
        if _has_schema(connection):
            return
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            if not _has_schema(connection):
                self._create_schema(connection)

    def _unlink_files(self) -> None:
        self._close_connection()
        if self._file_id and self._file_id == self._get_file_id() and not self._is_read_only:
            for suffix in ("-wal", "-shm", ""):
                Path(f"{self._path}{suffix}").unlink(missing_ok=True)

    def _close_connection(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _has_wal(self) -> bool:
        return Path(f"{self._path}-wal").exists()

    def _get_file_id(self) -> object:
        """A value that changes when the connection must be reopened, or None without a file."""
        if self._path is None:
            return None
        with suppress(FileNotFoundError):
            status = self._path.stat()
            is_immutable = self._is_read_only and not self._has_wal()
            return status.st_ino, is_immutable and (status.st_mtime_ns, status.st_size)
        return None


def execute_script(connection: sqlite3.Connection, script: str) -> None:
    """Unlike `executescript`, it does not end the transaction."""
    statement = ""
    for fragment in script.split(";"):
        statement += fragment + ";"
        if sqlite3.complete_statement(statement):
            connection.execute(statement)
            statement = ""


def _has_schema(connection: sqlite3.Connection) -> bool:
    return bool(connection.execute("PRAGMA user_version").fetchone()[0])


@contextmanager
def translate_disk_errors() -> Iterator[None]:
    """Re-raise `OSError` and `sqlite3.Error` as `TierError`."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise TierFullError(f"the disk is full: {error.strerror}") from error
        raise TierError(error.strerror or str(error)) from error
    except sqlite3.Error as error:
        error_type = {
            sqlite3.SQLITE_FULL: TierFullError,
            sqlite3.SQLITE_BUSY: TierUnavailableError,
        }.get(_get_error_code(error), TierError)
        raise error_type(f"the disk tier's index: {error}") from error


def _get_error_code(error: sqlite3.Error) -> int:
    """The primary result code, without the extended bits."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
