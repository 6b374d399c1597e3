"""An `ExplainReport` as one HTML file, with no script and no external resource."""

from collections.abc import Iterable
from html import escape
from importlib.resources import files
from itertools import groupby

from kvblend.explain.report import SOURCE_LABELS, SPAN_COLUMNS, ExplainReport, TextSegment
from kvblend.utils import cdiv

_MAX_NUM_CHART_BARS = 400
_HEAT_TOGGLE = '<label><input type="checkbox" id="heat"> Shade by attention</label>'


def render_page(report: ExplainReport) -> str:
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    summary = "".join(f"<p>{escape(sentence)}</p>" for sentence in report.summary)
    legend = " ".join(
        f'<span class="{source}">{label}</span>' for source, label in SOURCE_LABELS.items()
    )
    has_scores = any(segment.score_ratio for segment in report.segments)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>kvblend explain</title>
<style>{style}</style>
</head>
<body>
<h1>kvblend explain <small>{escape(report.model)}</small></h1>
{summary}
{_render_chart(report.segments) if has_scores else ""}
{_render_span_table(report) if report.span_rows else ""}
<h2>Prompt</h2>
<p class="legend">{legend} {_HEAT_TOGGLE if has_scores else ""}</p>
<div class="prompt" lang="">{"".join(map(_render_segment, report.segments))}</div>
</body>
</html>
"""


def _render_span_table(report: ExplainReport) -> str:
    def render_row(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    header = render_row("th", SPAN_COLUMNS)
    rows = "".join(render_row("td", row) for row in report.span_rows)
    return f'<h2>Matched spans</h2><div class="wide"><table>{header}{rows}</table></div>'


def _render_segment(segment: TextSegment) -> str:
    title = f"position {segment.start}: {SOURCE_LABELS[segment.source]}"
    style = ""
    if segment.score_ratio is not None:
        title += f", {segment.score_ratio:.2%} of the attention"
        style = f' style="--heat:{segment.score_quantile**3:.2f}"'
    return f'<span class="{segment.source}" title="{title}"{style}>{escape(segment.text)}</span>'


def _render_chart(segments: list[TextSegment]) -> str:
    """A bar for the highest score in each range of positions, above a strip of token sources."""
    num_tokens = segments[-1].end
    bar_width = cdiv(num_tokens, _MAX_NUM_CHART_BARS)
    max_ratio = max(segment.score_ratio or 0 for segment in segments)
    rectangles = []

    def add_rectangle(css_class: str, start: int, end: int, top: float, height: float) -> None:
        rectangles.append(
            f'<rect class="{css_class}" x="{start}" width="{end - start}" y="{top:.1f}" '
            f'height="{height:.1f}"/>'
        )

    for index, group in groupby(segments, lambda segment: segment.start // bar_width):
        peak = max(group, key=lambda segment: segment.score_ratio or 0)
        height = 88 * ((peak.score_ratio or 0) / max_ratio) ** 0.5
        add_rectangle(peak.source, index * bar_width, (index + 1) * bar_width, 88 - height, height)
    for source, group in groupby(segments, lambda segment: segment.source):
        run = list(group)
        add_rectangle(source, run[0].start, run[-1].end, 91, 9)
    return (
        "<h2>Attention by position</h2>"
        f'<svg viewBox="0 0 {num_tokens} 100" preserveAspectRatio="none" role="img" '
        f'aria-label="Attention by position">{"".join(rectangles)}</svg>'
        f'<p class="axis"><span>0</span><span>square-root scale, up to {max_ratio:.1%} of the '
        f"attention on matched tokens</span><span>{num_tokens - 1}</span></p>"
    )
