"""vLLM's LoRA manager: loading an adapter, and applying it to forward passes outside any step.

A step may still need its adapters after our passes, and vLLM cannot always load an evicted one
again. So nothing here changes the manager's caches, their LRU order or their pins: the manager's
methods run on a shallow copy, which shares only the model's LoRA layers with it.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from vllm.lora.layers import LoRAMapping
from vllm.lora.lora_model import LoRAModel
from vllm.lora.model_manager import LoRAModelManager
from vllm.lora.request import LoRARequest

__all__ = ["LoRAManagerView", "LoRAModel", "LoRARequest"]

_NO_LORA_ID = 0
_RESERVED_SLOT = -1  # an id that no mapping contains


class LoRAManagerView:
    def __init__(self, model_runner: Any) -> None:
        self._model_runner = model_runner

    def find_registered(self, request: LoRARequest) -> LoRAModel | None:
        """The adapter that a step would apply to `request`. None if it would load one."""
        if request.load_inplace:
            return None
        return self._manager.list_adapters().get(request.lora_int_id)

    def load(self, request: LoRARequest) -> LoRAModel:
        """Read the adapter from its path as a step would, without registering it."""
        lora = self._model_runner.lora_manager._load_adapter(request)
        self._copy_manager([])._add_adapter(lora)  # packs the weights of fused layers
        return lora

    def iterate_weights(self, lora: LoRAModel) -> Iterator[tuple[str, list[Any]]]:
        """For each layer that `lora` changes, its name and [scaling, lora_a, lora_b].

        For a fused layer, each of the three is a list, in which None is a part without weights.
        """
        manager = self._manager
        for name in sorted(manager.modules):
            if weights := manager._get_lora_layer_weights(lora, name):
                yield name, [weights.scaling, weights.lora_a, weights.lora_b]

    @contextmanager
    def apply(self, lora: LoRAModel | None, num_tokens: int, num_logits: int) -> Iterator[None]:
        """Map every row to `lora`, or with None to the base model, until the context exits."""
        manager, lora_id = self._manager, lora.id if lora else _NO_LORA_ID
        slot_ids, registered = manager.lora_index_to_id, manager.list_adapters()
        with ExitStack() as stack:
            if manager._last_mapping is not None:
                stack.callback(self._set_mapping, manager._last_mapping, manager._last_slot_layout)
            if lora and not (lora_id in slot_ids and registered[lora_id] is lora):
                slot = slot_ids.index(None) if None in slot_ids else 0
                if slot_ids[slot] is not None:
                    stack.callback(self._write_slot, slot, registered[slot_ids[slot]])
                slot_ids = self._write_slot(slot, lora)
            mapping = LoRAMapping((lora_id,) * num_tokens, (lora_id,) * num_logits, is_prefill=True)
            self._set_mapping(mapping, slot_ids)
            yield

    @property
    def _manager(self) -> Any:
        return self._model_runner.lora_manager._adapter_manager

    def _copy_manager(self, slot_ids: list[int | None]) -> Any:
        manager = copy.copy(self._manager)
        manager._registered_adapters, manager._active_adapters = {}, {}
        manager.lora_index_to_id = slot_ids
        return manager

    def _write_slot(self, slot: int, lora: LoRAModel) -> list[int | None]:
        """Copy the weights to the layers' buffers. Returns slot ids that contain only `lora`."""
        slots = range(self._manager.lora_slots)
        manager = self._copy_manager([None if each == slot else _RESERVED_SLOT for each in slots])
        manager._registered_adapters[lora.id] = lora
        LoRAModelManager.activate_adapter(manager, lora.id)
        return manager.lora_index_to_id

    def _set_mapping(self, mapping: LoRAMapping, slot_ids: list[int | None]) -> None:
        self._copy_manager(list(slot_ids))._set_adapter_mapping(mapping)
