"""A Hugging Face causal language model as an engine."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel

from kvblend.blend.engine import (
    CPU_MAX_NUM_BATCHED_TOKENS,
    AttentionCallback,
    Engine,
    zero_recurrent_output,
)
from kvblend.blend.layout import ModelLayout
from kvblend.blend.recurrent.spec import RecurrentCallback
from kvblend.errors import KVBlendError, UnsupportedError
from kvblend_transformers.attention import (
    AttentionCall,
    AttentionFunction,
    AttentionLayer,
    intercept_attention,
    parse_attention_calls,
    supply_positions,
    takes_positions_from_cache,
)
from kvblend_transformers.cache import CacheBuilder
from kvblend_transformers.latent import LatentLayer, is_latent_layer
from kvblend_transformers.layers import (
    SUPPORTED_LAYER_TYPES,
    get_field,
    has_mrope,
    list_declared_layer_types,
)
from kvblend_transformers.recurrent import RecurrentLayer, is_recurrent_layer


@contextmanager
def refuse_on_error(action: str) -> Iterator[None]:
    """A module that departs from the interfaces that kvblend expects can raise any type."""
    try:
        yield
    except KVBlendError, torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise UnsupportedError(f"cannot {action}: {type(error).__name__}: {error}") from error


def _find_decoder(model: Any) -> Any:
    """The language model without its head. `get_decoder` returns Llama 4's with the head."""
    decoder = model.get_decoder()
    if not isinstance(decoder, GenerationMixin):
        return decoder
    children = (child for child in decoder.children() if isinstance(child, PreTrainedModel))
    return next(children, decoder)


class TransformersEngine(Engine):
    """A forward pass replaces the model's attention function, so it is not thread-safe."""

    def __init__(self, model: Any, max_positions: int | None = None) -> None:
        self._decoder = _find_decoder(model)
        self.config = config = model.config.get_text_config()
        self.dtype, self.device = model.dtype, model.device
        self.max_num_batched_tokens = (
            CPU_MAX_NUM_BATCHED_TOKENS if self.device.type == "cpu" else 8192
        )
        if len({parameter.device for parameter in model.parameters()}) > 1:
            raise UnsupportedError("the model has parameters on more than one device")
        # Without this flag, a class may use the interface but omit some arguments from its calls.
        self.declares_attention_interface = getattr(model, "_supports_attention_backend", False)
        if not (self.declares_attention_interface or self._decoder._can_set_attn_implementation()):
            raise UnsupportedError("the model does not use transformers' attention interface")
        if unsupported := set(list_declared_layer_types(config)) - SUPPORTED_LAYER_TYPES:
            raise UnsupportedError(f"the model has {', '.join(sorted(unsupported))} layers")
        self.max_model_len = max_positions or get_field(config, "max_position_embeddings")
        if not self.max_model_len:
            raise UnsupportedError("the model has no max_position_embeddings; pass max_positions")
        modules = list(self._decoder.modules())
        with torch.inference_mode(), refuse_on_error("intercept the model's layers"):
            self._position_modules = list(filter(takes_positions_from_cache, modules))
            self.latent_layers = {
                module: LatentLayer(module, self.dtype, self.device)
                for module in filter(is_latent_layer, modules)
            }
            self.recurrent_layers = list(map(RecurrentLayer, filter(is_recurrent_layer, modules)))
            layers = self._trace_attention_layers()
        self.attention_specs = [layer.spec for layer in layers]
        self.recurrent_specs = [layer.spec for layer in self.recurrent_layers]
        targets = (layer.kv_sharing_target for layer in layers)
        self.layout = ModelLayout(
            self.attention_specs,
            {index: target for index, target in enumerate(targets) if target is not None},
        )
        self.cache_builder = CacheBuilder(config, layers, self.recurrent_layers)

    @property
    def needs_calibration(self) -> bool:
        return super().needs_calibration or has_mrope(self.config)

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
        layer_indices = count()

        def attend(call: AttentionCall) -> Tensor:
            def attend_to_cache(queries: Tensor) -> Tensor:
                out = queries.new_empty(queries.shape)
                on_attention(next(layer_indices), queries, call.keys, call.values, out)
                return out

            if latent_layer := self.latent_layers.get(call.module):
                return latent_layer.attend(call.queries, attend_to_cache)
            return attend_to_cache(call.queries)

        return self._call_decoder(token_ids, positions, attend, on_recurrent, needs_masks=False)

    def _call_decoder(
        self,
        token_ids: Tensor,
        positions: Tensor,
        attend: AttentionFunction,
        on_recurrent: RecurrentCallback,
        *,
        needs_masks: bool,
    ) -> Tensor:
        with ExitStack() as stack:
            stack.enter_context(intercept_attention(self.config, needs_masks=needs_masks))
            for module in self._position_modules:
                stack.enter_context(supply_positions(module, positions))
            for latent_layer in self.latent_layers.values():
                stack.enter_context(latent_layer.skip_expansion())
            for index, layer in enumerate(self.recurrent_layers):
                stack.enter_context(layer.intercept(partial(on_recurrent, index)))
            return self._decoder(
                input_ids=token_ids[None],
                position_ids=positions[None],
                use_cache=False,
                kvblend_attend=attend,
            ).last_hidden_state[0]

    def _trace_attention_layers(self) -> list[AttentionLayer]:
        calls: list[AttentionCall] = []

        def record_call(call: AttentionCall) -> Tensor:
            calls.append(call)
            if latent_layer := self.latent_layers.get(call.module):
                return latent_layer.attend(call.queries, torch.zeros_like)
            return call.queries.new_zeros(*call.queries.shape[:2], call.values.shape[2])

        zero = torch.zeros(1, dtype=torch.long, device=self.device)
        self._call_decoder(zero, zero, record_call, zero_recurrent_output, needs_masks=True)
        return parse_attention_calls(calls, self.config, self.max_model_len)
