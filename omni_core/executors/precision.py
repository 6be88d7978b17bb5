"""Holds torch's process-wide switches at an engine's settings while its worker computes."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from omni_core.runner import RunnerSpec
from omni_core.sdk.overrides import switched

_Mode = tuple[bool, bool]  # the values of `allow_tf32` and `deterministic`


class _Turns:
    """Lets threads that want the same mode compute together, and makes those that want another wait their turn."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[tuple[int, _Mode]] = deque()  # the threads that compute or wait, in order of arrival

    @contextmanager
    def take(self, mode: _Mode) -> Iterator[None]:
        place = (threading.get_ident(), mode)
        with self._changed:
            self._queue.append(place)
        try:
            with self._changed:
                self._changed.wait_for(lambda: self._may_compute(place))
            yield
        finally:
            with self._changed:
                self._queue.remove(place)
                self._changed.notify_all()

    def _may_compute(self, place: tuple[int, _Mode]) -> bool:
        """Whether all who came earlier want the same mode."""
        earlier = list(self._queue)[: self._queue.index(place)]
        return all(mode == place[1] for _, mode in earlier)


class _Determinism:
    """torch's switch as an attribute, which is what `switched` sets."""

    @property
    def enabled(self) -> bool:
        import torch

        return torch.are_deterministic_algorithms_enabled()

    @enabled.setter
    def enabled(self, value: bool) -> None:
        import torch

        if value != self.enabled:  # setting it again would drop the program's own `warn_only`
            torch.use_deterministic_algorithms(value)


_turns = _Turns()
_determinism = _Determinism()


@contextmanager
def precision_of(spec: RunnerSpec) -> Iterator[None]:
    """Compute with the spec's `allow_tf32` and `deterministic`.

    A process has one set of these switches. So engines that differ in them take turns, a batch or a load at a time.
    """
    settings = spec.settings
    with ExitStack() as stack:
        stack.enter_context(_turns.take((settings.allow_tf32, settings.deterministic)))
        stack.enter_context(spec.platform.precision(settings))
        if settings.deterministic:
            stack.enter_context(switched(_determinism, enabled=True))
        yield
