"""The interface between the blend and an inference engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvblend.blend.attention import AttentionSpec
from kvblend.blend.layout import ModelLayout
from kvblend.blend.pages import Pages
from kvblend.blend.pipeline import Pipeline
from kvblend.blend.recurrent.spec import RecurrentCallback, RecurrentSpec, get_segment_shapes
from kvblend.blend.recurrent.state import RecurrentState
from kvblend.blend.sequence import SequenceCache
from kvblend.codecs import Shapes

# On a CPU, larger activations exceed the cache, and their memory is mapped again in every layer.
CPU_MAX_NUM_BATCHED_TOKENS = 768

type Float32Array = NDArray[np.float32]

# (layer, queries, keys, values, out), each tensor [num_tokens, num_heads or num_kv_heads,
# head_size]. Queries and keys are the attention kernel's inputs, after RoPE. It writes `out`.
# A layer that shares KV passes its target's keys and values. A latent layer passes its keys twice.
type AttentionCallback = Callable[[int, Tensor, Tensor, Tensor, Tensor], None]


class StopForward(Exception):
    """Raised by an `AttentionCallback` to skip the rest of a forward pass."""


class Engine(ABC):
    """A loaded model, or one worker's part of it."""

    attention_specs: Sequence[AttentionSpec]  # one per attention layer, in execution order
    recurrent_specs: Sequence[RecurrentSpec] = ()  # likewise
    dtype: torch.dtype
    device: torch.device
    max_model_len: int
    max_num_batched_tokens: int  # the limit of `num_tokens` in `forward`
    shard: int = 0  # the index of this worker's part of a chunk: by pipeline stage, then TP rank
    pipeline: Pipeline | None = None  # unset during start-up, when each stage runs alone

    @cached_property
    def layout(self) -> ModelLayout:
        """An engine assigns it if it has shared KV, several block tables, or draft layers."""
        return ModelLayout(self.attention_specs)

    @property
    def needs_calibration(self) -> bool:
        """Whether the model has a kind of layer on which the presets' quality is unmeasured."""
        specs = self.attention_specs[: self.layout.num_target_layers]
        has_plain_kv = self.layout.tensor_layers.get("kv") == list(range(len(specs)))
        has_plain_masks = not any(spec.has_sinks or spec.attention_chunk_size for spec in specs)
        return bool(self.recurrent_specs) or not (has_plain_kv and has_plain_masks)

    @property
    def is_compiled(self) -> bool:
        """Whether `use_compiled` has an effect in `forward`."""
        return False

    @property
    def allows_cuda_graphs(self) -> bool:
        return False

    @property
    def has_device_memory(self) -> bool:
        """Whether chunks in host memory must be uploaded, so that a device tier saves time."""
        return self.device.type == "cuda"

    @abstractmethod
    def forward(
        self,
        token_ids: Tensor,
        positions: Tensor,
        on_attention: AttentionCallback,
        on_recurrent: RecurrentCallback,
        *,
        next_token_ids: Tensor,
        use_compiled: bool,
    ) -> Tensor:
        """Run the model, with the callbacks in place of its attention and recurrent kernels.

        token_ids, positions: [num_tokens]; int32 and int64 with `use_compiled`. The layout's draft
        layers, if any, run last and read `next_token_ids`, the token after each position.
        Returns the target's output: [num_tokens, hidden_size]. It must leave the engine's state
        unchanged, also if a callback raises.
        """

    def apply_lora(self, lora_request: object, num_tokens: int) -> AbstractContextManager[object]:
        """Within it, a forward pass over `num_tokens` tokens uses this adapter, or none if None."""
        return nullcontext()

    def capture_graphs(self) -> AbstractContextManager[object]:
        """Entered around the capture of CUDA graphs. It must switch to a non-default stream."""
        return nullcontext()

    def all_reduce_sum(self, values: Float32Array) -> Float32Array:
        """The sum over all TP ranks. It blocks until every rank has called it."""
        return values

    def all_reduce_and(self, flags: Sequence[bool]) -> list[bool]:
        """Which flags are true on all TP ranks. Ranks that branch differently would deadlock."""
        return (self.all_reduce_sum(1 - np.array(flags, np.float32)) == 0).tolist()

    def run_model(
        self,
        token_ids: Tensor,
        positions: Tensor,
        on_attention: AttentionCallback,
        on_recurrent: RecurrentCallback | None = None,
        *,
        use_compiled: bool = False,
        lora_request: object = None,
        next_token_ids: Tensor | None = None,
    ) -> Tensor | None:
        """`forward` in inference mode. None if a callback raises `StopForward`.

        Without `on_recurrent`, the output of recurrent layers is 0. `next_token_ids` defaults to
        `token_ids`.
        """
        lora_context = self.apply_lora(lora_request, len(token_ids))
        with torch.inference_mode(), lora_context, suppress(StopForward):
            return self.forward(
                token_ids,
                positions,
                on_attention,
                on_recurrent or zero_recurrent_output,
                next_token_ids=token_ids if next_token_ids is None else next_token_ids,
                use_compiled=use_compiled,
            )
        return None

    def allocate_kv(self, num_tokens: int) -> dict[str, Tensor]:
        """The attention tensors of a chunk on the device, uninitialised."""
        shapes = self.layout.get_kv_shapes(num_tokens)
        return {name: self.allocate_tensor(shape) for name, shape in shapes.items()}

    def allocate_cache(self, num_tokens: int) -> SequenceCache:
        """A sequence in uninitialised buffers of its own."""
        shapes = (group.get_kv_shape(num_tokens) for group in self.layout.groups)
        groups = tuple(Pages.from_contiguous(self.allocate_tensor(shape)) for shape in shapes)
        return SequenceCache(self.layout, groups, self.create_recurrent_state())

    def create_recurrent_state(self) -> RecurrentState | None:
        specs = self.recurrent_specs
        return RecurrentState(specs, self.dtype, self.device) if specs else None

    def get_chunk_shapes(self, num_tokens: int) -> Shapes:
        segment_shapes = get_segment_shapes(self.recurrent_specs, num_tokens)
        return self.layout.get_kv_shapes(num_tokens) | segment_shapes

    def allocate_tensor(self, shape: Sequence[int]) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)


def zero_recurrent_output(
    layer: int, inputs: Tensor, dt: Tensor, beta: Tensor | None, out: Tensor
) -> None:
    """A `RecurrentCallback` for passes that need no recurrent state."""
    out.zero_()
