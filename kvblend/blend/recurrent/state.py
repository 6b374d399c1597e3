"""The recurrent state of one sequence, which carries over between forward passes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvblend.blend.recurrent.scan import AffineMap
from kvblend.blend.recurrent.spec import RecurrentSpec, get_common_spec
from kvblend.planning.segments import get_segment_bounds


@dataclass(frozen=True)
class Segment:
    """Positions [start, end) of a sequence are a stored chunk's segment `index`."""

    start: int
    end: int
    tensors: Mapping[str, Tensor]  # as in `get_segment_shapes`, on the device or on the host
    index: int


@dataclass(frozen=True)
class Recording:
    """The segments of a chunk that is being encoded."""

    bounds: tuple[int, ...]  # as positions in the sequence
    tensors: Mapping[str, Tensor]  # as in `get_segment_shapes`, on the device or on the host
    partial_maps: Sequence[AffineMap]  # for each layer: the rows so far of the current segment


class RecurrentState:
    """The state of all recurrent layers after the tokens before `position`.

    `RecurrentBatch` advances it. No method synchronises with the device.
    """

    def __init__(
        self, specs: Sequence[RecurrentSpec], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._specs, spec = specs, get_common_spec(specs)
        # [num_layers, conv_kernel_size - 1, conv_dim], in the dtype of the inputs that it holds
        self.conv = torch.zeros(len(specs), *spec.conv_shape, dtype=dtype, device=device)
        # [num_layers, num_value_heads, key_size, value_size]
        self.ssm = torch.zeros(len(specs), *spec.ssm_shape, dtype=torch.float32, device=device)
        self.position = 0
        self.num_valid_layers = len(specs)  # a forward pass has skipped the layers after these
        self.segments_by_start: dict[int, Segment] = {}
        self.recording: Recording | None = None
        self.checkpoints: list[tuple[int, Tensor, Tensor]] = []  # snapshots for the engine to cache
        self._initial: tuple[int, Tensor, Tensor] | None = None

    def set_initial(self, position: int, conv: Tensor, ssm: Tensor) -> None:
        """Start from this state. `rewind` reads the tensors again, and nothing writes to them."""
        for name, tensor, expected in (("conv", conv, self.conv), ("ssm", ssm, self.ssm)):
            if tensor.shape != expected.shape:
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}, expected {tuple(expected.shape)}"
                )
        self._initial = position, conv, ssm
        self.rewind()

    def snapshot(self) -> tuple[int, Tensor, Tensor]:
        """A copy of the current state, as arguments for `set_initial`."""
        self.check_layer(len(self._specs) - 1)
        return self.position, self.conv.clone(), self.ssm.clone()

    @torch.inference_mode()
    def rewind(self) -> None:
        """Return to the initial state. The segments stay set."""
        self.num_valid_layers = len(self._specs)
        if self._initial is None:
            self.position = 0
            self.conv.zero_()
            self.ssm.zero_()
        else:
            self.position, conv, ssm = self._initial
            self.conv.copy_(conv, non_blocking=True)
            self.ssm.copy_(ssm, non_blocking=True)

    def check_layer(self, layer: int) -> None:
        """Raises `ValueError` unless the state of `layer` is that at `position`."""
        if layer >= self.num_valid_layers:
            raise ValueError(
                f"recurrent layer {layer} has no state at position {self.position}: a forward pass "
                f"stopped after {self.num_valid_layers} recurrent layers"
            )

    def set_segments(self, segments: Iterable[Segment]) -> None:
        """Replace the segments. A forward pass applies those in which it has no rows."""
        self.segments_by_start = {segment.start: segment for segment in segments}

    def start_recording(self, start: int, num_tokens: int, out: Mapping[str, Tensor]) -> None:
        """Record the segments of the chunk at positions [start, start + num_tokens).

        Forward passes queue a copy of each segment to `out`, so that the device holds none.
        """
        if start < self.position:
            raise ValueError(f"start {start} is before the state's position {self.position}")
        bounds = tuple(start + bound for bound in get_segment_bounds(num_tokens))
        partial_maps = [AffineMap(spec, self.ssm.device) for spec in self._specs if bounds]
        self.recording = Recording(bounds, out, partial_maps)

    def finish_recording(self) -> None:
        """Raises `ValueError` unless every segment has been recorded in every layer."""
        if (recording := self.recording) is None:
            raise ValueError("finish_recording was called without start_recording")
        if recording.bounds:
            self.check_layer(len(self._specs) - 1)
            if self.position < recording.bounds[-1]:
                raise ValueError(
                    f"the state's position {self.position} is before the end of the last "
                    f"segment, {recording.bounds[-1]}"
                )
        self.recording = None
