"""The `heads` selector: the first tokens of each chunk."""

import numpy as np

from kvblend.blend.selectors.base import SelectorInput, SelectorOutput


def score_tokens(inputs: SelectorInput) -> SelectorOutput:
    """Score the n-th token of each hit as 1 / n, as in EPIC (Hu et al., ICML 2025)."""
    scores = np.zeros(inputs.state.plan.end, np.float32)
    for hit in inputs.state.hits:
        scores[hit.start : hit.end] = 1 / np.arange(1, len(hit) + 1)
    return SelectorOutput(scores)
