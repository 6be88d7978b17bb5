"""Decides whether one output of an op is wrong.

Three versions of the output are compared. `actual` is the device's. `expected` is the host's, in the same dtype.
`exact` is the host's in higher precision. The device may be a few times further from `exact` than a correct kernel is.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from omni_parity.ops.diagnosis import LARGEST, RMS, diagnose, higher_precision, is_truncated, relative_errors
from omni_parity.ops.findings import Fault, Finding
from omni_parity.ops.jitter import FLOAT32_EPSILON, is_half_precision
from omni_parity.ops.op_call import OpCall
from omni_parity.ops.signs import fixed_signs


@dataclass(frozen=True)
class _Limits:
    """Each array has one figure for the root mean square error, and one for the largest error."""

    close_to_host: np.ndarray  # in epsilons; an output this close to the host's needs no further look
    margin: np.ndarray  # how many times the expected error is still correct


# Float32 kernels differ by many roundings, as the order of their sums does. Half-precision ones sum in float32.
_FLOAT32_LIMITS = _Limits(close_to_host=np.array([32, 64]), margin=np.array([32, 64]))
_HALF_LIMITS = _Limits(close_to_host=np.array([1 / 8, 2]), margin=np.array([3, 6]))
_CALLS_TO_DIAGNOSE = 3  # of one faulty op; diagnosis is costly, so later calls take the first one's
_NUDGE_PATTERN_LENGTH = 2**16


def are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors have the same values, where NaN equals NaN."""
    if torch.equal(first, second):
        return True
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def find_fault(
    host_call: OpCall, index: int, actual: torch.Tensor, expected: torch.Tensor, earlier: Finding | None
) -> Fault | None:
    """The fault in output `index` of a call, or None if it is right. `earlier` is what is known of the op so far."""
    if are_equal(actual, expected):
        return None
    if not (actual.is_floating_point() or actual.is_complex()):
        kind, explanation = diagnose(host_call, index, actual.double(), expected.double())
        evidence = f"{int((actual != expected).sum())} of its {actual.numel()} integers are wrong"
        return Fault(kind, _with_explanation(evidence, explanation))

    epsilon = max(torch.finfo(actual.dtype).eps, FLOAT32_EPSILON)  # some devices compute float64 in float32
    limits = _HALF_LIMITS if is_half_precision(epsilon) else _FLOAT32_LIMITS
    from_host = relative_errors(actual, expected)
    if (from_host <= limits.close_to_host * epsilon).all():
        return None
    if earlier and earlier.num_calls >= _CALLS_TO_DIAGNOSE and from_host[RMS] > earlier.fault.limit:
        return replace(earlier.fault, error=from_host[RMS])

    exact = host_call.host_copy(higher_precision).compute_outputs()[index]
    error = relative_errors(actual, exact)
    if is_truncated(actual, expected, exact):
        return Fault("kernel", "it truncates its result, where it should round", error[RMS], 0.75 * error[RMS])
    expected_error = _expected_error(host_call, index, expected, exact, epsilon)
    limit = np.maximum(expected_error, epsilon / 4) * limits.margin
    if (error <= limit).all():
        return None

    measure = LARGEST if error[RMS] <= limit[RMS] else RMS
    if np.isfinite(error[RMS]):
        name = "largest error" if measure == LARGEST else "error"
        evidence = f"its {name} is {error[measure]:.1e}, where a correct kernel makes {expected_error[measure]:.1e}"
    else:
        evidence = "its result is not finite"
    kind, explanation = diagnose(host_call, index, actual, exact)
    evidence = _with_explanation(evidence, explanation)
    return Fault(kind, evidence, error[measure], limit[measure], is_largest_error=measure == LARGEST)


def _expected_error(
    host_call: OpCall, index: int, expected: torch.Tensor, exact: torch.Tensor, epsilon: float
) -> np.ndarray:
    """The errors that a correct kernel makes on these inputs, as the largest of three estimates."""
    of_host_kernel = relative_errors(expected, exact)
    # An unfused kernel rounds between its parts, which has about the effect of rounding its inputs.
    nudged_call = host_call.host_copy(lambda tensor: _nudge(higher_precision(tensor), epsilon / 4))
    of_rounded_inputs = relative_errors(nudged_call.compute_outputs()[index], exact)
    of_rounded_output = np.array([epsilon / 4, epsilon / 2])
    return np.nan_to_num(np.max([of_host_kernel, of_rounded_inputs, of_rounded_output], axis=0), posinf=0)


def _nudge(tensor: torch.Tensor, fraction: float) -> torch.Tensor:
    """The tensor with each element moved up or down by this fraction of itself."""
    repeats = tensor.numel() // _NUDGE_PATTERN_LENGTH + 1
    signs = fixed_signs(_NUDGE_PATTERN_LENGTH, tensor.device).repeat(repeats)[: tensor.numel()]
    return tensor * (1 + fraction * signs.view(tensor.shape).to(tensor.dtype))


def _with_explanation(evidence: str, explanation: str | None) -> str:
    if explanation:
        return f"{evidence}: {explanation}"
    return evidence
