"""Carries events from the engine's thread to an event loop."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress

from omni_core.result import Progress, Result

Event = Progress | Result


class Mailbox:
    """Wakes a loop once for all the events of a step. Waking it for each would take a system call for every token."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._lock = threading.Lock()
        self._letters: list[tuple[Callable[[Event], None], Event]] = []

    def post(self, receiver: Callable[[Event], None], event: Event) -> None:
        """Have the loop call `receiver(event)`. Any thread may call this, and events arrive in order."""
        with self._lock:
            self._letters.append((receiver, event))
            if len(self._letters) > 1:  # the loop has been woken already
                return
        with suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        with self._lock:
            letters, self._letters = self._letters, []
        for receiver, event in letters:
            receiver(event)
