"""`kvblend explain`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvblend.cli.common import (
    ApiKeyOption,
    CacheSaltOption,
    ServedModelOption,
    ServerUrlOption,
    TimeoutOption,
    exit_on_error,
)
from kvblend.clients.defaults import DEFAULT_TIMEOUT_SECONDS, DEFAULT_URL
from kvblend.errors import KVBlendError

_MAX_INPUT_BYTES = 2**26


def explain_prompt(
    prompt: Annotated[str | None, Argument(help="The prompt, sent with no chat template.")] = None,
    prompt_path: Annotated[
        Path | None, Option("--file", help="A UTF-8 file with the prompt; - reads stdin.")
    ] = None,
    messages_path: Annotated[
        Path | None,
        Option("--messages", help="A JSON file of chat messages or a chat request; - reads stdin."),
    ] = None,
    html_path: Annotated[
        Path | None, Option("--html", help="Also write a self-contained page to this file.")
    ] = None,
    url: ServerUrlOption = DEFAULT_URL,
    api_key: ApiKeyOption = None,
    model: ServedModelOption = None,
    cache_salt: CacheSaltOption = None,
    quality: Annotated[str | None, Option(help="fast, balanced or high.")] = None,
    recompute_ratio: Annotated[
        float | None, Option(help="A fixed fraction of the matched tokens to recompute.")
    ] = None,
    selector: Annotated[str | None, Option(help="The selector of the tokens to recompute.")] = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
) -> None:
    """Show which spans of a prompt are reused, and which tokens are recomputed and why."""
    from rich.console import Console

    from kvblend.clients.server import ChatPrompt, Client
    from kvblend.config import Options, parse_config
    from kvblend.explain.page import render_page
    from kvblend.explain.request import parse_chat_prompt, request_explanation
    from kvblend.explain.terminal import print_report

    flags = {"quality": quality, "recompute_ratio": recompute_ratio, "selector": selector}
    raw_options = {name: value for name, value in flags.items() if value is not None}
    with exit_on_error():
        if [prompt, prompt_path, messages_path].count(None) != 2:
            raise KVBlendError("pass exactly one of a prompt, --file and --messages")
        options = parse_config(Options, raw_options)
        content: str | ChatPrompt | None = prompt
        if messages_path:
            content = parse_chat_prompt(_read_text(messages_path))
        elif prompt_path:
            content = _read_text(prompt_path)
        if not content:
            raise KVBlendError("the prompt is empty")
        client = Client(url, api_key, timeout)
        report = request_explanation(client, content, options, model, cache_salt)
        print_report(report, Console())
        if html_path:
            _write_text(html_path, render_page(report))


def _read_text(path: Path) -> str:
    """Line ends are not translated, since they affect tokenization."""
    try:
        if path == Path("-"):
            data = sys.stdin.buffer.read(_MAX_INPUT_BYTES + 1)
        else:
            with path.open("rb") as file:
                data = file.read(_MAX_INPUT_BYTES + 1)
        if len(data) > _MAX_INPUT_BYTES:
            raise KVBlendError(f"{path} is larger than {_MAX_INPUT_BYTES >> 20} MiB")
        if b"\0" in data:
            raise KVBlendError(f"{path} is not UTF-8 text: it contains NUL bytes")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise KVBlendError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise KVBlendError(f"{path} is not UTF-8 at byte {error.start}") from None


def _write_text(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise KVBlendError(f"cannot write {path}: {error.strerror}") from None
