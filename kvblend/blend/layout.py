"""How a model's attention layers map to groups of pages, and to the tensors of a chunk."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvblend.errors import UnsupportedError

if TYPE_CHECKING:
    from kvblend.blend.attention import AttentionSpec


@dataclass(frozen=True)
class LayerGroup:
    """Layers of one KV shape and one block table. They share a `Pages`, a `Rope` and an adapter."""

    layers: tuple[int, ...]  # ascending indices of `Engine.attention_specs`
    specs: tuple[AttentionSpec, ...]
    tensor_name: str  # of the chunk's tensor that has these layers
    kv_cache_group_id: int

    def get_kv_shape(self, num_tokens: int) -> tuple[int, ...]:
        """[num_layers, 1 if latent else 2, num_kv_heads, num_tokens, head_size]."""
        spec = self.specs[0]
        return len(self.layers), 2 - spec.is_latent, spec.kv_heads, num_tokens, spec.head_size


@dataclass(frozen=True)
class LayerRun:
    """Consecutive layers of a group that are evenly spaced in their tensor."""

    group_index: int
    local_layers: range  # indices of `LayerGroup.layers`
    rows: slice  # of the tensor's first axis


class ModelLayout:
    """A chunk has one tensor for each KV shape, however the engine groups its cache."""

    def __init__(
        self,
        specs: Sequence[AttentionSpec],
        kv_sharing_targets: Mapping[int, int] | None = None,
        kv_cache_group_ids: Mapping[int, int] | None = None,
        num_draft_layers: int = 0,
    ) -> None:
        """Both mappings are by layer. A layer that has a sharing target stores no KV of its own.

        The last `num_draft_layers` of `specs` are a speculative drafter's, with separate tensors.
        """
        if not specs:
            raise UnsupportedError("kvblend cannot run with a model that has no attention layers")
        targets, group_ids = kv_sharing_targets or {}, kv_cache_group_ids or {}
        _check_sharing(specs, targets)
        owners = [layer for layer in range(len(specs)) if layer not in targets]
        self.last_owner = owners[-1]  # no KV depends on the layers after it
        self.num_draft_layers = num_draft_layers
        self.num_target_layers = len(specs) - num_draft_layers
        # By tensor name, ascending.
        self.tensor_layers = _assign_tensors(specs, owners, self.num_target_layers)
        layers_by_group: dict[tuple[str, int], list[int]] = {}
        for name, layers in self.tensor_layers.items():
            for layer in layers:
                layers_by_group.setdefault((name, group_ids.get(layer, 0)), []).append(layer)
        self.groups = [
            LayerGroup(tuple(layers), tuple(specs[layer] for layer in layers), *key)
            for key, layers in layers_by_group.items()
        ]
        locations = {
            layer: (group_index, local_layer)
            for group_index, group in enumerate(self.groups)
            for local_layer, layer in enumerate(group.layers)
        }
        # For each layer: the index of the group that has its KV, and the index within that group.
        self.locations = [locations[targets.get(layer, layer)] for layer in range(len(specs))]
        self._runs: dict[range, list[LayerRun]] = {}

    @property
    def all_layers(self) -> range:
        return range(len(self.locations))

    def get_kv_shapes(self, num_tokens: int) -> dict[str, tuple[int, ...]]:
        """The shapes of a chunk's attention tensors."""
        shapes = {group.tensor_name: group.get_kv_shape(num_tokens) for group in self.groups}
        return {name: (len(self.tensor_layers[name]), *shapes[name][1:]) for name in shapes}

    def get_rows(self, tensor_name: str, layers: range) -> slice:
        """The part of a tensor's first axis that belongs to `layers`. It may be empty."""
        tensor_layers = self.tensor_layers[tensor_name]
        return slice(*(bisect_left(tensor_layers, each) for each in (layers.start, layers.stop)))

    def list_runs(self, layers: range) -> list[LayerRun]:
        """Runs that cover the KV of `layers`, in tensors that are already sliced by `get_rows`."""
        if layers not in self._runs:
            self._runs[layers] = list(self._generate_runs(layers))
        return self._runs[layers]

    def _generate_runs(self, layers: range) -> Iterator[LayerRun]:
        for group_index, group in enumerate(self.groups):
            name = group.tensor_name
            tensor_layers = self.tensor_layers[name][self.get_rows(name, layers)]
            rows = [tensor_layers.index(layer) for layer in group.layers if layer in layers]
            local_layer = bisect_left(group.layers, layers.start)
            while rows:
                step, length = rows[1] - rows[0] if len(rows) > 1 else 1, 1
                while length < len(rows) and rows[length] == rows[0] + length * step:
                    length += 1
                run_rows = slice(rows[0], rows[length - 1] + 1, step)
                yield LayerRun(group_index, range(local_layer, local_layer + length), run_rows)
                rows, local_layer = rows[length:], local_layer + length


def _check_sharing(specs: Sequence[AttentionSpec], targets: Mapping[int, int]) -> None:
    """A sharing layer is run as its target, with other queries."""
    for layer, target in targets.items():
        is_same = specs[layer] == specs[target] and not specs[layer].has_sinks
        if target >= layer or target in targets or not is_same:
            raise UnsupportedError(
                f"kvblend cannot run with layer {layer}, which shares the KV of layer {target}: "
                "that must be an earlier layer with the same attention parameters, and no sinks"
            )


def _assign_tensors(
    specs: Sequence[AttentionSpec], layers: list[int], num_target_layers: int
) -> dict[str, list[int]]:
    layers_by_shape: dict[tuple[bool, int, int, bool], list[int]] = {}
    for layer in layers:
        spec = specs[layer]
        shape = (spec.is_latent, spec.kv_heads, spec.head_size, layer < num_target_layers)
        layers_by_shape.setdefault(shape, []).append(layer)
    tensor_layers: dict[str, list[int]] = {}
    for (is_latent, *_), shape_layers in layers_by_shape.items():
        kind = "latent" if is_latent else "kv"
        index = sum(name.startswith(kind) for name in tensor_layers)
        tensor_layers[f"{kind}.{index}" if index else kind] = shape_layers
    return tensor_layers
