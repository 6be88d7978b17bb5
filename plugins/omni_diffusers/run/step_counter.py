"""Counts a pipeline's steps by standing in for its progress bar."""

from collections.abc import Iterable, Iterator, Sized
from typing import Self


class StepCounter:
    """Takes the place of a pipeline's `progress_bar` method, and of the bar that the method returns.

    Counting the denoiser's calls would be wrong, since guidance can make two of them in one step.
    """

    def __init__(self, total: int) -> None:
        self.done = 0
        self.total = total
        self._items: Iterable[object] = ()

    def __call__(self, iterable: Iterable[object] = (), total: int | None = None, **appearance: object) -> Self:
        """Begin a loop. A pipeline either iterates over the bar, or gives a total and calls `update`."""
        self._items = iterable
        self.done = 0
        if isinstance(iterable, Sized) and len(iterable):
            self.total = len(iterable)
        elif total:
            self.total = total
        return self

    def __iter__(self) -> Iterator[object]:
        for item in self._items:
            yield item
            self.update()

    def update(self, steps: int = 1) -> None:
        self.done += steps

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass
