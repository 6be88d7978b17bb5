"""What the plugin guide promises to authors. `__init__.pyi` lists the names, and each is imported on first use."""

import ast
from importlib import import_module
from pathlib import Path

# lazy_loader reads only stubs whose names are all of their own package, and some of these are of the core's others.
_STUB = ast.parse(Path(__file__).with_suffix(".pyi").read_bytes())
_MODULES = {alias.name: statement.module for statement in _STUB.body for alias in statement.names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"{__name__} has no {name!r}; the helpers for users' files are in omni_io")
    return getattr(import_module(_MODULES[name]), name)
