"""Real vLLM engines for tests: a server in its own process, and an `LLM` in ours."""

import copy
import gc
import json
import os
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from kvblend.planning.cost_model import CostProfile
from tests.utils.servers import find_free_port
from tests.utils.wait import wait_until

IS_NATIVE = version("vllm").endswith("+cpu")
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # The plain-PyTorch platform compiles nothing, and starts sooner if it does not try.
    **({} if IS_NATIVE else {"TORCHDYNAMO_DISABLE": "1"}),
}
# One second for each computed token and nothing else, under which a tiny model's blend wins.
LINEAR_COST = CostProfile(forward_sizes=(1,), forward_seconds=(1,))
_engine_counter = count(1)


def make_transfer_config(**settings):
    return {
        "kv_connector": "KVBlendConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": settings,
    }


@dataclass
class Server:
    url: str
    model: str
    disk_path: str | None
    log_path: Path

    def get_text(self, path):
        with urllib.request.urlopen(self.url + path, timeout=30) as response:
            return response.read().decode()


@contextmanager
def start_server(model, directory, *arguments, environment=None, **settings):
    """`vllm serve` with the connector. Flags that are not in `arguments` keep vLLM's defaults."""
    port = find_free_port()
    server = Server(f"http://127.0.0.1:{port}", model, settings.get("disk_path"), directory / "log")
    command = [
        Path(sys.executable).with_name("vllm"),
        *("serve", model, "--host", "127.0.0.1", "--port", str(port), "--dtype", "float32"),
        *("--kv-transfer-config", json.dumps(make_transfer_config(**settings))),
        *("--kv-cache-memory-bytes", str(2**30), "--gpu-memory-utilization", "0.1", *arguments),
    ]
    with server.log_path.open("w") as log:
        variables = os.environ | ENVIRONMENT | (environment or {})
        variables.pop("VLLM_ENABLE_V1_MULTIPROCESSING", None)
        process = subprocess.Popen(command, stdout=log, stderr=log, env=variables)

    def has_started():
        assert process.poll() is None, server.log_path.read_text()[-6000:]
        return "Application startup complete" in server.log_path.read_text()

    try:
        wait_until(has_started, timeout=540)
        yield server
    finally:
        process.terminate()
        process.wait(60)


@dataclass
class Reply:
    token_ids: list[int]
    logprobs: list[float]
    usage: dict


class OfflineEngine:
    def __init__(self, llm):
        self.llm = llm

    @property
    def scheduler(self):
        return self.llm.llm_engine.engine_core.engine_core.scheduler

    @property
    def num_used_blocks(self):
        block_pool = self.scheduler.kv_cache_manager.block_pool
        return block_pool.num_gpu_blocks - 1 - block_pool.get_num_free_blocks()

    @staticmethod
    def make_request(token_ids, salt=None, max_tokens=4, sampling=None, **options):
        from vllm import SamplingParams

        defaults = {"temperature": 0, "max_tokens": max_tokens, "logprobs": 0, "ignore_eos": True}
        extra_args = {"kv_transfer_params": {"kvblend": options}}
        prompt = {"prompt_token_ids": list(token_ids)} | ({"cache_salt": salt} if salt else {})
        return prompt, SamplingParams(**defaults | (sampling or {}), extra_args=extra_args)

    def generate_batch(self, requests):
        prompts, params = zip(*requests, strict=True)
        replies = []
        for output in self.llm.generate(list(prompts), list(params), use_tqdm=False):
            token_ids, steps = list(output.outputs[0].token_ids), output.outputs[0].logprobs
            logprobs = [step[token].logprob for token, step in zip(token_ids, steps, strict=True)]
            usage = (output.kv_transfer_params or {}).get("kvblend")
            replies.append(Reply(token_ids, logprobs, usage))
        return replies

    def generate(self, token_ids, **options):
        return self.generate_batch([self.make_request(token_ids, **options)])[0]

    def store(self, documents, **options):
        replies = self.generate_batch(
            [
                self.make_request(document, max_tokens=1, store=True, **options)
                for document in documents
            ]
        )
        assert all("document" in reply.usage for reply in replies), replies
        return replies

    def pause(self, mode):
        """As `/pause` does in an engine process. Returns its steps' outputs, by request id."""
        from vllm.v1.core.sched.interface import PauseState

        if mode == "abort":
            llm_engine = self.llm.llm_engine
            llm_engine.abort_request(
                list(llm_engine.output_processor.request_states), internal=True
            )
        self.scheduler.set_pause_state(PauseState["PAUSED_ALL" if mode == "keep" else "PAUSED_NEW"])
        engine_core, outputs = self.llm.llm_engine.engine_core.engine_core, {}
        while self.scheduler.has_requests() or engine_core.batch_queue:
            outputs |= {output.request_id: output for output in self.llm.llm_engine.step()}
        assert self.llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
        return outputs

    def resume(self):
        self.llm.llm_engine.engine_core.engine_core.resume_scheduler()

    def drain_background_jobs(self):
        """Step until no background work is left, as an engine in its own process does."""
        while self.scheduler.has_requests():
            self.llm.llm_engine.step()


@contextmanager
def configure_in_process_vllm():
    with (
        patch.dict(os.environ, ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}),
        # vLLM inspects each new architecture in a new interpreter, which takes 15 s.
        patch("vllm.model_executor.models.registry._run_in_subprocess", lambda call: call()),
        # It also deep-copies the tokenizer for its threads, which takes 1 s. Tests use one thread.
        patch("vllm.tokenizers.hf.copy", SimpleNamespace(copy=copy.copy, deepcopy=lambda x: x)),
    ):
        yield


@contextmanager
def start_offline_engine(model, settings=None, cost_profile=None, **arguments):
    """An eager `LLM` in this process. Only one can exist at a time.

    A `cost_profile` replaces all measured times, which makes the planner's decisions repeatable.
    """
    defaults = {
        "dtype": "float32",
        "enforce_eager": True,
        "max_model_len": 1024,
        "kv_cache_memory_bytes": 2**24,
        "gpu_memory_utilization": 0.05,
        "distributed_executor_backend": "uni",
        "kv_transfer_config": make_transfer_config(
            **{"learn": False, "codec": "lossless"} | (settings or {})
        ),
    }
    with ExitStack() as stack:
        stack.enter_context(configure_in_process_vllm())
        from vllm import LLM
        from vllm.distributed import cleanup_dist_env_and_memory
        from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown

        if cost_profile:
            stack.enter_context(
                patch("kvblend.blend.startup.BlendRuntime.cost_profile", cost_profile)
            )
            stack.enter_context(
                patch("kvblend_vllm.worker.timings.TimingQueue.take_complete", lambda _: [])
            )
        # A full collection takes 0.5 s, and a tiny model's engine leaves little garbage.
        if not Path(model).is_dir() or next(_engine_counter) % 8 == 0:
            stack.callback(gc.collect)
        stack.callback(_call_without_gc, cleanup_dist_env_and_memory)
        stack.callback(ensure_kv_transfer_shutdown)
        llm = _call_without_gc(LLM, model, **defaults | arguments)
        stack.callback(_call_without_gc, llm.llm_engine.engine_core.shutdown)
        yield OfflineEngine(llm)


@contextmanager
def record_batch_sizes(llm):
    """A list that gets the token count of each call of the model, whoever makes it."""
    batch_sizes = []

    def record_call(module, args, kwargs):
        batch_sizes.append(kwargs["positions"].shape[-1])

    (hook,) = llm.apply_model(
        lambda model: model.register_forward_pre_hook(record_call, with_kwargs=True)
    )
    with hook:
        yield batch_sizes


def _call_without_gc(function, *args, **kwargs):
    """vLLM collects garbage a dozen times during start-up and shutdown, which takes seconds."""
    with patch("gc.collect"):
        return function(*args, **kwargs)


def assert_same_output(actual, expected):
    import pytest

    assert actual.token_ids == expected.token_ids
    assert actual.logprobs == pytest.approx(expected.logprobs, abs=2e-3)
