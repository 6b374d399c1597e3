"""The result of a replay. The field names are the keys of `kvblend bench --trace --json`."""

from collections import Counter

import msgspec

from kvblend.bench.table import format_table
from kvblend.clients.offline import TokenCounts
from kvblend.usage import SKIP_REASON_DESCRIPTIONS


class TraceReport(msgspec.Struct, kw_only=True):
    model: str
    engine: str
    requests: int = 0  # other than those that store a document
    prompt_tokens: int = 0
    matched_tokens: int = 0
    recomputed_tokens: int = 0
    stock: TokenCounts = TokenCounts()
    kvblend: TokenCounts = TokenCounts()
    storing_tokens: int = 0  # computed for the corpus and `store` requests; not in `kvblend`
    declined: Counter[str] = msgspec.field(default_factory=Counter)  # requests, by skip reason
    skipped_tokens: Counter[str] = msgspec.field(default_factory=Counter)  # stored, but not reused
    are_tools_ignored: bool = False  # by the model's chat template


def format_report(report: TraceReport) -> str:
    heading = (
        f"{report.model} on {report.engine}\n"
        f"Requests: {report.requests:,}, with {report.prompt_tokens:,} prompt tokens; stock's "
        f"prefix cache served {1 - report.stock.total / report.prompt_tokens:.0%}"
    )
    stock_row = _format_counts("stock", report.stock, report.stock)
    row = _format_counts("kvblend", report.kvblend, report.stock)
    row["matched"] = f"{report.matched_tokens / report.prompt_tokens:.0%}"
    if report.matched_tokens:
        row["recomputed"] = f"{report.recomputed_tokens / report.matched_tokens:.1%}"
    sections = [heading, format_table([stock_row, row])]
    reason_rows = [
        {
            "skip reason": reason,
            "requests that reused nothing": f"{report.declined[reason]:,}",
            "stored tokens not reused": f"{report.skipped_tokens[reason]:,}",
            "meaning": SKIP_REASON_DESCRIPTIONS.get(reason, ""),
        }
        for reason, _ in (report.declined + report.skipped_tokens).most_common()
    ]
    if reason_rows:
        sections.append(format_table(reason_rows))
    if report.storing_tokens:
        sections.append(f"Storing documents computed {report.storing_tokens:,} more tokens.")
    if report.are_tools_ignored:
        sections.append("The model's chat template ignores `tools`, so no prompt includes them.")
    return "\n\n".join(sections)


def _format_counts(method: str, counts: TokenCounts, stock: TokenCounts) -> dict[str, str]:
    return {
        "method": method,
        "request path": f"{counts.request_path:,}",
        "background": f"{counts.background:,}",
        "tokens computed": f"{counts.total:,}",
        "relative to stock": f"{counts.total / stock.total:.2f}",
    }
