"""The queue of work that a device has been given and has not done yet.

A launched graph runs as late as a real device may run it: when the host waits for it, or when an op needs the device.
Copies that do not block take their place behind it. So a result that is read too early is garbage, and so is the copy
of a source that is changed too early.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple


class Position(NamedTuple):
    """A point in a queue."""

    num_queued: int
    done_at: float  # when the device will have got there, by `time.monotonic`


class WorkQueue:
    """The queue of one device. All threads share it, as they share CUDA's default stream."""

    def __init__(self) -> None:
        self.pending: deque[Callable[[], object]] = deque()
        self.end = Position(0, 0.0)
        self._lock = threading.RLock()

    def add(self, work: Callable[[], object], seconds: float = 0) -> None:
        """Queue work that takes the device so long."""
        with self._lock:
            self.pending.append(work)
            self.end = Position(self.end.num_queued + 1, max(self.end.done_at, time.monotonic()) + seconds)

    def compute(self, position: Position) -> None:
        """Do the work up to a position, so that its results are there. This does not take the work's set time."""
        with self._lock:
            while self.end.num_queued - len(self.pending) < position.num_queued:
                try:
                    self.pending[0]()
                finally:
                    self.pending.popleft()  # only now, so that other threads wait for it

    def wait(self, position: Position) -> None:
        """Return when the device has reached a position."""
        self.compute(position)
        seconds_left = position.done_at - time.monotonic()
        if seconds_left > 0:
            time.sleep(seconds_left)
