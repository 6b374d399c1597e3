"""Calls of vLLM's model outside any step: with kvblend's attention, or with vLLM's own."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata

from kvblend.blend.engine import AttentionCallback
from kvblend.blend.recurrent.spec import RecurrentCallback
from kvblend.errors import UnsupportedError
from kvblend.utils import cdiv
from kvblend_vllm.compat.layers import AttentionLayer, create_layer_proxy
from kvblend_vllm.compat.pipeline import Stage
from kvblend_vllm.compat.recurrent import RecurrentLayer, intercept_recurrent_layers
from kvblend_vllm.compat.speculation import Drafter

_BLOCK_TABLE_ALIGNMENT_TOKENS = 128  # as in vLLM's own tables; TRT-LLM kernels require it


class ModelCaller:
    """`Engine.forward` on vLLM's model. It replays none of vLLM's CUDA graphs, and writes no KV."""

    def __init__(
        self,
        model: torch.nn.Module,
        config: VllmConfig,
        layers: Sequence[AttentionLayer],
        kv_sharing_targets: Mapping[int, int],
        recurrent_layers: Sequence[RecurrentLayer],
        drafter: Drafter | None = None,
        stage: Stage | None = None,
    ) -> None:
        """`layers` ends with those of `drafter`."""
        self._recurrent_layers, self._drafter = recurrent_layers, drafter
        self._stage = stage
        self._model, self._config, self._layers = model, config, layers
        self._targets, self._shared_layers = kv_sharing_targets, set(kv_sharing_targets.values())

    def call(
        self,
        token_ids: Tensor,
        positions: Tensor,
        on_attention: AttentionCallback,
        on_recurrent: RecurrentCallback,
        next_token_ids: Tensor,
        *,
        skip_compiled: bool,
    ) -> Tensor:
        """Call the target, and then any drafter. Returns the target's hidden states."""
        shared_kv: dict[int, tuple[Tensor, Tensor]] = {}

        def attend(index: int, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
            if index in self._targets:
                keys, values = shared_kv[self._targets[index]]
            elif keys is None or values is None:
                raise UnsupportedError("kvblend cannot run with attention layers that get no keys")
            elif index in self._shared_layers:  # a compiled model reuses their memory
                shared_kv[index] = keys.clone(), values.clone()
            on_attention(index, queries, keys, values, out)

        proxies = {
            layer.layer_name: create_layer_proxy(layer, partial(attend, index))
            for index, layer in enumerate(self._layers)
        }
        with (
            intercept_recurrent_layers(self._recurrent_layers, on_recurrent) as recurrent_proxies,
            self._use_proxies(proxies | recurrent_proxies, skip_compiled=skip_compiled),
        ):
            output = _call_on_text(self._model, self._config, token_ids, positions, self._stage)
        if self._drafter:
            # Eager, because vLLM may have traced the drafter with other arguments.
            with self._use_proxies(proxies, skip_compiled=True):
                self._drafter.call(token_ids, next_token_ids, positions, output)
        return _get_hidden_states(output)

    def _use_proxies(
        self, proxies: dict[str, Any], *, skip_compiled: bool
    ) -> AbstractContextManager[object]:
        context = create_forward_context(None, self._config, skip_compiled=skip_compiled)
        layers = context.no_compile_layers | proxies
        return override_forward_context(replace(context, no_compile_layers=layers))


class NativePrefill:
    """vLLM's own prefill of positions [start, end) of one sequence, outside any step.

    It uses the model runner's metadata builders as a step does, so it allocates no workspace of its
    own. It is valid until the next instance or the next step, which overwrite their buffers.
    """

    def __init__(
        self,
        model_runner: Any,
        config: VllmConfig,
        block_tables: Mapping[int, tuple[Tensor, int]],
        start: int,
        end: int,
    ) -> None:
        """`block_tables` has a table and its kernel block size, by KV cache group.

        Only those groups' layers can be called. Their blocks must hold the KV before `start`.
        """
        self._config = config
        metadata: dict[str, Any] = {}
        slot_mappings: dict[str, Tensor] = {}
        for group_id, (block_table, block_size) in block_tables.items():
            common = _create_common_metadata(config, block_table, block_size, start, end)
            self._positions = common.positions
            for group in model_runner.attn_groups[group_id]:
                built = group.get_metadata_builder().build(0, common)
                metadata |= dict.fromkeys(group.layer_names, built)
                slot_mappings |= dict.fromkeys(group.layer_names, common.slot_mapping)
        self._context = create_forward_context(
            metadata, config, slot_mapping=slot_mappings, skip_compiled=True
        )

    def attend(self, layer: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Write the KV and attend. All are [num_tokens, num_heads or num_kv_heads, head_size]."""
        with override_forward_context(self._context):
            output = layer.forward(queries.flatten(1), keys.flatten(1), values.flatten(1))
        return output.view(queries.shape)

    def call_model(
        self, model: torch.nn.Module, token_ids: Tensor, stage: Stage | None = None
    ) -> Tensor:
        """The hidden states of the unmodified eager model: [num_tokens, hidden_size]."""
        with override_forward_context(self._context):
            output = _call_on_text(model, self._config, token_ids, self._positions, stage)
        return _get_hidden_states(output)


def _create_common_metadata(
    config: VllmConfig, block_table: Tensor, block_size: int, start: int, end: int
) -> Any:
    device, alignment = block_table.device, _BLOCK_TABLE_ALIGNMENT_TOKENS
    width = cdiv(cdiv(config.model_config.max_model_len, alignment) * alignment, block_size)
    if block_size > alignment:  # a recurrent layer has a further block for each speculative token
        width += config.num_speculative_tokens
    padded_table = torch.zeros(1, width, dtype=torch.int32, device=device)
    num_blocks = cdiv(end, block_size)
    padded_table[0, :num_blocks] = block_table[:num_blocks]
    positions = torch.arange(start, end, device=device)
    block_ids = padded_table[0, positions // block_size].long()
    query_start_loc = torch.tensor([0, end - start], dtype=torch.int32)
    seq_lens = torch.tensor([end], dtype=torch.int32)
    return CommonAttentionMetadata(
        query_start_loc=query_start_loc.to(device),
        query_start_loc_cpu=query_start_loc,
        seq_lens=seq_lens.to(device),
        seq_lens_cpu_upper_bound=seq_lens,
        num_reqs=1,
        num_actual_tokens=end - start,
        max_query_len=end - start,
        max_seq_len=end,
        block_table_tensor=padded_table,
        slot_mapping=block_ids * block_size + positions % block_size,
        positions=positions,
        is_prefilling=torch.tensor([True]),
    )


def _call_on_text(
    model: Any, config: VllmConfig, token_ids: Tensor, positions: Tensor, stage: Stage | None
) -> Any:
    """Call `model` with the arguments that vLLM's runner passes for text.

    A pipeline stage before the last returns its packed intermediate tensors as hidden states.
    """
    model_config, inputs = config.model_config, {"input_ids": token_ids, "inputs_embeds": None}
    if model_config.uses_mrope:  # text has the same position on every axis
        positions = positions.repeat(model_config.mrope_num_dims, 1)
    intermediate_tensors = stage.unpack_inputs(token_ids) if stage else None
    if intermediate_tensors is not None:
        inputs["input_ids"] = None
    elif model_config.is_multimodal_model and model_config.supports_multimodal_inputs:
        inputs["inputs_embeds"] = model.embed_input_ids(token_ids)
        if not getattr(model, "requires_raw_input_tokens", False):
            inputs["input_ids"] = None
    output = model(**inputs, positions=positions, intermediate_tensors=intermediate_tensors)
    return stage.pack_outputs(output) if stage and not stage.is_last else output


def _get_hidden_states(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output  # EAGLE-3 adds other layers' states
