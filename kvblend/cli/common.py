"""Options and helpers that several commands share."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from kvblend.errors import ConfigError, KVBlendError
from kvblend.utils import escape_control_characters

if TYPE_CHECKING:
    from rich.progress import Progress

# An offline engine.
EngineArgumentsOption = Annotated[
    list[str] | None,
    Option("--engine", "-e", metavar="KEY=VALUE", help="An argument of vllm.LLM. Repeatable."),
]
SettingsOption = Annotated[
    list[str] | None,
    Option("--set", "-s", metavar="KEY=VALUE", help="A setting of kvblend. Repeatable."),
]

# A running server.
ServerUrlOption = Annotated[str, Option(help="The URL of `vllm serve`.")]
ApiKeyOption = Annotated[str | None, Option(envvar="VLLM_API_KEY", help="The server's API key.")]
ServedModelOption = Annotated[
    str | None, Option(help="The model's name; by default, the server's first model.")
]
CacheSaltOption = Annotated[
    str | None, Option("--cache-salt", "--tenant", help="The tenant, by its cache_salt.")
]
TimeoutOption = Annotated[float, Option(help="The timeout of each request, in seconds.")]

# The shared tiers.
DiskPathOption = Annotated[
    str | None, Option(help="The disk tier directory of an engine or a service.")
]
RedisUrlOption = Annotated[
    str | None, Option(envvar="KVBLEND_REDIS_URL", help="The URL of a Redis server or cluster.")
]
StoreUrlOption = Annotated[
    str | None, Option(help="The URL of `kvblend serve`. Its token is KVBLEND_STORE_TOKEN.")
]
S3UrlOption = Annotated[
    str | None, Option(envvar="KVBLEND_S3_URL", help="An S3 bucket, as s3://BUCKET/PREFIX.")
]
NO_TIER_MESSAGE = "pass --disk-path, --redis-url, --store-url or --s3-url"


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Print the message of a `KVBlendError` to standard error, and exit with status 1."""
    try:
        yield
    except KVBlendError as error:
        typer.echo(escape_control_characters(str(error)), err=True)
        raise typer.Exit(1) from None


def parse_key_values(pairs: list[str] | None) -> dict[str, object]:
    """Parse KEY=VALUE arguments. A value that is not JSON is a string."""
    values: dict[str, object] = {}
    for pair in pairs or ():
        key, separator, value = pair.partition("=")
        if not (key and separator):
            raise ConfigError(f"expected KEY=VALUE, got {pair!r}")
        if not value.strip():
            raise ConfigError(f"the value of {key} is empty; give it a value, or omit it")
        key = key.lstrip("-").replace("-", "_")
        try:
            values[key] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError, RecursionError:
            values[key] = value
    return values


def check_disk_store_exists(disk_path: str) -> None:
    """Opening a disk tier creates it, so a mistyped path would appear as an empty store."""
    from kvblend.store.tiers.disk import STORE_DIRECTORY_NAME

    try:
        Path(disk_path, STORE_DIRECTORY_NAME).expanduser().stat()
    except (OSError, RuntimeError) as error:
        raise ConfigError(f"there is no store in {disk_path!r}: {error}") from None


def create_progress_bar() -> Progress:
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    # The refresh rate is low, since redrawing shares the CPU with the requests being timed.
    return Progress(
        *Progress.get_default_columns(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        refresh_per_second=0.5,
    )
