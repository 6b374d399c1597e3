"""The KL divergence of a blend from full prefill."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kvblend.blend.engine import Engine
from kvblend.blend.forward import ForwardCoroutine, ForwardRequest
from kvblend.blend.runner import start_download
from kvblend.blend.sequence import SequenceCache
from kvblend.chunk import TokenIds

# [num_tokens, hidden_size] to [num_tokens, vocab_size]. Only the last stage's TP rank 0 must
# return logits.
type LmHead = Callable[[Tensor], Tensor | None]


def compute_mean_kl_divergence(exact_logprobs: Tensor, blended_logprobs: Tensor) -> Tensor:
    """Both are [num_tokens, vocab_size]. The result is a scalar, and NaN if an input has NaN."""
    terms = exact_logprobs.exp() * (exact_logprobs - blended_logprobs)
    terms = terms.masked_fill(exact_logprobs.isneginf(), 0)
    return terms.nan_to_num(nan=torch.nan).sum(-1).mean()


def compute_kl_divergence(
    engine: Engine,
    lm_head: LmHead,
    pages: SequenceCache,
    token_ids: TokenIds,
    num_blended_tokens: int,
    num_prompt_tokens: int,
) -> ForwardCoroutine[float]:
    """Mean KL of blended from exact next-token distributions, from the prompt's end on.

    `token_ids` is a prompt and the start of its answer. `pages` holds a blend of its first
    `num_blended_tokens` positions, and is overwritten.
    """

    def compute_logprobs(start: int) -> ForwardCoroutine[Tensor]:
        positions = np.arange(len(token_ids))
        hidden_states: list[Tensor] = []
        last_prompt_position = num_prompt_tokens - 1
        yield ForwardRequest(
            pages, token_ids[start:last_prompt_position], positions[start:last_prompt_position]
        )
        yield ForwardRequest(
            pages,
            token_ids[last_prompt_position:],
            positions[last_prompt_position:],
            on_hidden_states=hidden_states.append,
        )
        logits = lm_head(torch.cat(hidden_states))
        return torch.zeros(1, 1) if logits is None else logits.float().log_softmax(-1)

    blended_logprobs = yield from compute_logprobs(num_blended_tokens)
    exact_logprobs = yield from compute_logprobs(0)
    divergence = compute_mean_kl_divergence(exact_logprobs, blended_logprobs)
    return float((yield from start_download(engine, divergence)))
