"""Selection of the execution mode: CUDA graphs, the compiled model, or eager."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kvblend.blend.forward import ForwardRequest, Scoring
from kvblend.blend.graphs import CudaGraphCapture, get_capture_sizes
from kvblend.blend.runner import ForwardRunner
from kvblend.blend.self_check import NUM_SHALLOW_LAYERS, check_close
from kvblend.blend.sequence import SequenceCache
from kvblend.blend.timing import measure_forward, run_forward
from kvblend.chunk import TokenIds
from kvblend.device import synchronize

logger = logging.getLogger(__name__)

# On a GPU, the short requests of the check are padded, and the long one fills its graph exactly.
_CPU_NUM_TOKENS, _DEVICE_NUM_TOKENS = 40, 357
_NUM_FIRST_TOKENS, _NUM_LAST_TOKENS = 5, 8
_SHALLOW_KV = "first layers' keys and values"
_NUM_TIMED_TOKENS, _NUM_ROUNDS = 4, 6  # the modes differ in their fixed cost


def select_execution_mode(
    runner: ForwardRunner, scratch: SequenceCache, token_ids: TokenIds
) -> None:
    """Set `runner.executor` to the fastest mode whose results equal those of the eager mode.

    Overwrites `scratch`.
    """
    engine, executor = runner.engine, runner.executor
    can_capture = engine.allows_cuda_graphs and executor.is_capturable
    if not (engine.is_compiled or can_capture):
        return
    token_ids = token_ids[: _CPU_NUM_TOKENS if engine.device.type == "cpu" else _DEVICE_NUM_TOKENS]
    expected = _compute_results(runner, scratch, token_ids)
    best_seconds = measure_forward(runner, scratch, token_ids[:_NUM_TIMED_TOKENS], _NUM_ROUNDS)

    def try_mode(name: str, enable: Callable[[], None]) -> bool:
        nonlocal best_seconds
        try:
            enable()
            for result_name, actual in _compute_results(runner, scratch, token_ids).items():
                error_message = f"the {result_name} differ from those of the eager mode"
                is_deep = result_name != _SHALLOW_KV
                check_close(
                    engine,
                    scratch.groups[0],
                    actual,
                    expected[result_name],
                    error_message,
                    quantile=0.5,
                    is_deep=is_deep,
                )
            seconds = measure_forward(runner, scratch, token_ids[:_NUM_TIMED_TOKENS], _NUM_ROUNDS)
        except Exception as error:
            logger.warning("kvblend does not use %s: %r", name, error)
            return False
        comparison = f"{1e3 * seconds:.1f} ms per forward pass, versus {1e3 * best_seconds:.1f} ms"
        is_faster = seconds < best_seconds
        logger.info("kvblend %s %s: %s", "uses" if is_faster else "does not use", name, comparison)
        best_seconds = min(seconds, best_seconds)
        return is_faster

    def capture_graphs() -> None:
        capture = CudaGraphCapture()
        with engine.capture_graphs():
            executor.capture_graphs(
                scratch, get_capture_sizes(engine.max_num_batched_tokens), capture
            )
        synchronize(engine.device)
        capture.warm_up()

    if engine.is_compiled:
        executor.is_compiled = try_mode(
            "the compiled model", lambda: setattr(executor, "is_compiled", True)
        )
    if can_capture and not try_mode("CUDA graphs", capture_graphs):
        executor.release_graphs()


def _compute_results(
    runner: ForwardRunner, scratch: SequenceCache, token_ids: TokenIds
) -> dict[str, Tensor]:
    """Zero `scratch` and run each kind of request. Each result is [..., num_tokens, size]."""
    engine, positions = runner.engine, np.arange(len(token_ids))
    for group, pages in zip(engine.layout.groups, scratch.groups, strict=True):
        spec, block_offsets = group.specs[0], pages.get_block_offsets(positions)
        zeros = engine.allocate_tensor((len(positions), spec.kv_heads, spec.head_size)).zero_()
        for layer in range(len(group.layers)):
            pages.write(layer, block_offsets, zeros, zeros)
    scoring = Scoring(0, torch.zeros(len(token_ids), device=engine.device))
    hidden_states: list[Tensor] = []
    full_request = ForwardRequest(scratch, token_ids, positions)
    attention_only = replace(scratch, recurrent=None)  # no segment leads to the last tokens
    last_tokens_arguments = (
        attention_only,
        token_ids[-_NUM_LAST_TOKENS:],
        positions[-_NUM_LAST_TOKENS:],
    )
    for request in (
        full_request[:_NUM_FIRST_TOKENS],
        full_request[_NUM_FIRST_TOKENS:],
        ForwardRequest(*last_tokens_arguments, scoring=scoring),
        ForwardRequest(*last_tokens_arguments, on_hidden_states=hidden_states.append),
    ):
        run_forward(runner, request)
    tensors = scratch.copy_to(0, engine.allocate_kv(len(token_ids)))
    kvs = {name: kv.transpose(2, 3).flatten(3) for name, kv in tensors.items()}
    return {
        _SHALLOW_KV: next(iter(kvs.values()))[:NUM_SHALLOW_LAYERS],
        **{f"keys and values in `{name}`": kv for name, kv in kvs.items()},
        "attention scores": scoring.scores[None],
        "hidden states": torch.cat(hidden_states),
    }
