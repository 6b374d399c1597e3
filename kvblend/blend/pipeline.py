"""The interface between the blend and the other stages of a pipeline-parallel engine."""

from collections.abc import Callable, Sequence
from typing import Protocol

from kvblend.blend.forward import ForwardCoroutine, ForwardRequest


class Pipeline(Protocol):
    """All stages run the same coroutines on their own layers, and must form the same batches.

    A coroutine may therefore branch only on its job, and on the results of `all_gather`.
    """

    # The model's middle attention layer, as an index of this stage's. It may be out of range.
    middle_layer: int
    min_num_layers: int  # attention layers of the smallest stage

    def all_gather[T](
        self, get_value: Callable[[], T], is_ready: Callable[[], bool]
    ) -> ForwardCoroutine[list[T]]:
        """Each stage's value, from when it is ready. It ends in the same step on all stages."""

    def execute(
        self,
        requests: Sequence[ForwardRequest],
        execute_layers: Callable[[Sequence[ForwardRequest]], None],
    ) -> None:
        """Run this stage's part of a pass. One with `num_layers` runs only on the first stage."""
