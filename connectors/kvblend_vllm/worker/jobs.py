"""The coroutine that runs each kind of job on a worker."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from kvblend.blend.audit import compute_kl_divergence
from kvblend.blend.forward import ForwardCoroutine
from kvblend.blend.result import BlendResult, PhaseTimer
from kvblend.blend.startup import BlendRuntime
from kvblend.planning.plan import make_plan
from kvblend_vllm.compat.common import logger
from kvblend_vllm.compat.lora import LoRAModel
from kvblend_vllm.metadata import (
    AuditResult,
    AuxiliaryJob,
    AuxiliaryResult,
    BlendJob,
    EncodeSpec,
    LoRASpec,
)
from kvblend_vllm.worker.engine import VllmEngine
from kvblend_vllm.worker.lora import LoRAError, LoRAResolver
from kvblend_vllm.worker.model_cache import ModelCache
from kvblend_vllm.worker.prefetch import PrefetchTable

_MAX_CACHED_PREAMBLES = 16  # the encoder keeps one on the device for each model id


class JobExecutor:
    def __init__(
        self,
        engine: VllmEngine,
        kv_cache: ModelCache,
        runtime: BlendRuntime,
        lora_resolver: LoRAResolver,
        prefetch_table: PrefetchTable,
    ) -> None:
        self._engine, self._kv_cache, self._runtime = engine, kv_cache, runtime
        self._lora_resolver, self._prefetch_table = lora_resolver, prefetch_table
        self._encoded_model_ids: set[str] = set()
        self._outdated_loras: list[LoRASpec] = []

    def take_outdated_loras(self) -> list[LoRASpec]:
        """The adapters for which jobs have found other weights since the last call."""
        loras, self._outdated_loras = self._outdated_loras, []
        return loras

    def run_blend_job(self, job: BlendJob, timer: PhaseTimer) -> ForwardCoroutine[BlendResult]:
        blender, plan = self._runtime.blender, job.spec.plan
        prefetches = self._prefetch_table.take_prefetches(job.request_id, plan.hits)
        lora, is_expected_lora = self._load_lora(job.lora)
        # Their blocks still hold an earlier request's KV.
        self._kv_cache.zero_blocks(self._engine.zeroed_draft_layers, job.block_ids, plan.start)
        if self._engine.recurrent_specs:
            # vLLM does not clear the blocks of an external load. The rest of the last one may hold
            # a recurrent state, which a kernel would read as NaN.
            self._kv_cache.zero_blocks(self._engine.attention_layers, job.block_ids, plan.end)
        with self._kv_cache.open(job.block_ids, plan.start, plan.end, plan.write_start) as cache:
            token_ids = np.concatenate([plan.token_ids, job.next_token_ids])
            pages = replace(cache, lora_request=lora, token_ids=token_ids)
            try:
                if is_expected_lora:
                    return (
                        yield from blender.blend(job.spec, pages, job.leases, timer, prefetches)
                    )
                logger.warning("kvblend found new LoRA weights, and computes a request in full")
            except Exception:
                if self._engine.is_distributed:
                    raise
                logger.exception("kvblend could not blend a request, and computes it in full")
            full_prefill = replace(job.spec, plan=make_plan(plan.token_ids, (), plan.start))
            result = yield from blender.blend(full_prefill, pages, timer=timer)
            return replace(result, has_failed=True)

    def run_auxiliary_job(self, job: AuxiliaryJob) -> ForwardCoroutine[AuxiliaryResult]:
        spec, engine = job.spec, self._engine
        lora, is_expected_lora = self._load_lora(spec.lora)
        if not is_expected_lora:
            return spec.make_failure("the weights of the LoRA adapter have changed")
        with self._kv_cache.open(job.block_ids, 0, spec.num_tokens) as cache:
            pages = replace(cache, lora_request=lora)
            if isinstance(spec, EncodeSpec):
                self._limit_cached_preambles(spec.info.model)
                encoder, lease = self._runtime.encoder, job.leases.get(spec.key)
                return (yield from encoder.encode_chunk(spec.info, spec.preamble, pages, lease))
            yield from self._runtime.blender.blend(spec.blend_spec, pages, job.leases)
            kl_divergence = yield from compute_kl_divergence(
                engine,
                partial(engine.compute_logits, lora_request=lora),
                pages,
                spec.token_ids,
                spec.blend_spec.plan.end,
                spec.num_prompt_tokens,
            )
            return AuditResult(None if math.isnan(kl_divergence) else kl_divergence)

    def _load_lora(self, spec: LoRASpec | None) -> tuple[LoRAModel | None, bool]:
        """The adapter for all passes of a job, and whether it is the one that `spec` expects."""
        if spec is None:
            return None, True
        lora = self._lora_resolver.resolve(spec.request)
        if lora is None or lora.digest != spec.digest:
            self._outdated_loras.append(spec)
        if lora is None:
            raise LoRAError(f"the LoRA adapter {spec.request.lora_name} cannot be loaded")
        return lora.model, lora.digest == spec.digest

    def _limit_cached_preambles(self, model_id: str) -> None:
        self._encoded_model_ids.add(model_id)
        if len(self._encoded_model_ids) > _MAX_CACHED_PREAMBLES:
            self._runtime.encoder.clear_cache()
            self._encoded_model_ids = {model_id}
