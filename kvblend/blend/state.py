"""The state of a blend after its chunks are loaded, and before any token is recomputed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kvblend.blend.engine import Engine, Float32Array
from kvblend.blend.forward import ForwardRequest
from kvblend.blend.sequence import SequenceCache
from kvblend.matching.index import Hit
from kvblend.planning.plan import Plan
from kvblend.planning.segments import list_covered_segments
from kvblend.planning.staleness import Staleness, estimate_staleness

type Mask = NDArray[np.bool_]  # [plan.end]


@dataclass(frozen=True, eq=False)
class BlendState:
    """Immutable, except for the KV in `pages`. No method has side effects."""

    engine: Engine
    pages: SequenceCache
    plan: Plan
    hits: Sequence[Hit]  # those of `plan.hits` whose chunks were loaded
    num_computed_tokens: int  # the KV before it is final, except for inherited stale KV

    @cached_property
    def matched_mask(self) -> Mask:
        """Read-only: the positions that `hits` cover."""
        mask = np.zeros(self.plan.end, bool)
        for hit in self.hits:
            mask[hit.start : hit.end] = True
        mask.flags.writeable = False
        return mask

    @cached_property
    def stored_mask(self) -> Mask:
        """Read-only: the positions that got stored KV, from `hits` or in an earlier turn."""
        return self._prepend_inherited(self.matched_mask, lambda inherited: inherited != 0)

    @cached_property
    def stale_mask(self) -> Mask:
        """Read-only: the positions of `stored_mask` that no earlier turn has recomputed."""
        return self._prepend_inherited(self.matched_mask, lambda inherited: inherited > 0)

    @cached_property
    def staleness(self) -> Staleness:
        """Read-only: [plan.end], non-zero at the positions of `stored_mask`."""
        staleness = estimate_staleness(self.plan.token_ids, self.hits)
        return self._prepend_inherited(staleness, lambda inherited: inherited)

    @cached_property
    def uncomputed_mask(self) -> Mask:
        """Read-only: the positions that have neither stored nor computed KV."""
        mask = ~self.matched_mask
        mask[: self.num_computed_tokens] = False
        mask.flags.writeable = False
        return mask

    @cached_property
    def segments(self) -> list[slice]:
        """The positions of each segment that `hits` cover."""
        covered = (segment for hit in self.hits for segment in list_covered_segments(hit))
        return [slice(start, end) for _, start, end in covered]

    def count_stale_in_top_k(self, scores: Float32Array, k: int) -> int:
        """How many of the `k` highest-scoring positions of `stored_mask` are stale."""
        if not self.plan.is_later_turn:
            return k
        is_top = _select_lowest(-scores, self.stored_mask, k)
        return int(np.count_nonzero(is_top & self.stale_mask))

    def select_top_k(self, scores: Float32Array, k: int) -> Mask:
        """The `k` stale tokens that score highest, and up to `k // 2` gap tokens that score higher.

        A gap that was computed over stored KV is as approximate as that KV. Among equal scores the
        earlier position ranks first, and NaN ranks last. With `plan.has_segments`, it selects whole
        segments by their mean score, until they have at least `k` tokens.
        """
        selected_mask = np.zeros(self.plan.end, bool)
        if self.plan.has_segments:
            segments = self.segments
            for index in np.argsort([-scores[each].mean() for each in segments], kind="stable"):
                selected_mask[segments[index]] = k > 0
                k -= segments[index].stop - segments[index].start
        elif k:
            context = slice(int(self.stale_mask.argmax()), self.plan.question_start)
            keys, is_stale = -scores[context], self.stale_mask[context]
            is_top = _select_lowest(keys, is_stale, k)
            is_gap = is_top & ~self.stored_mask[context]
            if np.count_nonzero(is_gap) > k // 2:
                is_gap &= _select_lowest(keys, is_gap, k // 2)
            selected_mask[context] = (is_top & is_stale) | is_gap
        return selected_mask

    def build_forward_request(self, mask: Mask, num_layers: int | None = None) -> ForwardRequest:
        """A request for the positions of `mask` whose KV is not final."""
        start = self.plan.write_start if self.plan.is_later_turn else self.num_computed_tokens
        positions = start + np.flatnonzero(mask[start:])
        return ForwardRequest(self.pages, self.plan.token_ids[positions], positions, num_layers)

    def _prepend_inherited[T: np.generic](
        self, values: NDArray[T], convert: Callable[[Staleness], NDArray[T]]
    ) -> NDArray[T]:
        """A read-only copy of `values`, [plan.end], whose computed prefix is inherited or zero."""
        values = values.copy()
        values[: self.num_computed_tokens] = 0
        if (inherited := self.plan.inherited_staleness) is not None:
            values[: len(inherited)] = convert(inherited)
        values.flags.writeable = False
        return values


def _select_lowest(keys: Float32Array, is_counted: NDArray[np.bool_], k: int) -> NDArray[np.bool_]:
    """All [n]. The shortest prefix of the stable sort by `keys` that has `k` counted elements."""
    counted_keys = keys[is_counted]
    if not 0 < k <= len(counted_keys):
        return np.full(len(keys), k > 0)
    counted_keys.partition(k - 1)
    threshold = counted_keys[k - 1]
    if np.isnan(threshold):
        is_selected, is_tied = ~np.isnan(keys), np.isnan(keys)
    else:
        is_selected, is_tied = keys < threshold, keys == threshold
    tied_indices = is_tied.nonzero()[0]
    num_remaining = k - np.count_nonzero(is_selected & is_counted)
    num_selected_ties = is_counted[tied_indices].cumsum().searchsorted(num_remaining) + 1
    is_selected[tied_indices[:num_selected_ties]] = True
    return is_selected
