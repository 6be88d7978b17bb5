"""A sketch is a few numbers that stand for a large tensor. Two sketches give an estimate of the tensors' distance.

The numbers are sums of the elements under a fixed pattern of signs. Unlike a norm or a mean, such sums notice
elements that trade places. After the sums come the tensor's norm and its number of elements.
"""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike

from omni_parity.ops.signs import fixed_signs

NUM_SUMS = 17  # a prime, so that one bad channel or row reaches every sum
NORM = NUM_SUMS  # the index of the norm
NUM_ELEMENTS = NUM_SUMS + 1  # the index of the number of elements
MAX_DISTANCE = 2.0  # the largest relative distance; tensors that cannot be compared get it too


def without_mask(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with 0 for each masked element. Libraries mask with minus infinity or with a very low number."""
    if not tensor.is_floating_point():
        return tensor
    return tensor.masked_fill(tensor <= torch.finfo(tensor.dtype).min / 2, 0)


def sketch(tensors: Iterable[torch.Tensor]) -> np.ndarray:
    """One sketch for all of the tensors. It is computed on their device, so only the sketch is copied to the host."""
    total = np.zeros(NUM_SUMS + 2, dtype=np.float32)
    for tensor in tensors:
        numbers = _sums_and_norm(tensor)
        if not np.isfinite(numbers).all():
            numbers = _sums_and_norm(without_mask(tensor))
        total += np.append(numbers, tensor.numel())
    return total


def _sums_and_norm(tensor: torch.Tensor) -> np.ndarray:
    """Lay the elements out in rows of `NUM_SUMS`, give each row a sign, and sum the columns."""
    count = tensor.numel()
    num_rows = count // NUM_SUMS + 1
    padded = torch.empty(num_rows * NUM_SUMS, dtype=torch.float32, device=tensor.device)
    padded[count:] = 0
    padded[:count].view(tensor.shape).copy_(tensor)
    norm = torch.linalg.vector_norm(padded)
    signs = fixed_signs(num_rows, tensor.device)[:, None]
    sums = padded.view(num_rows, NUM_SUMS).mul_(signs).sum(0)
    return torch.cat([sums, norm[None]]).cpu().numpy()


def sketch_distance(first_sketch: ArrayLike, second_sketch: ArrayLike) -> float:
    """An estimate of the norm of two tensors' difference, over the norm of the larger tensor."""
    first = np.asarray(first_sketch, np.float64)
    second = np.asarray(second_sketch, np.float64)
    with np.errstate(all="ignore"):
        difference = np.linalg.norm((first - second)[:NUM_SUMS], axis=-1)
        if difference == 0:
            return 0.0
        distance = difference / np.maximum(first[NORM], second[NORM])
    if np.isnan(distance):
        return MAX_DISTANCE
    return min(float(distance), MAX_DISTANCE)
