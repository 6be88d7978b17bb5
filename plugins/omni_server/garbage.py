"""Keeps Python's garbage collector, which stops every thread while it runs, from holding up requests."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_DEFAULT_THRESHOLD = 700  # Python's own, in new objects for each young collection
_RARE_FULL_COLLECTIONS = 1000  # middle collections for each full one; that is about 7 million new objects
_MANY_LOGPROBS = 100_000  # the collector takes about 0.05 s to visit them


def tune_collector() -> None:
    """Make the collector's pauses short. Call this once the models have loaded."""
    gc.freeze()  # a full collection would otherwise visit all the libraries' objects
    gc.set_threshold(_DEFAULT_THRESHOLD)  # the higher threshold of the start-up makes each collection long


class FullCollections:
    """Puts off full collections while the requests together hold so many logprobs that visiting them takes long."""

    def __init__(self) -> None:
        self._usual_thresholds = gc.get_threshold()
        self._num_logprobs = 0

    @contextmanager
    def holding(self, num_logprobs: int) -> Iterator[None]:
        """Count this many logprobs for the length of the context."""
        self._add(num_logprobs)
        try:
            yield
        finally:
            self._add(-num_logprobs)

    def _add(self, count: int) -> None:
        were_many = self._num_logprobs > _MANY_LOGPROBS
        self._num_logprobs += count
        are_many = self._num_logprobs > _MANY_LOGPROBS
        if are_many and not were_many:
            self._usual_thresholds = gc.get_threshold()
            young, middle, _ = self._usual_thresholds
            gc.set_threshold(young, middle, _RARE_FULL_COLLECTIONS)
        elif were_many and not are_many:
            gc.set_threshold(*self._usual_thresholds)
