"""Temporary changes to a model's modules."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def override_attribute(instance: object, name: str, value: object) -> Iterator[None]:
    """Within the block, `instance` has this attribute. Its class is not changed."""
    attributes = vars(instance)
    original = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(original)
