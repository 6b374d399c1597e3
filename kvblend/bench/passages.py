"""Storing the passages of cases in an engine."""

from collections.abc import Iterable, Sequence

from kvblend.clients.offline import CompletionRequest, Driver
from kvblend.config import Options, PreambleName, Settings
from kvblend.errors import KVBlendError
from kvblend.matching.chunking import TOO_SHORT_MESSAGE

type _Document = tuple[str, PreambleName]


class PassageStore:
    def __init__(self, driver: Driver, settings: Settings) -> None:
        self._driver = driver
        self._stored_documents: set[_Document] = set()
        # While this is positive, the engine has evicted nothing.
        self._free_bytes = 0 if settings.ttl_seconds else settings.host_gib * 2**30

    def store_passages(self, passages: Sequence[str], all_options: Iterable[Options]) -> None:
        """Put the chunks that requests with `all_options` need in the engine's memory.

        A stored passage is sent again only if it may have been evicted. The engine encodes only
        the chunks that no tier has, but each request costs a short prefill.
        """
        for preamble in sorted({options.preamble for options in all_options if options.enabled}):
            documents = [(passage, preamble) for passage in dict.fromkeys(passages)]
            stored = [document for document in documents if document in self._stored_documents]
            if self._free_bytes > 0:
                self._send_documents(
                    [document for document in documents if document not in self._stored_documents]
                )
                documents = stored
            if self._free_bytes <= 0:
                self._send_documents(documents)

    def _send_documents(self, documents: list[_Document]) -> None:
        requests = [
            CompletionRequest(
                self._driver.tokenizer.encode(text, add_special_tokens=False),
                Options(store=True, preamble=preamble, excerpts=False),  # prompts have all of it
            )
            for text, preamble in documents
        ]
        for completion in self._driver.complete(requests):
            if completion.usage.error not in (None, TOO_SHORT_MESSAGE):
                raise KVBlendError(f"a passage was not stored: {completion.usage.error}")
            self._free_bytes -= completion.usage.stored_bytes or 0
        self._stored_documents.update(documents)
