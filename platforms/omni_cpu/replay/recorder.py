"""Watches some work, such as a pass through a model, and notes each op that computes something.

Views are left out: a tensor is noted as a place in a block of memory, so a replay finds it without making any view.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from omni_core.sdk import LiveOp, NativeOp, watching_native_ops

_PLAIN_TYPES = (Tensor, nn.Parameter)
# These read a host tensor's values without any op that a dispatch mode would see.
_HOST_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.data_ptr}


@dataclass(eq=False)
class Buffer:
    """A block of memory that the pass used."""

    tensor: Tensor  # any tensor in it, which keeps it alive
    is_temporary: bool  # whether the pass made it. If not, it is a weight, a cache or an input.


class Place(NamedTuple):
    """Where a tensor was when an op used it."""

    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int


@dataclass
class TracedCall:
    """One op, with a `Place` for each plain tensor among its arguments."""

    op: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    reads: list[Buffer] = field(default_factory=list)
    writes: list[Buffer] = field(default_factory=list)  # its outputs, and the arguments that it changes
    outputs: list[Place] = field(default_factory=list)
    needs_values: bool = False  # whether the host reads a value, or a shape depends on one

    @property
    def is_live(self) -> bool:
        """Whether it is Python that must run in every step, such as attention over the current pasts."""
        return isinstance(self.op, LiveOp)


class Recorder:
    """Collects the calls of whatever runs inside `recording`."""

    def __init__(self) -> None:
        self.calls: list[TracedCall] = []
        self._buffers: dict[int, Buffer] = {}  # by address
        self.is_paused = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _Ops(self), _Functions(self), watching_native_ops(self._add_native_call):
            yield

    def _add_native_call(self, op: NativeOp | LiveOp, args: tuple[Any, ...]) -> Tensor:
        with self.paused():
            output = op.compute(args)
            self.add_call(op, args, {}, output, changed=[])
        return output

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.is_paused = True
        try:
            with torch._C.DisableTorchFunction():
                yield
        finally:
            self.is_paused = False

    def place_of(self, tensor: Tensor, is_new: bool = False) -> Place:
        if tensor.is_conj() or tensor.is_neg():
            raise NotImplementedError("it has a lazily conjugated tensor")
        address = tensor.untyped_storage().data_ptr()
        buffer = self._buffers.get(address)
        if buffer is None:
            buffer = self._buffers[address] = Buffer(tensor, is_temporary=is_new)
        return Place(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def add_call(
        self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, changed: list
    ) -> TracedCall | None:
        """Note an op that has run, unless it has only made views. `changed` lists the tensors that it wrote into."""
        call = TracedCall(op)
        call.args = self._with_places(args, call.reads)
        call.kwargs = {name: self._with_places(value, call.reads) for name, value in kwargs.items()}
        results = result if isinstance(result, tuple | list) else [result]
        outputs = [self.place_of(item, is_new=True) for item in results if _has_memory(item)]
        fresh = [place for place in outputs if place.buffer not in call.reads]
        if fresh and len(fresh) != len(results):
            raise NotImplementedError(f"only some results of {op} are new tensors")
        if not fresh and not changed:
            return None
        call.outputs = fresh
        call.writes = [place.buffer for place in fresh]
        call.writes += [self.place_of(tensor).buffer for tensor in changed if _has_memory(tensor)]
        self.calls.append(call)
        return call

    def add_read_of_values(self, op: Callable[..., Any], args: tuple[Any, ...]) -> None:
        call = TracedCall(op, needs_values=True)
        self._with_places(args, call.reads)
        self.calls.append(call)

    def _with_places(self, value: Any, reads: list[Buffer]) -> Any:
        if _has_memory(value):
            place = self.place_of(value)
            reads.append(place.buffer)
            return place
        if type(value) in (list, tuple):
            return type(value)(self._with_places(item, reads) for item in value)
        return value


def _has_memory(value: object) -> bool:
    return type(value) in _PLAIN_TYPES and value.numel() > 0  # type: ignore[attr-defined]


class _Ops(TorchDispatchMode):
    """Sees torch's own ops, after composite functions have been broken up."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first op would import the compiler, which takes seconds

    def __torch_dispatch__(self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if self._recorder.is_paused or _only_makes_views(op):
            return result
        if _depends_on_values(op, args, kwargs):
            self._recorder.add_read_of_values(op, args)
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise NotImplementedError(f"it calls {op}, which may draw random numbers")
        changed = []
        for index, name in _changed_arguments(op):
            value = args[index] if index < len(args) else kwargs.get(name)
            changed += value if isinstance(value, list) else [value]
        self._recorder.add_call(op, args, kwargs, result, changed)
        return result


class _Functions(TorchFunctionMode):
    """Sees the calls that a subclass of `Tensor` answers itself. Each is kept whole, as it may run its own kernel."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> object:
        recorder = self._recorder
        kwargs = kwargs or {}
        if op in _HOST_READS and not recorder.is_paused:
            recorder.add_read_of_values(op, args)
        if recorder.is_paused or all(kind in _PLAIN_TYPES for kind in types):
            return op(*args, **kwargs)

        plain_arguments = [value for value in (*args, *kwargs.values()) if _has_memory(value)]
        versions = [tensor._version for tensor in plain_arguments]
        recorder.is_paused = True
        try:
            result = op(*args, **kwargs)
        finally:
            recorder.is_paused = False
        if not plain_arguments:  # it has only looked at a weight
            return result
        if type(result) is not Tensor:
            raise NotImplementedError(f"{op.__name__} returns a {type(result).__name__}")
        changed = [tensor for tensor, old in zip(plain_arguments, versions, strict=True) if tensor._version != old]
        recorder.add_call(op, args, kwargs, result, changed)
        return result


@cache
def _only_makes_views(op: OpOverload) -> bool:
    """Whether the op never copies. `reshape` and `to` may return a view too, and are judged by their results."""
    is_composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return (op.is_view and not is_composite) or torch.Tag.inplace_view in op.tags


@cache
def _changed_arguments(op: OpOverload) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [(index, each.name) for index, each in arguments if each.alias_info and each.alias_info.is_write]


def _depends_on_values(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a real device would make the host wait for this op."""
    if op in (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default, torch.ops.aten.index_put.default):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if torch.Tag.data_dependent_output in op.tags:
        return True
    return torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
