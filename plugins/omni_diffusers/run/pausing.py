"""Runs a stock pipeline on a thread of its own, and pauses it at each call of a denoiser.

The thread and the worker take turns, so only one of them runs at any time.
"""

import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

import torch

from omni_core.sdk import autocast_dtype, subclass_with
from omni_diffusers.batching.denoiser_call import DenoiserCall
from omni_diffusers.run.thread_pool import RequestThreads

_current = threading.local()  # on a `PausableThread`, its attribute `thread` is that object


class _Cancelled(BaseException):
    """Unwinds a paused pipeline, past its `except Exception` clauses."""


def positional_names(module: torch.nn.Module) -> list[str] | None:
    """The names of a module's parameters, in order, or None if it takes `*args`, as a wrapper does."""
    parameters = inspect.signature(module.forward).parameters
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values()):
        return None
    return list(parameters)


def make_pausable(denoiser: torch.nn.Module, parameter_names: list[str], device_type: str) -> None:
    """Make a denoiser pause a `PausableThread` that calls it. On any other thread it works as before.

    The denoiser gets a subclass with its own `__call__`. Patching `forward` would not do: diffusers' hooks replace that
    method, and `compile` skips a patched one.
    """
    stock_class = type(denoiser)

    def __call__(self: torch.nn.Module, *args: object, **kwargs: object) -> object:
        thread = getattr(_current, "thread", None)
        if thread is None:
            return stock_class.__call__(self, *args, **kwargs)
        arguments = dict(zip(parameter_names, args, strict=False), **kwargs)
        return thread.pause(DenoiserCall(self, arguments, device_type, autocast_dtype(device_type)))

    denoiser.__class__ = subclass_with(stock_class, __call__=__call__)


class PausableThread:
    """A thread, borrowed from a pool, that runs only while its owner waits in `start`, `resume` or `cancel`.

    When one of those returns, the thread has either paused, or finished its work and gone back to the pool.
    """

    def __init__(self, pool: RequestThreads, on_pause: Callable[[], None]) -> None:
        """`on_pause` is called on the thread, each time before it pauses."""
        self.is_paused = False
        self.call: DenoiserCall | None = None  # the call that it is paused at, if it is paused at one
        self._pool = pool
        self._on_pause = on_pause
        self._outputs: SimpleQueue[object] = SimpleQueue()
        self._turn_ended: SimpleQueue[None] = SimpleQueue()

    def start(self, work: Callable[[], None]) -> None:
        """Run `work` until its first pause. It must handle its own exceptions."""
        self._pool.submit(partial(self._main, work), on_done=partial(self._turn_ended.put, None))
        self._turn_ended.get()

    def resume(self, output: object) -> None:
        """Make the thread's `pause` return `output`, and run the thread until its next pause."""
        self.call = None
        self.is_paused = False
        self._outputs.put(output)
        self._turn_ended.get()

    def cancel(self) -> None:
        """End the work, if it is paused, by raising an exception in it."""
        while self.is_paused:
            self.resume(_Cancelled)

    def pause(self, call: DenoiserCall | None) -> object:
        """Give the turn back to the owner, and return the denoiser's output. Only the thread itself calls this."""
        self._on_pause()
        self.call = call
        self.is_paused = True
        self._turn_ended.put(None)
        output = self._outputs.get()
        if output is _Cancelled:
            raise _Cancelled
        return output

    def _main(self, work: Callable[[], None]) -> None:
        _current.thread = self
        try:
            with suppress(_Cancelled):
                work()
        finally:
            _current.thread = None
