"""Forced decoding for vLLM 0.32 without Triton. Newer versions lack this base class."""

from collections.abc import Callable

from torch import Tensor
from vllm import SamplingParams
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor


class ForcedDecodingProcessor(AdapterLogitsProcessor):
    """vLLM computes logprobs before its processors run, so forcing does not change them."""

    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(
        self, params: SamplingParams
    ) -> Callable[[list[int], Tensor], Tensor] | None:
        forced_token_ids = (params.extra_args or {}).get("forced_token_ids", [])

        def force_next_token(output_token_ids: list[int], logits: Tensor) -> Tensor:
            logits.fill_(-float("inf"))[forced_token_ids[len(output_token_ids)]] = 0
            return logits

        return force_next_token if forced_token_ids else None
