"""Sending one prompt to a server, and building a report from the response."""

from functools import partial
from typing import Any

import msgspec

from kvblend.clients.server import ChatPrompt, Client
from kvblend.clients.transport import ServerError
from kvblend.config import Options
from kvblend.errors import KVBlendError
from kvblend.explain.detokenize import MARKER, SegmentDecoder
from kvblend.explain.report import ExplainReport, build_report
from kvblend.usage import Usage

_MAX_NUM_DECODE_TOKENS = 8192  # per /detokenize request


def parse_chat_prompt(text: str) -> ChatPrompt:
    """Parse a JSON list of messages, or a whole chat request."""
    try:
        chat = msgspec.json.decode(text, type=list[dict[str, Any]] | ChatPrompt)
    except (msgspec.DecodeError, RecursionError) as error:
        raise KVBlendError(
            f"--messages is not a JSON list of messages or a chat request: {error}"
        ) from None
    return chat if isinstance(chat, ChatPrompt) else ChatPrompt(chat)


def request_explanation(
    client: Client,
    prompt: str | ChatPrompt,
    options: Options,
    model: str | None = None,
    cache_salt: str | None = None,
) -> ExplainReport:
    """Run `prompt` as an ordinary request with one output token."""
    served_model = client.get_model(model)
    model_id = served_model.id
    options = msgspec.structs.replace(options, explain=True)
    completion = client.complete(model_id, prompt, options, cache_salt, return_token_ids=True)
    usage, token_ids = completion.usage, completion.prompt_token_ids or []
    if not token_ids or not _is_consistent(usage, len(token_ids)):
        raise ServerError(
            f"the server's explanation does not match the {len(token_ids):,} prompt tokens "
            "that it returned"
        )
    decoder = SegmentDecoder(
        partial(client.detokenize, model_id),
        client.tokenize(model_id, MARKER),
        min(served_model.max_model_len or _MAX_NUM_DECODE_TOKENS, _MAX_NUM_DECODE_TOKENS),
    )
    return build_report(model_id, usage, decoder.decode_segments(token_ids))


def _is_consistent(usage: Usage, num_tokens: int) -> bool:
    """Whether `usage` describes a prompt of `num_tokens` tokens, with every position in range."""
    if usage.prompt_tokens != num_tokens:
        return False
    explanation = usage.explanation
    return explanation is None or (
        len(explanation.scores) <= num_tokens
        and all(0 <= position < num_tokens for position in explanation.repaired)
        and all(0 <= span.start < span.end <= num_tokens for span in explanation.spans)
    )
