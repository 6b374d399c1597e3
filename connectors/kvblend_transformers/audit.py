"""The exact side of an audit, through the model's own forward pass."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch

from kvblend.blend.audit import compute_mean_kl_divergence
from kvblend.chunk import TokenIds
from kvblend_transformers.stock import StockModel

_MAX_AUDITED_OUTPUT_TOKENS = 15


class ExactAnswer:
    """The start of the model's greedy answer after a full prefill."""

    @torch.inference_mode(False)
    def __init__(
        self, model: StockModel, prompt_token_ids: TokenIds, cache: Any, max_model_len: int
    ) -> None:
        """Fills the empty `cache` with all prompt tokens but the last."""
        model.compute_logprobs(prompt_token_ids[:-1], cache)
        cache = deepcopy(cache)  # a recurrent layer cannot be cropped
        max_length = min(max_model_len, len(prompt_token_ids) + _MAX_AUDITED_OUTPUT_TOKENS)
        token_ids, rows = prompt_token_ids, [model.compute_logprobs(prompt_token_ids, cache)]
        while len(token_ids) < max_length:
            if (token_id := int(rows[-1].argmax())) in model.eos_token_ids:
                break
            token_ids = np.append(token_ids, np.int32(token_id))
            rows.append(model.compute_logprobs(token_ids, cache))
        self._model, self._token_ids, self.logprobs = model, token_ids, torch.cat(rows)

    def measure_kl_divergence(self, blended_cache: Any) -> float:
        """The mean over the answer's tokens. It extends `blended_cache`."""
        logprobs = self.compute_logprobs(blended_cache)
        return float(compute_mean_kl_divergence(self.logprobs, logprobs))

    def compute_logprobs(self, blended_cache: Any) -> torch.Tensor:
        """As `logprobs`: [num_answer_tokens, vocab_size]. It extends `blended_cache`."""
        return self._model.compute_logprobs(self._token_ids, blended_cache, len(self.logprobs))
