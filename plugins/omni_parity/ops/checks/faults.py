"""Decides whether one output of an op is wrong.

Three versions of the output are compared. `actual` is the device's. `expected` is the host's, in the same dtype.
`exact` is the host's in higher precision. The device may be a few times further from `exact` than a correct kernel is.
That error is worked out from the inputs alone. It owes nothing to the host's kernel, which may be unstable itself.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from omni_parity.ops.checks.attention import unfused_attention
from omni_parity.ops.checks.diagnosis import LARGEST, RMS, diagnose, is_truncated, relative_errors
from omni_parity.ops.checks.findings import Fault, Finding
from omni_parity.ops.jitter import FLOAT32_EPSILON, is_half_precision
from omni_parity.ops.op_call import OpCall, higher_precision
from omni_parity.ops.signs import fixed_signs


@dataclass(frozen=True)
class _Limits:
    """Each array has one figure for the root mean square error, and one for the largest error."""

    close_to_host: np.ndarray  # in epsilons; an output this close to the host's needs no further look
    least_expected: np.ndarray  # in epsilons; a correct kernel may make this error on any inputs
    margin: np.ndarray  # how many times the expected error is still correct


# Float32 kernels differ by many roundings, as the order of their sums does. Half-precision ones sum in float32.
_FLOAT32_LIMITS = _Limits(close_to_host=np.array([32, 64]), least_expected=np.array([2, 4]), margin=np.array([32, 64]))
_HALF_LIMITS = _Limits(
    close_to_host=np.array([1 / 8, 2]), least_expected=np.array([1 / 4, 1 / 2]), margin=np.array([3, 6])
)
# Its sums are far longer than other ops', and torch's own kernel reaches 1e-5 on ordinary pictures.
_GROUP_NORM_LEEWAY = 4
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

    exact = host_call.with_floats(higher_precision).compute_outputs()[index]
    error = relative_errors(actual, exact)
    if is_truncated(actual, expected, exact):
        return Fault("kernel", "it truncates its result, where it should round", error[RMS], 0.75 * error[RMS])
    least_expected = limits.least_expected * epsilon
    if host_call.name == "group_norm" and not is_half_precision(epsilon):
        least_expected = least_expected * _GROUP_NORM_LEEWAY
    expected_error = np.maximum(_expected_error(host_call, index, exact, actual.dtype), least_expected)
    limit = expected_error * limits.margin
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


def _expected_error(host_call: OpCall, index: int, exact: torch.Tensor, dtype: torch.dtype) -> np.ndarray:
    """The errors that a correct kernel makes on these inputs, if it is not fused and rounds between its parts."""
    epsilon = max(torch.finfo(dtype).eps, FLOAT32_EPSILON)
    # For most ops, that has about the effect of rounding the inputs.
    nudged_call = host_call.with_floats(lambda tensor: _nudge(higher_precision(tensor), epsilon / 4))
    imitations = [nudged_call.compute_outputs()[index]]
    if host_call.name == "scaled_dot_product_attention":  # large scores lose more than their inputs do
        wide_call = host_call.with_floats(higher_precision)
        imitations.append(unfused_attention(dtype, *wide_call.args, **wide_call.kwargs))
    if not exact.is_complex():
        imitations.append(exact.to(dtype))  # values near the dtype's smallest have fewer bits
    return np.nan_to_num(np.max([relative_errors(imitation, exact) for imitation in imitations], axis=0), posinf=0)


def _nudge(tensor: torch.Tensor, fraction: float) -> torch.Tensor:
    """The tensor with each element moved up or down by this fraction of itself."""
    repeats = tensor.numel() // _NUDGE_PATTERN_LENGTH + 1
    signs = fixed_signs(_NUDGE_PATTERN_LENGTH, tensor.device).repeat(repeats)[: tensor.numel()]
    return tensor * (1 + fraction * signs.view(tensor.shape).to(tensor.dtype))


def _with_explanation(evidence: str, explanation: str | None) -> str:
    if explanation:
        return f"{evidence}: {explanation}"
    return evidence
