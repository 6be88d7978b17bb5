"""For a platform that writes its own kernel for each graph of `ExactKernels.elementwise`."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

# These are written alike in C and in Python.
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "and_": "&", "or_": "|", "lshift": "<<", "rshift": ">>"}
_SIGNS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_OPERATORS = {name: f"{{}} {sign} {{}}" for name, sign in _SIGNS.items()} | {"neg": "-{}"}
_Layout = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and its strides


def spell_graph(
    graph: fx.Graph, templates: Mapping[str, str], input_template: str, spell_float: Callable[[float], str]
) -> list[tuple[str, str]]:
    """Return the graph as a name and an expression for each statement. The last name is `result`.

    `templates` has a format for abs, round, sqrt, where, the casts int and float, and the views as_int and as_float.
    It may replace an operator's too. `input_template` takes the number of an input.
    """
    templates = {**_OPERATORS, **templates}
    names: dict[fx.Node, str] = {}

    def spell(value: object) -> str:
        if isinstance(value, fx.Node):
            return names[value]
        return spell_float(value) if isinstance(value, float) else f"({value})"

    statements = []
    for index, node in enumerate(graph.nodes):
        names[node] = "result" if node.op == "output" else f"v{index}"
        operation = getattr(node.target, "__name__", str(node.target))
        if node.op == "placeholder":
            expression = input_template.format(index)
        elif node.op == "output":
            expression = spell(node.args[0])
        elif operation == "view":
            expression = templates["as_int" if node.args[1] is torch.int32 else "as_float"].format(spell(node.args[0]))
        else:
            expression = templates[operation].format(*map(spell, node.args))
        statements.append((names[node], expression))
    return statements


class Broadcast(NamedTuple):
    """How a kernel walks through its inputs as it writes its output from start to end."""

    shape: tuple[int, ...]  # of the output
    strides: tuple[int, ...]
    sizes: tuple[int, ...]  # of the fewest axes that describe the walk, from the outermost; there is at least one
    steps: tuple[tuple[int, ...] | None, ...]  # each input's strides along those, or None if they are the output's


def plan_broadcast(values: Sequence[Tensor | float]) -> Broadcast:
    """Plan a call. As in torch, the output's axes lie in memory in the order of the first input that has them all."""
    return _plan(tuple((value.shape, value.stride()) if isinstance(value, Tensor) else ((), ()) for value in values))


@lru_cache(maxsize=4096)
def _plan(layouts: tuple[_Layout, ...]) -> Broadcast:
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

    by_input = [
        None if all(own[axis] == out_strides[axis] for axis in axes) else tuple(step[index] for step in steps)
        for index, own in enumerate(strides)
    ]
    return Broadcast(shape, tuple(out_strides), tuple(sizes or [1]), tuple(by_input))
