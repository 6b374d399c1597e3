"""The interface of a selector, which scores a prompt's tokens for recomputation.

A selector returns scores and changes no state of the blend. The blender sets the final budget,
selects the top-scoring tokens and recomputes them.
"""

from collections.abc import Callable
from dataclasses import dataclass

from kvblend.blend.engine import Float32Array
from kvblend.blend.forward import ForwardCoroutine
from kvblend.blend.state import BlendState, Mask


@dataclass(frozen=True)
class SelectorInput:
    state: BlendState  # frozen, with read-only masks
    # How many tokens of `state.stored_mask` to select: at least one, and fewer than all. It is an
    # estimate if `Options.is_preset`.
    num_recompute_tokens: int


@dataclass(frozen=True)
class SelectorOutput:
    scores: Float32Array  # [plan.end], equal on all TP ranks; the highest are recomputed
    # The positions of `state.uncomputed_mask` whose KV the selector's forward requests computed in
    # all layers, from the prompt's own tokens. The blender recomputes only those that it selects.
    computed_mask: Mask | None = None


# A plain function, or a generator if it needs the model. Each `ForwardRequest` that it yields
# overwrites the KV of its positions in `state.pages`, which is the only permitted side effect.
type Selector = Callable[[SelectorInput], SelectorOutput | ForwardCoroutine[SelectorOutput]]


def run_selector(selector: Selector, inputs: SelectorInput) -> ForwardCoroutine[SelectorOutput]:
    """Call either kind of selector as a coroutine."""
    result = selector(inputs)
    return result if isinstance(result, SelectorOutput) else (yield from result)
