"""The interface of an offline engine. The core loads the implementation by entry point."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import entry_points
from typing import Protocol

from kvblend.config import Options, Settings
from kvblend.errors import ConfigError
from kvblend.matching.namespace import Tokenizer
from kvblend.usage import Usage

NUM_TOP_LOGPROBS = 512  # the entries read of each next-token distribution

Distribution = dict[int, float]  # log-probability by token id, for the top tokens


@dataclass(frozen=True)
class Message:
    role: str
    content: str


@dataclass(frozen=True)
class Chat:
    """The fields of a chat completion request that determine its prompt."""

    messages: Sequence[Mapping[str, object]]
    tools: Sequence[Mapping[str, object]] | None = None
    chat_template_kwargs: Mapping[str, object] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False


@dataclass(frozen=True)
class TokenCounts:
    """Tokens that went through the model."""

    request_path: int = 0
    background: int = 0

    @property
    def total(self) -> int:
        return self.request_path + self.background

    def __add__(self, other: TokenCounts) -> TokenCounts:
        return TokenCounts(
            self.request_path + other.request_path, self.background + other.background
        )


@dataclass(frozen=True)
class CompletionRequest:
    """A greedy completion."""

    prompt_token_ids: Sequence[int]
    options: Options
    max_tokens: int = 1
    stop_token_ids: Sequence[int] | None = ()  # None also ignores the EOS token
    return_distributions: bool = False
    forced_token_ids: Sequence[int] = ()  # generated regardless of the logits
    cache_salt: str | None = None


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    distributions: list[Distribution]  # one per output token, if `return_distributions` is set
    first_token_seconds: float
    num_cached_tokens: int  # prompt tokens that the engine itself did not prefill
    usage: Usage


class Driver(Protocol):
    tokenizer: Tokenizer
    max_model_len: int  # the limit of prompt tokens plus output tokens
    vocab_size: int
    block_size: int  # the prefix cache serves multiples of this many tokens
    description: str  # the engine's version, the dtype and the device

    def apply_chat_template(self, messages: Sequence[Message]) -> list[int]:
        """The token ids of `messages`, followed by the generation prompt."""

    def render_chat(self, chat: Chat) -> list[int]:
        """The prompt that a server would build. Raises a `ConfigError` for an invalid chat."""

    def take_token_counts(self) -> TokenCounts:
        """Finish the background work, and return the counts since the last call."""

    def complete(self, requests: Sequence[CompletionRequest]) -> list[Completion]:
        """Submit all requests together, and return the results in the same order."""

    def reset_prefix_cache(self) -> None:
        """Empty the engine's prefix cache. Stored chunks are kept."""

    def close(self) -> None: ...


def start_vllm(
    model: str,
    settings: Settings,
    arguments: Mapping[str, object],
    *,
    scoring: bool = False,
    counting: bool = False,
) -> Driver:
    """`arguments` are those of `vllm.LLM`. `scoring` allows distributions and forced tokens.

    `counting` allows `take_token_counts`, for which the engine core runs in this process.
    """
    if counting:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    # vLLM reads these when it is imported. Standard output is reserved for the command's result.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    package = entry_points(group="kvblend.engines")["vllm"].module
    try:
        return import_module(f"{package}.offline.driver").OfflineVllm(
            model, settings, arguments, scoring=scoring, counting=counting
        )
    except ModuleNotFoundError as error:
        raise ConfigError(f"{error}: pip install 'kvblend[vllm]'") from None
