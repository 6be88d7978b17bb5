"""Lets a step be recorded and replayed beneath the torch modes of `bit_exact`, which turn each op into its kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

from omni_core.sdk import DISPATCH_MODES, FUNCTION_MODES


class LiftedModes:
    """Takes this thread's torch modes away for the length of a `with` block."""

    def __enter__(self) -> "LiftedModes":
        self._counts = (FUNCTION_MODES.count(), DISPATCH_MODES.count())
        self._lift()
        return self

    def __exit__(self, *exception: object) -> None:
        self._restore()

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Put them back for a while, above any modes that have been entered since."""
        self._restore()
        try:
            yield
        finally:
            self._lift()

    def _lift(self) -> None:
        self._function_modes = FUNCTION_MODES.lift(self._counts[0])
        self._dispatch_modes = DISPATCH_MODES.lift(self._counts[1])

    def _restore(self) -> None:
        FUNCTION_MODES.restore(self._function_modes)
        DISPATCH_MODES.restore(self._dispatch_modes)
