"""Storing documents, and blending prompts for `generate()`."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvblend.blend.result import BlendResult
from kvblend.blend.startup import create_runtime
from kvblend.chunk import ChunkInfo, TokenIds, as_token_ids, get_tenant_id
from kvblend.config import Settings, parse_config, parse_options
from kvblend.errors import ConfigError, KVBlendError
from kvblend.matching.namespace import get_preamble_token_ids
from kvblend.matching.registry import ChunkRegistry
from kvblend.planning.audit_policy import AuditPolicy
from kvblend.planning.plan import BlendSpec
from kvblend.planning.planner import (
    PlanningContext,
    build_blend_spec,
    filter_reusable_hits,
    plan_request,
)
from kvblend.store.documents.client import MAX_STORE_ATTEMPTS, READ_ONLY_MESSAGE, get_eviction_error
from kvblend.store.tiered_store import TieredStore
from kvblend.usage import SkipReason, Usage, build_usage
from kvblend_transformers.audit import ExactAnswer
from kvblend_transformers.engine import TransformersEngine
from kvblend_transformers.identity import compute_model_fingerprints
from kvblend_transformers.self_check import check_continuation, check_layers
from kvblend_transformers.stock import StockModel

_NUM_SCRATCH_TOKENS = 2400  # for the self-check and the choice of an adapter


@dataclass(frozen=True)
class Prefill:
    cache: Any  # pass it to `generate()` as `cache`, with the whole prompt
    usage: Usage


class KVBlend:
    """kvblend for one model on one device. Not thread-safe.

    `settings` are those of the vLLM connector. `max_positions` limits the prompt length, which is
    required for a model whose RoPE depends on the sequence length.
    """

    def __init__(
        self, model: Any, tokenizer: Any, *, max_positions: int | None = None, **settings: object
    ) -> None:
        self._settings = parse_config(Settings, settings)
        self._tokenizer = tokenizer
        self._engine = engine = TransformersEngine(model, max_positions)
        self._model = StockModel(model)
        check_layers(engine)
        self._audit_policy = AuditPolicy(
            self._settings.audit_share if engine.needs_calibration else 0,
            needs_calibration=engine.needs_calibration and self._settings.calibrate,
        )
        with ExitStack() as resources:
            with torch.inference_mode():
                self._store = TieredStore(self._settings, engine.device)
                resources.enter_context(closing(self._store))
                scratch = engine.allocate_cache(_NUM_SCRATCH_TOKENS)
                self.runtime = create_runtime(
                    engine,
                    self._store,
                    tokenizer,
                    self._settings.attention,
                    scratch,
                    has_cost_model=False,
                )
            # A multimodal class can change the masks or positions that its language model gets.
            is_plain_class = engine.declares_attention_interface and not self._model.is_multimodal
            if engine.needs_calibration or not is_plain_class:
                sample_token_ids = get_preamble_token_ids("passage", tokenizer)
                check_continuation(engine, self.runtime.runner, self._model, sample_token_ids)
            is_shared = self._settings.has_shared_tier
            fingerprints = compute_model_fingerprints(model) if is_shared else []
            self._registry = ChunkRegistry(
                self._settings,
                tokenizer,
                fingerprints,
                engine.max_model_len,
                is_recurrent=bool(engine.recurrent_specs),
            )
            resources.enter_context(closing(self._registry))
            self._resources = resources.pop_all()

    def __enter__(self) -> KVBlend:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @torch.inference_mode()
    def store(
        self,
        document: str | Sequence[int],
        *,
        cache_salt: str | None = None,
        name: str | None = None,
        excerpts: bool | None = None,
        **options: object,
    ) -> str:
        """Save a document, given as text or token ids, in every tier. Returns its id.

        It replaces the tenant's earlier document of the same `name`. With `excerpts`, which is the
        default for a long document, parts of it also match.
        """
        preamble_name = parse_options(
            options | {"store": True, "name": name, "excerpts": excerpts}, self._settings
        ).preamble
        self._check_writable()
        if isinstance(document, str):
            document = self._tokenizer.encode(document, add_special_tokens=False)
        infos = self._registry.chunk_document(document, get_tenant_id(cache_salt), preamble_name)
        preamble = self._registry.namespaces[preamble_name].preamble_token_ids
        models = self._registry.get_model_codecs(preamble_name).keys()
        excerpt_infos = self._registry.chunk_excerpts(infos, excerpts, 1)
        for attempt in range(MAX_STORE_ATTEMPTS):
            errors = [self._encode_chunk(info, preamble) for info in infos]
            # Only once: in a small tier, they may be what evicted the whole chunks.
            if not any(errors) and attempt == 0:
                for info in excerpt_infos:
                    if self._encode_chunk(info, preamble):
                        break  # the document is complete without the rest
            self._sync_registry()
            # Also after an error: the other tiers have the chunks.
            save = self._registry.documents.save(infos, name, 1, models, excerpt_infos).wait()
            self._sync_registry()
            if error := next(filter(None, errors), save.get_error()):
                break
            if not (error := get_eviction_error(save)):
                return infos[0].document
        raise KVBlendError(f"the document was not stored: {error}")

    def delete(self, name: str, *, cache_salt: str | None = None) -> bool:
        """Delete a named document from every tier. Returns whether a tier had it."""
        parse_options({"delete": [name]}, self._settings)
        self._check_writable()
        self._sync_registry()
        deletion = self._registry.documents.delete(get_tenant_id(cache_salt), [name]).wait()
        self._sync_registry()
        if error := deletion.get_error():
            raise KVBlendError(f"the document was not deleted: {error}")
        return any(deletion.get_results().values())

    @torch.inference_mode()
    def prefill(
        self, input_ids: Tensor | Sequence[int], *, cache_salt: str | None = None, **options: object
    ) -> Prefill:
        """Blend one prompt. input_ids: [num_tokens] or [1, num_tokens]."""
        request_options = parse_options(options, self._settings)
        token_ids = self._parse_input_ids(input_ids)
        builder = self._engine.cache_builder
        if np.isin(token_ids, self._model.media_token_ids).any():
            usage = build_usage(len(token_ids), SkipReason.NOT_PLAIN_TEXT)
            return Prefill(builder.create_empty(), usage)
        self._sync_registry()
        preamble_name = request_options.preamble
        hits = self._registry.find_hits(token_ids, get_tenant_id(cache_salt), preamble_name)
        candidates = filter_reusable_hits(token_ids, hits, request_options)
        is_recurrent = bool(self._engine.recurrent_specs)
        context = PlanningContext(
            has_segments=is_recurrent,
            excludes_last_token=is_recurrent,
            is_calibrating=self._audit_policy.is_calibrating(request_options),
            budget_multiplier=self._audit_policy.get_budget_multiplier(request_options),
        )
        decision = plan_request(token_ids, candidates, request_options, context)
        if decision.skip_reason not in (None, SkipReason.CALIBRATING):
            return Prefill(
                builder.create_empty(), build_usage(len(token_ids), decision.skip_reason)
            )
        preamble = self._registry.namespaces[preamble_name].preamble_token_ids
        spec = build_blend_spec(decision.plan, request_options, len(preamble), context)
        self._model.reset_position_offset()
        if decision.skip_reason:
            cache = self._audit_if_sampled(spec, token_ids)
            return Prefill(cache, build_usage(len(token_ids), decision.skip_reason))
        cache, result = self._blend(spec, len(token_ids))
        if result.num_matched_tokens:
            self._audit_if_sampled(spec, token_ids)
        usage = build_usage(
            len(token_ids),
            SkipReason.LOAD_FAILED,  # applies only if no token was matched
            result.num_matched_tokens,
            result.num_recomputed_tokens,
            result.explanation,
        )
        return Prefill(cache, usage)

    def close(self) -> None:
        self._resources.close()

    def _blend(self, spec: BlendSpec, num_prompt_tokens: int) -> tuple[Any, BlendResult]:
        """Returns a Transformers cache, and the result."""
        sequence = self._engine.allocate_cache(spec.plan.end)
        result = self.runtime.runner.run_to_completion(self.runtime.blender.blend(spec, sequence))
        num_tokens = min(spec.plan.end, num_prompt_tokens - 1)  # `generate()` must compute one
        return self._engine.cache_builder.build(sequence, num_tokens), result

    def _audit_if_sampled(self, spec: BlendSpec, token_ids: TokenIds) -> Any:
        """Returns an exact Transformers cache, which is empty unless an audit ran."""
        exact_cache = self._engine.cache_builder.create_empty()
        if audit_spec := self._audit_policy.sample(spec):
            answer = ExactAnswer(self._model, token_ids, exact_cache, self._engine.max_model_len)
            blended_cache, result = self._blend(audit_spec, len(token_ids))
            kl_divergence = answer.measure_kl_divergence(blended_cache)
            # A blend whose chunks failed to load is exact, and says nothing about the budget.
            if result.num_matched_tokens and math.isfinite(kl_divergence):
                self._audit_policy.record(audit_spec, kl_divergence)
        return exact_cache

    def _check_writable(self) -> None:
        if self._settings.read_only:
            raise KVBlendError(READ_ONLY_MESSAGE)

    def _encode_chunk(self, info: ChunkInfo, preamble: TokenIds) -> str | None:
        """Returns the error message, if any."""
        scratch = self._engine.allocate_cache(len(preamble) + len(info))
        encoding = self.runtime.encoder.encode_chunk(info, preamble, scratch)
        return self.runtime.runner.run_to_completion(encoding).error

    def _sync_registry(self) -> None:
        self._store.invalidate(self._registry.apply_shared_tier_events())
        self._registry.apply_worker_events(self._store.take_events())

    def _parse_input_ids(self, input_ids: Tensor | Sequence[int]) -> TokenIds:
        tensor, max_positions = torch.as_tensor(input_ids), self._engine.max_model_len
        is_one_prompt = tensor.dim() > 0 and tensor.numel() == tensor.shape[-1]
        if not is_one_prompt or tensor.numel() > max_positions:
            raise ConfigError(
                "input_ids must be one prompt of shape [num_tokens] or [1, num_tokens] with "
                f"num_tokens <= max_positions ({max_positions}), got {tuple(tensor.shape)}"
            )
        return as_token_ids(tensor.flatten().tolist())
