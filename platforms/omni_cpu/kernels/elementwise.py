"""Turns a graph of IEEE ops into the body of `csrc/elementwise.c`, so that a whole function is one pass over memory."""

import ctypes
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from omni_core.sdk import Broadcast, NativeOp, plan_broadcast, spell_graph
from omni_cpu.kernels import compiler

_MAX_INPUTS = 5
_FLAGS = ("-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fwrapv")
_TEMPLATES = {
    "abs": "__builtin_fabsf({})",
    "round": "__builtin_rintf({})",
    "sqrt": "__builtin_sqrtf({})",
    "int": "(int){}",
    "float": "(float){}",
    "as_int": "as_bits({})",
    "as_float": "as_float({})",
    "where": "{} ? {} : {}",
}


class ElementwiseKernel(NativeOp):
    """One elementwise function in C. Call it with tensors of float32 on the host, and with numbers."""

    def __init__(self, graph: fx.Graph) -> None:
        num_inputs = len(graph.find_nodes(op="placeholder"))
        library = compiler.library("elementwise.c", *_FLAGS, f"-DINPUTS={num_inputs}", f"-DBODY={_body(graph)}")
        self._function = compiler.typed_function(library, "elementwise", [ctypes.c_void_p] * (3 + _MAX_INPUTS))
        self._unused = [None] * (_MAX_INPUTS - num_inputs)

    def prepare(self, args: tuple[Any, ...], out: Tensor | None) -> tuple[Callable[[], object], Tensor]:
        plan = plan_broadcast(args)
        if out is None:
            out = torch.empty_strided(plan.shape, plan.strides, dtype=torch.float32, device="cpu")
        inputs = [each.data_ptr() if isinstance(each, Tensor) else ctypes.byref(ctypes.c_float(each)) for each in args]
        table, out_address = _table(plan), out.data_ptr()
        return lambda: self._function(table, out_address, torch.get_num_threads(), *inputs, *self._unused), out


@lru_cache(maxsize=4096)
def _table(plan: Broadcast) -> ctypes.Array:
    """The kernel's `layout`."""
    table = [len(plan.sizes), *plan.sizes]
    for steps in plan.steps:
        table += steps or [-1] * len(plan.sizes)
    return (ctypes.c_long * len(table))(*table)


def _body(graph: fx.Graph) -> str:
    statements = spell_graph(graph, _TEMPLATES, "x{}[i]", _spell_float)
    return " ".join(f"__auto_type {name} = {expression};" for name, expression in statements)


def _spell_float(value: float) -> str:
    if not math.isfinite(value):
        return {"inf": "__builtin_inff()", "-inf": "(-__builtin_inff())", "nan": '__builtin_nanf("")'}[str(value)]
    return f"({float(np.float32(value)).hex()}f)"
