"""Makes each patch visible as one op. A patch is a function that some library has put in the place of torch's own.

A torch function mode would see only the ops inside a patch, and each of those may be right while the whole is wrong.
So for a while each patch is wrapped as one op, whose reference is torch's own function.
"""

import inspect
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.nn import functional as F

from omni_core.sdk import as_one_op, switched

Function = Callable[..., object]
_TORCH_FOLDER = str(Path(torch.__file__).parent) + os.sep


@dataclass(frozen=True)
class _WrappedPatch:
    owner: ModuleType  # `torch` or `torch.nn.functional`
    name: str
    patch: Function
    op: Function  # stands in the patch's place


class _PatchWrapper:
    """Keeps the patches wrapped for as long as any thread needs that."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._num_users = 0
        self._wrapped: list[_WrappedPatch] = []

    @contextmanager
    def wrapping(self) -> Iterator[list[_WrappedPatch]]:
        with self._lock:
            if self._num_users == 0:
                self._wrapped = _wrap_patches()
            self._num_users += 1
        try:
            yield self._wrapped
        finally:
            with self._lock:
                self._num_users -= 1
                if self._num_users == 0:
                    _unwrap_patches(self._wrapped)


# There is one for the process, as the functions that it replaces belong to the process.
patches_as_ops = _PatchWrapper().wrapping


@contextmanager
def stored_patches_as_ops(roots: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Wrap the patches that modules keep as attributes, as transformers' activations do."""
    with patches_as_ops() as wrapped:
        ops_by_patch_id = {id(entry.patch): entry.op for entry in wrapped}
    with ExitStack() as overrides:
        if ops_by_patch_id:
            for root in roots:
                for module in root.modules():
                    overrides.enter_context(switched(module, **_ops_for_attributes(module, ops_by_patch_id)))
        yield


def _ops_for_attributes(module: torch.nn.Module, ops_by_patch_id: dict[int, Function]) -> dict[str, Function]:
    return {name: ops_by_patch_id[id(value)] for name, value in vars(module).items() if id(value) in ops_by_patch_id}


def _wrap_patches() -> list[_WrappedPatch]:
    wrapped = []
    for owner, name in _patchable_functions():
        function = vars(owner)[name]
        if not _is_from_outside_torch(function):
            continue
        original = _original_function(owner, name)
        if original is None or original is function:
            continue
        op = as_one_op(name, function, original)
        vars(op)["replaces"] = f"{owner.__name__}.{name}"
        setattr(owner, name, op)
        wrapped.append(_WrappedPatch(owner, name, function, op))
    return wrapped


def _unwrap_patches(wrapped: list[_WrappedPatch]) -> None:
    for entry in wrapped:
        # A library that was imported meanwhile, as a model loaded, may have put a newer patch there.
        if vars(entry.owner)[entry.name] is entry.op:
            setattr(entry.owner, entry.name, entry.patch)


@cache
def _patchable_functions() -> list[tuple[ModuleType, str]]:
    """The public functions of `torch.nn.functional` and `torch`, other than the random draws."""
    functions: list[tuple[ModuleType, str]] = []
    for name, value in vars(F).items():
        if name.islower() and callable(value):
            functions.append((F, name))
    for name in dir(torch._C._VariableFunctions):
        if name in vars(torch) and "rand" not in name:
            functions.append((torch, name))
    return [(owner, name) for owner, name in functions if not name.startswith("_")]


def _is_from_outside_torch(function: object) -> bool:
    if inspect.isfunction(function):
        return not function.__code__.co_filename.startswith(_TORCH_FOLDER)
    return callable(function) and type(function).__module__ != "builtins" and not inspect.isclass(function)


def _original_function(owner: ModuleType, name: str) -> Function | None:
    if owner is F:
        return _unpatched_functional().get(name)
    return getattr(torch._C._VariableFunctions, name)


@cache
def _unpatched_functional() -> dict[str, Any]:
    """The names of `torch.nn.functional` as torch defines them. A patch keeps no copy, so the source is run again."""
    # Torch raises if a built-in function is given its docstring twice.
    source = inspect.getsource(F).replace("_add_docstr(", "_skip_docstring(")
    namespace: dict[str, Any] = {"__name__": F.__name__, "_skip_docstring": lambda function, _: function}
    exec(compile(source, F.__file__, "exec"), namespace)
    return namespace
