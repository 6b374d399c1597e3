"""The `cacheblend` and `cacheblend-gradual` selectors: value deviation in an early layer."""

import numpy as np

from kvblend.blend.engine import Engine, Float32Array
from kvblend.blend.forward import ForwardCoroutine
from kvblend.blend.runner import start_download
from kvblend.blend.selectors.base import SelectorInput, SelectorOutput
from kvblend.blend.state import BlendState, Mask

_CHECK_LAYER = 1  # the first layer whose values depend on other tokens
# For each further check layer, the number of candidates as a multiple of `num_recompute_tokens`.
_CANDIDATE_MULTIPLIERS = (2.0, 1.4)


def score_tokens(inputs: SelectorInput) -> ForwardCoroutine[SelectorOutput]:
    """Score each matched token by the deviation of its stored values from full prefill's.

    This is the method of CacheBlend (Yao et al., EuroSys 2025), with one check layer.
    """
    scores = yield from _compute_deviations(inputs.state, inputs.state.matched_mask, _CHECK_LAYER)
    return SelectorOutput(scores)


def score_tokens_gradually(inputs: SelectorInput) -> ForwardCoroutine[SelectorOutput]:
    """Score only the top candidates of each check layer again in the next one.

    This is the gradual filtering of CacheBlend (Yao et al., EuroSys 2025).
    """
    state = inputs.state
    scores = yield from _compute_deviations(state, state.matched_mask, _CHECK_LAYER)
    for layer, multiplier in enumerate(_CANDIDATE_MULTIPLIERS, _CHECK_LAYER + 1):
        if layer <= _get_last_check_layer(state.engine):
            num_candidates = round(inputs.num_recompute_tokens * multiplier)
            candidate_mask = state.select_top_k(scores, num_candidates) & state.matched_mask
            scores = yield from _compute_deviations(state, candidate_mask, layer)
    return SelectorOutput(scores)


def _get_last_check_layer(engine: Engine) -> int:
    """It must be a valid index on every pipeline stage, although only the first recomputes it."""
    return engine.pipeline.min_num_layers - 1 if engine.pipeline else engine.layout.last_owner


def _compute_deviations(
    state: BlendState, candidate_mask: Mask, layer: int
) -> ForwardCoroutine[Float32Array]:
    """The squared distance of each candidate's stored and recomputed values; 0 for other tokens.

    Overwrites the KV of the candidates and the gaps in layers 0 to `layer`.
    """
    layer = min(layer, _get_last_check_layer(state.engine))
    pages, end = state.pages, state.plan.end
    stored_values = pages.read_values(layer, end).clone()
    yield state.build_forward_request(candidate_mask | state.uncomputed_mask, num_layers=layer + 1)
    distances = (pages.read_values(layer, end) - stored_values).float().square().sum((1, 2))
    deviations = yield from start_download(state.engine, distances)
    return state.engine.all_reduce_sum(np.where(candidate_mask, deviations, np.float32(0)))
