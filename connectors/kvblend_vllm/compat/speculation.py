"""The internals of vLLM's speculative decoding: which drafters kvblend can run, and how."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig

# Other MTP modules read the target's KV or other hidden states than its output, or are untested.
_MTP_MODEL_TYPES = (
    "qwen3_next_mtp",
    "qwen3_5_mtp",
    "deepseek_mtp",
    "glm4_moe_mtp",
    "glm4_moe_lite_mtp",
)


def stores_draft_kv(config: VllmConfig) -> bool:
    """Whether chunks and blends include the drafter's KV. Otherwise a blend leaves it zero.

    It reads only `config`, so that the scheduler's fingerprint agrees with the workers' chunks.
    """
    speculative: Any = config.speculative_config
    if not speculative or speculative.method not in ("draft_model", "eagle", "eagle3", "mtp"):
        return False
    draft = speculative.draft_model_config
    if speculative.method == "mtp" and (
        draft.hf_config.model_type not in _MTP_MODEL_TYPES or (draft.hf_config.n_predict or 1) > 1
    ):
        return False
    return (
        draft.max_model_len >= config.model_config.max_model_len
        and speculative.draft_parallel_config.tensor_parallel_size
        == config.parallel_config.tensor_parallel_size
        and speculative.kv_cache_dtype in (None, config.cache_config.cache_dtype)
        and not getattr(speculative, "use_heterogeneous_vocab", False)
        and not getattr(speculative, "custom_method", None)
    )


class Drafter:
    """The model runner's draft model, for a `config` that satisfies `stores_draft_kv`."""

    def __init__(self, model_runner: Any, config: Any) -> None:
        self._model = model_runner.get_draft_model()
        self._enter_context = getattr(model_runner, "draft_context", nullcontext)
        self._reads_hidden_states = config.speculative_config.method != "draft_model"

    def call(
        self, token_ids: Tensor, next_token_ids: Tensor, positions: Tensor, target_output: Any
    ) -> None:
        """Call the model as vLLM does in a prefill, within the caller's forward context.

        EAGLE and MTP take each position's hidden state from the target, with the next token.
        """
        inputs = {"input_ids": token_ids, "positions": positions, "inputs_embeds": None}
        with self._enter_context():
            if self._reads_hidden_states:
                if isinstance(target_output, tuple):
                    target_output = self._model.combine_hidden_states(
                        torch.cat(target_output[1], -1)
                    )
                # A copy, because a fused norm may overwrite its input.
                inputs |= {"input_ids": next_token_ids, "hidden_states": target_output.clone()}
            self._model(**inputs)
