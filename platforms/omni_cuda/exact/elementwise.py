"""Writes a Triton kernel for a graph of IEEE ops, so that a whole function is one pass over memory."""

import hashlib
import linecache
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor, fx

from omni_core.sdk import plan_broadcast, spell_graph
from omni_cuda.exact import steps

_BLOCK = 1024
_TEMPLATES = {
    "truediv": "tl.div_rn({}, {})",  # `/` would be approximate
    "abs": "tl.abs({})",
    "round": "steps.nearest_whole({})",
    "sqrt": "tl.sqrt_rn({})",
    "int": "{}.to(tl.int32)",
    "float": "{}.to(tl.float32)",
    "as_int": "{}.to(tl.int32, bitcast=True)",
    "as_float": "steps.as_float({})",
    "where": "tl.where({}, {}, {})",
}
_bodies: list[tuple[str, ...]] = []  # the statements of each function that has been registered


def register(graph: fx.Graph) -> int:
    """Return the number by which `apply` knows a function."""
    body = tuple(f"{name} = {value}" for name, value in spell_graph(graph, _TEMPLATES, "x{}", _spell_float))
    if body not in _bodies:
        _bodies.append(body)
    return _bodies.index(body)


def apply(function: int, values: Sequence[Tensor | float]) -> Tensor:
    """Compute a function of tensors of float32, which broadcast, and of numbers."""
    plan = plan_broadcast(values)
    device = next(value.device for value in values if isinstance(value, Tensor))
    output = torch.empty_strided(plan.shape, plan.strides, dtype=torch.float32, device=device)
    count = output.numel()
    forms = []
    arguments: list[object] = [output, count, *plan.sizes[1:]]
    for value, input_steps in zip(values, plan.steps, strict=True):
        if not isinstance(value, Tensor):
            forms.append("number")
            arguments.append(steps.bits_of(value))
        else:
            forms.append("dense" if input_steps is None else "strided")
            arguments += [value, *(input_steps or ())]
    is_huge = any(isinstance(each, Tensor) and each.untyped_storage().nbytes() >= 2**32 for each in arguments)
    if count:
        kernel = _kernel(function, tuple(forms), len(plan.sizes), "tl.int64" if is_huge else "tl.int32")
        kernel[(triton.cdiv(count, _BLOCK),)](*arguments, **steps.UNFUSED)
    return output


@cache
def _kernel(function: int, forms: tuple[str, ...], num_axes: int, index_type: str) -> Any:
    """The kernel for inputs of these forms. A dense one is laid out as the output is."""
    parameters = ["output_ptr", "count", *(f"size{axis}" for axis in range(1, num_axes))]
    lines = [f"index = tl.program_id(0).to({index_type}) * {_BLOCK} + tl.arange(0, {_BLOCK})", "place0 = index"]
    for axis in reversed(range(1, num_axes)):
        lines += [f"place{axis} = place0 % size{axis}", f"place0 = place0 // size{axis}"]
    for number, form in enumerate(forms):
        if form == "number":
            parameters.append(f"bits{number}")
            lines.append(f"x{number} = steps.as_float(tl.zeros([{_BLOCK}], tl.int32) + bits{number})")
            continue
        strides = [f"stride{number}_{axis}" for axis in range(num_axes if form == "strided" else 0)]
        offset = " + ".join(f"place{axis} * {stride}" for axis, stride in enumerate(strides)) or "index"
        parameters += [f"input{number}_ptr", *strides]
        lines.append(f"x{number} = tl.load(input{number}_ptr + {offset}, mask=index < count, other=1.0)")
    lines += [*_bodies[function], "tl.store(output_ptr + index, result, mask=index < count)"]

    source = f"def _elementwise_kernel({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines)
    # Triton compiles a function from its source, which it asks `linecache` for.
    file = f"<elementwise {hashlib.sha256(source.encode()).hexdigest()}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "steps": steps}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope["_elementwise_kernel"], do_not_specialize=[name for name in parameters if "bits" in name])


def _spell_float(value: float) -> str:
    return f"({float(np.float32(value))!r})" if math.isfinite(value) else f'float("{value}")'
