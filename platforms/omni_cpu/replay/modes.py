"""Lets a step be recorded and replayed beneath the torch modes of `bit_exact`, which turn each op into its kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class LiftedModes:
    """Takes this thread's torch modes away for the length of a `with` block."""

    def __enter__(self) -> "LiftedModes":
        self._counts = (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack())
        self._lift()
        return self

    def __exit__(self, *exception: object) -> None:
        self._restore()

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Put them back for a while, above any modes that have been entered since."""
        self._restore()
        try:
            yield
        finally:
            self._lift()

    def _lift(self) -> None:
        self._function_modes: list[Any] = [torch._C._pop_torch_function_stack() for _ in range(self._counts[0])]
        self._dispatch_modes: list[Any] = [torch._C._pop_torch_dispatch_stack(None) for _ in range(self._counts[1])]

    def _restore(self) -> None:
        for mode in reversed(self._function_modes):
            torch._C._push_on_torch_function_stack(mode)
        for mode in reversed(self._dispatch_modes):
            torch._C._push_on_torch_dispatch_stack(mode)
