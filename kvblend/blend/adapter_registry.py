"""Discovery of the installed attention adapters."""

from collections.abc import Sequence
from importlib.metadata import EntryPoint, entry_points

import torch

from kvblend.blend.attention import Attention, AttentionSpec
from kvblend.errors import UnsupportedError

ENTRY_POINT_GROUP = "kvblend.attention"


def probe_adapters(
    specs: Sequence[AttentionSpec],
    dtype: torch.dtype,
    device: torch.device,
    adapter_name: str | None = None,
) -> dict[str, type[Attention] | str]:
    """Each installed adapter by name: its class, or the reason why it does not support `specs`.

    Imports the adapters' modules. `adapter_name` restricts the result to one adapter.
    """

    def probe_adapter(entry: EntryPoint) -> type[Attention] | str:
        try:
            adapter = entry.load()
            reasons = [adapter.why_unusable(spec, dtype, device) for spec in set(specs)]
        except Exception as error:  # a broken library must not disable the other adapters
            return f"{entry.value} failed to load: {error!r}"
        return next(filter(None, reasons), adapter)

    entries = entry_points(group=ENTRY_POINT_GROUP)
    return {
        entry.name: probe_adapter(entry) for entry in entries if adapter_name in (None, entry.name)
    }


def list_usable_adapters(
    name: str | None, specs: Sequence[AttentionSpec], dtype: torch.dtype, device: torch.device
) -> list[type[Attention]]:
    """The adapter `name`, or if it is None all that support `specs`, by descending priority."""
    installed_names = ", ".join(sorted(entry_points(group=ENTRY_POINT_GROUP).names))
    unknown_reason = f"there is no such adapter; choose from {installed_names}"
    probe_results = probe_adapters(specs, dtype, device, name) or {str(name): unknown_reason}
    usable_adapters = [
        adapter for adapter in probe_results.values() if not isinstance(adapter, str)
    ]
    if not usable_adapters:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in probe_results.items())
        raise UnsupportedError(f"kvblend setting `attention`: no usable adapter ({reasons})")
    return sorted(usable_adapters, key=lambda adapter: -adapter.priority)
