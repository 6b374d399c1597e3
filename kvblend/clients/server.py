"""A client for the routes of `vllm serve` that the command line uses."""

from dataclasses import dataclass
from typing import Any

import msgspec

from kvblend.clients.defaults import DEFAULT_TIMEOUT_SECONDS
from kvblend.clients.transport import JsonTransport, ServerError, format_excerpt
from kvblend.config import Options
from kvblend.usage import Usage


class ServedModel(msgspec.Struct, frozen=True):
    id: str
    max_model_len: int | None = None


class ChatPrompt(msgspec.Struct, omit_defaults=True):
    """The fields of a chat request that determine its prompt. The server validates them."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False


@dataclass(frozen=True)
class ServerCompletion:
    usage: Usage
    prompt_token_ids: list[int] | None  # None unless the request sets `return_token_ids`


class _ModelsResponse(msgspec.Struct):
    data: list[ServedModel]


class _TokenizeResponse(msgspec.Struct):
    tokens: list[int]


class _MaxModelLenResponse(msgspec.Struct):
    max_model_len: int


class _DetokenizeResponse(msgspec.Struct):
    prompt: str


class _TransferParams(msgspec.Struct):
    kvblend: Usage | None = None


class _Choice(msgspec.Struct):
    prompt_token_ids: list[int] | None = None  # set by /v1/completions


class _CompletionResponse(msgspec.Struct):
    kv_transfer_params: _TransferParams | None = None
    choices: tuple[_Choice, ...] = ()
    prompt_token_ids: list[int] | None = None  # set by /v1/chat/completions


class Client:
    """Thread-safe. Every failure is a `ServerError`."""

    def __init__(
        self, url: str, api_key: str | None = None, timeout: float = DEFAULT_TIMEOUT_SECONDS
    ) -> None:
        self._transport = JsonTransport(url, api_key, timeout)

    def get_model(self, name: str | None = None) -> ServedModel:
        """The served model called `name`, or with None the first, which is the base model."""
        models = self._transport.get("/v1/models", _ModelsResponse).data
        for model in models:
            if name in (None, model.id):
                return model
        model_ids = format_excerpt(", ".join(model.id for model in models)) or "no model"
        suffix = f", not {name!r}" if name else ""
        raise ServerError(f"{self._transport.url} serves {model_ids}{suffix}")

    def get_max_model_len(self, model: str) -> int:
        """Read it from /tokenize, since it is optional in /v1/models."""
        return self._post_tokenize(model, "a", _MaxModelLenResponse).max_model_len

    def tokenize(self, model: str, text: str) -> list[int]:
        """The token ids of `text`, with no special tokens added."""
        return self._post_tokenize(model, text, _TokenizeResponse).tokens

    def detokenize(self, model: str, token_ids: list[int]) -> str:
        body: dict[str, object] = {"model": model, "tokens": token_ids}
        return self._transport.post("/detokenize", body, _DetokenizeResponse).prompt

    def complete(
        self,
        model: str,
        prompt: str | list[int] | ChatPrompt,
        options: Options,
        cache_salt: str | None,
        **extra_body: object,
    ) -> ServerCompletion:
        """Generate one token. `extra_body` holds further fields of the request."""
        # A server with an older kvblend rejects an unknown option, even if it is null.
        raw_options = {
            key: value for key, value in msgspec.to_builtins(options).items() if value is not None
        }
        body = {
            "model": model,
            "max_tokens": 1,
            "cache_salt": cache_salt or None,
            "kv_transfer_params": {"kvblend": raw_options},
            **extra_body,
        }
        if isinstance(prompt, ChatPrompt):
            path, prompt_fields = "/v1/chat/completions", msgspec.to_builtins(prompt)
        else:
            path, prompt_fields = "/v1/completions", {"prompt": prompt}
        response = self._transport.post(path, body | prompt_fields, _CompletionResponse)
        if response.kv_transfer_params is None or response.kv_transfer_params.kvblend is None:
            raise ServerError(
                "the server does not run kvblend; start it with --kv-transfer-config "
                """'{"kv_connector":"KVBlendConnector","kv_role":"kv_both"}'"""
            )
        token_ids = response.choices[0].prompt_token_ids if response.choices else None
        return ServerCompletion(
            response.kv_transfer_params.kvblend, token_ids or response.prompt_token_ids
        )

    def _post_tokenize[Response](
        self, model: str, text: str, response_type: type[Response]
    ) -> Response:
        body = {"model": model, "prompt": text, "add_special_tokens": False}
        return self._transport.post("/tokenize", body, response_type)
