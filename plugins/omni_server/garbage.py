"""Keeps Python's garbage collector, which stops every thread while it runs, from holding up requests."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_DEFAULT_THRESHOLD = 700  # Python's own, in new objects for each young collection
_RARE_FULL_COLLECTIONS = 1000  # middle collections for each full one; that is about 7 million new objects


def tune_collector() -> None:
    """Make the collector's pauses short. Call this once the models have loaded."""
    gc.freeze()  # a full collection would otherwise visit all the libraries' objects
    gc.set_threshold(_DEFAULT_THRESHOLD)  # the higher threshold of the start-up makes each collection long


class FullCollections:
    """Puts off full collections while any request holds so many objects that visiting them would take long."""

    def __init__(self) -> None:
        self._usual_thresholds = gc.get_threshold()
        self._num_deferrals = 0

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Make full collections rare inside this context. Several requests may be inside it at once."""
        if self._num_deferrals == 0:
            self._usual_thresholds = gc.get_threshold()
            young, middle, _ = self._usual_thresholds
            gc.set_threshold(young, middle, _RARE_FULL_COLLECTIONS)
        self._num_deferrals += 1
        try:
            yield
        finally:
            self._num_deferrals -= 1
            if self._num_deferrals == 0:
                gc.set_threshold(*self._usual_thresholds)
