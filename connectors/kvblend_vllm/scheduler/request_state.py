"""The scheduler's state of one request, from its options to the counts in its response."""

from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING

from msgspec.structs import replace

from kvblend.blend.result import BlendResult
from kvblend.chunk import as_token_ids, get_tenant_id
from kvblend.config import Options, Settings, parse_options
from kvblend.errors import ConfigError
from kvblend.planning.plan import BlendSpec, Plan
from kvblend.planning.planner import Candidates, Decision
from kvblend.usage import Explanation, SkipReason, Usage, build_usage
from kvblend_vllm.compat.frontend import may_have_lost_options
from kvblend_vllm.metadata import LoRASpec
from kvblend_vllm.scheduler.job_queue import QueueOrder
from kvblend_vllm.scheduler.prefix_cache import SaltedHashChain

if TYPE_CHECKING:
    from vllm.v1.request import Request


class RequestPhase(Enum):
    BYPASSED = auto()  # vLLM computes the request exactly; this phase is final
    NEW = auto()  # the prompt has not been looked up
    MATCHED = auto()  # `candidates` is set, and no blend is pending
    DECIDED = auto()  # `decision` was given to vLLM, which may not allocate the request
    BLENDING = auto()  # the workers run `blend_spec`; then the phase is MATCHED again


class RequestState:
    def __init__(self, request: Request, settings: Settings, order: QueueOrder) -> None:
        self.request, self.order = request, order
        self.error: str | None = None
        self.skip_reason: SkipReason | None
        try:
            self.options = _parse_request_options(request, settings)
            self.skip_reason = _get_bypass_reason(request, self.options)
        except ConfigError as error:
            self.options, self.error = Options(), str(error)
            self.skip_reason = SkipReason.BAD_OPTION
        self.phase = RequestPhase.NEW
        if self.skip_reason:
            self.bypass(self.skip_reason)
        self.lora: LoRASpec | None = None  # set by `LoRADigests` before the lookup
        self.prompt_token_ids = as_token_ids([] if self.skip_reason else request.prompt_token_ids)
        self.tenant = get_tenant_id(request.cache_salt)
        self.hash_chain = SaltedHashChain(None, b"")
        self.has_document_task = False  # set by `DocumentRequests`, as is the next
        self.document_usage: dict[str, object] = {}  # fields of `Usage`
        self.candidates = Candidates()
        self.prefetched_keys: set[str] = set()  # of the chunks that the workers hold for it
        self.exact_hashes: Sequence[bytes] = ()  # of the prompt's blocks, before any salt
        self.decision: Decision | None = None  # the latest
        self.num_lost_tokens = 0  # of the prefix-cache hit that earlier blends cost it
        self.blend_spec: BlendSpec | None = None  # of the latest blend
        self.withheld_spec: BlendSpec | None = None  # of a blend that only an audit may run
        self.num_matched_tokens = self.num_recomputed_tokens = 0
        self.num_encoded_tokens = 0  # of the spans that `InlineEncodes` encoded for it
        # The matched and recomputed counts of KV that produced output before a preemption.
        self._earlier_counts = (0, 0)
        self._explanation: Explanation | None = None
        self._skipped_tokens: Counter[SkipReason] = Counter()

    @property
    def lora_digest(self) -> str | None:
        return self.lora.digest if self.lora else None

    def bypass(self, reason: SkipReason) -> None:
        """Leave the request, which has not been looked up, to vLLM."""
        self.phase, self.skip_reason = RequestPhase.BYPASSED, reason
        if self.options.is_document_request:
            action = "stored" if self.options.store else "checked, listed or deleted"
            self.error = f"the document was not {action}: {reason}"

    def apply_decision(self, decision: Decision, num_computed_tokens: int) -> None:
        """vLLM may ask for a decision many times, and asks again after a preemption."""
        if self.request.num_output_tokens and self.phase is not RequestPhase.DECIDED:
            self._earlier_counts = self._get_counts()
        self.candidates, self.skip_reason = decision.candidates, decision.skip_reason
        self.num_matched_tokens = self.hash_chain.count_matched_tokens(num_computed_tokens)
        self.num_recomputed_tokens = min(self.num_recomputed_tokens, self.num_matched_tokens)
        self._skipped_tokens = Counter(decision.skipped_tokens)
        self.decision, self.phase = decision, RequestPhase.DECIDED

    def take_decision(self) -> Decision | None:
        """The decision that vLLM has acted on, once."""
        if self.phase is not RequestPhase.DECIDED:
            return None
        self.phase = RequestPhase.MATCHED
        return self.decision

    def start_blend(self, spec: BlendSpec) -> None:
        self.blend_spec, self.phase = spec, RequestPhase.BLENDING

    def finish_blend(self, plan: Plan, result: BlendResult) -> None:
        self.phase, self.hash_chain.is_loading = RequestPhase.MATCHED, False
        self.num_matched_tokens += result.num_matched_tokens
        self.num_recomputed_tokens += result.num_recomputed_tokens
        self._explanation = result.explanation
        if num_unused := plan.num_matched_tokens - result.num_matched_tokens:
            failure = SkipReason.BLEND_FAILED if result.has_failed else SkipReason.LOAD_FAILED
            self.skip_reason, self._skipped_tokens[failure] = failure, num_unused

    def discard_blend(self, reason: SkipReason) -> None:
        """Leave the request, which holds no blocks, to vLLM."""
        self._skipped_tokens += Counter({reason: self.num_matched_tokens})
        self.phase, self.skip_reason = RequestPhase.BYPASSED, reason
        self.num_matched_tokens = self.num_recomputed_tokens = 0
        self.blend_spec = self._explanation = None

    def build_usage(self) -> Usage:
        usage = build_usage(
            self.request.num_prompt_tokens,
            self.skip_reason,
            *self._get_counts(),
            self._explanation,
            self._skipped_tokens,
        )
        return replace(
            usage,
            encoded_tokens=self.num_encoded_tokens or None,
            error=self.error,
            **self.document_usage,
        )

    def _get_counts(self) -> tuple[int, int]:
        return max(self._earlier_counts, (self.num_matched_tokens, self.num_recomputed_tokens))


def _parse_request_options(request: Request, settings: Settings) -> Options:
    params = request.kv_transfer_params
    raw_options = params.get("kvblend") if isinstance(params, dict) else None
    options = parse_options({} if raw_options is None else raw_options, settings)
    # The completion of a `store` request is not used, so it recomputes nothing.
    return replace(options, selector="none", recompute_ratio=0.0) if options.store else options


def _get_bypass_reason(request: Request, options: Options) -> SkipReason | None:
    params = request.sampling_params
    if not options.enabled:
        return SkipReason.DISABLED
    if may_have_lost_options(request):
        return SkipReason.OPTIONS_DROPPED
    if request.mm_features or request.prompt_embeds is not None or request.resumable:
        return SkipReason.NOT_PLAIN_TEXT
    if (
        params is None
        or params.skip_reading_prefix_cache
        or params.prompt_logprobs is not None
        or params.prompt_logprob_token_ids is not None
    ):
        return SkipReason.NEEDS_EVERY_POSITION
    return None
