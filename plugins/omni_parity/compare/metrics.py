"""How far apart two arrays or pictures are."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def relative_error(reference: np.ndarray, candidate: np.ndarray) -> float:
    """The norm of the difference over that of the larger. At most 2, which is also what unlike shapes get."""
    if reference.shape != candidate.shape:
        return 2.0
    differs = reference != candidate  # masks hold infinities, which must match but have no size
    ours, theirs = reference.astype(np.float64), candidate.astype(np.float64)
    gap = np.linalg.norm(ours[differs] - theirs[differs])
    if not math.isfinite(gap):
        return 2.0
    return float(gap and gap / max(np.linalg.norm(side[np.isfinite(side)]) for side in (ours, theirs)))


def psnr(reference: np.ndarray, candidate: np.ndarray) -> float | None:
    """In dB, of 8-bit pictures; None if they are equal."""
    mean_square = np.mean((reference.astype(np.float64) - candidate) ** 2)
    return 10 * math.log10(255**2 / mean_square) if mean_square else None


def ssim(reference: np.ndarray, candidate: np.ndarray) -> float:
    """Of 8-bit pictures (Wang et al., 2004), over 7x7 windows and averaged over the channels."""
    side = min(7, *reference.shape[:2])

    def mean(values: np.ndarray) -> np.ndarray:
        return sliding_window_view(values, (side, side), axis=(0, 1)).mean(axis=(-2, -1))

    x, y, unbias = reference.astype(np.float64), candidate.astype(np.float64), side**2 / max(side**2 - 1, 1)
    mean_x, mean_y = mean(x), mean(y)
    variances = unbias * (mean(x * x + y * y) - mean_x**2 - mean_y**2)
    covariance = unbias * (mean(x * y) - mean_x * mean_y)
    dark, flat = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    brightness = (2 * mean_x * mean_y + dark) / (mean_x**2 + mean_y**2 + dark)
    return float(np.mean(brightness * (2 * covariance + flat) / (variances + flat)))
