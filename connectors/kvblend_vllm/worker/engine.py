"""vLLM's loaded model as an `Engine`. The model is neither modified nor copied."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kvblend.blend.engine import CPU_MAX_NUM_BATCHED_TOKENS, AttentionCallback, Engine, Float32Array
from kvblend.blend.layout import ModelLayout
from kvblend.blend.recurrent.spec import RecurrentCallback
from kvblend_vllm.compat.forward import ModelCaller, NativePrefill
from kvblend_vllm.compat.kv_cache_groups import get_group_ids
from kvblend_vllm.compat.layers import (
    get_attention_spec,
    get_kv_sharing_target,
    list_attention_layers,
)
from kvblend_vllm.compat.lora import LoRAManagerView
from kvblend_vllm.compat.pipeline import Stage
from kvblend_vllm.compat.recurrent import get_recurrent_spec, list_recurrent_layers
from kvblend_vllm.compat.speculation import Drafter, stores_draft_kv
from kvblend_vllm.compat.worker import (
    can_call_compiled,
    compute_logits,
    enter_graph_capture,
    find_model_runner,
    get_tensor_parallel_group,
    uses_cuda_graphs,
)
from kvblend_vllm.validation import (
    check_layer,
    check_recurrent_layers,
    check_stage,
    check_weight_offloading,
)
from kvblend_vllm.worker.pipeline.stages import StagePipeline

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class VllmEngine(Engine):
    pipeline: StagePipeline | None = None
    has_uncalibrated_stage = False  # `needs_calibration` on any pipeline stage

    def __init__(self, config: VllmConfig, kv_cache_config: Any) -> None:
        """Call from a connector hook, which has vLLM's worker on its call stack."""
        self._config, self._model_runner = config, find_model_runner()
        model: torch.nn.Module = self._model_runner.get_model()
        self.model = model
        check_weight_offloading()
        self.lora_manager = LoRAManagerView(self._model_runner) if config.lora_config else None
        self.dtype = config.model_config.dtype
        layers, draft_layers = list_attention_layers(config, model)
        drafter = Drafter(self._model_runner, config) if stores_draft_kv(config) else None
        self.zeroed_draft_layers = [] if drafter else draft_layers  # a blend only zeroes their KV
        num_draft_layers = len(draft_layers) if drafter else 0
        layers += draft_layers[:num_draft_layers]
        for layer in layers:
            check_layer(layer, self.dtype)
        self.attention_layers = layers
        self.attention_specs = [get_attention_spec(layer, config) for layer in layers]
        self.recurrent_layers = list_recurrent_layers(config)
        check_recurrent_layers(self.recurrent_layers, model)
        self.recurrent_specs = [get_recurrent_spec(layer) for layer in self.recurrent_layers]
        self.stage = None
        if config.parallel_config.pipeline_parallel_size > 1:
            check_stage(layers, self.recurrent_layers)
            self.stage = Stage(model, self.dtype)
        indices = {layer.layer_name: index for index, layer in enumerate(layers)}
        targets = {
            index: indices[target_name]
            for index, layer in enumerate(layers)
            if (target_name := get_kv_sharing_target(layer))
        }
        self.kv_cache_group_ids = get_group_ids(kv_cache_config)  # by layer name
        group_ids = {
            index: self.kv_cache_group_ids[name]
            for name, index in indices.items()
            if index not in targets
        }
        self.layout = ModelLayout(self.attention_specs, targets, group_ids, num_draft_layers)
        self._call_model = ModelCaller(
            model, config, layers, targets, self.recurrent_layers, drafter, self.stage
        ).call
        self.device = layers[0].kv_cache.device
        self.max_model_len = config.model_config.max_model_len
        # vLLM has reserved memory for the activations of at most this many tokens.
        limit = config.scheduler_config.max_num_batched_tokens
        is_cpu = self.device.type == "cpu"
        self.max_num_batched_tokens = min(limit, CPU_MAX_NUM_BATCHED_TOKENS) if is_cpu else limit
        self._tp_group = get_tensor_parallel_group()
        pp_rank, tp_size = self.stage.pp_rank if self.stage else 0, self._tp_group.world_size
        self.shard = pp_rank * tp_size + self._tp_group.rank_in_group
        self.is_tensor_parallel = tp_size > 1
        self.is_distributed = self.is_tensor_parallel or self.stage is not None

    @property
    def allows_cuda_graphs(self) -> bool:
        """False if vLLM's own graphs are off, as with `--enforce-eager`.

        With LoRA, a graph would not replay the host's choice of kernels for each mapping.
        On a pipeline stage, it would not read each pass's inputs.
        """
        is_cuda = self.device.type == "cuda"
        return is_cuda and uses_cuda_graphs(self._config) and not (self.lora_manager or self.stage)

    @property
    def needs_calibration(self) -> bool:
        uses_mrope = self._config.model_config.uses_mrope
        return super().needs_calibration or uses_mrope or self.has_uncalibrated_stage

    @property
    def is_compiled(self) -> bool:
        return not self.lora_manager and can_call_compiled(self.model, self._config)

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
        inputs = (token_ids, positions, on_attention, on_recurrent)
        return self._call_model(*inputs, next_token_ids, skip_compiled=not use_compiled)

    def apply_lora(
        self, lora_request: Any, num_tokens: int, num_logits: int = 1
    ) -> AbstractContextManager[object]:
        """`lora_request` is a loaded adapter: the `model` of a `ResolvedLoRA`, or None."""
        if self.lora_manager is None:
            return nullcontext()
        return self.lora_manager.apply(lora_request, num_tokens, num_logits)

    def create_native_prefill(
        self, block_tables: Mapping[int, tuple[Tensor, int]], start: int, end: int
    ) -> NativePrefill:
        return NativePrefill(self._model_runner, self._config, block_tables, start, end)

    def capture_graphs(self) -> AbstractContextManager[object]:
        # Kernels such as Marlin have workspaces for vLLM's stream, which vLLM has locked.
        stream = torch.cuda.current_stream(self.device)
        if stream == torch.cuda.default_stream(self.device):  # CUDA cannot capture this stream
            stream = torch.cuda.Stream(self.device)
        return enter_graph_capture(stream)

    def compute_logits(self, hidden_states: Tensor, lora_request: object = None) -> Tensor | None:
        if self.stage and not self.stage.is_last:
            return None
        with self.apply_lora(lora_request, len(hidden_states), len(hidden_states)):
            return compute_logits(self.model, hidden_states)

    def all_reduce_sum(self, values: Float32Array) -> Float32Array:
        if not (self.is_tensor_parallel and values.size):
            return values
        total = torch.tensor(values)
        torch.distributed.all_reduce(total, group=self._tp_group.cpu_group)
        return total.numpy()
