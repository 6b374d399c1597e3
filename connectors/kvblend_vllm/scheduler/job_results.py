"""What follows the end of a request or an auxiliary job: audits, learning and their metrics."""

from collections.abc import Mapping

import numpy as np

from kvblend.blend.result import EncodeResult
from kvblend.chunk import ChunkInfo, as_token_ids
from kvblend.config import Settings
from kvblend.matching.registry import ChunkRegistry
from kvblend.planning.audit_policy import AuditPolicy
from kvblend_vllm.metadata import AuditResult, AuditSpec, AuxiliaryResult, EncodeSpec
from kvblend_vllm.metrics import KVBlendConnectorStats
from kvblend_vllm.scheduler.job_queue import AuxiliaryJobQueue, JobKind
from kvblend_vllm.scheduler.learning import LearningCoordinator
from kvblend_vllm.scheduler.request_state import RequestState

_MAX_AUDITED_OUTPUT_TOKENS = 15


class JobResultHandler:
    def __init__(
        self,
        settings: Settings,
        registry: ChunkRegistry,
        jobs: AuxiliaryJobQueue,
        learning: LearningCoordinator,
        audit_policy: AuditPolicy,
    ) -> None:
        self._settings, self._registry, self._jobs = settings, registry, jobs
        self._learning, self._audit_policy = learning, audit_policy

    def submit_audit_if_sampled(self, state: RequestState) -> None:
        """Call when a request that has output tokens finishes."""
        candidate = state.blend_spec if state.num_matched_tokens else state.withheld_spec
        if candidate and (blend_spec := self._audit_policy.sample(candidate)):
            output_token_ids = state.request.output_token_ids[:-1][:_MAX_AUDITED_OUTPUT_TOKENS]
            token_ids = np.concatenate([state.prompt_token_ids, as_token_ids(output_token_ids)])
            spec = AuditSpec(blend_spec, token_ids, len(state.prompt_token_ids), state.lora)
            self._jobs.add(spec)

    def finish_jobs(
        self, results: Mapping[int, AuxiliaryResult], stats: KVBlendConnectorStats
    ) -> list[ChunkInfo]:
        """`results` are by job id. Returns the chunks that the workers must invalidate."""
        invalidated_infos: list[ChunkInfo] = []
        for job_id, job_result in results.items():
            if (job := self._jobs.finish_job(job_id, job_result)) is None:
                continue
            match job.spec, job.result:
                case EncodeSpec() as spec, EncodeResult() as result:
                    if is_learned := job.kind is not JobKind.OTHER:
                        self._learning.record_encode(spec, result)
                        invalidated_infos += self._registry.apply_shared_tier_events()
                    outcome = "failed" if result.error else "learned" if is_learned else "stored"
                    stats.record("stored_chunks", 1, outcome)
                case AuditSpec(blend_spec), AuditResult(float(kl_divergence)):
                    self._audit_policy.record(blend_spec, kl_divergence)
                    multiplier = self._audit_policy.get_budget_multiplier(blend_spec.options)
                    quality = blend_spec.options.quality or self._settings.quality
                    stats.record_audit(quality, kl_divergence, multiplier)
        return invalidated_infos
