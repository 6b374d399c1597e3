"""The `--line-ends` option. `kvblend --help` imports this module, so it has no slow import."""

from typing import Literal

LineEnds = Literal["both", "lf", "keep"]


def get_line_end_variants(text: str, line_ends: LineEnds) -> list[str]:
    """The distinct forms of a file's text to store.

    Some programs keep a file's line ends in a prompt, and others, like Python, convert them to LF.
    """
    if line_ends == "keep":
        return [text]
    lf_text = text.replace("\r\n", "\n").replace("\r", "\n")
    return [lf_text, text] if line_ends == "both" and lf_text != text else [lf_text]
