"""Runs a library's own loop on a thread, and pauses it, so that a runner can take it a step at a time.

The thread and the worker take turns, so only one of them runs at any time.
"""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from torch import nn

from omni_core.errors import OmniError
from omni_core.runner import RunnerSpec
from omni_core.sdk.request_threads import RequestThreads
from omni_core.worker import compute_context

T = TypeVar("T")
_SLICE_SECONDS = 0.05
_current = threading.local()  # on a `PausableThread`, its attribute `thread` is that object


class _Cancelled(BaseException):
    """Unwinds paused work, past its `except Exception` clauses."""


class PausableThread:
    """A thread, borrowed from a pool, that runs only while its owner waits in `start`, `resume` or `cancel`.

    When one of those returns, the thread has either paused, or finished its work and gone back to the pool.
    """

    def __init__(self, pool: RequestThreads, on_pause: Callable[[], None] = lambda: None) -> None:
        """`on_pause` is called on the thread, each time before it pauses."""
        self.is_paused = False
        self.call: Any = None  # what the thread has handed to its owner, while it is paused
        self.resumed_at = 0.0  # on the clock of `time.monotonic`
        self._pool = pool
        self._on_pause = on_pause
        self._outputs: SimpleQueue[object] = SimpleQueue()
        self._turn_ended: SimpleQueue[None] = SimpleQueue()

    @staticmethod
    def current() -> "PausableThread | None":
        return getattr(_current, "thread", None)

    def start(self, work: Callable[[], None]) -> None:
        """Run `work` until its first pause. It must handle its own exceptions."""
        self.resumed_at = time.monotonic()
        self._pool.submit(partial(self._main, work), on_done=partial(self._turn_ended.put, None))
        self._turn_ended.get()

    def resume(self, output: object) -> None:
        """Make the thread's `pause` return `output`, and run the thread until its next pause."""
        self.call = None
        self.is_paused = False
        self.resumed_at = time.monotonic()
        self._outputs.put(output)
        self._turn_ended.get()

    def cancel(self) -> None:
        """End the work, if it is paused, by raising an exception in it."""
        while self.is_paused:
            self.resume(_Cancelled)

    def pause(self, call: object) -> object:
        """Give the turn back to the owner, and return what it resumes with. Only the thread itself calls this."""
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


class SlicedCall(Generic[T]):
    """A long call of a model, such as `generate`, that runs for about 50 ms at a time, in a worker's contexts."""

    def __init__(self, function: Callable[[], T], spec: RunnerSpec, threads: RequestThreads) -> None:
        self.result: T | None = None
        self.error: OmniError | None = None
        self._function = function
        self._spec = spec
        self._thread = PausableThread(threads, spec.platform.park_thread)

    @staticmethod
    def may_pause_at(modules: Iterable[nn.Module]) -> None:
        """Let any such call end its slice just before one of these modules runs."""
        for module in modules:
            module.register_forward_pre_hook(_end_a_full_slice)

    def advance(self) -> bool:
        """Run the next slice. Return whether the call has ended, with a `result` or an `error`."""
        if self._thread.is_paused:
            self._thread.resume(None)
        elif not self._thread.resumed_at:
            self._thread.start(self._run)
        return not self._thread.is_paused

    def cancel(self) -> None:
        self._thread.cancel()

    def _run(self) -> None:
        try:
            self._spec.platform.set_device(self._spec.device_index)
            with compute_context(self._spec):
                self.result = self._function()
        except Exception as error:
            self.error = self._spec.platform.core_error(error)


def _end_a_full_slice(module: nn.Module, args: object) -> None:
    thread = PausableThread.current()
    if thread and time.monotonic() > thread.resumed_at + _SLICE_SECONDS:
        thread.pause(None)
