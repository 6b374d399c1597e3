"""The `kv_transfer_params.kvblend` object of a response. Field names are public JSON keys."""

from collections.abc import Mapping
from enum import StrEnum

import msgspec


class SkipReason(StrEnum):
    """Why a request used no stored KV."""

    NO_MATCH = "no_match"
    PREFIX_CACHED = "prefix_cached"
    NOT_FASTER = "not_faster"
    LOW_MATCH = "low_match"
    TOO_SHORT = "too_short"
    SLOW_STORE = "slow_store"
    REPEATED_PREFIX = "repeated_prefix"
    LOOK_ALIKE = "look_alike"
    CALIBRATING = "calibrating"
    NO_FREE_BLOCKS = "no_free_blocks"
    LOAD_FAILED = "load_failed"
    BLEND_FAILED = "blend_failed"
    PAUSED = "paused"
    OTHER_CONNECTOR = "other_connector"
    NEEDS_EVERY_POSITION = "needs_every_position"
    NOT_PLAIN_TEXT = "not_plain_text"
    DISABLED = "disabled"
    BAD_OPTION = "bad_option"
    OPTIONS_DROPPED = "options_dropped"
    LATE_PROMPT = "late_prompt"
    LORA_FAILED = "lora_failed"


SKIP_REASON_DESCRIPTIONS: dict[str, str] = {
    SkipReason.NO_MATCH: "no stored chunk of this model and tenant is in the prompt",
    SkipReason.PREFIX_CACHED: "the engine's prefix cache already had the matching text",
    SkipReason.NOT_FASTER: "prefill is estimated to be faster; a recompute ratio overrides that",
    SkipReason.LOW_MATCH: (
        "only a small part of the text matches; it may be escaped or formatted differently "
        "from the stored document"
    ),
    SkipReason.TOO_SHORT: "the prompt is shorter than one KV cache block",
    SkipReason.SLOW_STORE: (
        "loading the chunks is slower than prefill; they are prefetched for later requests"
    ),
    SkipReason.REPEATED_PREFIX: (
        "this prefix recurs or is expected to, so it is computed exactly for the prefix cache"
    ),
    SkipReason.LOOK_ALIKE: (
        "the matching documents share a template, which blends inaccurately; "
        "the quality `fast` or a recompute ratio overrides that"
    ),
    SkipReason.CALIBRATING: (
        "audits have not yet shown which budget keeps this architecture within the preset's "
        "limit; a recompute ratio overrides that"
    ),
    SkipReason.NO_FREE_BLOCKS: (
        "the KV cache has too few free blocks to hold every position of every layer during a blend"
    ),
    SkipReason.LOAD_FAILED: "the matching chunks could not be loaded",
    SkipReason.BLEND_FAILED: "the blend raised an error, which is in the engine's log",
    SkipReason.PAUSED: "the engine was paused during the blend, which released its blocks",
    SkipReason.OTHER_CONNECTOR: "another KV connector supplied the prompt's KV",
    SkipReason.NEEDS_EVERY_POSITION: (
        "the request needs outputs at every prompt position, such as prompt logprobs"
    ),
    SkipReason.NOT_PLAIN_TEXT: "the prompt has multimodal inputs or embeddings, or is streamed",
    SkipReason.DISABLED: "the request sets `enabled` to false",
    SkipReason.BAD_OPTION: "a kvblend option of the request is invalid",
    SkipReason.OPTIONS_DROPPED: "the request's API, such as beam search, does not pass options on",
    SkipReason.LATE_PROMPT: "a prompt of a list arrived too late for the response to report it",
    SkipReason.LORA_FAILED: "the request's LoRA adapter could not be loaded and hashed in time",
}


class MatchedSpan(msgspec.Struct):
    """The prompt range [start, end), which was loaded from a stored chunk."""

    start: int
    end: int
    tier: str
    document: str


class Explanation(msgspec.Struct):
    spans: list[MatchedSpan]
    repaired: list[int]  # the positions within `spans` that were recomputed
    scores: list[float]  # the selector's score of each position; empty if no selector ran
    prefix_cached: int  # the number of tokens that came from the engine's prefix cache
    seconds: dict[str, float]  # by phase


class DocumentStatus(msgspec.Struct):
    """The answer to one element of the request option `check`."""

    document: str | None  # the id of the latest version; None if no tier knows the document
    tiers: list[str]  # those that have all chunks of that version
    missing_tiers: list[str]  # the others


class Usage(msgspec.Struct, omit_defaults=True, kw_only=True):
    prompt_tokens: int
    matched_tokens: int
    recomputed_tokens: int
    encoded_tokens: int | None = None  # of recurring spans, which the request waited for
    reason: str | None = None  # a `SkipReason` value; a client may receive one that it lacks
    skipped_tokens: dict[str, int] | None = None  # stored tokens that were not used, by reason
    error: str | None = None  # an invalid option, or why a document was not stored
    document: str | None = None  # the id of the document that a `store` request stored
    stored_tokens: int | None = None
    stored_bytes: int | None = None
    documents: list[DocumentStatus] | None = None  # in the order of the option `check`
    deleted_documents: int | None = None  # how many matched the option `delete`
    names: list[str] | None = None  # a sorted page for the option `list_prefix`; the last is empty
    explanation: Explanation | None = None


def build_usage(
    num_prompt_tokens: int,
    skip_reason: SkipReason | None,
    num_matched_tokens: int = 0,
    num_recomputed_tokens: int = 0,
    explanation: Explanation | None = None,
    skipped_tokens: Mapping[SkipReason, int] | None = None,
) -> Usage:
    """`skip_reason` is reported only if `num_matched_tokens` is 0."""
    return Usage(
        prompt_tokens=num_prompt_tokens,
        matched_tokens=num_matched_tokens,
        recomputed_tokens=num_recomputed_tokens,
        reason=skip_reason.value if skip_reason and not num_matched_tokens else None,
        skipped_tokens={reason.value: count for reason, count in skipped_tokens.items()}
        if skipped_tokens
        else None,
        explanation=explanation,
    )
