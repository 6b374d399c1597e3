"""The arguments of an engine, before vLLM has built its config from them."""

import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvblend_vllm.compat.common import iterate_stack_locals

# The module of `log_non_default_args`, in vLLM 0.36 and in 0.32.
_ARGUMENT_LOGGERS = ("vllm.entrypoints.common.startup", "vllm.entrypoints.serve.utils.api_utils")


def read_command_line() -> list[str]:
    """This process's unparsed arguments, followed by those in its `--config` file."""
    arguments = sys.argv[1:]
    for argument, next_argument in zip(sys.argv[1:], [*sys.argv[2:], ""], strict=False):
        flag, _, value = argument.partition("=")
        if flag == "--config":
            arguments += _read_config_file(value or next_argument)
    return arguments


def _read_config_file(path: str) -> list[str]:
    try:
        return FlexibleArgumentParser().load_config_file(path) if Path(path).is_file() else []
    except Exception:  # the flag may be another program's, and vLLM reports its own errors
        return []


def find_engine_arguments() -> Any | None:
    """The `EngineArgs` or parsed command line that vLLM is constructing or logging, if any."""
    for value in iterate_stack_locals("self", "args"):
        if {"kv_offloading_size", "kv_transfer_config"} <= getattr(value, "__dict__", {}).keys():
            return value
    return None


def observe_argument_logging(callback: Callable[[], None]) -> None:
    """Call `callback` when vLLM logs an engine's arguments, which precedes building its config."""

    def observe(_: logging.LogRecord) -> bool:
        callback()
        return True

    for name in _ARGUMENT_LOGGERS:
        logging.getLogger(name).addFilter(observe)
