"""Work that no torch mode can record op by op. It shows itself to whoever records a decoding step on the host."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


class NativeOp(ABC):
    """A kernel with one result. Call it as a function. A replayed step works out its addresses only once."""

    @abstractmethod
    def prepare(self, args: tuple[Any, ...], out: Tensor | None) -> tuple[Callable[[], object], Tensor]:
        """Return a function that computes the result from what the arguments then hold, and the tensor that it fills.

        That is `out`, which is laid out as an earlier result for such arguments was, or else a new tensor.
        """

    def __call__(self, *args: Any) -> Tensor:
        if _thread.watcher:
            return _thread.watcher(self, args)
        return self.compute(args)

    def compute(self, args: tuple[Any, ...]) -> Tensor:
        """Run the kernel, unseen by any watcher."""
        function, out = self.prepare(args, None)
        function()
        return out

    def bind(self, args: tuple[Any, ...], out: Tensor) -> Callable[[], object]:
        """Return a function that may be called any number of times. It keeps the tensors alive."""
        function, _ = self.prepare(args, out)
        return partial(_call, function, args, out)


def _call(function: Callable[[], object], *kept: object) -> None:
    function()


class LiveOp:
    """Python code with one result, which a replayed step must run anew each time, as it reads more than its arguments.

    Only a graph on the host can hold one.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Tensor:
        if _thread.watcher:
            return _thread.watcher(self, args)
        return self.compute(args)

    def compute(self, args: tuple[Any, ...]) -> Tensor:
        """Run the code, unseen by any watcher."""
        return self.function(*args)


Watcher = Callable[[NativeOp | LiveOp, tuple[Any, ...]], "Tensor"]


class _State(threading.local):
    watcher: Watcher | None = None


_thread = _State()


@contextmanager
def watching_native_ops(watcher: Watcher) -> Iterator[None]:
    """Hand this thread's calls of native and live ops to a watcher, which must `compute` them."""
    outer = _thread.watcher
    _thread.watcher = watcher
    try:
        yield
    finally:
        _thread.watcher = outer
