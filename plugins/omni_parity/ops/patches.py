"""Finds torch functions that some library has replaced, so that each is checked as one op against torch's own.

Else only the ops inside the replacement would be seen, and each of those may be right.
"""

import inspect
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from omni_core import switched
from omni_core.sdk import as_one_op

_TORCH = str(Path(torch.__file__).parent) + "/"
_changing = threading.Lock()
_users = 0
_replaced: list[tuple[Any, str, Any]] = []


@cache
def _own_functional() -> dict[str, Any]:
    """Its source, run again. A built-in function can be given its docstring only once."""
    namespace: dict[str, Any] = {"__name__": F.__name__, "_undocumented": lambda function, _: function}
    exec(compile(inspect.getsource(F).replace("_add_docstr(", "_undocumented("), F.__file__, "exec"), namespace)
    return namespace


def _is_foreign(function: Any) -> bool:
    if inspect.isfunction(function):
        return not function.__code__.co_filename.startswith(_TORCH)
    return callable(function) and type(function).__module__ != "builtins" and not inspect.isclass(function)


@cache
def _places() -> list[tuple[Any, str]]:
    builtins = [name for name in dir(torch._C._VariableFunctions) if name in vars(torch) and "rand" not in name]
    functional = [name for name, value in vars(F).items() if name.islower() and callable(value)]
    return [(owner, name) for owner, names in ((F, functional), (torch, builtins)) for name in names if name[0] != "_"]


@contextmanager
def patches_as_ops() -> Iterator[None]:
    global _users
    with _changing:
        _users += 1
        for owner, name in _places() if _users == 1 else ():
            if _is_foreign(patch := vars(owner)[name]):
                own = _own_functional().get(name) if owner is F else getattr(torch._C._VariableFunctions, name)
                if own is not None and own is not patch:
                    op = as_one_op(name, patch, own)
                    vars(op)["path"] = f"{owner.__name__}.{name}"
                    setattr(owner, name, op)
                    _replaced.append((owner, name, patch))
    try:
        yield
    finally:
        with _changing:
            _users -= 1
            while _replaced and not _users:
                setattr(*_replaced.pop())


@contextmanager
def captured_patches_as_ops(roots: Iterable[torch.nn.Module]) -> Iterator[None]:
    """The same for a module that keeps the function as an attribute, as activations do."""
    with patches_as_ops():
        ops = {id(patch): vars(owner)[name] for owner, name, patch in _replaced}
    with ExitStack() as stack:
        for module in (module for root in roots if ops for module in root.modules()):
            stack.enter_context(switched(module, **{n: ops[id(v)] for n, v in vars(module).items() if id(v) in ops}))
        yield
