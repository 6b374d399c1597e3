"""Forced decoding.

vLLM has `trace_decode_token_ids` for it. `ForcedDecodingProcessor` serves only vLLM 0.32 without
Triton, whose model runner lacks that option.
"""

from typing import Any

from kvblend_vllm.compat.offline import can_replay_traces


def get_engine_arguments() -> dict[str, object]:
    """The arguments of `LLM` that enable `get_sampling_arguments`."""
    if can_replay_traces():
        return {"enable_trace_replay": True}
    return {"logits_processors": [f"{__package__}.logits_processor:ForcedDecodingProcessor"]}


def get_sampling_arguments(
    forced_token_ids: list[int], extra_args: dict[str, Any]
) -> dict[str, object]:
    """The arguments of `SamplingParams` that force the output, with `extra_args` merged in."""
    if can_replay_traces():
        return {"trace_decode_token_ids": forced_token_ids or None, "extra_args": extra_args}
    return {"extra_args": extra_args | {"forced_token_ids": forced_token_ids}}
