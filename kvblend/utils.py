"""Small helpers that several packages need. They import only the standard library."""

import os
import unicodedata
from pathlib import Path

# Control characters, lone surrogates, and line and paragraph separators.
_CONTROL_CATEGORIES = {"Cc", "Cs", "Zl", "Zp"}
_BIDI_CONTROL_CLASSES = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def cdiv(dividend: int, divisor: int) -> int:
    """Ceiling division."""
    return -(-dividend // divisor)


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()


def escape_control_characters(text: str) -> str:
    """Backslash-escape the characters that control a terminal or change the text direction.

    Newlines and tabs are kept.
    """
    if text.isprintable():
        return text
    return "".join(ascii(char)[1:-1] if _is_control_character(char) else char for char in text)


def _is_control_character(char: str) -> bool:
    return char not in "\n\t" and (
        unicodedata.category(char) in _CONTROL_CATEGORIES
        or unicodedata.bidirectional(char) in _BIDI_CONTROL_CLASSES
    )
