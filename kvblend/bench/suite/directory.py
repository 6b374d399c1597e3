"""A suite's directory: an SQLite database of results, and a disk tier."""

import fcntl
import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.msgpack import decode, encode

from kvblend.bench.suite.records import Configuration, PairedTrials, WorkloadPlan
from kvblend.clients.offline import Completion
from kvblend.errors import ConfigError

_DATABASE_NAME = "suite.sqlite"
_BUSY_TIMEOUT_SECONDS = 60
_SCHEMA = """
CREATE TABLE IF NOT EXISTS configurations (digest TEXT PRIMARY KEY, value BLOB);
CREATE TABLE IF NOT EXISTS plans (
    configuration TEXT, workload TEXT, value BLOB, PRIMARY KEY (configuration, workload)
);
CREATE TABLE IF NOT EXISTS trials (
    configuration TEXT, case_key TEXT, options TEXT, value BLOB,
    PRIMARY KEY (configuration, case_key, options)
);
CREATE TABLE IF NOT EXISTS stock_outputs (key TEXT PRIMARY KEY, value BLOB);
"""


class SuiteDatabase:
    """Each write is a transaction, so a kill loses no earlier one. Processes can share it."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def list_configurations(self) -> list[Configuration]:
        """The most recently run one is last."""
        return self._select(Configuration, "configurations ORDER BY rowid")

    def save_configuration(self, configuration: Configuration) -> None:
        values = (configuration.digest, encode(configuration))
        self._connection.execute("REPLACE INTO configurations VALUES (?, ?)", values)

    def list_plans(self, configuration: str) -> list[WorkloadPlan]:
        return self._select(
            WorkloadPlan, "plans WHERE configuration = ? ORDER BY rowid", configuration
        )

    def extend_plan(self, configuration: str, plan: WorkloadPlan) -> None:
        """Keep the workload's earlier methods, and its earlier cases if they include the new."""
        for previous in self.list_plans(configuration):
            if previous.name == plan.name:
                is_subset = previous.case_keys[: len(plan.case_keys)] == plan.case_keys
                case_keys = previous.case_keys if is_subset else plan.case_keys
                options_digests = previous.options_digests | plan.options_digests
                plan = WorkloadPlan(plan.name, plan.metric, case_keys, options_digests)
        self._connection.execute(
            "INSERT INTO plans VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET value = excluded.value",
            (configuration, plan.name, encode(plan)),
        )

    def find_trials(self, configuration: str, case_key: str, options: str) -> PairedTrials | None:
        query = "trials WHERE configuration = ? AND case_key = ? AND options = ?"
        return next(iter(self._select(PairedTrials, query, configuration, case_key, options)), None)

    def save_trials(
        self, configuration: str, case_key: str, options: str, trials: PairedTrials
    ) -> None:
        values = (configuration, case_key, options, encode(trials))
        self._connection.execute("REPLACE INTO trials VALUES (?, ?, ?, ?)", values)

    def find_stock_output(self, key: str) -> Completion | None:
        return next(iter(self._select(Completion, "stock_outputs WHERE key = ?", key)), None)

    def save_stock_output(self, key: str, completion: Completion) -> None:
        values = (key, encode(completion))
        self._connection.execute("REPLACE INTO stock_outputs VALUES (?, ?)", values)

    def _select[T](self, value_type: type[T], source: str, *parameters: str) -> list[T]:
        rows = self._connection.execute(f"SELECT value FROM {source}", parameters)
        return [decode(value, type=value_type) for (value,) in rows]


@contextmanager
def open_database(directory: Path, *, create: bool) -> Iterator[SuiteDatabase]:
    path = directory / _DATABASE_NAME
    try:
        if create:
            directory.mkdir(parents=True, exist_ok=True)
        elif not path.is_file():
            raise ConfigError(f"{directory} has no results; to run, pass case files and --model")
    except OSError as error:
        raise ConfigError(f"--suite: cannot create {directory}: {error.strerror}") from None
    try:
        connection = sqlite3.connect(path, timeout=_BUSY_TIMEOUT_SECONDS, autocommit=True)
        with closing(connection):
            connection.executescript(_SCHEMA)
            yield SuiteDatabase(connection)
    except (sqlite3.Error, msgspec.DecodeError) as error:
        raise ConfigError(f"cannot use {path}: {error}") from None


@contextmanager
def open_chunk_directory(directory: Path, chunking_digest: str) -> Iterator[Path]:
    """The disk tier for this digest. Those of other digests are deleted, unless they are in use."""
    path = directory.absolute() / f"chunks-{chunking_digest[:16]}"
    path.mkdir(exist_ok=True)
    with _lock_directory(path, fcntl.LOCK_SH):
        for other_path in directory.glob(f"chunks-{'[0-9a-f]' * 16}"):
            with suppress(OSError), _lock_directory(other_path, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(other_path)
        yield path


@contextmanager
def _lock_directory(path: Path, operation: int) -> Iterator[None]:
    with ExitStack() as stack:
        descriptor = os.open(path, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, operation)
        yield
