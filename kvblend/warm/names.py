"""The names of the documents that `warm` stores: `PATH[?FIELD][#ROW][##PART]`.

Stored documents have these names, so a change of the format stops `warm` from replacing them.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from kvblend.chunk import compute_digest
from kvblend.errors import ConfigError

DEFAULT_FIELD = "text"
_MAX_ROW_ID_LENGTH = 400
_ESCAPED_CHARACTERS = re.compile(r"[%#?\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_NAME_PATTERN = re.compile(r"([^#?]*)(?:\?([^#]+))?(?:#([^#]+))?(?:##\d+)?")
_PART_SUFFIX = re.compile(r"##\d+\Z")


@dataclass(frozen=True)
class ParsedName:
    """Each component is escaped."""

    path: str
    field: str
    row_id: str | None


def escape_component(text: str) -> str:
    """Percent-encode the separators of a name, and the characters that a name cannot contain."""
    return _ESCAPED_CHARACTERS.sub(lambda match: quote(match[0], errors="surrogatepass"), text)


def get_path_name(path: Path) -> str:
    """The absolute path, with links to directories resolved. `path` need not exist.

    A link to a file keeps its own name, as it does when its directory is read.
    """
    if os.path.isdir(path):  # noqa: PTH112 (this one never raises)
        resolved = Path(os.path.realpath(path))
    else:
        resolved = Path(os.path.realpath(path.parent), path.name)
    if resolved == resolved.parent:  # also the result of "$UNSET_VARIABLE/"
        raise ConfigError(f"{path} is the root directory; pass a file or a directory below it")
    return escape_component(resolved.as_posix())


def format_row_name(file_name: str, field: str, row_id: str) -> str:
    """Each field of a file is a separate corpus, so storing one does not replace another."""
    field_suffix = "" if field == DEFAULT_FIELD else f"?{escape_component(field)}"
    return f"{file_name}{field_suffix}#{escape_row_id(row_id)}"


def escape_row_id(row_id: str) -> str:
    escaped = escape_component(row_id)
    return escaped if len(escaped) <= _MAX_ROW_ID_LENGTH else compute_digest(escaped)


def format_part_name(name: str, part_index: int) -> str:
    """A stored name covers one prompt, so a document's further prompts are numbered from 2."""
    return f"{name}##{part_index + 1}" if part_index else name


def remove_part_suffix(name: str) -> str:
    return _PART_SUFFIX.sub("", name)


def parse_name(name: str) -> ParsedName | None:
    """None for a name that `warm` cannot have written."""
    match = _NAME_PATTERN.fullmatch(name)
    return ParsedName(match[1], match[2] or DEFAULT_FIELD, match[3]) if match else None


def is_within(path_name: str, parent_name: str) -> bool:
    """Whether `path_name` is `parent_name` or is below it."""
    return path_name == parent_name or path_name.startswith(f"{parent_name}/")
