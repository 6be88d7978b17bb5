"""Keeps the threads that paused work runs on, from one job to the next.

cuDNN keeps its plans for each thread, so a new thread would plan the VAE and the text encoders again for every job.
`ThreadPoolExecutor` will not do, as it can neither choose the thread that was used last nor drop one.
"""

import contextvars
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue

import torch

from omni_core.platform import Platform
from omni_core.sdk.modes import autocast_dtype

_EXIT_SECONDS = 5  # how long closing waits for an idle thread to end


class RequestThreads:
    """A pool that has as many threads as have ever worked at once. They end with the thread that built the pool."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._idle: list[_PooledThread] = []
        # A runner is not told when its engine closes. But its worker's thread then ends, which frees that thread's
        # local values.
        self._owner = threading.local()
        self._owner.lifetime = _Lifetime()
        weakref.finalize(self._owner.lifetime, _end_threads, self._idle)

    def submit(self, work: Callable[[], None], on_done: Callable[[], None]) -> None:
        """Run `work` on the thread that was used last, or on a new one. `on_done` follows once the thread is free."""
        thread = self._idle.pop() if self._idle else _PooledThread(self._platform, self._idle)
        thread.inbox.put((work, on_done))


class _Lifetime:
    """An object whose only use is to be freed."""


class _PooledThread:
    """Runs one piece of work after another, and puts itself in the `idle` list after each."""

    def __init__(self, platform: Platform, idle: list["_PooledThread"]) -> None:
        self.inbox: SimpleQueue[tuple[Callable[[], None], Callable[[], None]] | None] = SimpleQueue()  # None ends it
        self.has_ended = threading.Event()
        self._platform = platform
        self._idle = idle
        threading.Thread(target=self._main, name="omni-idle", daemon=True).start()

    def _main(self) -> None:
        try:
            while self._serve_one():
                pass
        finally:
            self.has_ended.set()

    def _serve_one(self) -> bool:
        """Wait for work, and do it. Return whether the thread can take more."""
        message = self.inbox.get()
        if message is None:
            return False
        work, on_done = message
        try:
            is_reusable = self._run(work)
            del message, work  # they hold the job's tensors
            if is_reusable:
                self._idle.append(self)
        finally:
            on_done()
        return is_reusable

    def _run(self, work: Callable[[], None]) -> bool:
        """Do the work, and return whether it has left torch's state for this thread as it found it."""
        thread = threading.current_thread()
        thread.name = "omni-request"
        device_type = self._platform.device(0).type
        before = _torch_thread_state(device_type)
        try:
            contextvars.Context().run(work)
        finally:
            thread.name = "omni-idle"
        self._platform.park_thread()
        return _torch_thread_state(device_type) == before


def _torch_thread_state(device_type: str) -> list[object]:
    """The switches that torch keeps for each thread. A default device counts as a torch function mode."""
    return [
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch._C._is_torch_function_enabled(),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch.get_autocast_dtype("cpu"),
        autocast_dtype("cpu"),
        autocast_dtype(device_type),
    ]


def _end_threads(idle: list[_PooledThread]) -> None:
    while idle:
        thread = idle.pop()
        thread.inbox.put(None)
        thread.has_ended.wait(_EXIT_SECONDS)  # `join` cannot be used on a thread that is itself ending
