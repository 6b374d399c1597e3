"""The results as text. The tables are Markdown, so they can be pasted into a document."""

import io
import sys
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvblend.bench.intervals import Interval
from kvblend.bench.methods import STOCK
from kvblend.bench.results import Results
from kvblend.bench.summary import MethodSummary
from kvblend.utils import escape_control_characters

METRIC_NAMES = {"f1": "F1", "rouge-l": "ROUGE-L", "exact": "accuracy"}


def format_results(results: Results, summaries: list[MethodSummary]) -> str:
    metric_name = METRIC_NAMES[results.setup.metric]
    tables = [format_table([_format_speed_row(summary) for summary in summaries])]
    quality_rows = [_format_quality_row(summary, metric_name) for summary in summaries]
    if any(quality_rows):
        tables.append(format_table([row for row in quality_rows if row]))
    notes = "\n".join(_list_notes(summaries))
    return "\n\n".join(filter(None, [_format_heading(results), *tables, notes]))


def _list_notes(summaries: list[MethodSummary]) -> list[str]:
    notes = [
        f"{summary.method} reused nothing in {num_skipped} of {summary.requests} requests: {reason}"
        for summary in summaries
        for reason, num_skipped in summary.declined.items()
    ]
    return notes + [note for summary in summaries for note in list_skipped_token_notes(summary)]


def list_skipped_token_notes(summary: MethodSummary) -> list[str]:
    return [
        f"{summary.method} did not reuse {num_tokens:,} stored tokens of blended requests: {reason}"
        for reason, num_tokens in summary.skipped_tokens.items()
    ]


def _format_heading(results: Results) -> str:
    lines = [f"{results.model} on {results.engine}"]
    if results.cases:
        median_len = median(case.trials[STOCK].usage.prompt_tokens for case in results.cases)
        lines.append(
            f"Cases: {len(results.cases)}, with a median prompt of {median_len:,.0f} tokens"
        )
    if load := results.loads.get(STOCK):
        num_tokens = sum(usage.prompt_tokens for usage in load.usages)
        lines.append(
            f"Throughput: {len(load.usages)} requests at once, each of about "
            f"{num_tokens // len(load.usages):,} tokens in and {load.answer_tokens} out; "
            f"stock's prefix cache served {load.cached_tokens / num_tokens:.0%}"
        )
    return "\n".join(lines)


def _format_speed_row(summary: MethodSummary) -> dict[str, str]:
    row = {"method": summary.method}
    if speed := summary.speed:
        row["TTFT median"] = f"{speed.median_seconds:.3f} s"
        row["TTFT p99"] = f"{speed.p99_seconds:.3f} s"
        row["speed-up"] = f"{speed.speedup:.2f}x"
    if throughput := summary.throughput:
        row["requests/s"] = f"{throughput.requests_per_second:.3f} ({throughput.speedup:.2f}x)"
    row["matched"] = f"{summary.matched:.0%}"
    row["recomputed"] = "" if summary.recomputed is None else f"{summary.recomputed:.1%}"
    return row


def _format_quality_row(summary: MethodSummary, metric_name: str) -> dict[str, str] | None:
    if not (quality := summary.quality):
        return None
    row = {"method": summary.method, metric_name: f"{quality.score:.3f}"}
    if len(quality.score_by_set) > 1:
        row |= {f"on {name}": f"{score:.3f}" for name, score in quality.score_by_set.items()}
    if summary.method != STOCK:
        row["change (95% CI)"] = format_estimate(quality.change, quality.change_interval, "+z.3f")
        row["same answer"] = f"{quality.same_answer:.0%}"
        row["KL (95% CI)"] = format_estimate(quality.kl, quality.kl_interval, ".4f")
    return row


def format_estimate(mean: float, interval: Interval | None, format_spec: str) -> str:
    suffix = f" ({interval[0]:{format_spec}}, {interval[1]:{format_spec}})" if interval else ""
    return f"{mean:{format_spec}}{suffix}"


def _format_cell(text: str) -> Text:
    """One line, with `|` escaped for Markdown. `Text` keeps rich from reading it as markup."""
    line = escape_control_characters(" ".join(text.split()))
    return Text(line.replace("\\", "\\\\").replace("|", "\\|"))


def format_table(rows: list[dict[str, str]]) -> str:
    """Each row maps column names to cells."""
    columns = dict.fromkeys(column for row in rows for column in row)
    table = Table(box=box.MARKDOWN)
    for column in columns:
        table.add_column(_format_cell(column))
    for row in rows:
        table.add_row(*(_format_cell(row.get(column, "")) for column in columns))
    buffer = io.StringIO()
    # At the terminal's width, rich would wrap and truncate cells.
    Console(file=buffer, width=sys.maxsize, force_terminal=False, color_system=None).print(table)
    return buffer.getvalue().strip()
