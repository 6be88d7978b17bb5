"""Compares and judges outputs as named arrays, with no knowledge of what the arrays mean."""

import numpy as np

from omni_core import RequestKind
from omni_parity.capture.stored.trace import TensorInfo, Trace
from omni_parity.cases import CHAT, EMBEDDING
from omni_parity.compare.measures.metrics import relative_error
from omni_parity.ops.sketch import MAX_DISTANCE
from omni_parity.report.schema import ArrayComparison
from omni_parity.report.text import describe_array

# The names that `RequestKind.arrays` has for the built-in outputs. Those of the other built-in kinds are "pixels".
_BUILT_IN_NAMES = {CHAT: "token_ids", EMBEDDING: "embedding"}
_SMALLEST_ERROR = float(np.finfo(np.float64).eps)
# However far jitter moves an output, as in a chaotic model, a larger error than this is not called rounding on the
# strength of the output alone.
_MAX_ROUNDING_ERROR = 0.1


def named_arrays(kind: str, trace: Trace) -> dict[str, TensorInfo]:
    """The arrays of a run's output, by name."""
    if trace.output is None:
        return trace.arrays
    return {_BUILT_IN_NAMES.get(kind, "pixels"): trace.output}


def compare_arrays(kind: str, reference: Trace, candidate: Trace) -> list[ArrayComparison]:
    """A comparison for each array that either output has."""
    reference_arrays = named_arrays(kind, reference)
    candidate_arrays = named_arrays(kind, candidate)
    comparisons = []
    for name in {**reference_arrays, **candidate_arrays}:
        first = reference.array(reference_arrays.get(name))
        second = candidate.array(candidate_arrays.get(name))
        comparisons.append(compare_values(name, first, second))
    return comparisons


def compare_values(name: str, reference: np.ndarray | None, candidate: np.ndarray | None) -> ArrayComparison:
    shapes = [None if array is None else list(array.shape) for array in (reference, candidate)]
    comparison = ArrayComparison(name=name, shapes=shapes, relative_error=MAX_DISTANCE)
    if reference is None or candidate is None or reference.shape != candidate.shape:
        return comparison

    both_nan = np.isnan(reference) & np.isnan(candidate)
    differs = (reference != candidate) & ~both_nan
    comparison.size = reference.size
    comparison.differing = int(differs.sum())
    if not comparison.differing:
        comparison.relative_error = 0.0
        comparison.largest_difference = 0.0
        return comparison

    # Very large integers may differ and yet be equal as floats. The error must still show that they differ.
    comparison.relative_error = max(relative_error(reference[~both_nan], candidate[~both_nan]), _SMALLEST_ERROR)
    largest = np.abs(reference[differs].astype(np.float64) - candidate[differs]).max()
    if np.issubdtype(reference.dtype, np.integer):
        largest = max(largest, 1)
    if np.isfinite(largest):
        comparison.largest_difference = float(largest)
    return comparison


def describe_excess(
    kind: RequestKind,
    reference: Trace,
    candidate: Trace,
    jittered: Trace,
    margin: float,
    rounding_error: float,
    is_checked_inside: bool = False,
) -> str | None:
    """Say which part of the candidate's output is further from the reference's than rounding explains, if any is.

    An array passes if it is within its kind's own tolerance. It also passes if its relative error is within `margin`
    times what rounding does to it: its change in the `jittered` run or, for floats, one `rounding_error`. If every
    step and module has been checked, even a large difference can be rounding that has grown.
    """
    jitter_from_candidate = _errors_by_name(kind.name, candidate, jittered)
    jitter_from_reference = _errors_by_name(kind.name, reference, jittered)
    reference_arrays = named_arrays(kind.name, reference)
    cap = MAX_DISTANCE if is_checked_inside and reference.output is not None else _MAX_ROUNDING_ERROR
    for comparison in compare_arrays(kind.name, reference, candidate):
        name = comparison.name
        values = reference.array(reference_arrays.get(name))
        if values is not None and comparison.largest_difference is not None:
            if comparison.largest_difference <= _stated_tolerance(kind, name, values):
                continue
            expected_error = 0.0
            if not jittered.failure:
                expected_error = min(jitter_from_candidate[name], jitter_from_reference[name])
            if np.issubdtype(values.dtype, np.floating):
                expected_error = max(expected_error, rounding_error)
            if comparison.relative_error <= min(margin * expected_error, cap):
                continue
        return f"the output {name!r} differs by more than rounding explains: {describe_array(comparison)}"
    if reference.text != candidate.text:
        return "the output's text differs"
    return None


def _errors_by_name(kind: str, first: Trace, second: Trace) -> dict[str, float]:
    return {comparison.name: comparison.relative_error for comparison in compare_arrays(kind, first, second)}


def _stated_tolerance(kind: RequestKind, name: str, values: np.ndarray) -> float:
    """The kind's tolerance for an array. It shrinks for floats that are all below 1, or any tiny values would pass."""
    tolerance = kind.tolerance(name, values)
    if np.issubdtype(values.dtype, np.floating):
        peak = np.abs(values[np.isfinite(values)]).max(initial=0)
        return tolerance * min(peak, 1)
    return tolerance
