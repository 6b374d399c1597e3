"""The requests that list, check and delete a tenant's documents through an engine."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, groupby
from os.path import commonprefix

from kvblend.config import MAX_NAME_LENGTH, MAX_NAMES_PER_REQUEST, Options
from kvblend.errors import KVBlendError
from kvblend.usage import DocumentStatus, SkipReason, Usage
from kvblend.warm.targets import Target

_PROMPT_TOKEN_IDS = [0]  # a request needs a prompt, although these do not use it


def list_names(target: Target, prefixes: Iterable[str]) -> Iterator[str]:
    """The stored names that start with one of `prefixes`, including those of evicted documents."""
    # Each request scans the tiers, so thousands of file arguments must share one listing.
    for _, group in groupby(sorted(prefixes), lambda prefix: prefix[0]):
        group_prefixes = tuple(group)
        common_prefix = commonprefix(group_prefixes)[:MAX_NAME_LENGTH]  # noqa: RUF071 (names)
        last_name = None
        while names := _send_request(
            target, "list", Options(list_prefix=common_prefix, list_after=last_name)
        ).names:
            yield from (name for name in names if name.startswith(group_prefixes))
            last_name = names[-1]


def get_statuses(
    target: Target, references: Iterable[str], *, excerpts: bool | None = None
) -> dict[str, DocumentStatus]:
    """`references` are names, or the ids of documents that have no name.

    With `excerpts`, a tier that has lost an excerpt chunk of a document counts as missing.
    """
    statuses: dict[str, DocumentStatus] = {}
    for batch in batched(dict.fromkeys(references), MAX_NAMES_PER_REQUEST, strict=False):
        usage = _send_request(target, "check", Options(check=batch, excerpts=excerpts))
        if len(usage.documents or ()) != len(batch):
            raise KVBlendError(f"the engine did not report the status of {len(batch)} documents")
        statuses.update(zip(batch, usage.documents or (), strict=True))
    return statuses


def delete_names(target: Target, names: Sequence[str]) -> None:
    """Only under the engine's model id, which is all that `list_names` covers."""
    for batch in batched(names, MAX_NAMES_PER_REQUEST, strict=False):
        _send_request(target, "delete", Options(delete=batch, delete_scope="model"))


def _send_request(target: Target, verb: str, options: Options) -> Usage:
    (usage,) = target.send_prompts([(_PROMPT_TOKEN_IDS, options)])
    if usage.error:
        is_outdated = usage.reason == SkipReason.BAD_OPTION and "unknown field" in usage.error
        suffix = "; upgrade kvblend on the server" if is_outdated else ""
        raise KVBlendError(f"cannot {verb} the stored documents: {usage.error}{suffix}")
    return usage
