"""A torch function mode that hands each op to a function, which decides how to run it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch.overrides import TorchFunctionMode

from omni_core.sdk import FUNCTION_MODES, QuantizedWeight
from omni_parity.ops.backend import is_unwatched
from omni_parity.ops.op_call import OpCall, name_of
from omni_parity.ops.patches import patches_as_ops


class Interceptor(TorchFunctionMode):
    """While this is entered, the thread's torch ops go to `handle`, which returns each op's result.

    If `only` names some ops, all others run as usual, at less cost.
    """

    def __init__(self, handle: Callable[[OpCall], object], only: Collection[str] | None = None) -> None:
        super().__init__()
        self._handle = handle
        self._only = only
        self._patches = ExitStack()

    def __enter__(self) -> "Interceptor":
        self._patches.enter_context(patches_as_ops())
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._patches.close()

    def __torch_function__(
        self,
        op: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if is_unwatched() or (self._only is not None and name_of(op) not in self._only):
            return op(*args, **kwargs)
        if op is torch.Tensor.to:
            args = [_as_device(value) for value in args]
        if name_of(op) == "linear" and len(args) > 1 and isinstance(args[1], QuantizedWeight):
            # The host can then repeat the op with plain floats. Rounding the inputs a second time changes nothing.
            args = [args[1].round_inputs(args[0]), *args[1:]]  # type: ignore[arg-type]
        return self._handle(OpCall(op, tuple(args), kwargs))


class Watch(Interceptor):
    """An interceptor that is there only to watch, and so is no part of the model as it is deployed."""


@contextmanager
def without_watches() -> Iterator[None]:
    """Take each `Watch` off this thread's stack of modes. A compiler would otherwise trace through it."""
    modes = FUNCTION_MODES.lift(FUNCTION_MODES.count())
    FUNCTION_MODES.restore(mode for mode in modes if not isinstance(mode, Watch))
    try:
        yield
    finally:
        FUNCTION_MODES.lift(FUNCTION_MODES.count())
        FUNCTION_MODES.restore(modes)


def _as_device(argument: object) -> object:
    """Turn an argument of `Tensor.to` that names or numbers a device into a `torch.device`."""
    if isinstance(argument, str | int) and not isinstance(argument, bool):
        return torch.device(argument)
    return argument
