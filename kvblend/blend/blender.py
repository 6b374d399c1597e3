"""The blend, for any engine and device: load chunks, write their KV, select and recompute."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, cast

import numpy as np
from torch import Tensor

from kvblend.blend.context_offset import ContextOffset
from kvblend.blend.engine import Engine
from kvblend.blend.forward import ForwardCoroutine, ForwardRequest
from kvblend.blend.loader import ChunkLoader, ChunkSource, Leases, PendingLoad, are_all_done
from kvblend.blend.recurrent.state import Segment
from kvblend.blend.result import BlendResult, PhaseTimer
from kvblend.blend.runner import wait_until
from kvblend.blend.selectors import SELECTORS
from kvblend.blend.selectors.base import SelectorInput, SelectorOutput, run_selector
from kvblend.blend.sequence import SequenceCache
from kvblend.blend.state import BlendState, Mask
from kvblend.device import Marker
from kvblend.matching.index import Hit
from kvblend.planning.budget import (
    estimate_num_recompute_tokens,
    get_min_num_recompute_tokens,
    get_num_recompute_tokens,
    is_selection_wasteful,
)
from kvblend.planning.plan import BlendSpec
from kvblend.planning.segments import list_covered_segments
from kvblend.store.base import LoadResult
from kvblend.usage import Explanation, MatchedSpan
from kvblend.utils import cdiv

_NUM_OVERLAP_SLICES = 4  # of `num_overlap_tokens`; the loads are polled after each slice

# Results of `ChunkLoader.load_chunks` from before the blend, by the key on TP rank 0.
type Prefetches = dict[str, Future[LoadResult | None]]


class Blender:
    def __init__(
        self, engine: Engine, loader: ChunkLoader, context_offset: ContextOffset | None = None
    ) -> None:
        self._engine, self._loader = engine, loader
        self.context_offset = context_offset

    def blend(
        self,
        spec: BlendSpec,
        pages: SequenceCache,
        leases: Leases | None = None,
        timer: PhaseTimer | None = None,
        prefetches: Prefetches | None = None,
    ) -> ForwardCoroutine[BlendResult]:
        """Write the KV of positions [plan.start, plan.end) to `pages`, and improve inherited KV.

        A hit whose chunk fails to load becomes a gap. Also fills the empty `leases`, and records
        the phases in `timer`. It takes chunks from `prefetches` if it can, and empties that.
        """
        plan, options, leases = spec.plan, spec.options, leases or {}
        timer = timer or PhaseTimer(self._engine.device)
        timer.start("load")
        load = self._start_load(spec, leases, prefetches or {})
        num_computed_tokens = yield from self._prefill_while_loading(
            list(load.futures.values()), spec, pages
        )
        loaded_hits = yield from self._loader.finish_load(load)
        spans = [
            MatchedSpan(hit.start, hit.end, source.tier, hit.info.document)
            for hit, source in loaded_hits
        ]
        hits = tuple(hit for hit, _ in loaded_hits)
        state = BlendState(self._engine, pages, plan, hits, num_computed_tokens)

        timer.start("place")
        if pages.recurrent:
            pages.recurrent.set_segments(_list_segments(loaded_hits))
        loaded_hits = [
            (hit.clip(num_computed_tokens, hit.end), source)
            for hit, source in loaded_hits
            if hit.end > num_computed_tokens
        ]
        # The other selectors may read `pages` outside a forward pass.
        is_overlapped = spec.is_exclusive and options.selector == "question"
        with self._loader.write_hits(
            loaded_hits, pages, spec.num_preamble_tokens, leases, is_overlapped=is_overlapped
        ) as write_coroutine:
            yield from write_coroutine
            timer.start("select")
            selected_mask, output = yield from _select_tokens(state, spec)
        del load, loaded_hits, write_coroutine  # frees the chunks that no tier retains

        timer.start("repair")
        self._add_context_offset(state, spec, selected_mask)
        uncomputed_mask = state.uncomputed_mask
        if output.computed_mask is not None and not plan.has_segments:
            uncomputed_mask = uncomputed_mask & ~output.computed_mask
        checkpoints = spec.inner_checkpoints if pages.recurrent else []
        for segment in state.segments if checkpoints else ():
            if any(segment.start < position <= segment.stop for position in checkpoints):
                selected_mask[segment] = True  # only computed tokens have a state
        request = state.build_forward_request(selected_mask | uncomputed_mask)
        yield from _run_with_checkpoints(request, checkpoints)
        timer.start(None)
        if pages.recurrent:
            pages.recurrent.set_segments(())

        is_stored = state.matched_mask | state.stored_mask
        is_repeated_gap = (selected_mask & ~is_stored)[: plan.question_start]
        selected_mask[plan.start : num_computed_tokens] = True
        recomputed_positions = np.flatnonzero(selected_mask & is_stored)
        result = BlendResult(int(np.count_nonzero(state.matched_mask)), len(recomputed_positions))
        num_gap_tokens = plan.end - plan.start - result.num_matched_tokens
        result.num_forward_tokens = num_gap_tokens + result.num_recomputed_tokens
        if not plan.has_segments:
            result.num_repeated_gap_tokens = int(np.count_nonzero(is_repeated_gap))
        if options.selector == "question" and plan.has_stale_tokens:
            result.staleness = np.where(selected_mask, -state.staleness, state.staleness)
        if options.explain:
            yield from wait_until(self._engine, timer.is_complete)
            result.explanation = Explanation(
                spans,
                recomputed_positions.tolist(),
                output.scores.tolist(),
                plan.start,
                timer.get_seconds(),
            )
        return result

    def _add_context_offset(self, state: BlendState, spec: BlendSpec, selected_mask: Mask) -> None:
        """The offset is measured with the `passage` preamble, without LoRA."""
        options, start = spec.options, state.num_computed_tokens
        if (
            self.context_offset
            and options.is_preset
            and options.preamble == "passage"
            and state.pages.lora_request is None
            and (state.matched_mask[start:] & ~selected_mask[start:]).any()
        ):
            self.context_offset.add_to_hits(state.pages, state.hits, start)

    def _start_load(self, spec: BlendSpec, leases: Leases, prefetches: Prefetches) -> PendingLoad:
        hits = spec.plan.hits
        futures = {key: prefetches[key] for hit in hits if (key := hit.info.key) in prefetches}
        prefetches.clear()
        other_hits = [hit for hit in hits if hit.info.key not in futures]
        load = self._loader.start_load(other_hits, leases, is_use=not spec.options.store)
        return replace(load, hits=hits, futures=futures | load.futures)

    def _prefill_while_loading(
        self, futures: Sequence[Future[Any]], spec: BlendSpec, pages: SequenceCache
    ) -> ForwardCoroutine[int]:
        """Prefill from `plan.start`, which is exact, until `futures` are done. Returns the end."""
        plan, position = spec.plan, spec.plan.start
        if self._engine.pipeline:  # its stages cannot agree within a step
            return position
        max_end = min(position + spec.num_overlap_tokens, plan.question_start)
        slice_size = cdiv(spec.num_overlap_tokens, _NUM_OVERLAP_SLICES)
        while position < max_end and not self._engine.all_reduce_and([are_all_done(futures)])[0]:
            positions = np.arange(position, min(position + slice_size, max_end))
            yield ForwardRequest(pages, plan.token_ids[positions], positions)
            position += len(positions)
            # Without this wait, all slices would be queued before the first has run.
            yield from wait_until(self._engine, Marker(self._engine.device).is_complete)
        return position


def _run_with_checkpoints(request: ForwardRequest, positions: list[int]) -> ForwardCoroutine[None]:
    """`request` must have a row before each of `positions`."""
    if state := request.pages.recurrent:
        state.checkpoints.clear()
        for position in positions:
            num_rows = int(request.positions.searchsorted(position))
            yield request[:num_rows]
            state.checkpoints.append(state.snapshot())
            request = request[num_rows:]
    yield request


def _list_segments(loaded_hits: Sequence[tuple[Hit, ChunkSource]]) -> list[Segment]:
    return [
        # Leased blocks hold no segments, and no codec packs a segment's tensors.
        Segment(start, end, cast(Mapping[str, Tensor], source.kv), index)
        for hit, source in loaded_hits
        for index, start, end in list_covered_segments(hit)
    ]


def _select_tokens(
    state: BlendState, spec: BlendSpec
) -> ForwardCoroutine[tuple[Mask, SelectorOutput]]:
    """The tokens to recompute, and the selector's output, which is empty if no selector ran."""
    plan, options = spec.plan, spec.options
    num_stale_tokens = int(np.count_nonzero(state.stale_mask))
    num_stored_tokens = int(np.count_nonzero(state.stored_mask))
    num_tokens = estimate_num_recompute_tokens(num_stored_tokens, options)
    if is_selection_wasteful(plan, num_stale_tokens, options):
        num_tokens = num_stored_tokens
    if num_tokens in (0, num_stored_tokens):
        return state.stale_mask & bool(num_tokens), SelectorOutput(np.zeros(0, np.float32))
    output = yield from run_selector(SELECTORS[options.selector], SelectorInput(state, num_tokens))
    if options.is_preset:
        scores = output.scores[state.stored_mask]
        num_tokens = get_num_recompute_tokens(scores, options, spec.budget_multiplier)
    num_tokens = state.count_stale_in_top_k(output.scores, num_tokens)
    num_tokens = max(num_tokens, get_min_num_recompute_tokens(plan, options))
    return state.select_top_k(output.scores, num_tokens), output
