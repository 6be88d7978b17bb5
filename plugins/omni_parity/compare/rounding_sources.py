"""Guesses which modules cause most of a half-precision run's error, from how that error grows through a forced pass."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from omni_parity.capture.stored.trace import Trace
from omni_parity.ops.jitter import is_half_precision, rounding_error
from omni_parity.ops.sketch import NUM_ELEMENTS, sketch_distance

_MAGNIFIES = 2.5  # a module does so if its output is this many times further off than its inputs
_LARGEST_SHARE = 0.5  # of the model's modules; to name more says nothing
_BLOCK = re.compile(r"\D*\.\d+")  # the name of an outermost member of a list
Errors = Mapping[str, float]  # relative, by the module's name, in the order in which they returned


def suspect_modules(reference: Trace, forced: Trace, epsilon: float) -> list[list[str]]:
    """Groups of modules that are worth a trial in float32, the narrowest first."""
    if not is_half_precision(epsilon):
        return []
    outputs, inputs = _module_errors(reference, forced)
    rises = {name: error**2 - inputs.get(name, 0) ** 2 for name, error in outputs.items()}
    magnifying = [
        name
        for name, error in outputs.items()
        if error > _MAGNIFIES * max(inputs.get(name, 0), rounding_error(epsilon))
    ]
    # A parent only hands on what its child has magnified, and a whole component gathers the rounding of all its parts.
    sources = [
        name for name in magnifying if "." in name and not _inside(name, magnifying) and not _is_trunk(name, outputs)
    ]
    largest = max((outputs[name] for name in sources), default=0)
    sources = [name for name in sources if outputs[name] > largest / 3]

    blocks = sorted(filter(_BLOCK.fullmatch, outputs), key=lambda name: -rises[name])
    components = sorted((name for name in outputs if "." not in name), key=lambda name: -outputs[name])
    # What a module magnifies may have been rounded by the one before it, or by the code of the model that calls both.
    parents = [_parent(name, outputs) for name in sources]
    with_callers = [name for parent in parents for name in _with_caller(parent, outputs)]
    groups = [sources, parents, with_callers, sources + blocks[: max(len(blocks) // 4, 1)], components[:1]]
    outermost = [_outermost(group) for group in groups]
    narrow = [tuple(group) for group in outermost if group and _share(group, outputs) <= _LARGEST_SHARE]
    return [list(group) for group in dict.fromkeys(narrow)]


def _module_errors(reference: Trace, forced: Trace) -> tuple[Errors, Errors]:
    """The root mean square error of each module's outputs, and of its worst argument, in passes that have both."""
    forced_passes = {model_pass.key: model_pass for model_pass in forced.passes}
    outputs: dict[str, list[float]] = defaultdict(list)
    arguments: dict[str, list[float]] = defaultdict(list)
    for model_pass in reference.passes:
        expected = reference.module_sketches(model_pass)
        actual = forced.module_sketches(forced_passes[model_pass.key]) if model_pass.key in forced_passes else None
        if not (expected and actual and expected.arguments and actual.arguments):
            continue
        for errors, expected_rows, rows in zip((outputs, arguments), expected, actual, strict=True):
            for call, row in expected_rows.items():
                if call in rows and rows[call][NUM_ELEMENTS] == row[NUM_ELEMENTS]:
                    errors[call[0]].append(sketch_distance(row, rows[call]))
    inputs: dict[str, float] = defaultdict(float)
    for label, values in arguments.items():
        module = label.rpartition(":")[0]
        inputs[module] = max(inputs[module], _root_mean_square(values))
    return {name: _root_mean_square(values) for name, values in outputs.items()}, dict(inputs)


def _root_mean_square(values: list[float]) -> float:
    return float(np.sqrt(np.mean(np.square(values))))


def _inside(parent: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if name.startswith(f"{parent}.")]


def _is_trunk(name: str, modules: Errors) -> bool:
    """Whether it holds a list of blocks."""
    return not _BLOCK.match(name) and any(_BLOCK.fullmatch(other) for other in _inside(name, modules))


def _parent(name: str, modules: Errors) -> str:
    """The nearest module around it that is called, unless that holds all the blocks."""
    parent = name.rpartition(".")[0]
    while "." in parent and parent not in modules:
        parent = parent.rpartition(".")[0]
    return name if "." not in parent or _is_trunk(parent, modules) else parent


def _with_caller(name: str, modules: Errors) -> list[str]:
    """The outermost module around it that holds no blocks, and the own code of the one that calls that."""
    while _parent(name, modules) != name:
        name = _parent(name, modules)
    return [] if _BLOCK.match(name) else [f"{name.rpartition('.')[0]}.forward", name]


def _outermost(names: list[str]) -> list[str]:
    return [name for name in dict.fromkeys(names) if not any(name.startswith(f"{other}.") for other in names)]


def _share(group: list[str], modules: Errors) -> float:
    return sum(1 + len(_inside(name, modules)) for name in group) / len(modules)
