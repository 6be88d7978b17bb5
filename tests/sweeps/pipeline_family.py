"""A family of pipelines: one set of tiny components, from which each of its classes is built."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

FAMILIES = []


@dataclass(frozen=True)
class Family:
    pattern: str  # matches the names of its classes
    components: Callable[[str], dict]  # for the class of that name; it may give more than the class takes
    arguments: dict  # what every call needs, beyond or in place of the usual small request
    small_default: bool  # whether the size that the pipeline chooses by itself is cheap to make


def family(pattern, small_default=False, **arguments):
    """Registers a function that makes the components for every class whose name matches."""

    def register(components):
        FAMILIES.append(Family(pattern, components, arguments, small_default))
        return components

    return register


def family_of(name):
    matches = [candidate for candidate in FAMILIES if re.fullmatch(candidate.pattern, name.removesuffix("Pipeline"))]
    assert len(matches) <= 1, f"{name} is in several families"
    return next(iter(matches), None)


def build(kind):
    """A pipeline of this class. What its constructor requires and its family lacks, such as a checker, is None."""
    components = family_of(kind.__name__).components(kind.__name__)
    arguments = {}
    for name, parameter in inspect.signature(kind).parameters.items():
        if name in components:
            arguments[name] = components[name]
        elif name in ("requires_safety_checker", "add_watermarker"):
            arguments[name] = False
        elif parameter.default is inspect.Parameter.empty:
            arguments[name] = None
    for component in arguments.values():
        if isinstance(component, torch.nn.Module):
            _randomise_zeros(component)
    return kind(**arguments)


def _randomise_zeros(module):
    """ControlNets and some output layers start at zero, and would then hide any mistake in their inputs."""
    for weight in module.parameters():
        if weight.dim() > 1 and not weight.any():
            torch.nn.init.normal_(weight, std=0.1)
