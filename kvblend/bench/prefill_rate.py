"""A model's prefill rate in tokens per second: measured on a server, or estimated from FLOPs."""

import secrets
import time
from collections.abc import Callable

import numpy as np
import torch

from kvblend.chunk import TokenIds
from kvblend.clients.defaults import DEFAULT_TIMEOUT_SECONDS
from kvblend.clients.server import Client
from kvblend.clients.transport import JsonTransport
from kvblend.device import synchronize

PROMPT_TOKENS = 4096
_NUM_ROUNDS = 3
_MIN_MATMUL_SECONDS = 0.02
_MATMUL_SIZES = (256, 512, 1024, 2048, 4096, 8192)


def measure_server_rate(
    url: str, api_key: str | None, token_ids: TokenIds
) -> tuple[float, str, int]:
    """(rate, served model, prompt tokens). The server need not run kvblend.

    Each prompt repeats `token_ids` under a new `cache_salt`, so that no cache has any of it.
    """
    client = Client(url, api_key)
    transport = JsonTransport(url, api_key, DEFAULT_TIMEOUT_SECONDS)
    model = client.get_model().id
    num_tokens = min(PROMPT_TOKENS, client.get_max_model_len(model) - 1)
    body: dict[str, object] = {
        "model": model,
        "prompt": np.resize(token_ids, num_tokens).tolist(),
        "max_tokens": 1,
        "kv_transfer_params": {"kvblend": {"enabled": False}},
    }

    def send_prompt() -> None:
        transport.post("/v1/completions", body | {"cache_salt": secrets.token_hex(16)}, dict)

    return num_tokens / _time_fastest_call(send_prompt), model, num_tokens


def measure_matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs per second, of the best square size. Sizes grow until one takes long enough."""
    rates = []
    for size in _MATMUL_SIZES:
        matrix = torch.randn(size, size, device=device, dtype=dtype)

        def multiply(matrix: torch.Tensor = matrix) -> None:
            torch.nn.functional.linear(matrix, matrix)
            synchronize(device)

        seconds = _time_fastest_call(multiply)
        rates.append(2 * size**3 / seconds)
        if seconds >= _MIN_MATMUL_SECONDS:
            break
    return max(rates)


def _time_fastest_call(call: Callable[[], None]) -> float:
    """The fastest call excludes warm-up, and has waited least for other work."""
    durations = []
    for _ in range(_NUM_ROUNDS):
        start = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start)
    return min(durations)
