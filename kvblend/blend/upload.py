"""Layer-wise upload of chunks from host memory to pages, concurrent with the compute stream."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle
from typing import cast

import torch
from torch import Tensor

from kvblend.blend.copier import SequenceCopy
from kvblend.blend.engine import Engine
from kvblend.blend.sequence import Tensors
from kvblend.chunk import MAX_CHUNK_TOKENS
from kvblend.codecs import get_data, replace_data
from kvblend.device import Marker, retain_until_complete
from kvblend.utils import cdiv

_NUM_LAYER_GROUPS = 8  # each costs host time, and only the last group's compute is not overlapped
_STAGING_BYTES = 2**26  # for each of two streams; at least one layer of the longest chunk
_ALIGNMENT = 32  # bytes; the copy kernel requires it of its sources


class Uploader:
    """Layer groups alternate between two streams, so one copies while the other rotates keys."""

    def __init__(
        self, engine: Engine, copy_chunks: Callable[[Sequence[SequenceCopy], range], None]
    ) -> None:
        self._device, self._copy_chunks = engine.device, copy_chunks
        self._device_module = torch.get_device_module(engine.device)
        self._layout = layout = engine.layout
        num_layers = layout.last_owner + 1
        shapes = layout.get_kv_shapes(MAX_CHUNK_TOKENS).values()
        # In bytes. It is a multiple of `_ALIGNMENT`, and a packed layer is smaller.
        layer_size = max(math.prod(shape[1:]) for shape in shapes) * engine.dtype.itemsize
        staging_size = max(layer_size, _STAGING_BYTES)
        group_size = min(cdiv(num_layers, _NUM_LAYER_GROUPS), staging_size // layer_size)
        layers = range(num_layers)
        self._layer_groups = [layers[start : start + group_size] for start in layers[::group_size]]
        is_cuda = engine.device.type == "cuda"
        stream_arguments = {"device": engine.device} if is_cuda else {}
        self._streams = [
            self._device_module.Stream(priority=-1, **stream_arguments) for _ in range(2)
        ]
        self._staging = torch.empty((2, staging_size), dtype=torch.uint8, device=engine.device)
        # External, so that a CUDA graph waits for the latest record at each replay.
        event_arguments = {"external": True} if is_cuda else {}
        self._events = {
            group.start: self._device_module.Event(**event_arguments)
            for group in self._layer_groups
        }
        for event in self._events.values():
            event.record(self._streams[0])

    def start(self, copies: Sequence[SequenceCopy], *, is_overlapped: bool) -> Marker:
        """Queue copies whose sources are on the host. Always pass the result to `join`.

        With `is_overlapped`, each layer of the following forward passes waits for its own KV.
        """
        copies_by_source_id: dict[int, list[SequenceCopy]] = {}
        for copy in copies:
            copies_by_source_id.setdefault(id(copy.source), []).append(copy)
        compute_stream = self._device_module.current_stream(self._device)
        first_stream, second_stream = self._streams
        for stream in self._streams:
            stream.wait_stream(compute_stream)  # earlier work may still use the target blocks
        try:
            for layers, stream, staging in zip(
                self._layer_groups, cycle(self._streams), cycle(self._staging)
            ):
                with self._device_module.stream(stream):
                    self._upload_layers(list(copies_by_source_id.values()), layers, staging)
                if is_overlapped:
                    self._events[layers.start].record(stream)
        except BaseException:
            for stream in self._streams:
                compute_stream.wait_stream(stream)
            raise
        finally:
            first_stream.wait_stream(second_stream)
            with self._device_module.stream(first_stream):
                marker = Marker(self._device)
            retain_until_complete([copy.source for copy in copies], marker)
        return marker

    def join(self, marker: Marker) -> None:
        """Order all later work of the compute stream after an upload."""
        self._device_module.current_stream(self._device).wait_event(marker.event)

    def wait_for_layer_load(self, layer: int) -> None:
        if event := self._events.get(layer):
            self._device_module.current_stream(self._device).wait_event(event)

    def _upload_layers(
        self, copies_by_source: list[list[SequenceCopy]], layers: range, staging: Tensor
    ) -> None:
        staged_copies: list[SequenceCopy] = []
        offset, layout = 0, self._layout
        rows_by_name = {name: layout.get_rows(name, layers) for name in layout.tensor_layers}
        for copies in copies_by_source:
            source = cast(Tensors, copies[0].source)
            host_tensors = {name: source[name][rows] for name, rows in rows_by_name.items()}
            if offset + sum(
                _count_staged_bytes(get_data(kv)) for kv in host_tensors.values()
            ) > len(staging):
                self._copy_chunks(staged_copies, layers)
                staged_copies, offset = [], 0
            staged = {}
            for name, host_kv in host_tensors.items():
                data = get_data(host_kv)
                target = staging[offset : offset + data.nbytes].view(data.dtype).view(data.shape)
                staged[name] = replace_data(host_kv, target.copy_(data, non_blocking=True))
                offset += _count_staged_bytes(data)
            staged_copies += [replace(copy, source=staged) for copy in copies]
        self._copy_chunks(staged_copies, layers)


def _count_staged_bytes(data: Tensor) -> int:
    return cdiv(data.nbytes, _ALIGNMENT) * _ALIGNMENT
