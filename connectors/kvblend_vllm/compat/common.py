"""vLLM's internals that every process uses."""

import inspect
from collections.abc import Iterator
from typing import Any

from vllm import __version__
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.tokenizers import cached_tokenizer_from_config

from kvblend.matching.namespace import Tokenizer

logger = init_logger("vllm.kvblend")

TESTED_VERSIONS = ("0.32.", "0.36.")


def is_tested_version() -> bool:
    return __version__.startswith(TESTED_VERSIONS)


def warn_if_untested() -> None:
    if not is_tested_version():
        logger.warning(
            "kvblend is untested on vLLM %s; it runs because its self-check passed", __version__
        )


def iterate_stack_locals(*names: str) -> Iterator[Any]:
    """The values of the local variables with these names on the call stack, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield from (frame.f_locals[name] for name in names if name in frame.f_locals)
        frame = frame.f_back


def get_device_type() -> str:
    return current_platform.device_type


def get_device_name() -> str:
    return "CPU" if current_platform.is_cpu() else current_platform.get_device_name()


def load_tokenizer(config: VllmConfig) -> Tokenizer:
    return cached_tokenizer_from_config(config.model_config)
