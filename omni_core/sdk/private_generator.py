"""Keeps a library away from torch's global generator, whose numbers belong to the program that embeds the runtime.

Saving that generator's state and restoring it would not do: another thread may draw in between. Everything here acts on
the calling thread alone.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from omni_core.sdk.overrides import switched
from omni_core.sdk.random_ops import may_draw

_this_thread = threading.local()  # inside `seeding_privately`, its attribute `generator` takes the seeds
_stock_fork_rng = torch.random.fork_rng


class PrivateGenerator(TorchDispatchMode):
    """Gives a generator to each random op on the host that has none. It slows every op, so enter it for one call."""

    def __init__(
        self, generator: torch.Generator, otherwise: Callable[[torch.device], AbstractContextManager[object]]
    ) -> None:
        """A random op that cannot be given the generator, such as one on a device, runs inside `otherwise(device)`."""
        super().__init__()
        self._generator = generator
        self._otherwise = otherwise

    def __torch_dispatch__(self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        has_generator = any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values()))
        if has_generator or torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        devices = [value.device for value in args if isinstance(value, torch.Tensor)]
        device = kwargs.get("device") or next(iter(devices), torch.device("cpu"))
        overload = _overload_with_generator(op)
        if overload is not None and device.type == "cpu":
            return overload(*args, **{**kwargs, "generator": self._generator})
        with self._otherwise(device):
            return op(*args, **kwargs)


@cache
def _overload_with_generator(op: OpOverload) -> OpOverload | None:
    """The form of an op that takes the same arguments and a generator, which may be the op itself."""
    wanted = {argument.name for argument in op._schema.arguments} | {"generator"}
    packet = op.overloadpacket
    for overload in (op, *(getattr(packet, name) for name in packet.overloads())):
        if {argument.name for argument in overload._schema.arguments} == wanted:
            return overload
    return None


@contextmanager
def seeding_privately(generator: torch.Generator) -> Iterator[None]:
    """Make this thread's calls of `torch.manual_seed`, which some pipelines make, seed only the given generator.

    Its calls of `torch.random.fork_rng` then have nothing to restore, and do nothing.
    """
    outer = getattr(_this_thread, "generator", None)
    _this_thread.generator = generator
    try:
        with switched(torch, manual_seed=_manual_seed), switched(torch.random, fork_rng=_fork_rng):
            yield
    finally:
        _this_thread.generator = outer


def _manual_seed(seed: int) -> torch.Generator:
    generator: torch.Generator | None = getattr(_this_thread, "generator", None)
    if generator is None:
        return torch.random.manual_seed(seed)
    return generator.manual_seed(int(seed))


def _fork_rng(*args: Any, **kwargs: Any) -> AbstractContextManager[object]:
    if getattr(_this_thread, "generator", None) is None:
        return _stock_fork_rng(*args, **kwargs)
    return nullcontext()


class _PrivateDraws(TorchFunctionMode):
    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_function__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        if not may_draw(op, args, kwargs):
            return op(*args, **kwargs)
        with PrivateGenerator(self._generator, nullcontext):
            return op(*args, **kwargs)


@contextmanager
def private_draws() -> Iterator[None]:
    """Take this thread's draws on the host from a throwaway generator, as while a model's layers are initialised."""
    generator = torch.Generator().manual_seed(0)
    with seeding_privately(generator), _PrivateDraws(generator):
        yield
