"""One forward pass over a batch: eager, compiled, or as the replay of a CUDA graph."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvblend.blend.attention import Attention
from kvblend.blend.engine import Engine, StopForward
from kvblend.blend.forward import ForwardRequest
from kvblend.blend.graphs import HIDDEN_STATE_CAPTURE_SIZE, Capture, Replay
from kvblend.blend.recurrent.batch import RecurrentBatch
from kvblend.blend.sequence import SequenceCache
from kvblend.device import copy_to_device


class Executor:
    """Eager until `is_compiled` is set or graphs are captured."""

    def __init__(self, engine: Engine, adapters: Sequence[type[Attention]]) -> None:
        """`adapters` has one element for each layer group."""
        self._engine = engine
        self.batches = [
            adapter.create_batch(group.specs, engine.max_num_batched_tokens, engine.max_model_len)
            for adapter, group in zip(adapters, engine.layout.groups, strict=True)
        ]
        recurrent_specs = engine.recurrent_specs
        self._recurrent_batch = RecurrentBatch(recurrent_specs) if recurrent_specs else None
        self._has_recurrent_states = False  # in the current batch
        self.is_compiled = False
        # Called with each layer's index before its KV is accessed. Set it before capturing.
        self.wait_for_layer_load: Callable[[int], None] = lambda layer: None
        size, device = engine.max_num_batched_tokens, engine.device
        self._token_ids = torch.zeros(size, dtype=torch.int32, device=device)
        self._next_token_ids = torch.zeros_like(self._token_ids)  # set only for draft layers
        self._positions = torch.zeros(size, dtype=torch.int64, device=device)
        # By whether they return hidden states: each graph's number of rows, ascending.
        self._graphs: dict[bool, list[tuple[int, Replay]]] = {}
        self._captured_keys: Sequence[Tensor] | None = None

    @property
    def mode(self) -> str:
        model = "compiled" if self.is_compiled else "eager"
        num_graphs = sum(map(len, self._graphs.values()))
        return f"{num_graphs} CUDA graphs of the {model} model" if num_graphs else model

    @property
    def is_capturable(self) -> bool:
        return not self._recurrent_batch and all(batch.is_capturable for batch in self.batches)

    def can_batch(self, first: ForwardRequest, other: ForwardRequest) -> bool:
        """Requests must agree in `num_layers`, or all would run as many layers as the deepest."""
        return _get_kind(first) == _get_kind(other) and all(
            batch.can_batch(first.select_group(index), other.select_group(index))
            for index, batch in enumerate(self.batches)
        )

    def execute(self, requests: Sequence[ForwardRequest]) -> None:
        """Queue one forward pass, which writes to each request's pages and scores.

        Every element of `requests` must satisfy `can_batch` with the first.
        """
        query_lens, first = [len(request) for request in requests], requests[0]
        num_tokens, needs_hidden_states = sum(query_lens), first.on_hidden_states is not None
        num_rows, replay = self._find_graph(first, num_tokens)
        self._set_inputs(requests, num_rows)
        if replay:
            hidden_states = replay()
        else:
            has_scoring = any(request.scoring for request in requests)
            hidden_states = self._run_model(
                num_rows,
                first.num_layers,
                needs_hidden_states,
                has_scoring,
                first.pages.lora_request,
            )
        self._finish_batches()
        if hidden_states is not None:
            # A copy, because the next replay of any graph may overwrite a graph's output.
            outputs = hidden_states[:num_tokens].clone().split(query_lens)
            for request, rows in zip(requests, outputs, strict=True):
                if request.on_hidden_states:
                    request.on_hidden_states(rows)

    def capture_graphs(
        self, scratch: SequenceCache, sizes: Sequence[int], capture: Capture
    ) -> None:
        """Capture a graph for each number of rows in `sizes`. It overwrites `scratch`.

        The graphs are replayed only for sequences in the same cache as `scratch`.
        """
        if not self.is_capturable:
            raise ValueError("a layer cannot run in a CUDA graph: is_capturable is False")
        sizes_by_kind = {False: sizes, True: [min(HIDDEN_STATE_CAPTURE_SIZE, max(sizes))]}
        self._set_inputs(
            [ForwardRequest(scratch, np.zeros(1, np.int32), np.zeros(1, np.int64))], max(sizes)
        )
        graphs: dict[bool, list[tuple[int, Replay]]] = {False: [], True: []}
        for needs_hidden_states, kind_sizes in sizes_by_kind.items():
            # The largest first, so that the others fit in its memory.
            for size in sorted(kind_sizes, reverse=True):
                replay = capture(partial(self._run_model, size, None, needs_hidden_states, True))
                graphs[needs_hidden_states].insert(0, (size, replay))
        self._finish_batches()
        self._graphs, self._captured_keys = graphs, scratch.groups[0].keys

    def release_graphs(self) -> None:
        self._graphs, self._captured_keys = {}, None

    def _find_graph(self, first: ForwardRequest, num_tokens: int) -> tuple[int, Replay | None]:
        if first.num_layers is None and first.pages.groups[0].keys is self._captured_keys:
            graphs = self._graphs[first.on_hidden_states is not None]
            index = bisect_left(graphs, num_tokens, key=lambda graph: graph[0])
            if index < len(graphs):
                return graphs[index]
        return num_tokens, None

    def _set_inputs(self, requests: Sequence[ForwardRequest], num_rows: int) -> None:
        """Rows past the requests' tokens are padding: token 0 at position 0."""
        for index, batch in enumerate(self.batches):
            batch.prepare([request.select_group(index) for request in requests])
        self._prepare_recurrent_batch(requests)
        inputs: list[tuple[Tensor, type[np.integer], list[Any]]] = [
            (self._token_ids, np.int32, [request.token_ids for request in requests]),
            (self._positions, np.int64, [request.positions for request in requests]),
        ]
        if self._engine.layout.num_draft_layers:
            next_ids = [
                each.pages.get_next_token_ids(each.token_ids, each.positions) for each in requests
            ]
            inputs.append((self._next_token_ids, np.int32, next_ids))
        for buffer, dtype, parts in inputs:
            padding = np.zeros(num_rows - sum(map(len, parts)), dtype)
            copy_to_device(np.concatenate([*parts, padding], dtype=dtype), buffer[:num_rows])

    def _prepare_recurrent_batch(self, requests: Sequence[ForwardRequest]) -> None:
        """A request that does not continue the previous one restarts from the initial state."""
        sequences = [
            (each.pages.recurrent, each.positions) for each in requests if each.pages.recurrent
        ]
        for state, positions in sequences:
            if positions[0] < state.position:
                state.rewind()
        if self._recurrent_batch:
            self._recurrent_batch.prepare(sequences)
        self._has_recurrent_states = bool(sequences)

    def _finish_batches(self) -> None:
        for batch in filter(None, (*self.batches, self._recurrent_batch)):
            batch.finish()

    def _run_model(
        self,
        num_rows: int,
        max_num_layers: int | None,
        needs_hidden_states: bool,
        has_scoring: bool,
        lora_request: object = None,
    ) -> Tensor | None:
        engine, locations = self._engine, self._engine.layout.locations
        num_layers = max_num_layers or len(locations)
        # The layers after the last owner of KV matter only for scores and hidden states.
        last_layer = (
            num_layers - 1 if has_scoring else min(num_layers - 1, engine.layout.last_owner)
        )
        num_target_layers = min(num_layers, engine.layout.num_target_layers)
        middle_layer = engine.pipeline.middle_layer if engine.pipeline else num_target_layers // 2
        scored_layers = range(middle_layer, num_target_layers) if has_scoring else ()

        recurrent_batch = self._recurrent_batch if self._has_recurrent_states else None
        # The pass stops early when no call remains that has a lasting effect.
        num_remaining_calls = last_layer + 1 + needs_hidden_states
        if recurrent_batch and max_num_layers is None:
            num_remaining_calls += len(engine.recurrent_specs)

        def on_attention(layer: int, *tensors: Tensor) -> None:
            nonlocal num_remaining_calls
            num_remaining_calls -= layer <= last_layer
            self.wait_for_layer_load(layer)
            is_scored = layer in scored_layers
            group_index, local_layer = locations[layer]
            self.batches[group_index].forward(
                local_layer, tensors, is_scored=is_scored, needs_output=num_remaining_calls > 0
            )
            if not num_remaining_calls:
                raise StopForward

        def on_recurrent(layer: int, *tensors: Any) -> None:
            nonlocal num_remaining_calls
            assert recurrent_batch
            num_remaining_calls -= max_num_layers is None
            recurrent_batch.forward(layer, *tensors)
            if not num_remaining_calls:
                raise StopForward

        inputs = (self._token_ids[:num_rows], self._positions[:num_rows])
        return engine.run_model(
            *inputs,
            on_attention,
            on_recurrent if recurrent_batch else None,
            use_compiled=self.is_compiled,
            lora_request=lora_request,
            next_token_ids=self._next_token_ids[:num_rows],
        )


def _get_kind(request: ForwardRequest) -> tuple[object, ...]:
    cache = request.pages
    return request.num_layers, not request.on_hidden_states, not cache.recurrent, cache.lora_request
