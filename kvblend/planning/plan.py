"""Which positions of a prompt come from stored chunks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kvblend.chunk import TokenIds
from kvblend.config import Options
from kvblend.matching.index import Hit
from kvblend.planning.segments import clip_to_segments
from kvblend.planning.staleness import Staleness

# Stored chunks contain no attention sink, so the first tokens of a prompt are always computed.
NUM_SINK_TOKENS = 4
# The last tokens select what is recomputed and determine the output, so they are computed too.
MIN_TAIL_TOKENS = 8
# If more tokens follow the last hit, the engine prefills the rest, and the question consists of
# the first and the last `MAX_QUESTION_TOKENS // 2` of them.
MAX_QUESTION_TOKENS = 128


@dataclass(frozen=True)
class Plan:
    """The prompt range [start, end) whose KV the connector supplies.

    Positions covered by `hits` are loaded from stored chunks. All others, the gaps, are computed.
    """

    token_ids: TokenIds  # [end]
    start: int  # the engine already has the KV before this position
    hits: tuple[Hit, ...]
    question_token_ids: TokenIds  # [end - question_start]
    # For a model with recurrent layers: each hit consists of whole segments of its chunk.
    has_segments: bool = False
    # [start], with a positive element: what an earlier turn's blend left stale in the engine's
    # KV. The blend may recompute those positions in place.
    inherited_staleness: Staleness | None = None

    @property
    def end(self) -> int:
        return len(self.token_ids)

    @property
    def question_start(self) -> int:
        return self.end - len(self.question_token_ids)

    @property
    def is_later_turn(self) -> bool:
        """Whether the prompt continues one whose blend left stale KV."""
        return self.inherited_staleness is not None

    @property
    def has_stale_tokens(self) -> bool:
        return bool(self.hits) or self.is_later_turn

    @cached_property
    def write_start(self) -> int:
        """The first position whose KV the blend may write."""
        staleness = self.inherited_staleness
        return self.start if staleness is None else int((staleness > 0).argmax())

    @property
    def num_matched_tokens(self) -> int:
        return sum(map(len, self.hits))

    @property
    def num_repeated_tokens(self) -> int:
        """The tokens of both forward passes. A recurrent layer keeps no state for a gap."""
        if self.has_segments:
            return self.end - self.start - self.num_matched_tokens
        return len(self.question_token_ids)


@dataclass(frozen=True)
class BlendSpec:
    """The input of one blend."""

    plan: Plan
    options: Options
    num_preamble_tokens: int  # the position at which the plan's chunks were encoded
    budget_multiplier: float = 1  # scales a preset's recompute budget
    num_overlap_tokens: int = 0  # the most tokens that are prefilled while chunks load
    is_exclusive: bool = False  # no other request waits for the device
    checkpoints: tuple[int, ...] = ()  # ascending positions from which later prompts may resume

    @property
    def inner_checkpoints(self) -> list[int]:
        """Those at which the blend takes a snapshot of the recurrent state."""
        return [position for position in self.checkpoints if position < self.plan.end]


def make_plan(
    prompt_token_ids: TokenIds,
    hits: Sequence[Hit],
    start: int = 0,
    *,
    has_segments: bool = False,
    excludes_last_token: bool = False,
    inherited_staleness: Staleness | None = None,
) -> Plan:
    """Clip `hits` to the reusable positions from `start` on.

    Without hits and `inherited_staleness`, all is one gap.

    An engine computes the last token again if a plan has it. `excludes_last_token` is for one that
    cannot: it has dropped the oldest KV that the token reads, or has only the state after it.
    """
    max_hit_end = len(prompt_token_ids) - MIN_TAIL_TOKENS
    max_end = len(prompt_token_ids) - excludes_last_token
    clipped = (hit.clip(max(start, NUM_SINK_TOKENS), max_hit_end) for hit in hits)
    planned_hits = tuple(filter(len, map(clip_to_segments, clipped) if has_segments else clipped))
    if not planned_hits and inherited_staleness is None:
        return Plan(prompt_token_ids[:max_end], start, (), prompt_token_ids[:0])
    question_start = planned_hits[-1].end if planned_hits else start
    question = prompt_token_ids[question_start:]
    if len(question) > MAX_QUESTION_TOKENS:
        half = MAX_QUESTION_TOKENS // 2
        question = np.concatenate([question[:half], question[-half:]])
    elif excludes_last_token:
        question = question[1:]  # the last token says more about what is asked than the first
    token_ids = prompt_token_ids[: question_start + len(question)]
    return Plan(token_ids, start, planned_hits, question, has_segments, inherited_staleness)
