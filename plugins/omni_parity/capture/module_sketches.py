"""Collects the sketches of one pass: of what each of its modules returned, and of what each was given."""

import weakref
from dataclasses import dataclass, field

import numpy as np
import torch

from omni_parity.capture.hooks import Arguments
from omni_parity.capture.stored.trace import PassSketches, number_calls
from omni_parity.ops.backend import unwatched
from omni_parity.ops.op_call import tensors_in
from omni_parity.ops.sketch import sketch, where_cheapest

Row = tuple[str, np.ndarray]


@dataclass
class SketchCollector:
    with_arguments: bool
    outputs: list[Row] = field(default_factory=list)  # by the module's name, in the order in which they returned
    arguments: list[Row] = field(default_factory=list)  # by "MODULE:ARGUMENT"
    # Most arguments are the last module's output. This has the tensors that were sketched, by their id and version.
    _known: dict[tuple[int, int], tuple[weakref.ref[torch.Tensor], np.ndarray]] = field(default_factory=dict)

    def add_arguments(self, name: str, module: torch.nn.Module, arguments: Arguments) -> None:
        if not self.with_arguments:
            return
        args, kwargs = arguments
        with unwatched():
            for key, value in [*enumerate(args), *kwargs.items()]:
                # A list or an object may be a cache of any size.
                floats = _floats_in(value) if isinstance(value, torch.Tensor | tuple) else []
                if floats:
                    # Each dtype masks with another number, and float16's is small enough to pass for a value.
                    self.arguments.append((f"{name}:{key}", self._sketch(floats, drops_masks="mask" in str(key))))

    def add_output(self, name: str, output: object) -> None:
        with unwatched():
            self.outputs.append((name, self._sketch(_floats_in(output), may_reuse=False)))

    def _sketch(self, tensors: list[torch.Tensor], drops_masks: bool = False, may_reuse: bool = True) -> np.ndarray:
        if not self.with_arguments or drops_masks or len(tensors) != 1 or tensors[0].is_inference():
            return sketch(map(where_cheapest, tensors), drops_masks)
        [tensor] = tensors
        key = (id(tensor), tensor._version)
        known = self._known.get(key)
        if not (may_reuse and known and known[0]() is tensor):
            known = self._known[key] = (weakref.ref(tensor), sketch([where_cheapest(tensor)]))
        return known[1]

    def by_call(self) -> PassSketches:
        return PassSketches(_by_call(self.outputs), _by_call(self.arguments))


def _floats_in(value: object) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.is_floating_point()]


def _by_call(rows: list[Row]) -> dict[tuple[str, int], np.ndarray]:
    return dict(zip(number_calls(name for name, _ in rows), [row for _, row in rows], strict=True))
