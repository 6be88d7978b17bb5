"""Measures how wrong an op's result is, and explains it by trying to make the same wrong result on the host."""

from functools import partial

import numpy as np
import torch

from omni_parity.ops.checks.findings import FaultKind
from omni_parity.ops.op_call import Convert, OpCall, higher_precision

RMS = 0  # the two indices of what `relative_errors` returns
LARGEST = 1

_FRACTION_BITS = {torch.float32: 23, torch.float16: 10, torch.bfloat16: 7}


def relative_errors(actual: torch.Tensor, exact: torch.Tensor) -> np.ndarray:
    """The root mean square error and the largest error, each over the same measure of the exact values.

    An element that is masked in both tensors, with minus infinity or a very low number, does not count.
    """
    if actual.is_complex():
        actual = torch.view_as_real(actual)
        exact = torch.view_as_real(exact)
    mask_level = torch.finfo(actual.dtype).min / 2
    wide_dtype = torch.promote_types(exact.dtype, torch.float32)
    actual = actual.to(wide_dtype)
    exact = exact.to(wide_dtype)

    is_ordinary = exact.abs().max() < -mask_level
    if not is_ordinary:
        same_infinity = exact.isinf() & (actual == exact)
        both_masked = (actual <= mask_level) & (exact <= mask_level)
        ignored = exact.isnan() | same_infinity | both_masked
        actual = actual.masked_fill(ignored, 0)
        exact = exact.masked_fill(ignored, 0)

    difference = (actual - exact).abs()
    largest = float(difference.max())
    if not np.isfinite(largest):
        return np.array([np.inf, np.inf])
    scale = max(float(exact.abs().max()), largest, 1e-30)  # dividing by it keeps the squares in range
    rms = (difference / scale).norm() / (exact / scale).norm().clamp_min(1e-6)
    return np.array([float(rms), largest / scale])


def is_truncated(actual: torch.Tensor, expected: torch.Tensor, exact: torch.Tensor) -> bool:
    """Whether a half-precision result is the exact one with its last bits cut off, where `expected` has them rounded.

    The error of truncation is only twice that of rounding, so no limit on its size could tell the two apart.
    """
    if actual.dtype not in (torch.bfloat16, torch.float16):
        return False
    truncated = _keep_fraction_bits(exact, _FRACTION_BITS[actual.dtype], rounds=False).to(actual.dtype)
    rounds_up = truncated != expected
    if int(rounds_up.sum()) < 64:
        return False
    matches = (actual == truncated).float()
    return float(matches[rounds_up].mean()) > 0.95 and float(matches.mean()) > 0.95


def _keep_fraction_bits(tensor: torch.Tensor, bits: int, rounds: bool) -> torch.Tensor:
    """The tensor with only so many bits in each fraction. The rest are rounded or cut off."""
    dropped = _FRACTION_BITS[torch.float32] - bits
    words = tensor.float().contiguous().view(torch.int32)
    if rounds:
        words = words + (1 << (dropped - 1))
    return ((words >> dropped) << dropped).view(torch.float32).to(tensor.dtype)


# The usual ways in which a kernel loses precision, by the words for each in a report.
_LOSSES: dict[str, Convert] = {
    "rounded to 10 fraction bits, as TF32 and float16 do": partial(_keep_fraction_bits, bits=10, rounds=True),
    "cut to 10 fraction bits, as TF32 does": partial(_keep_fraction_bits, bits=10, rounds=False),
    "cast to bfloat16": lambda tensor: tensor.bfloat16().to(tensor.dtype),
    "cast to float16": lambda tensor: tensor.half().to(tensor.dtype),
}


def diagnose(host_call: OpCall, index: int, actual: torch.Tensor, exact: torch.Tensor) -> tuple[FaultKind, str | None]:
    """The kind of fault that made output `index` of a call wrong, and an explanation if one is found."""
    if actual.is_complex():
        return "kernel", None
    overflowed = actual.isinf() & exact.isfinite()
    if overflowed.any():
        return "precision", f"it overflows, from {float(exact[overflowed].abs().min()):.3g} on"
    if actual.isnan().any():
        return "kernel", "it makes NaN from numbers"

    error = relative_errors(actual, exact)[RMS]

    def explains(imitation: torch.Tensor) -> bool:
        return bool(relative_errors(actual, imitation)[RMS] < error / 3)

    peak = float(actual.abs().max())
    if peak and explains(exact.clamp(-peak, peak)):
        return "precision", f"it saturates at {peak:.3g}"
    for description, lose_precision in _LOSSES.items():
        if explains(lose_precision(exact)):
            return "precision", f"its result is {description}"
        imitation = _with_lossy_inputs(host_call, lose_precision)[index]
        if explains(imitation) or (imitation.is_floating_point() and explains(lose_precision(imitation))):
            return "precision", f"its inputs are {description}"
    return "kernel", None


def _with_lossy_inputs(host_call: OpCall, lose_precision: Convert) -> list[torch.Tensor]:
    """The outputs of a call whose inputs have lost precision, and which is otherwise exact."""
    return host_call.with_floats(lambda tensor: lose_precision(higher_precision(tensor))).compute_outputs()
