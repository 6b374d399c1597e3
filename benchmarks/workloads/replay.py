"""Replaying a workload on a real engine, and counting its tokens."""

import os
import tempfile
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from typer.testing import CliRunner

from benchmarks.offline import start_engine
from benchmarks.workloads.workload import Files, Workload
from kvblend.cli import app
from kvblend.clients.offline import TokenCounts, start_vllm
from kvblend.config import Settings
from kvblend.warm.sources import TEXT_SUFFIXES
from tests.utils.engines import LINEAR_COST, OfflineEngine
from tests.utils.models import load_smol_tokenizer, save_tiny_model

_MAX_MODEL_LEN = 2**15


@dataclass(frozen=True)
class Response:
    usage: dict[str, Any]  # empty without kvblend
    num_cached_tokens: int  # `cached_tokens` of vLLM's usage


@dataclass(frozen=True)
class Replay:
    responses: list[Response]
    counts: TokenCounts
    num_warming_tokens: int


def save_workload_model(directory: str) -> str:
    """One layer with one head, since attention over long prompts dominates the run time."""
    heads = {"hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    overrides = heads | {"max_position_embeddings": _MAX_MODEL_LEN}
    return save_tiny_model(directory, overrides=overrides, layers=1)


def start_workload_engine(model: str, *, is_stock: bool) -> AbstractContextManager[OfflineEngine]:
    """Default settings, with a cost profile under which the tiny model blends like a large one."""
    arguments = {"max_model_len": _MAX_MODEL_LEN, "block_size": 32, "kv_cache_memory_bytes": 2**26}
    arguments["use_tqdm_on_load"] = False
    if is_stock:
        return start_engine(model, kv_transfer_config=None, **arguments)
    return start_engine(model, {"learn": Settings().learn}, LINEAR_COST, **arguments)


def tokenize_prompts(workload: Workload) -> list[list[int]]:
    conversations = [request.messages for request in workload.requests]
    tokenizer = load_smol_tokenizer()
    texts = tokenizer.apply_chat_template(conversations, add_generation_prompt=True, tokenize=False)
    return tokenizer(texts, add_special_tokens=False, verbose=False).input_ids


def replay_prompts(
    engine: OfflineEngine, prompts: list[list[int]], stored_files: Files, *, is_busy: bool = False
) -> Replay:
    """Send one request at a time. Unless `is_busy`, background work ends before the next one."""
    from kvblend_vllm.offline.token_counter import TokenCounter

    counter = TokenCounter(engine.llm)
    if stored_files:
        _warm_files(engine, stored_files)
    warming_counts = counter.take_counts()
    if not engine.llm.reset_prefix_cache():
        raise RuntimeError("vLLM could not reset its prefix cache")
    responses = []
    for prompt in prompts:
        (output,) = engine.llm.generate(*engine.make_request(prompt, max_tokens=1), use_tqdm=False)
        usage = (output.kv_transfer_params or {}).get("kvblend", {})
        responses.append(Response(usage, output.num_cached_tokens))
        if not is_busy:
            engine.drain_background_jobs()
    return Replay(responses, counter.take_counts(), warming_counts.total)


def _warm_files(engine: OfflineEngine, files: Files) -> None:
    """Run `kvblend warm` with its default flags, on `engine`."""
    with patch("vllm.LLM", return_value=engine.llm):
        driver = start_vllm("", Settings(), {})
    with (
        tempfile.TemporaryDirectory() as root,
        patch.dict(os.environ, XDG_CACHE_HOME=root),
        patch("kvblend.cli.warm._start_offline_engine", return_value=driver),
        patch.object(driver, "close"),
    ):
        directory = Path(root, "files")
        directory.mkdir()
        for name, text in files.items():
            (directory / name).write_text(text, "utf-8")
        paths = sorted(directory.iterdir())
        # `warm` reads source files only if they are arguments.
        sources = [directory] if all(path.suffix in TEXT_SUFFIXES for path in paths) else paths
        arguments = ["warm", "--offline", *map(str, sources)]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        if result.exit_code:
            raise RuntimeError(f"kvblend warm exited with {result.exit_code}: {result.output}")
