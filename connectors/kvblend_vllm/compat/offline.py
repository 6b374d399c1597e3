"""The internals of vLLM's offline `LLM`."""

from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.triton_utils import HAS_TRITON


def can_replay_traces() -> bool:
    """Without Triton, vLLM 0.32 uses a model runner that lacks `trace_decode_token_ids`."""
    return HAS_TRITON or not hasattr(VllmConfig, "use_v2_model_runner")


def add_request(llm: Any, request_id: str, prompt: dict[str, object], params: Any) -> None:
    """Submit a request to `llm.llm_engine` without running a step."""
    engine = llm.llm_engine
    engine.add_request(request_id, engine.renderer.render_cmpl([prompt])[0], params)


def render_chat(
    llm: Any, messages: list[Any], tools: list[Any] | None, **arguments: Any
) -> list[int]:
    """`arguments` are those of `LLM.chat`. Tools are normalised as a server does."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam

    tools = tools and [ChatCompletionToolsParam.model_validate(tool).model_dump() for tool in tools]
    arguments["tokenization_kwargs"] = {"add_special_tokens": False}
    (engine_input,) = llm._preprocess_chat([messages], tools=tools, **arguments)
    return list(engine_input["prompt_token_ids"])


def observe_scheduled_tokens(llm: Any, on_step: Callable[[int], None]) -> None:
    """Call `on_step` with each step's number of tokens. The engine core must be in this process."""
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    schedule = scheduler.schedule

    def schedule_and_report(*args: Any, **kwargs: Any) -> Any:
        scheduler_output = schedule(*args, **kwargs)
        on_step(scheduler_output.total_num_scheduled_tokens)
        return scheduler_output

    scheduler.schedule = schedule_and_report


def list_scheduler_connectors(llm: Any) -> list[Any]:
    """Of an engine core in this process. Each `MultiConnector` is replaced by its children."""

    def list_leaves(connector: Any) -> list[Any]:
        if isinstance(connector, MultiConnector):
            return [leaf for child in connector._connectors for leaf in list_leaves(child)]
        return [] if connector is None else [connector]

    return list_leaves(llm.llm_engine.engine_core.engine_core.scheduler.connector)


def step_until_idle(llm: Any) -> None:
    """Run an engine core in this process, as one in its own process does between requests."""
    engine_core = llm.llm_engine.engine_core.engine_core
    while engine_core.scheduler.has_requests() or engine_core.batch_queue:
        llm.llm_engine.step()


def shutdown_engine(llm: Any) -> None:
    llm.llm_engine.engine_core.shutdown()
