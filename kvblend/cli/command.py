"""Argument checks that apply to every command."""

import os
from collections import Counter
from typing import Any

from typer.core import TyperCommand

from kvblend.cli.common import exit_on_error
from kvblend.errors import ConfigError

# An empty instruction is valid, and vLLM reads an empty API key as none.
_EMPTY_ALLOWED_PARAMETERS = {"instruction", "api_key"}
# The parser keeps the last value of a repeated flag, which would ignore the other selections.
_SINGLE_VALUE_FLAGS = {
    *("--cache-salt", "--tenant", "--tenant-id", "--model", "--name", "--file", "--field"),
    *("--disk-path", "--redis-url", "--store-url"),
}


class StrictCommand(TyperCommand):
    """Rejects empty values and repeated selectors.

    An unset shell variable expands to an empty value, which would otherwise select the default
    tenant, the working directory or fewer tiers. The check precedes type conversion, since
    `Path("")` equals `Path(".")`.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        raw_values, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        if not raw_values.get("help"):
            num_occurrences = Counter(parameter.name for parameter in occurrences)
            with exit_on_error():
                for parameter in self.params:
                    name = parameter.name or ""
                    _check_parameter(parameter, raw_values.get(name), num_occurrences[name])
        return super().parse_args(ctx, args)


def check_variable_not_empty(name: str) -> None:
    if not os.environ.get(name, "unset").strip():
        raise ConfigError(f"{name} is empty; give it a value, or unset it")


def _check_parameter(parameter: Any, raw_value: object, num_occurrences: int) -> None:
    if parameter.name in _EMPTY_ALLOWED_PARAMETERS:
        return
    is_option = parameter.param_type_name == "option"
    label = "/".join(parameter.opts) if is_option else f"the {parameter.name} argument"
    for value in raw_value if isinstance(raw_value, list | tuple) else [raw_value]:
        if isinstance(value, str) and not value.strip():
            raise ConfigError(f"{label} is empty" + is_option * "; give it a value, or omit it")
    if num_occurrences > 1 and not parameter.multiple and parameter.opts[0] in _SINGLE_VALUE_FLAGS:
        raise ConfigError(f"{label} takes one value, got {num_occurrences}")
    if parameter.envvar and not num_occurrences:
        check_variable_not_empty(parameter.envvar)
