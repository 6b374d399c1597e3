"""A prompt's text with the source of each token's KV, independent of the output format."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from kvblend.usage import SKIP_REASON_DESCRIPTIONS, Explanation, MatchedSpan, Usage
from kvblend.utils import escape_control_characters

TokenSource = Literal["cached", "computed", "reused", "recomputed"]
# A segment whose tokens have several sources is given the last of them in this order.
SOURCE_LABELS: dict[TokenSource, str] = {
    "cached": "from the prefix cache",
    "computed": "computed",
    "reused": "reused",
    "recomputed": "recomputed",
}
SPAN_COLUMNS = ("Positions", "Tier", "Document", "Recomputed", "Attention", "Preview")
_NUM_TOP_SEGMENTS = 10
_NUM_PREVIEW_CHARACTERS = 40


@dataclass(frozen=True, slots=True)
class TextSegment:
    """The positions [start, end): one token, or several that together encode a character."""

    start: int
    end: int
    text: str  # safe to print, but not escaped for HTML
    source: TokenSource
    score_ratio: float | None  # the fraction of the selector's total score over matched tokens
    score_quantile: float  # the fraction of the matched tokens that score lower


@dataclass(frozen=True)
class ExplainReport:
    model: str
    summary: list[str]  # sentences
    segments: list[TextSegment]
    span_rows: list[tuple[str, ...]]  # the `SPAN_COLUMNS` of each matched span

    @property
    def top_segments(self) -> list[TextSegment]:
        """The recomputed segments with the highest scores, in descending order."""
        scored = (
            segment
            for segment in self.segments
            if segment.source == "recomputed" and segment.score_ratio
        )
        return sorted(scored, key=lambda segment: -(segment.score_ratio or 0))[:_NUM_TOP_SEGMENTS]


def build_report(
    model: str, usage: Usage, segment_texts: Sequence[tuple[int, str]]
) -> ExplainReport:
    """`segment_texts` has the number of tokens and the text of each segment of the prompt."""
    explanation = usage.explanation or Explanation([], [], [], 0, {})
    num_prompt_tokens = sum(num_tokens for num_tokens, _ in segment_texts)
    sources = list(SOURCE_LABELS)
    source_indices = np.full(num_prompt_tokens, sources.index("computed"))
    source_indices[: explanation.prefix_cached] = sources.index("cached")
    for span in explanation.spans:
        source_indices[span.start : span.end] = sources.index("reused")
    source_indices[explanation.repaired] = sources.index("recomputed")
    matched_mask = source_indices >= sources.index("reused")
    recomputed_mask = source_indices == sources.index("recomputed")

    score_ratios = np.zeros(num_prompt_tokens)
    score_ratios[: len(explanation.scores)] = explanation.scores
    score_ratios *= matched_mask
    has_scores = bool(score_ratios.any())
    score_ratios /= score_ratios.sum() or 1
    score_ranks = np.searchsorted(np.sort(score_ratios[matched_mask]), score_ratios)
    score_quantiles = score_ranks / max(1, matched_mask.sum())

    segments: list[TextSegment] = []
    for num_tokens, text in segment_texts:
        start = segments[-1].end if segments else 0
        positions = slice(start, start + num_tokens)
        is_scored = has_scores and matched_mask[positions].any()
        segment = TextSegment(
            start=start,
            end=positions.stop,
            text=escape_control_characters(text),
            source=sources[source_indices[positions].max()],
            score_ratio=float(score_ratios[positions].sum()) if is_scored else None,
            score_quantile=float(score_quantiles[positions].max()),
        )
        segments.append(segment)

    segment_starts = np.array([segment.start for segment in segments])

    def build_span_row(span: MatchedSpan) -> tuple[str, ...]:
        positions = slice(span.start, span.end)
        first, last = np.searchsorted(segment_starts, [span.start, span.end])
        words = "".join(segment.text for segment in segments[first:last]).split()
        return (
            f"{span.start}-{span.end - 1}",
            escape_control_characters(span.tier),
            escape_control_characters(span.document[:8]),
            f"{np.count_nonzero(recomputed_mask[positions])}/{span.end - span.start}",
            f"{score_ratios[positions].sum():.0%}" if has_scores else "-",
            " ".join(words)[:_NUM_PREVIEW_CHARACTERS],
        )

    return ExplainReport(
        model=escape_control_characters(model),
        summary=[escape_control_characters(sentence) for sentence in _build_summary(usage)],
        segments=segments,
        span_rows=[build_span_row(span) for span in explanation.spans],
    )


def _build_summary(usage: Usage) -> list[str]:
    num_matched, num_tokens = usage.matched_tokens, usage.prompt_tokens
    if not num_matched:
        description = usage.error or SKIP_REASON_DESCRIPTIONS.get(usage.reason or "")
        suffix = f": {description}" if description else ""
        sentence = f"None of {num_tokens:,} tokens was reused ({usage.reason}){suffix}."
        return [sentence, *_describe_skipped_tokens(usage)]
    sentences = [
        f"{num_matched:,} of {num_tokens:,} tokens matched ({num_matched / num_tokens:.0%}), and "
        f"{usage.recomputed_tokens:,} of those were recomputed "
        f"({usage.recomputed_tokens / num_matched:.0%}).",
        *_describe_skipped_tokens(usage),
    ]
    if usage.explanation and (seconds_by_phase := usage.explanation.seconds):
        timings = (
            f"{phase} {1000 * seconds:,.0f} ms" for phase, seconds in seconds_by_phase.items()
        )
        sentences.append(f"Time: {', '.join(timings)}.")
    return sentences


def _describe_skipped_tokens(usage: Usage) -> list[str]:
    """One sentence for each reason, starting with the one that skipped the most tokens."""
    sentences = []
    for reason, num_tokens in Counter(usage.skipped_tokens).most_common():
        description = SKIP_REASON_DESCRIPTIONS.get(reason)
        suffix = f": {description}" if description else ""
        sentences.append(f"{num_tokens:,} stored tokens were not reused ({reason}){suffix}.")
    return sentences
