"""The torch modes that send every op of a thread to its definition."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from omni_bitexact.arithmetic.kernel_choice import KernelChoice, current
from omni_bitexact.ops import factories, layers, pointwise, reductions  # importing them fills the table
from omni_bitexact.ops.table import DEFINITIONS, EXACT_OPS, Definition, is_inexact, undefined
from omni_core.sdk import DISPATCH_MODES

# torch breaks these up in another way on each device, so they are caught before it can.
_WHOLE_FUNCTIONS: dict[object, Definition] = {
    F.linear: layers.linear,
    F.rms_norm: layers.rms_norm,
    torch.rms_norm: layers.rms_norm,
    F.scaled_dot_product_attention: layers.attention,
}
# These are the commonest calls. They would come to the same, but each op that reaches `_Ops` costs a call of Python.
_VIEWS = {Tensor.view, Tensor.reshape, Tensor.transpose, Tensor.unsqueeze, Tensor.flatten, Tensor.unflatten}
_VIEWS |= {Tensor.contiguous, Tensor.__getitem__, Tensor.index_select, Tensor.index_copy_, Tensor.neg, torch.cat}
_ARITHMETIC: dict[object, Definition] = {
    Tensor.add: pointwise.add,
    Tensor.mul: pointwise.mul,
    Tensor.pow: pointwise.power,
    Tensor.mean: reductions.mean,
    torch.rsqrt: DEFINITIONS["rsqrt"],
    F.silu: DEFINITIONS["silu"],
}
_RUNNERS_OPS: dict[str, Definition] = {"weigh_values": layers.weigh_values}  # which they wrap with `as_one_op`


class _State(threading.local):
    is_on = False


_thread = _State()


def is_on() -> bool:
    """Whether this thread is computing in the defined arithmetic."""
    return _thread.is_on


@contextmanager
def exact_arithmetic(choice: KernelChoice) -> Iterator[None]:
    """Compute this thread's ops by their definitions. Inside such a block, this only changes the choice."""
    with using_kernels(choice):
        if _thread.is_on:
            yield
            return
        _thread.is_on = True
        try:
            with _Ops(), _Functions():
                yield
        finally:
            _thread.is_on = False


@contextmanager
def using_kernels(choice: KernelChoice) -> Iterator[None]:
    """Choose the choice for direct calls of `arithmetic` on this thread."""
    outer = current.choice
    current.choice = choice
    try:
        yield
    finally:
        current.choice = outer


class _Rule(NamedTuple):
    """What to do with one overload of an op."""

    is_exact: bool  # whether torch's own kernel has only one answer
    definition: Definition | None
    writes_first: bool  # whether its result goes into its first argument
    is_composite: bool  # whether torch builds it from other ops


@cache
def _rule_of(op: OpOverload) -> _Rule:
    name = op.overloadpacket.__name__
    writes_first = name.endswith("_") and not name.endswith("__")
    name = name.removesuffix("_") if writes_first else name
    is_composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    definition = DEFINITIONS.get(name) if op.namespace == "aten" else None
    is_exact = name in EXACT_OPS if op.namespace == "aten" else name.startswith("exact_")  # that is a platform's kernel
    is_exact |= op.namespace in ("profiler", "prim") or (op.namespace, name) == ("omni", "all_gather")
    if is_composite and name not in ("linear", "scaled_dot_product_attention"):
        definition = None  # its arguments may be other than those of the definition
    return _Rule(is_exact and not definition, definition, writes_first, is_composite)


class _Ops(TorchDispatchMode):
    """Sees torch's own ops, after composite functions have been broken up."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first op would import the compiler, which takes seconds

    def __torch_dispatch__(self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        rule = _rule_of(op)
        if not kwargs:
            kwargs = {}
            if rule.is_exact:
                return op(*args)
        elif kwargs.get("dtype") in factories.NARROWER:
            kwargs = {**kwargs, "dtype": factories.NARROWER[kwargs["dtype"]]}
        if rule.is_exact or _has_no_values(args, kwargs):
            return op(*args, **kwargs)
        if rule.definition:
            return _by_definition(op, rule, args, kwargs)
        if rule.is_composite:
            with self:
                return op.decompose(*args, **kwargs)
        return _unless_inexact(op, args, kwargs)


def _by_definition(op: OpOverload, rule: _Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    assert rule.definition is not None
    options = kwargs
    if "out" in kwargs:
        options = {name: value for name, value in kwargs.items() if name != "out"}
    result = rule.definition(*args, **options)
    if result is NotImplemented:
        return op(*args, **kwargs)
    if rule.writes_first:
        return args[0].copy_(result)
    if "out" in kwargs:
        return kwargs["out"].resize_(result.shape).copy_(result)
    return result


def _unless_inexact(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an op that is in no table, if it has only integers to do with."""
    result = None
    if not _any_tensor((*args, *kwargs.values()), is_inexact):
        result = op(*args, **kwargs)
        if not _any_tensor([result], is_inexact):
            return result
    raise undefined(f"the op {op.namespace}.{op.overloadpacket.__name__}")


def _has_no_values(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Libraries build a model on the meta device before they load it."""
    if args and isinstance(args[0], Tensor):
        return _is_meta(args[0])
    return str(kwargs.get("device")) == "meta" or _any_tensor(args, _is_meta)


def _is_meta(tensor: Tensor) -> bool:
    return tensor.is_meta and tensor.device.type == "meta"  # the first alone is true of all of torchax's tensors


def _any_tensor(values: Any, test: Callable[[Tensor], bool]) -> bool:
    for value in values:
        if isinstance(value, Tensor) and test(value):
            return True
        if isinstance(value, list | tuple) and _any_tensor(value, test):
            return True
    return False


class _Functions(TorchFunctionMode):
    """Sees the calls of Python functions."""

    def __torch_function__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in _VIEWS:
            definition = op
        elif op in _ARITHMETIC and args and args[0].dtype is torch.float32 and _are_plain(kwargs):
            definition = _ARITHMETIC[op]
            kwargs = {} if "inplace" in kwargs else kwargs
        else:
            definition = _WHOLE_FUNCTIONS.get(op) or _RUNNERS_OPS.get(getattr(op, "__name__", ""))
        if definition is None or _has_no_values(args or tuple(kwargs.values()), {}):
            return op(*args, **kwargs)
        # The definition's own steps must reach the device's kernels.
        modes = DISPATCH_MODES.lift_through(_Ops)
        try:
            return definition(*args, **kwargs)
        finally:
            DISPATCH_MODES.restore(modes)


def _are_plain(kwargs: dict[str, Any]) -> bool:
    return not kwargs or (kwargs.keys() <= {"keepdim", "inplace"} and not kwargs.get("inplace"))
