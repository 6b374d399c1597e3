"""A suite's results as Markdown."""

from kvblend.bench.suite.summary import (
    BASELINE_METHOD,
    POOLED_NAME,
    BlendMetrics,
    PairedMetrics,
    SuiteReport,
    SuiteRow,
)
from kvblend.bench.table import (
    METRIC_NAMES,
    format_estimate,
    format_table,
    list_skipped_token_notes,
)
from kvblend.utils import escape_control_characters

_QUALITY_COLUMNS = (
    *("KL (95% CI)", "KL with declined", "same answer"),
    *("metric", "stock", "score", "change (95% CI)"),
)


def format_report(report: SuiteReport) -> str:
    rows = report.rows
    tables = [
        [_format_quality_row(row) for row in rows if not row.is_timing],
        [_format_follow_up_row(row) for row in rows if row.workload == "follow-up"],
        [_format_baseline_row(row, row.baseline) for row in rows if row.baseline],
        [_format_timing_row(row) for row in rows if row.is_timing],
    ]
    notes = "\n".join(
        f"- {row.workload}: {note}"
        for row in rows
        if row.workload != POOLED_NAME
        for note in _list_notes(row)
    )
    sections = [_format_heading(report), *map(format_table, filter(None, tables)), notes]
    return escape_control_characters("\n\n".join(filter(None, sections)))


def _format_heading(report: SuiteReport) -> str:
    configuration = report.configuration
    lines = [
        f"{configuration.model} on {configuration.engine}, "
        f"with kvblend source {configuration.source_digest[:12]}",
        f"Latest command: {configuration.command}",
    ]
    if not report.is_current:
        lines.insert(0, "STALE: the installed kvblend source differs from the one measured here")
    return "\n".join(lines)


def _list_notes(row: SuiteRow) -> list[str]:
    notes = list_skipped_token_notes(row.summary)
    if row.kv_mismatches:
        notes.append(
            f"{row.summary.method} had other KV in the KL run than in the answer's run "
            f"in {row.kv_mismatches} cases"
        )
    return notes


def _format_common_cells(row: SuiteRow) -> dict[str, str]:
    summary = row.summary
    cells = {"workload": row.workload, "method": summary.method, "cases": str(summary.requests)}
    if summary.requests < row.planned_cases:
        cells["cases"] += f" of {row.planned_cases}"
    if summary.requests:
        reasons = (f"{count} {reason}" for reason, count in summary.declined.items())
        cells["tokens"] = f"{row.prompt_tokens:,.0f}"
        cells["declined"] = ", ".join(reasons) or "0"
        cells["matched"] = f"{summary.matched:.0%}"
        cells["recomputed"] = "" if summary.recomputed is None else f"{summary.recomputed:.1%}"
    return cells


def _format_speedup_cells(row: SuiteRow) -> dict[str, str]:
    if not (speed := row.summary.speed):
        return {}
    text = format_estimate(speed.speedup, row.speedup_interval, ".2f")
    if row.timed_cases < row.summary.requests:
        text += f" on {row.timed_cases}"
    return {"speed-up (95% CI)": text}


def _format_quality_row(row: SuiteRow) -> dict[str, str]:
    cells = _format_common_cells(row)
    if not row.summary.requests:
        return cells
    values = ["declined", *[""] * (len(_QUALITY_COLUMNS) - 1)]
    if quality := row.summary.quality:
        values = [
            format_estimate(quality.kl, quality.kl_interval, ".4f"),
            f"{row.kl_with_declined:.4f}" if row.summary.declined else "",
            f"{quality.same_answer:.0%}",
            METRIC_NAMES[row.metric] if row.metric else "",
            f"{quality.score - quality.change:z.3f}",
            f"{quality.score:.3f}",
            format_estimate(quality.change, quality.change_interval, "+z.3f"),
        ]
    return cells | dict(zip(_QUALITY_COLUMNS, values, strict=True)) | _format_speedup_cells(row)


def _format_follow_up_row(row: SuiteRow) -> dict[str, str]:
    metrics = row.follow_up
    cells = {
        "method": row.summary.method,
        "both turns blended": f"{metrics.cases if metrics else 0} of {row.summary.requests}",
    }
    if metrics:
        cells |= _format_paired_cells(metrics, "first turn", "follow-up")
    return cells


def _format_baseline_row(row: SuiteRow, metrics: PairedMetrics) -> dict[str, str]:
    cells = {"workload": row.workload, "method": row.summary.method}
    cells["both blended"] = str(metrics.cases)
    cells |= _format_paired_cells(metrics, BASELINE_METHOD, "method")
    if metrics.score_change is not None:
        cells["score difference (95% CI)"] = format_estimate(
            metrics.score_change, metrics.score_change_interval, "+z.3f"
        )
    return cells


def _format_paired_cells(
    metrics: PairedMetrics, reference_name: str, compared_name: str
) -> dict[str, str]:
    def format_blend_cells(name: str, blend: BlendMetrics) -> dict[str, str]:
        return {
            f"{name}: recomputed": f"{blend.recomputed:.1%}",
            f"{name}: KL (95% CI)": format_estimate(blend.kl, blend.kl_interval, ".4f"),
        }

    cells = format_blend_cells(reference_name, metrics.reference)
    cells |= format_blend_cells(compared_name, metrics.compared)
    if metrics.kl_ratio is not None:
        cells["KL ratio (95% CI)"] = format_estimate(
            metrics.kl_ratio, metrics.kl_ratio_interval, ".2f"
        )
    return cells


def _format_timing_row(row: SuiteRow) -> dict[str, str]:
    cells = _format_common_cells(row)
    if speed := row.summary.speed:
        cells["stock's TTFT"] = f"{row.stock_seconds:.3f} s"
        cells["TTFT"] = f"{speed.median_seconds:.3f} s"
    return cells | _format_speedup_cells(row)
