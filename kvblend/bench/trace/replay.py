"""Replaying a log in one engine: first with kvblend disabled, and then with it."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from rich.progress import Progress

from kvblend.bench.trace.log import LoggedRequest, raise_record_errors, read_log
from kvblend.bench.trace.report import TraceReport
from kvblend.chunk import TokenIds, as_token_ids
from kvblend.clients import offline
from kvblend.clients.offline import Chat, CompletionRequest, Driver, TokenCounts
from kvblend.config import Options, Settings
from kvblend.errors import ConfigError, KVBlendError
from kvblend.matching.chunking import TOO_SHORT_MESSAGE
from kvblend.usage import Usage

type StoreCorpus = Callable[[Driver, str | None], None]  # under a `cache_salt`


@dataclass(frozen=True)
class _TokenizedRequest:
    logged: LoggedRequest
    token_ids: TokenIds


def replay_log(
    path: Path,
    model: str,
    settings: Settings,
    engine_arguments: dict[str, object],
    *,
    max_num_requests: int | None,
    store_corpus: StoreCorpus | None,
    progress_bar: Progress,
) -> TraceReport:
    logged_requests = read_log(path, max_num_requests)
    if all(request.options.store for request in logged_requests):
        raise ConfigError(f"{path} has only requests that store documents")
    with closing(offline.start_vllm(model, settings, engine_arguments, counting=True)) as driver:
        requests = _tokenize_requests(driver, logged_requests, path)
        report = TraceReport(model=model, engine=driver.description)
        report.are_tools_ignored = _are_tools_ignored(driver, requests)
        driver.take_token_counts()
        if store_corpus:
            for cache_salt in dict.fromkeys(request.cache_salt for request in logged_requests):
                store_corpus(driver, cache_salt)
            report.storing_tokens = driver.take_token_counts().total
        with progress_bar:
            driver.reset_prefix_cache()
            for request in progress_bar.track(requests, description="stock"):
                if not request.logged.options.store:
                    report.stock += _send_request(driver, request, Options(enabled=False))[1]
            driver.reset_prefix_cache()
            for request in progress_bar.track(requests, description="kvblend"):
                usage, counts = _send_request(driver, request, request.logged.options)
                if usage.error not in (None, TOO_SHORT_MESSAGE):
                    raise KVBlendError(f"{path}, {request.logged.location}: {usage.error}")
                if request.logged.options.store:
                    report.storing_tokens += counts.total
                else:
                    _record_request(report, usage, counts)
    return report


def _tokenize_requests(
    driver: Driver, logged_requests: list[LoggedRequest], path: Path
) -> list[_TokenizedRequest]:
    """An invalid request fails here, and not hours into the replay."""
    requests, error_messages = [], []
    for request in logged_requests:
        try:
            requests.append(_TokenizedRequest(request, _tokenize_prompt(driver, request)))
        except ConfigError as error:
            error_messages.append(f"{path}, {request.location}: {error}")
    raise_record_errors(error_messages)
    return requests


def _tokenize_prompt(driver: Driver, request: LoggedRequest) -> TokenIds:
    match request.prompt:
        case Chat() as chat:
            token_ids = driver.render_chat(chat)
        case str(text):
            token_ids = driver.tokenizer.encode(text)
        case list(token_ids):
            pass
    if not 0 < len(token_ids) < driver.max_model_len:
        raise ConfigError(
            f"the prompt has {len(token_ids):,} tokens, but needs at least 1 and fewer than "
            f"max_model_len ({driver.max_model_len:,})"
        )
    if max(token_ids) >= driver.vocab_size:
        raise ConfigError(
            f"token id {max(token_ids)} is not in the model's vocabulary of {driver.vocab_size:,}"
        )
    return as_token_ids(token_ids)


def _are_tools_ignored(driver: Driver, requests: list[_TokenizedRequest]) -> bool:
    for request in requests:
        if isinstance(chat := request.logged.prompt, Chat) and chat.tools:
            return driver.render_chat(replace(chat, tools=None)) == request.token_ids.tolist()
    return False


def _send_request(
    driver: Driver, request: _TokenizedRequest, options: Options
) -> tuple[Usage, TokenCounts]:
    """The counts include the background work that the request causes."""
    token_ids, cache_salt = request.token_ids.tolist(), request.logged.cache_salt
    (completion,) = driver.complete([CompletionRequest(token_ids, options, cache_salt=cache_salt)])
    return completion.usage, driver.take_token_counts()


def _record_request(report: TraceReport, usage: Usage, counts: TokenCounts) -> None:
    report.requests += 1
    report.prompt_tokens += usage.prompt_tokens
    report.matched_tokens += usage.matched_tokens
    report.recomputed_tokens += usage.recomputed_tokens
    report.kvblend += counts
    report.declined.update([usage.reason] if usage.reason else [])
    report.skipped_tokens.update(usage.skipped_tokens)
