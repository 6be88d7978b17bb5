"""Reads safetensors files a tensor at a time, for weights that go on to a device."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from safetensors import safe_open

from omni_core.sdk.overrides import switched

_NO_LOADING_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"  # a variable that transformers reads


@contextmanager
def streaming_weights(modeling_utils: ModuleType) -> Iterator[None]:
    """Make transformers read, cast and move each tensor before the next, so that the host holds only that one.

    Give it the module `transformers.modeling_utils`, which the core does not import. The library then also works on
    this thread, whose current device is set, and not on threads of its own.
    """
    with ExitStack() as stack:
        stack.enter_context(switched(modeling_utils, safe_open=open_without_mapping))
        if _NO_LOADING_THREADS not in os.environ:
            os.environ[_NO_LOADING_THREADS] = "1"
            stack.callback(os.environ.pop, _NO_LOADING_THREADS, None)
        yield


def open_without_mapping(filename: str | Path, framework: str, device: str = "cpu", backend: str = "") -> Any:
    """Open a file as `safetensors.safe_open` does, except that each tensor is read into memory of its own.

    The pages of a mapped file count as the process's memory until it is closed. With this, the host holds only the
    tensors that are on their way to the device. `backend` is there to be overruled, so that
    `switched(module, safe_open=open_without_mapping)` changes how a library reads.
    """
    return _UnmappedFile(safe_open(filename, framework, device, backend="pread"))


class _UnmappedFile:
    """An open safetensors file whose slices can be read whole without a second copy."""

    def __init__(self, file: safe_open) -> None:
        self._file = file

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(self._file, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.__exit__(*exception)


class _Slice:
    """A tensor that has not been read yet."""

    def __init__(self, file: safe_open, name: str) -> None:
        self._file = file
        self._name = name

    def __getitem__(self, index: object) -> Any:
        if index is Ellipsis:  # safetensors' own slice would take twice the memory and the time
            return self._file.get_tensor(self._name)
        return self._file.get_slice(self._name)[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file.get_slice(self._name), name)
