"""Changes what a library does: by setting its switches for a while, safely under threads, or by a subclass."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass
class _Override:
    """An attribute that `switched` has set."""

    original: object
    values: dict[object, object] = field(default_factory=dict)  # by the block that asked for each, oldest first


_overrides: dict[tuple[int, str], _Override] = {}  # by the owner's id and the attribute's name
_overrides_lock = threading.RLock()


@contextmanager
def switched(owner: object, **values: object) -> Iterator[None]:
    """Set attributes for a while. Where blocks overlap on several threads, the last to end restores the old value."""
    with ExitStack() as stack:
        for name, value in values.items():
            stack.enter_context(_switched_attribute(owner, name, value))
        yield


@contextmanager
def _switched_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    key = (id(owner), name)
    block = object()
    with _overrides_lock:
        override = _overrides.get(key) or _Override(getattr(owner, name))
        setattr(owner, name, value)
        override.values[block] = value
        _overrides[key] = override
    try:
        yield
    finally:
        with _overrides_lock:
            del override.values[block]
            if override.values:
                setattr(owner, name, list(override.values.values())[-1])
            else:
                del _overrides[key]
                setattr(owner, name, override.original)


def subclass_with(stock: type, **members: object) -> Any:
    """A subclass with other members. It keeps the class's name and module, by which the libraries look things up."""
    return type(stock.__name__, (stock,), {"__module__": stock.__module__, **members})
