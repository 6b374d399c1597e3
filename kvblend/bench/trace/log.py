"""Reading a log of OpenAI request bodies."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from kvblend.clients.offline import Chat
from kvblend.config import Options, parse_config
from kvblend.errors import ConfigError
from kvblend.json_records import InvalidRecord, JsonRecord, read_json_records

_MAX_REPORTED_ERRORS = 10
_TEXT_KEY_BY_PART_TYPE = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}

type Prompt = Chat | str | list[int]
_TokenId = Annotated[int, msgspec.Meta(ge=0)]


@dataclass(frozen=True)
class LoggedRequest:
    location: str
    prompt: Prompt
    cache_salt: str | None
    options: Options


class _TransferParams(msgspec.Struct):
    kvblend: dict[str, object] | None = None


class _Message(msgspec.Struct):
    role: str
    content: str | list[str | dict[str, object]] | None = None


class _RequestBody(msgspec.Struct):
    messages: list[_Message] | None = None
    tools: list[dict[str, object]] | None = None
    chat_template_kwargs: dict[str, object] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    prompt: str | list[str | _TokenId | list[_TokenId]] | None = None
    cache_salt: str | None = None
    kv_transfer_params: _TransferParams | None = None


def read_log(path: Path, max_num_requests: int | None = None) -> list[LoggedRequest]:
    """One request for each prompt. The error of a log with invalid records lists the first ones."""
    requests: list[LoggedRequest] = []
    error_messages = []
    try:
        with path.open("rb") as file:
            for record in read_json_records(file):
                try:
                    requests += _parse_record(record)
                except (ValueError, ConfigError, msgspec.ValidationError) as error:
                    error_messages.append(f"{path}, {record.location}: {error}")
                if max_num_requests and len(requests) >= max_num_requests:
                    break
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    raise_record_errors(error_messages)
    if not requests:
        raise ConfigError(f"{path} has no requests")
    return requests[:max_num_requests]


def raise_record_errors(error_messages: list[str]) -> None:
    lines = error_messages[:_MAX_REPORTED_ERRORS]
    if num_omitted := len(error_messages) - len(lines):
        lines.append(f"and {num_omitted:,} more invalid records")
    if lines:
        raise ConfigError("\n".join(lines))


def _parse_record(record: JsonRecord | InvalidRecord) -> list[LoggedRequest]:
    if isinstance(record, InvalidRecord):
        raise ValueError(record.error_message)
    fields = msgspec.convert(record.value, dict[str, Any])
    if not isinstance(fields := fields.get("body", fields), dict):
        raise ValueError(f"`body` must be an object, got {type(fields).__name__}")
    msgspec.json.encode(fields)  # raises for a lone surrogate
    # A table's export has null for each key that only other records have.
    body = msgspec.convert({k: v for k, v in fields.items() if v is not None}, _RequestBody)
    raw_options = body.kv_transfer_params and body.kv_transfer_params.kvblend
    options = parse_config(Options, raw_options or {})
    if options.is_document_request and not options.store:
        return []
    if bool(body.messages) == bool(body.prompt):
        keys = ", ".join(fields)[:200] or "none"
        raise ValueError(
            f"a request needs either `messages` or `prompt`, not empty (available keys: {keys})"
        )
    prompts = _list_prompts(body.prompt) if body.prompt else [_build_chat(body, fields["messages"])]
    return [
        LoggedRequest(record.location, each, body.cache_salt or None, options) for each in prompts
    ]


def _list_prompts(prompt: str | list[str | int | list[int]]) -> list[Prompt]:
    if isinstance(prompt, str):
        return [prompt]
    if len(set(map(type, prompt))) > 1:
        raise ValueError("`prompt` must be a list of only strings, token ids or lists of token ids")
    token_ids = [item for item in prompt if isinstance(item, int)]
    return [token_ids] if token_ids else [item for item in prompt if not isinstance(item, int)]


def _build_chat(body: _RequestBody, raw_messages: list[dict[str, object]]) -> Chat:
    messages = []
    for message, raw_message in zip(body.messages or (), raw_messages, strict=True):
        content = message.content
        if isinstance(content, list):
            content = [{"type": "text", "text": _get_part_text(part)} for part in content]
        fields = {key: value for key, value in raw_message.items() if value is not None}
        messages.append(fields | {"content": content})
    return Chat(
        messages,
        body.tools or None,
        body.chat_template_kwargs,
        body.add_generation_prompt,
        body.continue_final_message,
    )


def _get_part_text(part: str | dict[str, object]) -> str:
    """Only text reaches the engine, which would download the URL of any other part."""
    if isinstance(part, str):
        return part
    if (key := _TEXT_KEY_BY_PART_TYPE.get(str(part.get("type")))) is None:
        raise ValueError(f"only text can be replayed, but a part has type {part.get('type')!r}")
    if not isinstance(text := part.get(key), str):
        raise ValueError(f"a part of type {part['type']!r} needs a string under `{key}`")
    return text
