"""The recurrent layers of one forward pass, for all its sequences."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvblend.blend.pages import Positions
from kvblend.blend.recurrent.scan import BlockScan, apply_segment
from kvblend.blend.recurrent.spec import RecurrentSpec, get_common_spec
from kvblend.blend.recurrent.state import Recording, RecurrentState
from kvblend.device import Marker, retain_until_complete, to_device
from kvblend.utils import cdiv

_L2_NORM_EPSILON = 1e-6

# A chunk's tensors, and the indices of consecutive segments in them.
type _SegmentRange = tuple[Mapping[str, Tensor], slice]


@dataclass(frozen=True)
class _Tiling:
    block_sizes: tuple[int, ...]  # a pass uses the cheapest for its runs
    step_cost: int  # of a block's sequential step, in rows
    # Padded rows times value channels in a tile. Its temporaries are about ten times as large.
    tile_elements: int


_CPU_TILING = _Tiling((8, 16, 32), 8, 2**18)  # bound by arithmetic and by the cache
_GPU_TILING = _Tiling((16, 32, 64), 128, 2**23)  # bound by kernel launches


@dataclass(frozen=True)
class _Run:
    """Rows at consecutive positions, with no bound of a recorded segment between them."""

    state: RecurrentState
    rows: range
    position: int  # of the first row
    segments: Sequence[_SegmentRange]  # those between the previous row and the first row


@dataclass(frozen=True)
class _Tile:
    """The blocks of one `BlockScan`. A block is a `_Run` of at most `block_size` rows."""

    blocks: Sequence[_Run]
    # [num_blocks, conv_kernel_size - 1 + block_size], into the rows followed by `_conv_sources`
    input_indices: Tensor
    row_mask: Tensor  # [num_blocks, block_size, 1, 1]: 1 for rows, and 0 for padding
    output_indices: Tensor  # [2, num_rows]: each row's block, and its offset in that block


class RecurrentBatch:
    """A forward pass calls `prepare`, then `forward` for its layers in order, then `finish`.

    No method synchronises with the device. A CUDA graph cannot replay `forward`.
    """

    def __init__(self, specs: Sequence[RecurrentSpec]) -> None:
        self._specs, self._spec = specs, get_common_spec(specs)
        self._device = self._spec.conv_weight.device
        self._tiles: list[_Tile] = []
        self._states: list[RecurrentState] = []
        self._num_layers_run = 0
        # The convolution states that the pass reads and writes, each [num_layers, *conv_shape].
        self._conv_sources: list[Tensor] = []
        self._conv_targets: list[Tensor] = []

    def prepare(self, sequences: Sequence[tuple[RecurrentState, Positions]]) -> None:
        """Set the current batch. Its rows are the positions of the sequences, in order.

        Raises `ValueError` unless a state's segments cover exactly the other positions between
        `state.position` and its last row. Otherwise it moves `state.position` past that row: a pass
        that fails may have advanced some layers, so the same rows must not run without a `rewind`.
        """
        self._clear()
        runs: list[_Run] = []
        for state, positions in sequences:
            runs += _list_runs(state, positions, runs[-1].rows.stop if runs else 0)
        if not runs:
            return
        tiling = _CPU_TILING if self._device.type == "cpu" else _GPU_TILING
        block_size = min(
            tiling.block_sizes,
            key=lambda size: sum(
                cdiv(len(run.rows), size) * (size + tiling.step_cost) for run in runs
            ),
        )
        blocks = [block for run in runs for block in _split_run(run, block_size)]
        block_elements = block_size * self._spec.num_value_heads * self._spec.value_size
        tile_size = cdiv(tiling.tile_elements, block_elements)
        histories = self._route_conv_inputs(blocks)
        self._tiles = [
            self._build_tile(tile, block_size)
            for tile in batched(zip(blocks, histories, strict=True), tile_size, strict=False)
        ]
        self._states = list(dict.fromkeys(run.state for run in runs))
        for run in runs:
            run.state.position = run.position + len(run.rows)

    @torch.inference_mode()
    def forward(
        self, layer: int, conv_inputs: Tensor, dt: Tensor, beta: Tensor | None, out: Tensor
    ) -> None:
        """A `RecurrentCallback`. It advances the state of `layer` in every sequence."""
        if not self._tiles:
            return
        for state in self._states:
            state.check_layer(layer)
        spec = self._specs[layer]
        sources = (
            tensor[layer].to(self._device, non_blocking=True) for tensor in self._conv_sources
        )
        conv_inputs = torch.cat([conv_inputs, *sources])
        gates = _compute_gates(spec, dt, beta)
        ssm_by_state = {state: state.ssm[layer] for state in self._states}
        for tile in self._tiles:
            queries, keys, values = _compute_qkv(spec, conv_inputs[tile.input_indices])
            tile_gates = gates[tile.input_indices[:, spec.conv_shape[0] :]].mul_(tile.row_mask)
            log_decays, betas = tile_gates.permute(3, 0, 2, 1).contiguous()
            scan = BlockScan(
                queries, keys, values, log_decays, betas, is_delta_rule=spec.is_delta_rule
            )
            for index, block in enumerate(tile.blocks):
                ssm = _apply_segments(ssm_by_state[block.state], block.segments, layer)
                if block.state.recording:
                    _record_block(block.state.recording, block, scan, index, layer)
                scan.advance(index, ssm)
                ssm_by_state[block.state] = ssm
            outputs = scan.compute_outputs()
            if spec.D is not None:
                outputs.addcmul_(values, spec.D.view(-1, 1, 1))
            rows = slice(tile.blocks[0].rows.start, tile.blocks[-1].rows.stop)
            out[rows] = outputs.transpose(1, 2)[tile.output_indices.unbind()]
        for state, ssm in ssm_by_state.items():
            state.ssm[layer] = ssm
        conv_states = conv_inputs[self._conv_target_indices]
        for target, conv in zip(self._conv_targets, conv_states, strict=True):
            target[layer].copy_(conv, non_blocking=True)
        self._num_layers_run = layer + 1

    def finish(self) -> None:
        """Invalidate the layers that the pass skipped, and release the batch."""
        for state in self._states:
            state.num_valid_layers = min(state.num_valid_layers, self._num_layers_run)
        if self._device.type != "cpu":  # uploads of the segments may be in flight
            retain_until_complete(self._tiles, Marker(self._device))
        self._clear()

    def _clear(self) -> None:
        self._tiles, self._states, self._num_layers_run = [], [], 0
        self._conv_sources, self._conv_targets = [], []

    def _route_conv_inputs(self, blocks: Sequence[_Run]) -> list[list[int]]:
        """Set the sources and targets. Returns the indices of the inputs before each block."""
        width, num_inputs = self._spec.conv_shape[0], blocks[-1].rows.stop
        histories, target_indices = [], []
        history: list[int] = []
        for index, block in enumerate(blocks):
            state = block.state
            if block.segments or not index or state is not blocks[index - 1].state:
                source = state.conv
                if block.segments:
                    tensors, indices = block.segments[-1]
                    source = tensors["conv"][:, indices.stop - 1]
                self._conv_sources.append(source)
                history = list(range(num_inputs, num_inputs + width))
                num_inputs += width
            histories.append(history)
            history = [*history, *block.rows][len(block.rows) :]
            targets = []
            if index + 1 == len(blocks) or state is not blocks[index + 1].state:
                targets.append(state.conv)
            end = block.position + len(block.rows)
            if (recording := state.recording) and end in recording.bounds[1:]:
                targets.append(recording.tensors["conv"][:, recording.bounds.index(end) - 1])
            self._conv_targets += targets
            target_indices += [history] * len(targets)
        self._conv_target_indices = to_device(np.array(target_indices, np.int64), self._device)
        return histories

    def _build_tile(self, items: Sequence[tuple[_Run, list[int]]], block_size: int) -> _Tile:
        blocks, histories = zip(*items, strict=True)
        starts, stops = np.array([(block.rows.start, block.rows.stop) for block in blocks]).T
        rows = starts[:, None] + np.arange(block_size)
        row_mask = rows < stops[:, None]
        # Padding repeats the block's last row, so a NaN in one sequence cannot reach another.
        rows = np.minimum(rows, stops[:, None] - 1)
        arrays = (
            np.hstack([np.array(histories, np.int64), rows]),
            row_mask[..., None, None].astype(np.float32),
            np.array(row_mask.nonzero()),
        )
        return _Tile(blocks, *(to_device(array, self._device) for array in arrays))


def _list_runs(state: RecurrentState, positions: Positions, first_row: int) -> Iterator[_Run]:
    is_start = np.diff(positions, prepend=-2) != 1
    if state.recording:
        is_start |= np.isin(positions, state.recording.bounds)
    end = state.position
    for start, stop in pairwise([*np.flatnonzero(is_start).tolist(), len(positions)]):
        position = int(positions[start])
        if state.recording and position != end:
            raise ValueError(f"a recording needs a row at position {end}, got {position}")
        rows = range(first_row + start, first_row + stop)
        yield _Run(state, rows, position, _find_segments(state, end, position))
        end = position + len(rows)


def _find_segments(state: RecurrentState, start: int, end: int) -> list[_SegmentRange]:
    """The segments that cover positions [start, end)."""
    if end < start:
        raise ValueError(f"the row at position {end} is before the state's position {start}")
    ranges: list[_SegmentRange] = []
    while start < end:
        segment = state.segments_by_start.get(start)
        if segment is None or not start < segment.end <= end:
            raise ValueError(f"positions [{start}, {end}) are neither rows nor whole segments")
        first_index = segment.index
        if ranges and ranges[-1][0] is segment.tensors and ranges[-1][1].stop == segment.index:
            first_index = ranges.pop()[1].start
        ranges.append((segment.tensors, slice(first_index, segment.index + 1)))
        start = segment.end
    return ranges


def _split_run(run: _Run, block_size: int) -> Iterator[_Run]:
    for offset in range(0, len(run.rows), block_size):
        rows = run.rows[offset : offset + block_size]
        yield _Run(run.state, rows, run.position + offset, () if offset else run.segments)


def _compute_gates(spec: RecurrentSpec, dt: Tensor, beta: Tensor | None) -> Tensor:
    """[num_rows, num_value_heads, 2]: the log decays and the betas of `BlockScan`."""
    dt = functional.softplus(dt.float() + spec.dt_bias).clamp_(*spec.dt_limit)
    decay_rates = -spec.A.float().exp() if spec.is_a_log else spec.A
    betas = dt if beta is None else beta.float().sigmoid().mul_(spec.beta_scale)
    return torch.stack([dt * decay_rates, betas], -1)


def _compute_qkv(spec: RecurrentSpec, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[num_blocks, conv_kernel_size - 1 + block_size, conv_dim] -> the arguments of `BlockScan`."""
    inputs, weights = inputs.float(), spec.conv_weight.T.contiguous().float()
    block_size = inputs.shape[1] - len(weights) + 1
    channels = inputs[:, :block_size] * weights[0]
    for offset in range(1, len(weights)):
        channels.addcmul_(inputs[:, offset : offset + block_size], weights[offset])
    if spec.conv_bias is not None:
        channels.add_(spec.conv_bias)
    functional.silu(channels, inplace=True)

    sizes = [2 * spec.num_key_heads * spec.key_size, spec.num_value_heads * spec.value_size]
    if spec.is_delta_rule:
        pairs, values = channels.split(sizes, -1)
    else:
        values, pairs = channels.split(sizes[::-1], -1)
    pairs = pairs.unflatten(-1, (2, -1, spec.key_size)).permute(2, 0, 3, 1, 4).contiguous()
    values = values.unflatten(-1, (-1, spec.value_size)).transpose(1, 2)
    if not spec.is_delta_rule:
        return pairs[1], pairs[0], values
    norms = torch.linalg.vector_norm(pairs, dim=-1, keepdim=True)
    scales = norms.square_().add_(_L2_NORM_EPSILON).rsqrt_()
    scales[0] *= spec.key_size**-0.5
    queries, keys = pairs.mul_(scales)
    return queries, keys, values


def _apply_segments(ssm: Tensor, segments: Sequence[_SegmentRange], layer: int) -> Tensor:
    """The state after `segments`. The caller may write to it."""
    for tensors, indices in segments:
        transitions, states = (
            tensors[name][layer, indices].to(ssm.device, non_blocking=True)
            for name in ("transition", "state")
        )
        states = states.to(torch.float32, copy=True)
        for transition, state in zip(transitions.float(), states, strict=True):
            ssm = apply_segment(ssm, transition, state)
    return ssm


def _record_block(
    recording: Recording, block: _Run, scan: BlockScan, block_index: int, layer: int
) -> None:
    bounds, tensors = recording.bounds, recording.tensors
    index = bisect_right(bounds, block.position) - 1
    if not 0 <= index < len(bounds) - 1:
        return
    affine_map = recording.partial_maps[layer]
    if block.position == bounds[index]:
        affine_map.set_identity()
    scan.extend_map(block_index, affine_map)
    if block.position + len(block.rows) == bounds[index + 1]:
        affine_map.copy_to(tensors["transition"][layer, index], tensors["state"][layer, index])
