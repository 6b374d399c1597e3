"""The refusal of `--kv-offloading-size`, with which vLLM overwrites `kv_connector`.

No connector hook runs after that, and the config keeps no trace of the original name. The plugin
therefore checks the arguments themselves, before vLLM builds its config.
"""

import re
from functools import cache

from kvblend.errors import UnsupportedError
from kvblend_vllm.compat.arguments import (
    find_engine_arguments,
    observe_argument_logging,
    read_command_line,
)
from kvblend_vllm.compat.connectors import CONNECTOR_NAME

# vLLM accepts underscores, and any unambiguous prefix of a flag.
_OFFLOADING_FLAG = re.compile(r"--kv[-_]offloading[-_]s(i|iz|ize)?(=|$)")
_MESSAGE = (
    "kvblend cannot run with --kv-offloading-size: vLLM would replace KVBlendConnector with an "
    "offloading connector, which could also serve blended blocks as exact ones; remove the flag "
    "(kvblend's host_gib setting keeps documents in host memory)"
)


def check_engine_arguments() -> None:
    """Call when vLLM loads the plugin. It also covers engines that this process creates later."""
    arguments = read_command_line()
    has_connector = any(CONNECTOR_NAME in argument for argument in arguments)
    if has_connector and any(map(_OFFLOADING_FLAG.match, arguments)):
        raise UnsupportedError(_MESSAGE)
    _check_current_engine()
    _observe_later_engines()


def _check_current_engine() -> None:
    arguments = find_engine_arguments()
    if arguments is None or arguments.kv_offloading_size is None:
        return
    if CONNECTOR_NAME in repr(arguments.kv_transfer_config):  # also under `MultiConnector`
        raise UnsupportedError(_MESSAGE)


@cache
def _observe_later_engines() -> None:
    observe_argument_logging(_check_current_engine)
