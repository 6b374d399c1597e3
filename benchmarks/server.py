"""A `vllm serve` process on loopback, and timed requests to it."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp

_START_TIMEOUT_SECONDS = 900
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_SERVER_DEV_MODE": "1",  # adds /reset_prefix_cache
}
_JSON = {"Content-Type": "application/json"}


@dataclass
class Reply:
    seconds: float
    usage: dict  # kvblend's counts; empty from stock vLLM
    top_logprobs: dict | None  # of the first token


class Server:
    def __init__(self, session, log_path, has_connector):
        self._session, self.log_path, self._has_connector = session, log_path, has_connector

    def _encode_body(self, prompt, max_tokens, options, **fields):
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        if options and self._has_connector:
            body["kv_transfer_params"] = {"kvblend": options}
        return json.dumps(body | fields).encode()

    async def complete(self, prompt, max_tokens=1, logprobs=None, **options):
        """`prompt` is token ids. The time runs from sending the body to reading the reply."""
        body = self._encode_body(prompt, max_tokens, options, logprobs=logprobs)
        start = time.perf_counter()
        async with self._session.post("/v1/completions", data=body, headers=_JSON) as response:
            content = await response.read()
        seconds = time.perf_counter() - start
        if response.status != 200:
            raise RuntimeError(f"HTTP {response.status}: {content[:500]}")
        reply = json.loads(content)
        usage = (reply.get("kv_transfer_params") or {}).get("kvblend", {})
        top = reply["choices"][0]["logprobs"]["top_logprobs"][0] if logprobs else None
        return Reply(seconds, usage, top)

    async def stream_token_times(self, prompt, max_tokens):
        """Yields the time at which each token arrives."""
        body = self._encode_body(prompt, max_tokens, {}, stream=True)
        async with self._session.post("/v1/completions", data=body, headers=_JSON) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    yield time.perf_counter()

    async def reset_prefix_cache(self):
        """It also empties kvblend's device tier. vLLM refuses while a block is in use."""
        for _ in range(200):
            async with self._session.post("/reset_prefix_cache") as response:
                response.raise_for_status()
                if (json.loads(await response.read() or "{}")).get("success", True):
                    return
            await asyncio.sleep(0.05)
        raise RuntimeError("vLLM did not reset its prefix cache")

    async def read_metric(self, name):
        async with self._session.get("/metrics") as response:
            values = re.findall(rf"^vllm:kvblend_{name}\S* (\S+)$", await response.text(), re.M)
        return sum(map(float, values))


@asynccontextmanager
async def start_server(checkpoint, log_path, flags, settings=None):
    """With `settings` of None, it is stock vLLM without the connector."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(checkpoint)]
    command += ["--host", "127.0.0.1", "--port", str(port), *flags]
    if settings is not None:
        transfer = {"kv_connector": "KVBlendConnector", "kv_role": "kv_both"}
        transfer["kv_connector_extra_config"] = settings
        command += ["--kv-transfer-config", json.dumps(transfer)]
    with log_path.open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | _ENVIRONMENT)
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    try:
        while "Application startup complete" not in (text := log_path.read_text()):
            if process.poll() is not None or time.monotonic() > deadline:
                errors = [line for line in text.splitlines() if "Error" in line]
                raise RuntimeError("\n".join([f"vLLM did not start; see {log_path}", *errors[:5]]))
            await asyncio.sleep(0.2)
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:
            yield Server(session, log_path, settings is not None)
    finally:
        process.terminate()
        process.wait()
