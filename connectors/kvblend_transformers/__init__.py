"""kvblend on a Hugging Face model."""

from typing import TYPE_CHECKING

from kvblend_transformers.check import check_model

if TYPE_CHECKING:
    from kvblend_transformers.blender import KVBlend, Prefill

__all__ = ["KVBlend", "Prefill", "check_model"]


def __getattr__(name: str) -> object:
    """Transformers' modeling code takes seconds to import, and the config check needs none."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvblend_transformers import blender

    return getattr(blender, name)
