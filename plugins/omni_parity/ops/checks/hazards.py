"""Notes hazards: ops that are correct as kernels, but may still explain why two runs differ."""

import math

import torch

from omni_parity.ops.checks.findings import Fault, Finding, Place
from omni_parity.ops.jitter import HALF_DTYPES
from omni_parity.ops.op_call import OpCall, dtype_name, higher_precision

_CASTS = ("to", "type_as", "half", "bfloat16")


class Hazards:
    """The hazards of a run."""

    def __init__(self) -> None:
        self.unseeded_draw: Finding | None = None  # a dropout that was left on
        self.overflows: dict[Place, Finding] = {}  # the first value at each place that is too large for half precision
        self.lossy_cast: Finding | None = None  # whole numbers, such as positions, that half precision cannot hold

    def note_unseeded_draw(self, call: OpCall, place: Place) -> None:
        if self.unseeded_draw is None:
            evidence = "it draws from the device's global generator, which no seed of a request governs"
            self.unseeded_draw = Finding(call.name, Fault("noise", evidence), place)

    def inspect(self, host_call: OpCall, index: int, output: torch.Tensor, place: Place) -> None:
        """Look for an overflow or a lossy cast in output `index` of a call, as the host computed it."""
        if output.dtype not in HALF_DTYPES or not host_call.inputs():
            return
        if place not in self.overflows:
            evidence = _describe_overflow(host_call, index, output)
            if evidence:
                self.overflows[place] = Finding(host_call.name, Fault("precision", evidence), place)
        if self.lossy_cast is None:
            evidence = _describe_lossy_cast(host_call, output)
            if evidence:
                self.lossy_cast = Finding(host_call.name, Fault("precision", evidence), place)

    def overflow_behind(self, module: str | None, step: int) -> Finding | None:
        """The overflow that can explain why a module is the first to be off: one in its own code, or its caller's.

        Any earlier overflow has changed nothing, as the output of its module was right.
        """
        while module:
            if Place(module, step) in self.overflows:
                return self.overflows[Place(module, step)]
            module, _, _ = module.rpartition(".")
        if module is None:  # the code between passes, which leads up to a step
            return self.overflows.get(Place(None, step)) or self.overflows.get(Place(None, step - 1))
        return None


def _describe_overflow(host_call: OpCall, index: int, output: torch.Tensor) -> str | None:
    """Evidence that the call made infinity from ordinary numbers, or None if it did not."""
    if not output.isinf().any():
        return None
    inputs = host_call.inputs()
    floats = [tensor for tensor in inputs if tensor.is_floating_point()]
    if not all(tensor.isfinite().all() for tensor in floats):
        return None  # the infinity came in with the inputs
    has_mask = any((tensor <= torch.finfo(output.dtype).min / 2).any() for tensor in floats)
    if has_mask and not output.isposinf().any():
        return None  # a mask may well become minus infinity
    if host_call.name in ("to", "half"):
        exact = inputs[0]
    else:
        exact = host_call.with_floats(higher_precision).compute_outputs()[index]
    peak = float(exact.abs().max())
    if not math.isfinite(peak):
        return None
    return f"an overflow: {peak:.3g} does not fit in {dtype_name(output.dtype)}"


def _describe_lossy_cast(host_call: OpCall, output: torch.Tensor) -> str | None:
    """Evidence that the call cast whole numbers and changed some of them, or None if it did not."""
    if host_call.name not in _CASTS:
        return None
    source = host_call.inputs()[0]
    if source.shape != output.shape:
        return None
    before = source.double()
    changed = before != output.double()
    if not changed.any() or not (before == before.round()).all() or not output.isfinite().all():
        return None
    change = f"{before[changed][0]:.0f} becomes {output[changed][0]:.0f}"
    return f"the first lossy cast: {change} in {dtype_name(output.dtype)}"
