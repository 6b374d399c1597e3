"""The messages between the scheduler and the workers. Each is sent at most once per step."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvblend.blend.loader import Leases
from kvblend.blend.result import BlendResult, EncodeResult
from kvblend.blend.sequence import BlockIds
from kvblend.chunk import ChunkInfo, TokenIds
from kvblend.codecs import CodecName
from kvblend.planning.cost_model import CostProfile, Estimate
from kvblend.planning.plan import BlendSpec
from kvblend.store.base import CacheEvent, TierStats
from kvblend_vllm.compat.lora import LoRARequest

type LoRAKey = tuple[int, str, bool]


def get_lora_key(request: LoRARequest) -> LoRAKey:
    """Requests with equal keys get the same weights in a step."""
    return request.lora_int_id, request.lora_path, request.load_inplace


@dataclass(frozen=True)
class LoRASpec:
    """The adapter of a job. The job uses no chunk unless the adapter's weights have `digest`."""

    request: LoRARequest
    digest: str


@dataclass(frozen=True)
class BlendJob:
    request_id: str
    spec: BlendSpec
    block_ids: BlockIds  # from position 0: the request's blocks, and those borrowed for the blend
    leases: Leases
    estimate: Estimate | None  # None if the cost model cannot use this blend's time
    priority: int  # lower values run first, as in vLLM
    next_token_ids: TokenIds  # the prompt's token after the plan, if any, which a drafter reads
    lora: LoRASpec | None = None


@dataclass(frozen=True)
class EncodeSpec:
    """Compute a chunk's KV and save it. A background job's chunk is a learned one."""

    info: ChunkInfo
    preamble: TokenIds
    deletion_epoch: int = 0  # of the tenant, when a learned chunk's prompt was looked up
    lora: LoRASpec | None = None

    @property
    def key(self) -> str:
        return self.info.key

    @property
    def num_tokens(self) -> int:
        return len(self.preamble) + len(self.info)

    @property
    def chunk_infos(self) -> list[ChunkInfo]:
        return [self.info]

    def make_failure(self, error_message: str) -> EncodeResult:
        return EncodeResult(0, error_message)


@dataclass(frozen=True)
class AuditResult:
    kl_divergence: float | None  # None if the audit failed


@dataclass(frozen=True)
class AuditSpec:
    """Repeat a blend and compare it with full prefill."""

    blend_spec: BlendSpec
    token_ids: TokenIds  # the prompt and the first output tokens
    num_prompt_tokens: int
    lora: LoRASpec | None = None
    key = "audit"  # all audits share one key, so at most one is queued or running

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids)

    @property
    def chunk_infos(self) -> list[ChunkInfo]:
        return [hit.info for hit in self.blend_spec.plan.hits]

    def make_failure(self, error_message: str) -> AuditResult:
        return AuditResult(None)


type AuxiliarySpec = EncodeSpec | AuditSpec
type AuxiliaryResult = EncodeResult | AuditResult


@dataclass(frozen=True)
class AuxiliaryJob:
    """Work that does not run in a request's blocks."""

    job_id: int
    spec: AuxiliarySpec
    block_ids: BlockIds  # scratch blocks, valid until the job is reported or cancelled
    is_blocking: bool  # a request waits for it
    leases: Leases
    priority: int


@dataclass(frozen=True)
class Timing:
    """The time of a blend or of one of vLLM's steps, on the device's clock."""

    estimate: Estimate | None  # None if the cost model cannot use it
    seconds: float
    phase_seconds: dict[str, float] = field(default_factory=dict)  # of a blend


@dataclass
class KVBlendConnectorMetadata(KVConnectorMetadata):
    """Scheduler to workers. All get the same, so that they run the same forward passes."""

    blend_jobs: list[BlendJob] = field(default_factory=list)
    auxiliary_jobs: list[AuxiliaryJob] = field(default_factory=list)
    aborted_req_ids: list[str] = field(default_factory=list)
    cancelled_job_ids: list[int] = field(default_factory=list)  # vLLM has reused their blocks
    chunks_to_prefetch: list[ChunkInfo] = field(default_factory=list)  # for later requests
    # By request id: chunks to load, and to hold until that request's blend or its release.
    request_prefetches: dict[str, list[ChunkInfo]] = field(default_factory=dict)
    released_req_ids: list[str] = field(default_factory=list)
    chunks_to_invalidate: list[ChunkInfo] = field(default_factory=list)
    revoked_leases: list[tuple[ChunkInfo, int]] = field(default_factory=list)  # with the lease id
    weight_check_id: int | None = None  # asks whether the weights have changed
    lora_queries: dict[int, LoRARequest] = field(default_factory=dict)  # by id: asks for digests
    step_estimate: Estimate | None = None  # None if the cost model cannot use this step's time
    is_exclusive: bool = False  # one blend is the engine's only work
    token_budget: int = 0  # for blends and blocking jobs in this step
    background_token_budget: int = 0  # for the other jobs


@dataclass(frozen=True)
class WorkerProperties:
    """What only the workers can tell, because they have the model. It does not change."""

    accepts_leases: bool = False
    needs_calibration: bool = False
    zeroes_draft_kv: bool = False  # a blend leaves a drafter without KV
    max_prefetch_bytes: int = 0  # the limit of the chunks that each holds for waiting requests
    bytes_per_token: dict[CodecName, int] = field(default_factory=dict)  # of a chunk in memory


@dataclass
class KVBlendWorkerMetadata(KVConnectorWorkerMetadata):
    """Workers to scheduler. Only shard 0 sends it: the workers have agreed on every result."""

    blend_results: dict[str, BlendResult] = field(default_factory=dict)  # by request id
    job_results: dict[int, AuxiliaryResult] = field(default_factory=dict)  # by job id
    weight_checks: dict[int, bool] = field(default_factory=dict)  # by id: True if they changed
    lora_digests: dict[int, str | None] = field(default_factory=dict)  # by query id; None: failed
    outdated_loras: list[LoRASpec] = field(default_factory=list)  # jobs found other weights
    # By the id of each request whose prefetch has ended: the chunks that were loaded.
    prefetched_keys: dict[str, set[str]] = field(default_factory=dict)
    cache_events: list[CacheEvent] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    # The tokens of kvblend's own forward passes, by queue: `request_path` or `background`.
    forward_tokens: dict[str, int] = field(default_factory=dict)
    cost_profile: CostProfile = field(default_factory=CostProfile)
    tier_stats: dict[str, TierStats] = field(default_factory=dict)
    properties: WorkerProperties = field(default_factory=WorkerProperties)

    def aggregate(self, other: KVBlendWorkerMetadata) -> KVBlendWorkerMetadata:
        return KVBlendWorkerMetadata(
            self.blend_results | other.blend_results,
            self.job_results | other.job_results,
            self.weight_checks | other.weight_checks,
            self.lora_digests | other.lora_digests,
            self.outdated_loras + other.outdated_loras,
            self.prefetched_keys | other.prefetched_keys,
            self.cache_events + other.cache_events,
            self.timings + other.timings,
            self.forward_tokens | other.forward_tokens,
            other.cost_profile,
            other.tier_stats,
            other.properties,
        )
