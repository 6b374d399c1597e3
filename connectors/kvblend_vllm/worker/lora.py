"""The weights that a LoRA request stands for in this worker, and the digest of their content."""

from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor

from kvblend.chunk import compute_digest
from kvblend.errors import KVBlendError
from kvblend_vllm.compat.common import logger
from kvblend_vllm.compat.lora import LoRAManagerView, LoRAModel, LoRARequest
from kvblend_vllm.metadata import LoRAKey, get_lora_key
from kvblend_vllm.worker.engine import VllmEngine

_DIGEST_BYTES = 32


class LoRAError(KVBlendError):
    """A job's adapter cannot be used. All TP ranks raise it at the same point."""


class ResolvedLoRA(NamedTuple):
    model: LoRAModel
    digest: str  # equal on all TP ranks


class LoRAResolver:
    """An adapter that vLLM has not registered stays in memory only while a job uses it."""

    def __init__(self, engine: VllmEngine) -> None:
        self._engine = engine
        self._unregistered: WeakValueDictionary[LoRAKey, LoRAModel] = WeakValueDictionary()
        self._rank_digests: WeakKeyDictionary[LoRAModel, bytes] = WeakKeyDictionary()

    def resolve(self, request: LoRARequest, *, reload: bool = False) -> ResolvedLoRA | None:
        """None if any TP rank cannot load the adapter. It synchronises the ranks.

        With `reload`, the copy that a running job has loaded does not stand in for the files.
        """
        try:
            model = self._manager.find_registered(request) or self._load(request, reload)
            rank_digest = self._get_rank_digest(model)
        except Exception as error:
            logger.warning("kvblend cannot load the LoRA adapter %s: %r", request.lora_name, error)
            model, rank_digest = None, bytes(_DIGEST_BYTES)
        # With expert parallelism, each rank has different weights.
        totals = self._engine.all_reduce_sum(np.array([model is None, *rank_digest], np.float32))
        if model is None or totals[0]:
            return None
        return ResolvedLoRA(model, compute_digest("lora", totals[1:].astype(int).tolist()))

    @property
    def _manager(self) -> LoRAManagerView:
        if self._engine.lora_manager is None:
            raise LoRAError("the engine was started without --enable-lora")
        return self._engine.lora_manager

    def _load(self, request: LoRARequest, reload: bool) -> LoRAModel:
        key = get_lora_key(request)
        if reload or (model := self._unregistered.get(key)) is None:
            model = self._unregistered[key] = self._manager.load(request)
        return model

    def _get_rank_digest(self, model: LoRAModel) -> bytes:
        if model not in self._rank_digests:
            hasher = blake3(repr(self._engine.shard).encode())
            for name, weights in self._manager.iterate_weights(model):
                for part in _serialize([name, weights]):
                    hasher.update(part)
            self._rank_digests[model] = hasher.digest(_DIGEST_BYTES)
        return self._rank_digests[model]


def _serialize(value: object) -> Iterator[bytes | memoryview]:
    """An unambiguous encoding of nested lists of tensors and scalars."""
    if isinstance(value, Tensor):
        yield repr((value.dtype, tuple(value.shape))).encode()
        yield value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    elif isinstance(value, list | tuple):
        yield b"["
        for item in value:
            yield from _serialize(item)
        yield b"]"
    else:
        yield f"{value!r},".encode()
