"""Removal of kvblend's credentials from the log, to which vLLM writes its whole configuration."""

import logging
import re
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any, TextIO

from kvblend_vllm.compat.arguments import read_command_line

_MASK = "***"
# A setting in a repr, in JSON, or in a dotted flag. The quotes are escaped in a nested string.
_SETTING = re.compile(
    r"""
    (?P<prefix>
        \b(?P<key>store_token|store_url|redis_url|s3_url)\\*["']?\s*[:=]\s*
        | \.(?P<flag>store_token|store_url|redis_url|s3_url)(?:["'],)?\s+
    )
    (?:
        (?P<quote>\\*["'])(?P<quoted>(?:\\.|[^\\\n])*?)(?:(?P=quote)(?=[\s,}\])"':]|$)|$)
        | (?P<bare>[^\s,}]+)
    )
    """,
    re.VERBOSE | re.MULTILINE,
)
# An S3 URL without a colon has no keys, and may be the path of a model.
_TIER_URL = re.compile(r"\b(?:rediss?://|unix://|s3://[^\s/:]*:)\S+")
# A password can contain any character, so this extends to the last "@".
_URL_CREDENTIALS = re.compile(r"^(?P<scheme>\w+://)?.*@|(?<=password=)(?!\*\*\*)[^&]*")
# Pydantic abbreviates an input, which can leave a value without its key.
_VALIDATION_INPUT = re.compile(r"(?<=input_value=).{0,200}?(?=, input_type=)")
_TRANSFER_CONFIG = re.compile(r"kv.?transfer.?config", re.IGNORECASE)


def redact_secrets(text: str) -> str:
    """Mask `store_token`, and the credentials in `store_url` and in any Redis or S3 URL."""
    if _TRANSFER_CONFIG.search(text):
        text = _VALIDATION_INPUT.sub(_MASK, text)
    text = _SETTING.sub(_redact_setting, text)
    return _TIER_URL.sub(lambda match: _redact_url(match[0]), text)


def _redact_setting(match: re.Match[str]) -> str:
    value, quote = match["quoted"] or match["bare"], match["quote"] or ""
    if not value or match["bare"] in ("None", "null"):
        return match[0]
    is_token = "store_token" in (match["key"], match["flag"])
    redacted = _MASK if is_token else _redact_url(value)
    return match[0] if redacted == value else f"{match['prefix']}{quote}{redacted}{quote}"


def _redact_url(url: str) -> str:
    def mask(match: re.Match[str]) -> str:
        return f"{match['scheme'] or ''}{_MASK}@" if match[0].endswith("@") else _MASK

    head, separator, _ = url.partition("password=")
    if separator and "@" in url[len(head) :]:  # the "@" is in the password, not before a host
        url = head + separator
    return _URL_CREDENTIALS.sub(mask, url)


@cache
def install_redaction() -> None:
    """Redact all log records of this process, whichever handlers are configured later."""
    create_record = logging.getLogRecordFactory()

    def create_redacted_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = create_record(*args, **kwargs)
        with suppress(Exception):  # the handler reports a record that cannot be formatted
            _redact_record(record)
        return record

    logging.setLogRecordFactory(create_redacted_record)
    # A usage error echoes the command line without `logging`.
    command_line = " ".join(read_command_line())
    if redact_secrets(command_line) != command_line:
        sys.stderr = _RedactedStream(sys.stderr)


def _redact_record(record: logging.LogRecord) -> None:
    """A record without secrets is unchanged, because formatters may depend on its `args`."""
    if record.exc_info:
        text = "".join(traceback.format_exception(*record.exc_info)).rstrip("\n")
        if (redacted := redact_secrets(text)) != text:
            record.exc_info, record.exc_text = None, redacted
    message = record.getMessage()
    if (redacted := redact_secrets(message)) != message:
        record.msg, record.args = redacted, ()


class _RedactedStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact_secrets(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
