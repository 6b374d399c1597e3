"""Reading records from JSON Lines, a JSON array, or JSON values that span several lines."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

# NaN and Infinity are read as null. Python and pandas write them for missing values.
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)
_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_RECORD_START = re.compile(r"\n\ufeff?[{\[]")


@dataclass(frozen=True)
class JsonRecord:
    location: str  # "line 3", or "item 3" in an array
    value: object


@dataclass(frozen=True)
class InvalidRecord:
    location: str
    error_message: str


def read_json_records(lines: Iterable[bytes]) -> Iterator[JsonRecord | InvalidRecord]:
    """Each top-level value is a record, except that an array gives one record per item.

    One top-level object or array is in memory at a time. After an invalid one, reading continues
    with the next.
    """
    for line_number, data in _group_lines(lines):
        try:
            text = data.decode("utf-8")
        except UnicodeDecodeError as error:
            line_number += data.count(b"\n", 0, error.start)
            yield InvalidRecord(f"line {line_number}", "not UTF-8; save the file as UTF-8")
        else:
            yield from _parse_values(text, line_number)


def _group_lines(lines: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield the first line number and the bytes of each group. No valid value spans two groups."""
    first_line_number, group = 1, bytearray()
    expects_value = False
    for line_number, line in enumerate(lines, 1):
        if group and not expects_value and line.removeprefix(BOM_UTF8).startswith(b"{"):
            yield first_line_number, bytes(group)
            first_line_number, group = line_number, bytearray()
        group += line
        if content := line.strip():
            expects_value = content.endswith((b"[", b",", b":"))
    if group:
        yield first_line_number, bytes(group)


def _parse_values(text: str, line_number: int) -> Iterator[JsonRecord | InvalidRecord]:
    """`line_number` is that of the start of `text`."""
    start = end = 0
    while (separators := _SEPARATORS.match(text, end)) and separators.end() < len(text):
        line_number += text.count("\n", start, separators.end())
        start = separators.end()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            position = min(getattr(error, "pos", start), len(text.rstrip()))
            error_line_number = line_number + text.count("\n", start, position)
            yield InvalidRecord(f"line {error_line_number}", _describe_error(text, position, error))
            # The lines that follow may be items of the invalid array, and not records.
            next_record = None if text[start] == "[" else _RECORD_START.search(text, start)
            end = next_record.start() if next_record else len(text)
            continue
        if isinstance(value, list):
            prefix = "" if line_number == 1 else f"line {line_number}, "
            for item_number, item in enumerate(value, 1):
                yield JsonRecord(f"{prefix}item {item_number}", item)
        else:
            yield JsonRecord(f"line {line_number}", value)


def _describe_error(text: str, position: int, error: ValueError | RecursionError) -> str:
    if "\0" in text[position : position + 2]:
        return "not UTF-8 text: contains NUL bytes"
    if isinstance(error, RecursionError):
        return "not JSON (nested too deeply)"
    if not isinstance(error, json.JSONDecodeError):
        return f"not JSON ({error})"
    column = position - text.rfind("\n", 0, position)
    if excerpt := text[position : position + 20].partition("\n")[0].strip():
        return f"not JSON ({error.msg.removesuffix(' at')} at column {column}: {excerpt!r})"
    return f"not JSON (the value is incomplete at column {column})"
