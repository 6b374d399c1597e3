"""An `ExplainReport` in the terminal. All text is wrapped in `Text`, so none is read as markup."""

from itertools import groupby

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvblend.explain.report import SOURCE_LABELS, SPAN_COLUMNS, ExplainReport, TokenSource

_STYLES: dict[TokenSource, str] = {
    "cached": "dim",
    "computed": "",
    "reused": "cyan",
    "recomputed": "bold underline yellow",
}


def print_report(report: ExplainReport, console: Console) -> None:
    """The prompt comes first, so that the summary stays on the screen."""
    prompt = Text()
    for source, segments in groupby(report.segments, lambda segment: segment.source):
        text = "".join(segment.text for segment in segments)
        if source == "recomputed" and not console.is_terminal:
            text = f"[[{text}]]"
        prompt.append(text, _STYLES[source])
    console.print(prompt, soft_wrap=True)
    console.print()
    if console.is_terminal:
        legend = [Text(label, _STYLES[source]) for source, label in SOURCE_LABELS.items()]
        console.print(Text("  ").join(legend), end="\n\n")
    if report.span_rows:
        table = Table(*SPAN_COLUMNS, box=None, pad_edge=False)
        for row in report.span_rows:
            table.add_row(*map(Text, row))
        console.print(table)
        console.print()
    if top_segments := report.top_segments:
        descriptions = (
            f"{segment.text!r} at {segment.start} ({segment.score_ratio:.1%})"
            for segment in top_segments
        )
        console.print(Text(f"Most attention: {', '.join(descriptions)}."))
    for sentence in report.summary:
        console.print(Text(sentence), soft_wrap=True)
