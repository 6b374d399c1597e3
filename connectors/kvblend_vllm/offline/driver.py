"""The `Driver` protocol, implemented with vLLM's offline `LLM`."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import count

import msgspec
import psutil
import vllm
from jinja2 import TemplateError

from kvblend.clients.offline import (
    NUM_TOP_LOGPROBS,
    Chat,
    Completion,
    CompletionRequest,
    Message,
    TokenCounts,
)
from kvblend.config import Settings
from kvblend.errors import ConfigError, KVBlendError
from kvblend.usage import Usage
from kvblend_vllm.compat.common import get_device_name, get_device_type
from kvblend_vllm.compat.offline import add_request, render_chat, shutdown_engine
from kvblend_vllm.offline import forced_decoding
from kvblend_vllm.offline.token_counter import TokenCounter

_MAX_CPU_CACHE_BYTES = 4 * 2**30
_MEMORY_ARGUMENTS = {"kv_cache_memory_bytes", "gpu_memory_utilization"}


class OfflineVllm:
    def __init__(
        self,
        model: str,
        settings: Settings,
        arguments: Mapping[str, object],
        *,
        scoring: bool,
        counting: bool,
    ) -> None:
        raw_settings = msgspec.to_builtins(settings)
        if settings.host_gib == Settings().host_gib:
            del raw_settings["host_gib"]  # its default depends on the engine's number of workers
        connector = {
            "kv_connector": "KVBlendConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": raw_settings,
        }
        defaults: dict[str, object] = {"use_tqdm_on_load": False}
        if get_device_type() == "cpu":
            defaults |= _get_cpu_memory_arguments(arguments)
        if scoring:
            defaults |= {"max_logprobs": NUM_TOP_LOGPROBS} | forced_decoding.get_engine_arguments()
        try:
            self._llm = vllm.LLM(model, kv_transfer_config=connector, **{**defaults, **arguments})
        except (TypeError, ValueError, OSError, RuntimeError) as error:
            raise ConfigError(f"vLLM did not start: {error}") from None
        self._engine = self._llm.llm_engine
        self._request_counter = count()
        self._token_counter = TokenCounter(self._llm) if counting else None
        config = self._engine.model_config
        self.tokenizer = self._llm.get_tokenizer()
        self.max_model_len = config.max_model_len
        self.vocab_size = config.get_vocab_size()
        self.block_size = self._engine.vllm_config.cache_config.block_size
        dtype = str(config.dtype).removeprefix("torch.")
        self.description = f"vLLM {vllm.__version__}, {dtype}, {get_device_name()}"

    def apply_chat_template(self, messages: Sequence[Message]) -> list[int]:
        if not getattr(self.tokenizer, "chat_template", True):
            return self.tokenizer.encode("".join(f"{message.content}\n" for message in messages))
        try:
            return self.tokenizer.apply_chat_template(
                [asdict(message) for message in messages],
                add_generation_prompt=True,
                enable_thinking=False,
                tokenize=True,
                return_dict=False,
            )
        except TemplateError as error:
            first, second, *rest = messages
            if first.role != "system":
                raise ConfigError(f"the model's chat template failed: {error}") from None
            # Some templates refuse a system message.
            merged = Message(second.role, f"{first.content}\n\n{second.content}")
            return self.apply_chat_template([merged, *rest])

    def render_chat(self, chat: Chat) -> list[int]:
        try:
            return render_chat(self._llm, **asdict(chat))
        except Exception as error:  # a chat template can raise any exception
            raise ConfigError(f"cannot apply the model's chat template: {error}") from None

    def take_token_counts(self) -> TokenCounts:
        assert self._token_counter, "the engine was started without `counting`"
        return self._token_counter.take_counts()

    def complete(self, requests: Sequence[CompletionRequest]) -> list[Completion]:
        request_ids = [str(next(self._request_counter)) for _ in requests]
        all_params = [_make_sampling_params(request) for request in requests]
        first_token_seconds: dict[str, float] = {}
        outputs = {}
        start = time.perf_counter()
        for request_id, request, params in zip(request_ids, requests, all_params, strict=True):
            prompt: dict[str, object] = {"prompt_token_ids": list(request.prompt_token_ids)}
            if request.cache_salt is not None:
                prompt["cache_salt"] = request.cache_salt
            add_request(self._llm, request_id, prompt, params)
        while self._engine.has_unfinished_requests():
            for output in self._engine.step():
                outputs[output.request_id] = output
                if output.outputs[0].token_ids:
                    first_token_seconds.setdefault(output.request_id, time.perf_counter() - start)
        return [
            _make_completion(outputs[request_id], first_token_seconds.get(request_id))
            for request_id in request_ids
        ]

    def reset_prefix_cache(self) -> None:
        if not self._engine.reset_prefix_cache():
            raise KVBlendError("vLLM could not reset its prefix cache: some blocks are in use")

    def close(self) -> None:
        shutdown_engine(self._llm)


def _make_sampling_params(request: CompletionRequest) -> vllm.SamplingParams:
    forced_token_ids = list(request.forced_token_ids)
    extra_args = {"kv_transfer_params": {"kvblend": msgspec.to_builtins(request.options)}}
    return vllm.SamplingParams(
        temperature=0,
        max_tokens=len(forced_token_ids) or request.max_tokens,
        stop_token_ids=list(request.stop_token_ids or ()),
        ignore_eos=request.stop_token_ids is None,
        detokenize=False,
        logprobs=NUM_TOP_LOGPROBS if request.return_distributions else None,
        flat_logprobs=True,
        **forced_decoding.get_sampling_arguments(forced_token_ids, extra_args),
    )


def _make_completion(output: vllm.RequestOutput, first_token_seconds: float | None) -> Completion:
    choice = output.outputs[0]
    if first_token_seconds is None or not output.kv_transfer_params:
        raise KVBlendError(f"vLLM ended a request without a result: {choice.finish_reason}")
    distributions = [
        {token_id: entry.logprob for token_id, entry in step.items()}
        for step in choice.logprobs or ()
    ]
    usage = msgspec.convert(output.kv_transfer_params["kvblend"], Usage)
    num_cached_tokens = output.num_cached_tokens or 0
    return Completion(
        list(choice.token_ids), distributions, first_token_seconds, num_cached_tokens, usage
    )


def _get_cpu_memory_arguments(arguments: Mapping[str, object]) -> dict[str, object]:
    """On a CPU, vLLM takes 90% of RAM by default, which leaves none for the host tier."""
    if _MEMORY_ARGUMENTS & arguments.keys() or "VLLM_CPU_KVCACHE_SPACE" in os.environ:
        return {}
    num_bytes = min(psutil.virtual_memory().available // 4, _MAX_CPU_CACHE_BYTES)
    return {"kv_cache_memory_bytes": num_bytes, "max_model_len": -1}  # -1: the most that fits
