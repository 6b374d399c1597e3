"""The text of each token, from a server that only decodes whole sequences."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

from kvblend.errors import KVBlendError

# Inserted between tokens, so that one request yields many texts. It also keeps each token out of
# the first position, where SentencePiece would drop its leading space.
MARKER = "Qz7Xj"
_REPLACEMENT_CHARACTER = "\ufffd"  # the result of decoding part of a character
_MAX_CHARACTER_BYTES = 4

_TokenGroup = tuple[int, ...]


class SegmentDecoder:
    """Splits token ids into the shortest segments that decode to whole characters."""

    def __init__(
        self, decode: Callable[[list[int]], str], marker_token_ids: list[int], max_num_tokens: int
    ) -> None:
        """`marker_token_ids` encode `MARKER`. `decode` accepts up to `max_num_tokens` tokens."""
        self._decode = decode
        self._marker_token_ids = marker_token_ids
        self._max_num_tokens = max_num_tokens
        self._prefix = decode(marker_token_ids)
        self._separator = decode(marker_token_ids + marker_token_ids).removeprefix(self._prefix)
        self._text_by_group: dict[_TokenGroup, str] = {}

    def decode_segments(self, token_ids: Sequence[int]) -> list[tuple[int, str]]:
        """The number of tokens and the text of each segment. No segment splits a character."""
        self._decode_groups((token_id,) for token_id in token_ids)
        runs = [
            (is_complete, tuple(run))
            for is_complete, run in groupby(
                token_ids, lambda token_id: self._is_complete((token_id,))
            )
        ]
        self._decode_groups(
            group
            for is_complete, run in runs
            if not is_complete
            for start in range(len(run))
            for group in _list_candidate_groups(run, start)
        )
        groups: list[_TokenGroup] = []
        for is_complete, run in runs:
            groups += ((token_id,) for token_id in run) if is_complete else self._split_run(run)
        self._decode_groups(groups)
        return [(len(group), self._text_by_group[group]) for group in groups]

    def _split_run(self, run: _TokenGroup) -> Iterator[_TokenGroup]:
        """Split tokens that each hold part of a character, at the character boundaries."""
        num_yielded = start = 0
        while start < len(run):
            group = next(filter(self._is_complete, _list_candidate_groups(run, start)), None)
            if group is None:  # tokens that cross a character boundary stay in one group
                start += 1
                continue
            if num_yielded < start:
                yield run[num_yielded:start]
            yield group
            num_yielded = start = start + len(group)
        if num_yielded < len(run):
            yield run[num_yielded:]

    def _is_complete(self, group: _TokenGroup) -> bool:
        return _REPLACEMENT_CHARACTER not in self._text_by_group[group]

    def _decode_groups(self, groups: Iterable[_TokenGroup]) -> None:
        """Decode the groups that are missing from `_text_by_group`, in batches."""
        marker = self._marker_token_ids
        batch: list[_TokenGroup] = []
        token_ids = list(marker)
        for group in dict.fromkeys(group for group in groups if group not in self._text_by_group):
            if batch and len(token_ids) + len(group) + len(marker) > self._max_num_tokens:
                self._decode_batch(batch, token_ids)
                batch, token_ids = [], list(marker)
            batch.append(group)
            token_ids += [*group, *marker]
        if batch:
            self._decode_batch(batch, token_ids)

    def _decode_batch(self, batch: list[_TokenGroup], token_ids: list[int]) -> None:
        texts = self._decode(token_ids).removeprefix(self._prefix).split(self._separator or MARKER)
        if len(texts) != len(batch) + 1:
            raise KVBlendError(
                "the server's tokenizer does not decode tokens independently: "
                f"{len(batch)} token groups decoded to {len(texts) - 1} texts"
            )
        self._text_by_group.update(zip(batch, texts[:-1], strict=True))


def _list_candidate_groups(run: _TokenGroup, start: int) -> list[_TokenGroup]:
    return [run[start : start + size] for size in range(2, _MAX_CHARACTER_BYTES + 1)]
