"""Start-up comparisons of kvblend's forward pass with the model's own."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from kvblend.blend.forward import ForwardRequest
from kvblend.blend.recurrent.batch import RecurrentBatch
from kvblend.blend.runner import ForwardRunner
from kvblend.blend.self_check import check_close
from kvblend.blend.timing import run_forward
from kvblend.chunk import TokenIds
from kvblend_transformers.engine import TransformersEngine, refuse_on_error
from kvblend_transformers.stock import StockModel

_NUM_TOKENS = 80  # more than a block of either scan
_NUM_COMPARED_TOKENS = 8
_MIN_LOGPROB = -50  # a model may mask some logits


@torch.inference_mode()
def check_layers(engine: TransformersEngine) -> None:
    """Compare each recurrent and latent layer alone, so that rounding errors do not accumulate."""
    generator = torch.Generator(engine.device).manual_seed(0)

    def draw_tensor(*shape: int) -> Tensor:
        return engine.allocate_tensor(shape).normal_(generator=generator)

    with refuse_on_error("compare the model's layers with kvblend's"):
        if state := engine.create_recurrent_state():
            batch = RecurrentBatch(engine.recurrent_specs)
            batch.prepare([(state, np.arange(_NUM_TOKENS))])
            hidden_states = draw_tensor(1, _NUM_TOKENS, engine.config.hidden_size)
            for index, layer in enumerate(engine.recurrent_layers):
                with layer.intercept(partial(batch.forward, index)):
                    actual = layer.module(hidden_states.clone())
                message = (
                    f"{type(layer.module).__name__} in layer {layer.cache_index} differs from "
                    f"kvblend's {layer.spec.kind} recurrence"
                )
                check_close(engine, None, actual, layer.module(hidden_states.clone()), message)
            batch.finish()
        for module, latent_layer in engine.latent_layers.items():
            latents = draw_tensor(1, 1, _NUM_TOKENS, latent_layer.latent_size)
            rotary_keys = draw_tensor(1, 1, _NUM_TOKENS, latent_layer.rotary_size)
            actual = torch.cat(latent_layer.expand_kv(latents, rotary_keys), -1)
            expected = torch.cat(module.expand_kv(latents, rotary_keys), -1)
            message = f"{type(module).__name__}.expand_kv is not a linear map of the latent"
            check_close(engine, None, actual, expected, message)


@torch.inference_mode()
def check_continuation(
    engine: TransformersEngine, runner: ForwardRunner, model: StockModel, sample_token_ids: TokenIds
) -> None:
    """The model must continue from a cache that kvblend computed as it does from its own."""
    token_ids = np.resize(sample_token_ids, min(_NUM_TOKENS, engine.max_model_len))
    num_cached_tokens = len(token_ids) - _NUM_COMPARED_TOKENS
    sequence, builder = engine.allocate_cache(num_cached_tokens), engine.cache_builder

    def center_logprobs(logprobs: Tensor) -> Tensor:
        logprobs = logprobs.clamp(min=_MIN_LOGPROB)
        return logprobs - logprobs.mean(-1, keepdim=True)

    with refuse_on_error("continue from kvblend's cache"):
        for positions in np.array_split(np.arange(num_cached_tokens), 2):
            run_forward(runner, ForwardRequest(sequence, token_ids[positions], positions))
        actual, expected = (
            center_logprobs(model.compute_logprobs(token_ids, cache, _NUM_COMPARED_TOKENS))
            for cache in (builder.build(sequence, num_cached_tokens), builder.create_empty())
        )
    message = "the model's logits after kvblend's prefill differ from those after its own"
    check_close(engine, None, actual, expected, message, quantile=0.5, is_deep=True)
