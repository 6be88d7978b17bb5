"""Measures of how far apart two arrays, two traces' tensors or two pictures are."""

import math

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from omni_parity.capture.stored.trace import TensorInfo, Trace
from omni_parity.ops.sketch import MAX_DISTANCE, mask_level, sketch_distance

_WHITE = 255
_SSIM_WINDOW = 7


def relative_error(reference: np.ndarray, candidate: np.ndarray) -> float:
    """The norm of two arrays' difference, over the norm of the larger array. It is at most `MAX_DISTANCE`."""
    if reference.shape != candidate.shape:
        return MAX_DISTANCE
    differs = reference != candidate  # masks hold infinities, which must match but have no size
    first = reference.astype(np.float64)
    second = candidate.astype(np.float64)
    difference = _norm(first[differs] - second[differs])
    if not math.isfinite(difference):
        return MAX_DISTANCE
    if difference == 0:
        return 0.0
    return float(difference / max(_finite_norm(first), _finite_norm(second)))


def _finite_norm(array: np.ndarray) -> float:
    return _norm(array[np.isfinite(array)])


def _norm(values: np.ndarray) -> float:
    return math.sqrt(np.einsum("i,i", values, values))  # BLAS would leave threads spinning beside the worker's


def tensor_distance(
    first: Trace, first_info: TensorInfo | None, second: Trace, second_info: TensorInfo | None
) -> float:
    """The relative error between a tensor of each trace. It is exact if both were kept, and otherwise an estimate."""
    if first_info is None or second_info is None or first_info.shape != second_info.shape:
        return MAX_DISTANCE
    if first_info.digest == second_info.digest:
        return 0.0
    arrays = first.array(first_info), second.array(second_info)
    if arrays[0] is None or arrays[1] is None:
        return sketch_distance(first_info.sketch, second_info.sketch)
    return relative_error(_without_mask(arrays[0], first_info), _without_mask(arrays[1], second_info))


def _without_mask(values: np.ndarray, info: TensorInfo) -> np.ndarray:
    return np.where(values <= mask_level(getattr(torch, info.dtype)), 0, values) if info.is_float else values


def step_errors(reference: Trace, candidate: Trace) -> list[float]:
    """The relative error at each of the reference's steps. A step that the candidate lacks gets `MAX_DISTANCE`."""
    errors = []
    for reference_step, candidate_step in zip(reference.steps, candidate.steps, strict=False):
        errors.append(tensor_distance(reference, reference_step, candidate, candidate_step))
    num_missing = len(reference.steps) - len(errors)
    return errors + [MAX_DISTANCE] * num_missing


def first_difference(first: list[int], second: list[int]) -> int | None:
    """The first index at which two lists of tokens differ or one of them has ended. It is None if they are equal."""
    for index, (first_token, second_token) in enumerate(zip(first, second, strict=False)):
        if first_token != second_token:
            return index
    if len(first) == len(second):
        return None
    return min(len(first), len(second))


def psnr(reference: np.ndarray, candidate: np.ndarray) -> float | None:
    """The peak signal-to-noise ratio of two 8-bit pictures, in dB. It is None if they are equal."""
    mean_square = np.mean((reference.astype(np.float64) - candidate) ** 2)
    if mean_square == 0:
        return None
    return 10 * math.log10(_WHITE**2 / mean_square)


def ssim(reference: np.ndarray, candidate: np.ndarray) -> float:
    """The structural similarity of two 8-bit pictures (Wang et al., 2004), averaged over windows and channels."""
    side = min(_SSIM_WINDOW, *reference.shape[:2])

    def window_means(values: np.ndarray) -> np.ndarray:
        return sliding_window_view(values, (side, side), axis=(0, 1)).mean(axis=(-2, -1))

    x = reference.astype(np.float64)
    y = candidate.astype(np.float64)
    mean_x = window_means(x)
    mean_y = window_means(y)
    bessel_correction = side**2 / max(side**2 - 1, 1)
    sum_of_variances = bessel_correction * (window_means(x * x + y * y) - mean_x**2 - mean_y**2)
    covariance = bessel_correction * (window_means(x * y) - mean_x * mean_y)
    # The paper's two constants keep dark and flat windows from dividing by zero.
    c1 = (0.01 * _WHITE) ** 2
    c2 = (0.03 * _WHITE) ** 2
    luminance = (2 * mean_x * mean_y + c1) / (mean_x**2 + mean_y**2 + c1)
    return float(np.mean(luminance * (2 * covariance + c2) / (sum_of_variances + c2)))
