"""The engines that documents are sent to: a running server, or an offline engine."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from kvblend.clients.offline import CompletionRequest, Driver
from kvblend.clients.server import Client
from kvblend.clients.transport import ServerError
from kvblend.config import Options
from kvblend.usage import Usage

# These fail only one request. Any other status would recur for every request.
_PER_REQUEST_STATUS_CODES = (400, 413, 422)
# vLLM 0.36 may refuse to tokenize more than 131,072 tokens, and a character has up to four.
_MAX_SLICE_CHARACTERS = 32_000

type PromptRequest = tuple[list[int], Options]


class Target(Protocol):
    max_model_len: int  # the limit of prompt tokens plus output tokens

    def tokenize(self, text: str) -> list[int]: ...

    def send_prompts(self, requests: Sequence[PromptRequest]) -> list[Usage]:
        """Run the prompts concurrently, each for one output token."""


class ServerTarget:
    def __init__(
        self, client: Client, model: str | None, cache_salt: str | None, num_threads: int
    ) -> None:
        self._client, self._cache_salt, self._num_threads = client, cache_salt, num_threads
        self.model = client.get_model(model).id
        self.max_model_len = client.get_max_model_len(self.model)

    def tokenize(self, text: str) -> list[int]:
        return [
            token_id
            for text_slice in slice_text(text)
            for token_id in self._client.tokenize(self.model, text_slice)
        ]

    def send_prompts(self, requests: Sequence[PromptRequest]) -> list[Usage]:
        pool = ThreadPoolExecutor(self._num_threads)
        try:
            return list(pool.map(lambda request: self._send_prompt(*request), requests))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _send_prompt(self, prompt_token_ids: list[int], options: Options) -> Usage:
        try:
            return self._client.complete(
                self.model, prompt_token_ids, options, self._cache_salt, temperature=0
            ).usage
        except ServerError as error:
            if error.status_code not in _PER_REQUEST_STATUS_CODES:
                raise
            return Usage(prompt_tokens=0, matched_tokens=0, recomputed_tokens=0, error=str(error))


class OfflineTarget:
    def __init__(self, driver: Driver, cache_salt: str | None) -> None:
        self._driver, self._cache_salt = driver, cache_salt
        self.max_model_len = driver.max_model_len

    def tokenize(self, text: str) -> list[int]:
        return self._driver.tokenizer.encode(text, add_special_tokens=False)

    def send_prompts(self, requests: Sequence[PromptRequest]) -> list[Usage]:
        completions = self._driver.complete(
            [CompletionRequest(*request, cache_salt=self._cache_salt) for request in requests]
        )
        return [completion.usage for completion in completions]


def slice_text(text: str) -> Iterator[str]:
    """Split before a space where there is one, since most tokenizers begin a token there."""
    start = 0
    while len(text) - start > _MAX_SLICE_CHARACTERS:
        max_end = start + _MAX_SLICE_CHARACTERS
        space_index = text.rfind(" ", start + 1, max_end)
        end = max_end if space_index < 0 else space_index
        yield text[start:end]
        start = end
    yield text[start:]
