"""`kvblend bench --trace`."""

import os
import secrets
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from kvblend.cli.common import create_progress_bar
from kvblend.errors import ConfigError, KVBlendError
from kvblend.utils import escape_control_characters

if TYPE_CHECKING:
    from kvblend.clients.offline import Driver

_CORPUS_BATCH_SIZE = 16


def report_trace(
    log_path: Path,
    corpus_paths: list[Path],
    model: str,
    raw_settings: dict[str, object],
    engine_arguments: dict[str, object],
    max_num_requests: int | None,
    as_json: bool,
) -> None:
    import msgspec

    from kvblend.bench.trace.replay import replay_log
    from kvblend.bench.trace.report import format_report
    from kvblend.config import Settings, parse_config

    for path in corpus_paths:
        if not os.access(path, os.R_OK):
            raise ConfigError(f"--corpus: cannot read {path}")
    report = replay_log(
        log_path,
        model,
        parse_config(Settings, raw_settings),
        engine_arguments,
        max_num_requests=max_num_requests,
        store_corpus=partial(_store_corpus, corpus_paths) if corpus_paths else None,
        progress_bar=create_progress_bar(),
    )
    typer.echo(msgspec.json.encode(report) if as_json else format_report(report))


def _store_corpus(paths: list[Path], driver: Driver, cache_salt: str | None) -> None:
    from kvblend.warm.checkpoint import Checkpoint
    from kvblend.warm.corpus import Corpus
    from kvblend.warm.sources import SkippedDocument, Source
    from kvblend.warm.targets import OfflineTarget
    from kvblend.warm.warmer import Warmer

    def print_error(skipped: SkippedDocument) -> None:
        message = f"{skipped.location}: {skipped.error_message}"
        typer.echo(escape_control_characters(message), err=True)

    target, checkpoint = OfflineTarget(driver, cache_salt), Checkpoint(secrets.token_hex())
    warmer = Warmer(target, checkpoint, print_error, "both", _CORPUS_BATCH_SIZE)
    try:
        warmer.store_corpus(Corpus([Source(path) for path in paths]), lambda: None)
    finally:
        checkpoint.discard()  # no later run resumes this one
    typer.echo(str(warmer.summary), err=True)
    if not warmer.summary.documents:
        raise KVBlendError("--corpus: no document was stored")
