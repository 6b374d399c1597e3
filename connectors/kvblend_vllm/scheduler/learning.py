"""Learning from requests' prompts, and the choice of when each learned chunk is encoded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kvblend.blend.result import EncodeResult
from kvblend.chunk import as_token_ids
from kvblend.config import Settings
from kvblend.matching.chunking import make_learned_info
from kvblend.matching.index import Hit
from kvblend.matching.learner import Learner
from kvblend.matching.messages import MessageHistory, Turn
from kvblend.matching.namespace import Tokenizer
from kvblend.matching.registry import ChunkRegistry, merge_hits
from kvblend.planning.inline_encoding import InlinePlan, plan_inline_encodes
from kvblend.planning.planner import Decision, filter_reusable_hits
from kvblend.store.base import TierStats
from kvblend_vllm.metadata import EncodeSpec
from kvblend_vllm.scheduler.blends import BlendCoordinator
from kvblend_vllm.scheduler.idle_encodes import IdleEncodes
from kvblend_vllm.scheduler.inline_encodes import InlineEncodes
from kvblend_vllm.scheduler.job_queue import AuxiliaryJobQueue, JobKind
from kvblend_vllm.scheduler.learning_scope import LearningScope
from kvblend_vllm.scheduler.lookups import PromptLookups
from kvblend_vllm.scheduler.request_state import RequestState


@dataclass
class _Prompt:
    scope: LearningScope
    turn: Turn
    hits: list[Hit]  # of the first lookup
    is_learned: bool = False  # the learner has observed it
    span_ranges: list[tuple[int, int]] = field(default_factory=list)  # that are being encoded


class LearningCoordinator:
    """A chunk is encoded within a request, in the background, or while the engine is idle."""

    _blends: BlendCoordinator  # set by `bind_kv_cache_manager`

    def __init__(
        self,
        settings: Settings,
        tokenizer: Tokenizer,
        registry: ChunkRegistry,
        lookups: PromptLookups,
        jobs: AuxiliaryJobQueue,
        *,
        max_model_len: int,
        num_shards: int,
    ) -> None:
        self._registry, self._lookups, self._jobs = registry, lookups, jobs
        self._num_shards = num_shards
        self._learner = Learner(registry.namespaces["passage"].max_chunk_tokens)
        # Text that has not recurred is never written to a shared tier.
        self._history = None if settings.is_sharing_learned else MessageHistory(tokenizer)
        self._inline = InlineEncodes(jobs)
        self._idle = IdleEncodes(settings, registry, jobs, max_model_len)
        self._prompts: dict[RequestState, _Prompt] = {}

    def bind_kv_cache_manager(self, kv_cache_manager: Any, blends: BlendCoordinator) -> None:
        self._inline.kv_cache_manager, self._blends = kv_cache_manager, blends

    @property
    def has_pending_messages(self) -> bool:
        return self._idle.has_pending_messages

    def is_waiting(self, state: RequestState) -> bool:
        return state in self._inline

    def add_request(self, state: RequestState, hits: list[Hit]) -> None:
        """Call after the request's first lookup. It may remove hits from `state.candidates`."""
        if state.options.preamble != "passage" or state.options.is_document_request:
            return
        epoch = self._registry.get_deletion_epoch(state.tenant)
        scope, turn = LearningScope(state.tenant, epoch, state.lora), Turn()
        if self._history:
            turn = self._history.observe_prompt(scope.key, state.prompt_token_ids)
        self._prompts[state] = _Prompt(scope, turn, hits)
        self._filter_candidates(state)

    def learn_prompt(self, state: RequestState, decision: Decision, num_cached_tokens: int) -> None:
        """Queue the prompt's recurring spans, once. Then the request may be `is_waiting`."""
        if (prompt := self._prompts.get(state)) is None or prompt.is_learned:
            return
        prompt.is_learned = True
        self._idle.record_request(prompt.turn, () if decision.skip_reason else decision.plan.hits)
        scope, token_ids = prompt.scope, state.prompt_token_ids
        namespace = scope.get_namespace(self._registry)
        pending_hits = self._inline.find_pending_hits(state, namespace.model_id)
        hits = merge_hits([prompt.hits, pending_hits]) if pending_hits else prompt.hits
        specs: dict[str, EncodeSpec] = {}
        new_hits = []
        for span in self._learner.observe_prompt(scope.key, token_ids, hits, num_cached_tokens):
            info = make_learned_info(token_ids[span.start : span.end], namespace, scope.tenant)
            if not self._registry.is_in_memory(info):
                specs[info.key] = scope.make_spec(info, namespace)
                # If its prefix recurs, the next request computes it again for the prefix cache.
                if self._inline.has_capacity and not span.was_prefix_cached:
                    new_hits.append(Hit(info, span.start, span.end))
                prompt.span_ranges.append((span.start, span.end))
        prompt.span_ranges += [(hit.start, hit.end) for hit in pending_hits]

        new_hits += pending_hits
        if new_hits and (plan := self._plan_wait(state, decision, new_hits, num_cached_tokens)):
            infos = {hit.info.key: hit.info for hit in new_hits if hit.info.key in plan.keys}
            awaited = [scope.make_spec(info, namespace) for info in infos.values()]
            self._inline.start_wait(state, awaited, plan.seconds)
            specs = {key: spec for key, spec in specs.items() if key not in infos}
        for spec in specs.values():
            self._jobs.add(spec, kind=JobKind.LEARNED)

    def finish_waits(self) -> None:
        """Look up the prompts whose encodes have ended. A chunk that is absent is a miss."""
        for state in self._inline.take_finished_requests():
            self._lookups.invalidate(state)
            state.candidates = self._lookups.find_hits(state, state.lora_digest).candidates
            self._filter_candidates(state)

    def cancel_wait(self, state: RequestState) -> None:
        self._inline.end_wait(state)

    def finish_request(self, state: RequestState) -> None:
        self._inline.end_wait(state)
        prompt, output_token_ids = self._prompts.pop(state, None), state.request.output_token_ids
        if self._history and prompt and prompt.turn.is_continuation and output_token_ids:
            token_ids = state.prompt_token_ids
            token_ids = np.concatenate([token_ids, as_token_ids(output_token_ids[:])])
            self._history.add_messages(prompt.scope.key, token_ids, prompt.turn)  # the answer
            if self._blends.is_saving_tokens:  # otherwise their chunks would not be blended
                ranges = prompt.span_ranges + [(hit.start, hit.end) for hit in prompt.hits]
                self._idle.add_turn(
                    prompt.scope, prompt.turn, token_ids, ranges, len(state.prompt_token_ids)
                )

    def step(self, tier_stats: Mapping[str, TierStats], *, is_idle: bool) -> None:
        self.finish_waits()
        self._idle.step(tier_stats, is_idle=is_idle)

    def record_encode(self, spec: EncodeSpec, result: EncodeResult) -> None:
        """Call with the result of each learned chunk's job."""
        if spec.deletion_epoch != self._registry.get_deletion_epoch(spec.info.tenant):
            self._registry.invalidate([spec.info])  # it may overlap a document deleted since
        if not result.error:
            scope = LearningScope(spec.info.tenant, spec.deletion_epoch, spec.lora)
            self._learner.finish_span(scope.key, spec.info.token_ids)
            self._idle.bytes_per_token = result.nbytes / self._num_shards / len(spec.info)

    def drop_pending_messages(self) -> None:
        self._idle.drop_pending_messages()

    def _filter_candidates(self, state: RequestState) -> None:
        hits = self._list_blendable_hits(state, state.candidates.hits)
        state.candidates = replace(state.candidates, hits=tuple(hits))

    def _list_blendable_hits(self, state: RequestState, hits: Sequence[Hit]) -> Sequence[Hit]:
        if not (turn := self._prompts[state].turn).messages:
            return hits
        return [hit for hit in hits if not self._idle.is_at_original_prefix(hit, turn)]

    def _plan_wait(
        self, state: RequestState, decision: Decision, new_hits: list[Hit], num_cached_tokens: int
    ) -> InlinePlan | None:
        """Plan the request as if the chunks of `new_hits` were stored."""
        prompt, token_ids = self._prompts[state], state.prompt_token_ids
        hits = merge_hits([list(self._list_blendable_hits(state, prompt.hits)), new_hits])
        actual, candidates = state.candidates, filter_reusable_hits(token_ids, hits, state.options)
        state.candidates = candidates  # `build_context` reads them
        context = self._blends.build_context(state, num_cached_tokens)
        state.candidates = actual
        plan = plan_inline_encodes(
            token_ids,
            candidates,
            state.options,
            context,
            new_infos=[hit.info for hit in new_hits],
            num_preamble_tokens=len(self._registry.namespaces["passage"].preamble_token_ids),
        )
        if plan and decision.skip_reason:  # otherwise the decision has reserved the blend's blocks
            borrowed_blocks = self._blends.borrowed_blocks
            has_free_blocks = borrowed_blocks.reserve(state.request, num_cached_tokens)
            borrowed_blocks.cancel_reservation()
            return plan if has_free_blocks else None
        return plan
