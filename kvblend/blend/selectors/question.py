"""The `question` selector: the stale tokens that the question attends to or quotes."""

import numpy as np
import torch

from kvblend.blend.forward import ForwardCoroutine, ForwardRequest, Scoring
from kvblend.blend.runner import start_download
from kvblend.blend.selectors.base import SelectorInput, SelectorOutput
from kvblend.blend.selectors.quotes import add_quote_scores, score_quotes
from kvblend.planning.staleness import GAP_STALENESS

# The question's attention predicts the answer's. It overrates the text just before the question:
# attention at about this distance is halved, and that at distance 0 is divided by 16.
_RECENCY_TOKENS, _MIN_DISTANCE = 300, 20
# An answer also reads text that its question ignores, as a summary does.
_UNIFORM_WEIGHT = 0.5


def score_tokens(inputs: SelectorInput) -> ForwardCoroutine[SelectorOutput]:
    """Score by each token's predicted share of the attention times its staleness, plus quotes.

    The same forward request computes the gaps before the question.
    """
    state = inputs.state
    engine, plan = state.engine, state.plan
    scoring = Scoring(plan.question_start, torch.zeros(plan.end, device=engine.device))
    token_ids = np.concatenate([plan.token_ids[: plan.question_start], plan.question_token_ids])
    positions = np.flatnonzero(state.uncomputed_mask)
    yield ForwardRequest(state.pages, token_ids[positions], positions, scoring=scoring)
    download = start_download(engine, scoring.scores)
    # This host work overlaps with the forward pass on the device.
    quote_scores = score_quotes(state)
    weights = np.where(state.stored_mask, np.abs(state.staleness), np.float32(GAP_STALENESS))
    distances = np.abs(plan.question_start - np.arange(plan.end, dtype=np.float32))
    discounts = (distances + _MIN_DISTANCE) / (distances + _MIN_DISTANCE + _RECENCY_TOKENS)
    computed_mask = state.uncomputed_mask.copy()
    computed_mask[plan.question_start :] = False  # the question must attend to the recomputed KV
    attention = engine.all_reduce_sum((yield from download)) * discounts
    shares = attention / (attention.sum(where=state.stored_mask) or 1) * (1 - _UNIFORM_WEIGHT)
    shares += _UNIFORM_WEIGHT / int(np.count_nonzero(state.stored_mask))
    scores = add_quote_scores(state, shares * weights, quote_scores, inputs.num_recompute_tokens)
    return SelectorOutput(scores, computed_mask)
