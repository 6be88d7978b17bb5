"""Runs a stock pipeline in its own thread, and suspends it at each call of a denoiser. One thread runs at a time."""

import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import torch

_this_thread = threading.local()


class _Cancelled(BaseException):
    """Unwinds a paused pipeline, past its `except Exception` clauses."""


@dataclass(eq=False)
class Call:
    """A call of a denoiser that has not been made yet."""

    module: torch.nn.Module
    arguments: dict[str, Any]
    device_type: str
    autocast: torch.dtype | None  # it is thread-local, so it must travel with the call

    def forward(self, arguments: dict[str, Any] | None = None) -> Any:
        arguments = self.arguments if arguments is None else arguments
        # A UNet empties its list of an adapter's residuals, and a call may be made more than once.
        arguments = {name: _copy_if_list(value) for name, value in arguments.items()}
        if self.autocast is None:
            return self.module(**arguments)
        with torch.autocast(self.device_type, self.autocast):
            return self.module(**arguments)


def _copy_if_list(value: object) -> object:
    return list(value) if type(value) is list and value else value


def make_pausable(module: torch.nn.Module, device_type: str) -> None:
    """Pause in `__call__`: offload hooks replace `forward`, and `compile` skips a patched one."""
    stock = type(module)
    names = list(inspect.signature(module.forward).parameters)

    def __call__(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        thread = getattr(_this_thread, "pausable", None)
        if thread is None:
            return stock.__call__(self, *args, **kwargs)
        autocast = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        return thread.pause(Call(self, dict(zip(names, args, strict=False), **kwargs), device_type, autocast))

    module.__class__ = type(stock.__name__, (stock,), {"__call__": __call__, "__module__": stock.__module__})


class PausableThread:
    """After `start` or `resume`, the thread is paused or its work has ended. It usually pauses at a `call`."""

    def __init__(self, on_pause: Callable[[], None]) -> None:
        self.call: Call | None = None
        self.paused = False
        self._on_pause = on_pause
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._turn_over: SimpleQueue[None] = SimpleQueue()

    def start(self, work: Callable[[], None]) -> None:
        self._thread = threading.Thread(target=self._main, args=(work,), name="omni-request", daemon=True)
        self._thread.start()
        self._wait()

    def resume(self, reply: Any) -> None:
        self.call, self.paused = None, False
        self._replies.put(reply)
        self._wait()

    def cancel(self) -> None:
        while self.paused:
            self.resume(_Cancelled)

    def pause(self, call: Call | None) -> Any:
        self._on_pause()
        self.call, self.paused = call, True
        self._turn_over.put(None)
        reply = self._replies.get()
        if reply is _Cancelled:
            raise _Cancelled
        return reply

    def _wait(self) -> None:
        self._turn_over.get()
        if not self.paused:
            self._thread.join()

    def _main(self, work: Callable[[], None]) -> None:
        _this_thread.pausable = self
        try:
            with suppress(_Cancelled):
                work()
        finally:
            self._turn_over.put(None)
