"""Requests for a forward pass over tokens at scattered positions, and their coroutine type."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from kvblend.blend.pages import Pages, Positions
from kvblend.blend.sequence import SequenceCache
from kvblend.chunk import TokenIds


@dataclass(frozen=True)
class Scoring:
    """Sum the attention weights on each key over the queries from position `start` on.

    Only the later half of the layers counts: earlier layers attend by position.
    """

    start: int
    scores: Tensor  # float32 [seq_len], on the device; the forward pass adds to it


@dataclass(frozen=True)
class ForwardRequest[Cache = SequenceCache]:
    """Compute the KV of `token_ids`, attending to the KV in `pages`, and write it to `pages`."""

    pages: Cache
    token_ids: TokenIds
    positions: Positions
    num_layers: int | None = None  # stop after this many attention layers; None runs all
    scoring: Scoring | None = None
    # Called with the final hidden states of each slice of the request.
    on_hidden_states: Callable[[Tensor], None] | None = None

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, token_ids=self.token_ids[rows], positions=self.positions[rows])

    def select_group(self: ForwardRequest, group_index: int) -> GroupRequest:
        pages = self.pages.groups[group_index]
        return ForwardRequest(pages, self.token_ids, self.positions, scoring=self.scoring)

    @property
    def seq_len(self) -> int:
        return int(self.positions[-1]) + 1

    @property
    def num_scored_queries(self) -> int:
        """How many of the last queries add to `scoring.scores`."""
        if self.scoring is None:
            return 0
        return len(self) - int(self.positions.searchsorted(self.scoring.start))


type GroupRequest = ForwardRequest[Pages]  # the part that one layer group's adapter sees

# The coroutine resumes once the request that it yields is queued on the device. Yielding None
# suspends it until the next step: to poll, or after long-running work outside the model.
type ForwardCoroutine[T] = Generator[ForwardRequest | None, None, T]
