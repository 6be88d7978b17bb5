"""Keeps the host memory of unfinished calls within `max_waiting_queue_bytes`."""

import sys
import threading
from collections.abc import Collection
from itertools import islice

from PIL import Image

from omni_core.errors import QueueFullError

_LARGE_CALL_BYTES = 2**20  # a smaller call is bounded by the queue's length, and never waits for memory
_NUMBER_BYTES = 32  # of a Python int or float
_MOST_MEASURED = 4096  # items of one list
_DEEPEST = 8  # levels of lists and dicts that are counted; a value may even hold itself


class QueueMemory:
    """The bytes that large calls hold, from before they are prepared until they end."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._held: dict[object, int] = {}  # by call

    def reserve(self, call: object, size: int) -> None:
        """Note a call's size so far, or raise `QueueFullError`. A call that is alone may have any size."""
        if self._limit is None or size < _LARGE_CALL_BYTES:
            return
        with self._lock:
            others = sum(self._held.values()) - self._held.get(call, 0)
            if others and others + size > self._limit:
                self._held.pop(call, None)  # now, or two calls that grow side by side could both be refused
                raise QueueFullError(
                    f"the queue is full: it holds {others / 2**20:.0f} MiB, and this call needs {size / 2**20:.0f} "
                    f"more (max_waiting_queue_bytes={self._limit}); try again later"
                )
            self._held[call] = size

    def release(self, call: object) -> None:
        with self._lock:
            self._held.pop(call, None)


class Reservation:
    """One call's share of the queue's memory."""

    def __init__(self, memory: QueueMemory) -> None:
        self.size = 0  # in bytes
        self.is_closed = False
        self._memory = memory
        self._unfinished = 0

    @property
    def is_large(self) -> bool:
        return self.size >= _LARGE_CALL_BYTES

    def grow(self, size: int) -> None:
        self._memory.reserve(self, self.size + size)
        self.size += size
        if self.is_closed:  # by another thread, when the call was cancelled
            self._memory.release(self)

    def hold_for(self, num_requests: int) -> None:
        """Keep the reservation until `end_request` has been called for this many requests."""
        self._unfinished = num_requests

    def end_request(self) -> None:
        self._unfinished -= 1
        if not self._unfinished:
            self.close()

    def close(self) -> None:
        self.is_closed = True
        self._memory.release(self)


def memory_of(value: object, depth: int = 0) -> int:
    """About how many bytes the value of a request's field takes, with all that it holds."""
    if isinstance(value, Image.Image):
        return 4 * value.width * value.height
    size = sys.getsizeof(value)
    if depth > _DEEPEST:
        return size
    if isinstance(value, dict):
        return size + _memory_of_items(value.keys(), depth) + _memory_of_items(value.values(), depth)
    if isinstance(value, list | tuple):
        return size + _memory_of_items(value, depth)
    return size


def _memory_of_items(items: Collection[object], depth: int) -> int:
    """About how many bytes the items take. In a very long list, evenly spaced items stand for the rest."""
    stride = len(items) // _MOST_MEASURED + 1
    sample = list(islice(items, 0, None, stride))
    if set(map(type, sample)) <= {int, float}:  # token ids come by the million, so they get no call each
        return _NUMBER_BYTES * len(items)
    return stride * sum(memory_of(item, depth + 1) for item in sample)
