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
        self._usual_thresholds: tuple[int, int, int] | None = None  # while full collections are put off
        self._held: list[tuple[str, int]] = []

    @contextmanager
    def holding(self, request_id: str, num_logprobs: int) -> Iterator[None]:
        """Count a request's logprobs for the length of the context. Overlapping contexts of one request count once."""
        self._held.append((request_id, num_logprobs))
        self._update_thresholds()
        try:
            yield
        finally:
            self._held.remove((request_id, num_logprobs))
            self._update_thresholds()

    def _update_thresholds(self) -> None:
        are_many = sum(dict(self._held).values()) > _MANY_LOGPROBS
        if are_many and not self._usual_thresholds:
            self._usual_thresholds = gc.get_threshold()
            young, middle, _ = self._usual_thresholds
            gc.set_threshold(young, middle, _RARE_FULL_COLLECTIONS)
        elif self._usual_thresholds and not are_many:
            gc.set_threshold(*self._usual_thresholds)
            self._usual_thresholds = None
