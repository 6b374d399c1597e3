"""The Markdown table of results."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress

import numpy as np

from benchmarks.workloads.fitting import FittedWorkload
from benchmarks.workloads.replay import Replay, Response, TokenizedRequest, WorkloadModel
from benchmarks.workloads.rows import ROWS
from benchmarks.workloads.workload import Texts, Workload

_WINDOW_SIZE = 16
_COLUMNS = (
    *("Workload", "Target", "Matched", "Minimum", "Not encoded", "With prefix", "Found"),
    *("Repeated", "Stock tokens", "Lower bound", "Request path", "Background", "Warming", "Total"),
    "Skip reasons",
)


def _format_cells(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def format_notes(model: WorkloadModel, texts: Texts, workloads: Iterable[FittedWorkload]) -> str:
    """The limits of a trained model, and the workloads that they have changed."""
    lines = [
        f"{model.name}, with {model.max_model_len:,} positions and a KV cache of "
        f"{model.num_cache_bytes / 2**30:g} GiB"
    ]
    lines += (
        f"- To fit, {each.name} has the first {each.scale:.0%} of each source file's lines, and "
        f"any compaction starts at {texts.scale_source_files(each.scale).max_history_characters:,} "
        f"characters of history, not {texts.max_history_characters:,}."
        for each in workloads
        if each.scale < 1
    )
    return "\n".join(lines)


def format_header() -> str:
    return f"{_format_cells(_COLUMNS)}\n{'|---' * len(_COLUMNS)}|"


def count_repeated_tokens(
    stored: Iterable[list[int]], requests: Iterable[TokenizedRequest]
) -> list[int]:
    """Of each prompt, the tokens in a window that a stored text or an earlier request contains."""

    def hash_windows(token_ids: list[int]) -> list[int]:
        shifted = (token_ids[offset:] for offset in range(_WINDOW_SIZE))
        return list(map(hash, zip(*shifted, strict=False)))

    seen_hashes = {window for token_ids in stored for window in hash_windows(token_ids)}
    counts = []
    for request in requests:
        hashes = hash_windows(request.prompt)
        is_seen = [window in seen_hashes for window in hashes] or [False]
        counts.append(int(np.count_nonzero(np.convolve(is_seen, np.ones(_WINDOW_SIZE)))))
        seen_hashes.update(hashes, hash_windows(request.reply))
    return counts


def _count_reused_tokens(response: Response) -> int:
    """Matched or prefix-cached. vLLM's count has both, less the tokens that were computed."""
    usage = response.usage
    num_computed_tokens = usage["recomputed_tokens"] + usage.get("encoded_tokens", 0)
    if usage.get("encoded_tokens"):  # a token can be both encoded and recomputed
        num_computed_tokens = min(num_computed_tokens, usage["matched_tokens"])
    num_tokens = response.num_cached_tokens + num_computed_tokens
    return max(min(num_tokens, usage["prompt_tokens"]), usage["matched_tokens"])


def _format_skip_reasons(responses: Sequence[Response]) -> str:
    """Each reason, with the number of requests that report it for the prompt or a part of it."""
    counts = Counter(
        reason
        for response in responses
        for reason in {response.usage.get("reason"), *response.usage.get("skipped_tokens", ())}
        if reason
    )
    reasons = ", ".join(f"{reason} {count}" for reason, count in sorted(counts.items()))
    return f"{reasons or 'none'} of {len(responses)}"


def format_row(fitted: FittedWorkload, stock: Replay, blended: Replay) -> str:
    is_measured = [request.is_measured for request in fitted.workload.requests]
    responses = list(compress(blended.responses, is_measured))
    usages = [response.usage for response in responses]
    num_prompt_tokens = sum(usage["prompt_tokens"] for usage in usages)
    num_matched_tokens = sum(usage["matched_tokens"] for usage in usages)
    num_encoded_tokens = sum(
        min(usage.get("encoded_tokens", 0), usage["matched_tokens"]) for usage in usages
    )
    num_reused_tokens = sum(map(_count_reused_tokens, responses))
    num_skipped_tokens = sum(sum(usage.get("skipped_tokens", {}).values()) for usage in usages)
    repeated_counts = count_repeated_tokens(fitted.stored_token_ids, fitted.requests)
    num_new_tokens = sum(len(each.prompt) for each in fitted.requests) - sum(repeated_counts)
    shares = (
        num_matched_tokens / num_prompt_tokens,
        min(usage["matched_tokens"] / usage["prompt_tokens"] for usage in usages),
        (num_matched_tokens - num_encoded_tokens) / num_prompt_tokens,
        num_reused_tokens / num_prompt_tokens,
        (num_reused_tokens + num_skipped_tokens) / num_prompt_tokens,
        sum(compress(repeated_counts, is_measured)) / num_prompt_tokens,
    )
    num_stock_tokens = stock.counts.request_path
    computed = blended.counts.request_path, blended.counts.background, blended.num_warming_tokens
    return _format_cells(
        [
            *(fitted.name, ROWS[fitted.name].target),
            *(f"{share:.0%}" for share in shares),
            f"{num_stock_tokens:,}",
            f"{num_new_tokens / num_stock_tokens:.2f}",
            *(f"{count / num_stock_tokens:.2f}" for count in (*computed, sum(computed))),
            _format_skip_reasons(responses),
        ]
    )


def format_requests(workload: Workload, stock: Replay, blended: Replay) -> str:
    """One line for each request. An asterisk marks the measured ones."""
    rows = zip(workload.requests, stock.responses, blended.responses, strict=True)
    return "\n".join(
        f"  {index:3}{'*' if request.is_measured else ' '} cached {response.num_cached_tokens} "
        f"(stock {stock_response.num_cached_tokens}) {response.usage}"
        for index, (request, stock_response, response) in enumerate(rows)
    )
