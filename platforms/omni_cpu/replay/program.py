"""Turns the calls of a recorded pass into functions over fixed buffers.

Calls that depend on no earlier tensor are dropped, and their results kept. A buffer that is no longer needed is used
again, so all the layers share the memory of one.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from omni_core.sdk import NativeOp
from omni_cpu.replay.recorded_call import RecordedCall
from omni_cpu.replay.recorder import Buffer, Place, TracedCall

Function = Callable[[], object]
_COPYING_OPS = (torch.ops.aten._to_copy.default, torch.ops.aten.clone.default)
_LARGEST_KEPT_RESULT = 2**20  # bytes; a larger one is computed again in each step


def build_program(
    calls: list[TracedCall],
    fuse: Callable[[list[RecordedCall]], list[Function]],
    run_live: Callable[[RecordedCall], None],
) -> list[Function]:
    """Return the functions to call in order. `fuse` gets each run of calls between two live ones."""
    calls = _calls_that_vary(calls)
    memory = _Memory(calls)
    functions: list[Function] = []
    for is_live, run_of_calls in groupby(calls, key=lambda call: call.is_live):
        bound_calls = [memory.bind(call) for call in run_of_calls]
        if is_live:
            functions += [partial(run_live, call) for call in bound_calls]
        else:
            functions += fuse(bound_calls)
    return functions


def _calls_that_vary(calls: list[TracedCall]) -> list[TracedCall]:
    """The calls that must run in every step. Raise `NotImplementedError` if the host must see a result of theirs."""
    num_writes = Counter(buffer for call in calls for buffer in call.writes)
    varying = {buffer for buffer, count in num_writes.items() if count > 1}
    varying |= {buffer for call in calls for buffer in (*call.reads, *call.writes) if not buffer.is_temporary}
    kept = []
    for call in calls:
        reads_varying = not varying.isdisjoint(call.reads)
        if call.needs_values:
            if reads_varying:
                raise NotImplementedError(f"it waits for the result of {call.op.__name__} in the middle of a step")
            continue
        is_large = any(_size_of(buffer) > _LARGEST_KEPT_RESULT for buffer in call.writes)
        if reads_varying or call.is_live or is_large or not varying.isdisjoint(call.writes):
            varying.update(call.writes)
            kept.append(call)
    return kept


def _size_of(buffer: Buffer) -> int:
    return buffer.tensor.untyped_storage().nbytes()


class _Memory:
    """Gives each temporary buffer a home. `bind` must get the calls in order."""

    def __init__(self, calls: list[TracedCall]) -> None:
        self._last_users = {buffer: call for call in calls for buffer in (*call.reads, *call.writes)}
        self._homes: dict[Buffer, Buffer] = {}
        self._spare_homes: dict[int, list[Buffer]] = defaultdict(list)  # by size
        self._views: dict[Place, Tensor] = {}

    def bind(self, call: TracedCall) -> RecordedCall:
        for place in call.outputs:
            spare = self._spare_homes[_size_of(place.buffer)]
            self._homes[place.buffer] = spare.pop() if spare else place.buffer
        args = self._with_tensors(call.args)
        kwargs = {name: self._with_tensors(value) for name, value in call.kwargs.items()}
        outputs = tuple(self.tensor_at(place) for place in call.outputs)
        for buffer in dict.fromkeys([*call.reads, *call.writes]):
            if buffer in self._homes and self._last_users.get(buffer) is call:
                self._spare_homes[_size_of(buffer)].append(self._homes[buffer])
        return RecordedCall(call.op, args, kwargs, outputs, _run_with_torch(call.op, args, kwargs, outputs))

    def tensor_at(self, place: Place) -> Tensor:
        if place.buffer in self._homes:
            place = Place(self._homes[place.buffer], *place[1:])
        if place not in self._views:
            base = place.buffer.tensor
            if base.dtype == place.dtype:
                view = base.as_strided(place.shape, place.stride, place.offset)
            else:
                empty = base.new_empty(0, dtype=place.dtype)
                view = empty.set_(base.untyped_storage(), place.offset, place.shape, place.stride)
            self._views[place] = view
        return self._views[place]

    def _with_tensors(self, value: Any) -> Any:
        if type(value) is Place:
            return self.tensor_at(value)
        if type(value) in (list, tuple):
            return type(value)(self._with_tensors(item) for item in value)
        return value


def _run_with_torch(
    op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], outputs: tuple[Tensor, ...]
) -> Function:
    """A function that computes the op into its outputs, with a single kernel if torch has one for that."""
    if not outputs:
        return partial(op, *args, **kwargs)
    if isinstance(op, NativeOp):
        return op.bind(args, outputs[0])
    if op in _COPYING_OPS:
        return partial(outputs[0].copy_, args[0])
    out_variant = _out_variant(op) if isinstance(op, OpOverload) else None
    if out_variant:
        overload, names = out_variant
        return partial(overload._op, *args, **kwargs, **dict(zip(names, outputs, strict=True)))

    def run_and_copy() -> None:
        results = op(*args, **kwargs)
        for output, result in zip(outputs, [results] if isinstance(results, Tensor) else results, strict=True):
            output.copy_(result)

    return run_and_copy


@cache
def _out_variant(op: OpOverload) -> tuple[OpOverload, list[str]] | None:
    """The overload that takes the same arguments and writes into given tensors, with the names of those."""
    wanted = [(argument.name, str(argument.type)) for argument in op._schema.arguments]
    for name in op.overloadpacket.overloads():
        overload = getattr(op.overloadpacket, name)
        arguments = overload._schema.arguments
        outs = [argument for argument in arguments if argument.is_out]
        others = [(argument.name, str(argument.type)) for argument in arguments if not argument.is_out]
        # A generated overload only computes the op and copies its result.
        is_native = torch.Tag.generated not in overload.tags
        if outs and others == wanted and is_native and all(str(argument.type) == "Tensor" for argument in outs):
            return overload, [argument.name for argument in outs]
    return None
