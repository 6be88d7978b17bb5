"""Turns a graph of IEEE ops into the body of `csrc/elementwise.c`, so that a whole function is one pass over memory."""

import ctypes
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from omni_core.sdk import NativeOp
from omni_cpu.kernels import compiler

_MAX_INPUTS = 5
_FLAGS = ("-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fwrapv")
_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "and_": "&",
    "or_": "|",
    "lshift": "<<",
    "rshift": ">>",
}
_OPERATORS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_TEMPLATES = {name: f"{{}} {sign} {{}}" for name, sign in _OPERATORS.items()} | {
    "neg": "-{}",
    "abs": "__builtin_fabsf({})",
    "round": "__builtin_rintf({})",
    "sqrt": "__builtin_sqrtf({})",
    "int": "(int){}",
    "float": "(float){}",
    "where": "{} ? {} : {}",
}
_Layout = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and its strides
_NUMBER: _Layout = ((), ())


class ElementwiseKernel(NativeOp):
    """One elementwise function in C. Call it with tensors of float32 on the host, and with numbers."""

    def __init__(self, graph: fx.Graph) -> None:
        num_inputs = len(graph.find_nodes(op="placeholder"))
        library = compiler.library("elementwise.c", *_FLAGS, f"-DINPUTS={num_inputs}", f"-DBODY={_body(graph)}")
        self._function = compiler.typed_function(library, "elementwise", [ctypes.c_void_p] * (3 + _MAX_INPUTS))
        self._unused = [None] * (_MAX_INPUTS - num_inputs)

    def prepare(self, args: tuple[Any, ...], out: Tensor | None) -> tuple[Callable[[], object], Tensor]:
        layouts: list[tuple[tuple[int, ...], tuple[int, ...]]] = []
        addresses: list[object] = []
        for value in args:
            if isinstance(value, Tensor):
                layouts.append((value.shape, value.stride()))
                addresses.append(value.data_ptr())
            else:
                layouts.append(_NUMBER)
                addresses.append(ctypes.byref(ctypes.c_float(value)))
        plan = _plan(tuple(layouts))
        if out is None:
            out = torch.empty_strided(plan.shape, plan.strides, dtype=torch.float32, device="cpu")
        addresses += self._unused
        out_address = out.data_ptr()
        return lambda: self._function(plan.table, out_address, torch.get_num_threads(), *addresses), out


class _Plan(NamedTuple):
    shape: tuple[int, ...]  # of the output
    strides: tuple[int, ...]
    table: ctypes.Array  # the kernel's `layout`


@lru_cache(maxsize=4096)
def _plan(layouts: tuple[_Layout, ...]) -> _Plan:
    """Plan a call. As in torch, the output's axes lie in memory in the order of the first input that has them all."""
    shape = np.broadcast_shapes(*(own_shape for own_shape, _ in layouts))
    strides = []
    for own_shape, own_strides in layouts:
        broadcast = [stride if size > 1 else 0 for size, stride in zip(own_shape, own_strides, strict=True)]
        strides.append([0] * (len(shape) - len(own_shape)) + broadcast)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    leader = next((own for own in strides if all(own[axis] for axis in axes)), None)
    if leader:
        axes.sort(key=lambda axis: -leader[axis])

    out_strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for index, axis in enumerate(axes):
        out_strides[axis] = math.prod(shape[later] for later in axes[index + 1 :])
    sizes: list[int] = []
    steps: list[list[int]] = []  # of every input, along each of the kernel's axes
    for axis in axes:
        step = [own[axis] for own in strides]
        if steps and steps[-1] == [stride * shape[axis] for stride in step]:  # it continues the axis before it
            sizes[-1] *= shape[axis]
            steps[-1] = step
        else:
            sizes.append(shape[axis])
            steps.append(step)

    table = [len(sizes) or 1, *(sizes or [1])]
    for index, own in enumerate(strides):
        is_like_output = all(own[axis] == out_strides[axis] for axis in axes)
        table += [-1] * (len(sizes) or 1) if is_like_output else [step[index] for step in steps]
    return _Plan(shape, tuple(out_strides), (ctypes.c_long * len(table))(*table))


def _body(graph: fx.Graph) -> str:
    names: dict[fx.Node, str] = {}

    def spell(value: object) -> str:
        if isinstance(value, fx.Node):
            return names[value]
        if not isinstance(value, float):
            return f"({value})"
        if not math.isfinite(value):
            return {"inf": "__builtin_inff()", "-inf": "(-__builtin_inff())", "nan": '__builtin_nanf("")'}[str(value)]
        return f"({float(np.float32(value)).hex()}f)"

    statements = []
    for index, node in enumerate(graph.nodes):
        names[node] = "result" if node.op == "output" else f"v{index}"
        operation = getattr(node.target, "__name__", node.target)
        if node.op == "placeholder":
            expression = f"x{index}[i]"
        elif node.op == "output":
            expression = spell(node.args[0])
        elif operation == "view":
            expression = f"{'as_bits' if node.args[1] is torch.int32 else 'as_float'}({spell(node.args[0])})"
        else:
            expression = _TEMPLATES[str(operation)].format(*map(spell, node.args))
        statements.append(f"__auto_type {names[node]} = {expression};")
    return " ".join(statements)
