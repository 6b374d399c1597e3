"""The set of requests within which text counts as recurring."""

from typing import NamedTuple

from kvblend.chunk import ChunkInfo
from kvblend.matching.namespace import Namespace
from kvblend.matching.registry import ChunkRegistry
from kvblend_vllm.metadata import EncodeSpec, LoRASpec


class LearningScope(NamedTuple):
    tenant: str
    deletion_epoch: int  # at the lookup, so that nothing seen before a deletion is learned
    lora: LoRASpec | None

    @property
    def key(self) -> str:
        return f"{self.tenant}:{self.deletion_epoch}:{self.lora and self.lora.digest}"

    def get_namespace(self, registry: ChunkRegistry) -> Namespace:
        return registry.get_namespace("passage", self.lora.digest if self.lora else None)

    def make_spec(self, info: ChunkInfo, namespace: Namespace) -> EncodeSpec:
        return EncodeSpec(info, namespace.preamble_token_ids, self.deletion_epoch, self.lora)
