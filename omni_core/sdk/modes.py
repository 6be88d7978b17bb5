"""The state of a thread that changes how torch runs its ops: the two stacks of modes, and autocast."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch


@dataclass(frozen=True)
class ModeStack:
    """One of this thread's stacks of torch modes. torch has only private functions for it, which are called here."""

    count: Callable[[], int]
    _pop: Callable[[], Any]
    _push: Callable[[Any], None]

    def lift(self, count: int) -> list[Any]:
        """Take so many modes off the top, and return them for `restore`."""
        return [self._pop() for _ in range(count)][::-1]

    def lift_through(self, kind: type) -> list[Any]:
        """Take off the topmost mode of this class and all that are above it, and return them for `restore`."""
        modes = [self._pop()]
        while type(modes[0]) is not kind:
            modes.insert(0, self._pop())
        return modes

    def restore(self, modes: Iterable[Any]) -> None:
        """Put modes on top, the lowest first."""
        for mode in modes:
            self._push(mode)


FUNCTION_MODES = ModeStack(
    torch._C._len_torch_function_stack, torch._C._pop_torch_function_stack, torch._C._push_on_torch_function_stack
)
DISPATCH_MODES = ModeStack(
    torch._C._len_torch_dispatch_stack,
    partial(torch._C._pop_torch_dispatch_stack, None),
    torch._C._push_on_torch_dispatch_stack,
)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The dtype to which this thread's autocast casts on a type of device, or None if it is off.

    torch's own functions raise for a device that has no autocast, such as `lazy`.
    """
    try:
        if torch.is_autocast_enabled(device_type):
            return torch.get_autocast_dtype(device_type)
    except RuntimeError:
        pass
    return None
