"""Notes hazards: ops that are correct as kernels, but may still explain why two runs differ."""

import math

import torch

from omni_parity.ops.diagnosis import higher_precision
from omni_parity.ops.findings import Fault, Finding, Place
from omni_parity.ops.jitter import HALF_DTYPES
from omni_parity.ops.op_call import OpCall, dtype_name

_CASTS = ("to", "type_as", "half", "bfloat16")


class Hazards:
    """The first hazard of each sort in a run."""

    def __init__(self) -> None:
        self.unseeded_draw: Finding | None = None  # a dropout that was left on
        self.overflow: Finding | None = None  # a value too large for half precision
        self.lossy_cast: Finding | None = None  # whole numbers, such as positions, that half precision cannot hold
        self.found: list[Finding] = []  # those three, in the order in which they happened

    def note_unseeded_draw(self, call: OpCall, place: Place) -> None:
        if self.unseeded_draw is None:
            evidence = "it draws from the device's global generator, which no seed of a request governs"
            self.unseeded_draw = self._add(call, Fault("noise", evidence), place)

    def inspect(self, host_call: OpCall, index: int, output: torch.Tensor, place: Place) -> None:
        """Look for an overflow or a lossy cast in output `index` of a call, as the host computed it."""
        if output.dtype not in HALF_DTYPES or not host_call.inputs():
            return
        if self.overflow is None:
            evidence = _describe_overflow(host_call, index, output)
            if evidence:
                self.overflow = self._add(host_call, Fault("precision", evidence), place)
        if self.lossy_cast is None:
            evidence = _describe_lossy_cast(host_call, output)
            if evidence:
                self.lossy_cast = self._add(host_call, Fault("precision", evidence), place)

    def _add(self, call: OpCall, fault: Fault, place: Place) -> Finding:
        finding = Finding(call.name, fault, place)
        self.found.append(finding)
        return finding


def _describe_overflow(host_call: OpCall, index: int, output: torch.Tensor) -> str | None:
    """Evidence that the call made infinity from ordinary numbers, or None if it did not."""
    if not output.isinf().any():
        return None
    inputs = host_call.inputs()
    mask_level = torch.finfo(output.dtype).min / 2
    for tensor in inputs:
        if tensor.is_floating_point() and (not tensor.isfinite().all() or (tensor <= mask_level).any()):
            return None  # the infinity came in with the inputs, or is a mask's
    if host_call.name in ("to", "half"):
        exact = inputs[0]
    else:
        exact = host_call.host_copy(higher_precision).compute_outputs()[index]
    peak = float(exact.abs().max())
    if not math.isfinite(peak):
        return None
    return f"the first overflow: {peak:.3g} does not fit in {dtype_name(output.dtype)}"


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
