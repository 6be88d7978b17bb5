"""A sketch is a few numbers that stand for a large tensor. Two sketches give an estimate of the tensors' distance.

The numbers are sums of the elements under a fixed pattern of signs. Unlike a norm or a mean, such sums notice
elements that trade places. After the sums come the tensor's norm and its number of elements.
"""

import math
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike

from omni_parity.ops.backend import (
    HOST,
    Instrument,
    apply,
    is_plain_host,
    on_host,
    plain_torch,
    unwatched,
    works_on_device,
)
from omni_parity.ops.signs import fixed_signs

NUM_SUMS = 17  # a prime, so that one bad channel or row reaches every sum
NORM = NUM_SUMS  # the index of the norm
NUM_ELEMENTS = NUM_SUMS + 1  # the index of the number of elements
MAX_DISTANCE = 2.0  # the largest relative distance; tensors that cannot be compared get it too
_PIECE_ELEMENTS = 2**22  # a larger tensor is sketched in pieces, so that its float32 copy takes little memory
_SMALL_ELEMENTS = 2**15
_BLOCK_ROWS = 256  # a longer sum in float32 would lose digits


def mask_level(dtype: torch.dtype) -> float:
    """An element at or below this is masked. Libraries mask with minus infinity or with a very low number."""
    return torch.finfo(dtype).min / 2


def without_mask(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with 0 for each masked element."""
    if not tensor.is_floating_point():
        return tensor
    return tensor.masked_fill(tensor <= mask_level(tensor.dtype), 0)


def sketch(tensors: Iterable[torch.Tensor], drops_masks: bool = False) -> np.ndarray:
    """One sketch for all of the tensors. It is computed on their device, if that can be trusted with it.

    Masked elements count as 0 if `drops_masks` is set, or if the sketch would otherwise not be finite.
    """
    rows = []
    with unwatched():
        for tensor in tensors:
            row = _sketch_one(tensor, drops_masks)
            if not drops_masks and not math.isfinite(row[NORM]):
                row = _sketch_one(tensor, drops_masks=True)
            rows.append(row)
    if len(rows) == 1:
        return rows[0]
    with np.errstate(all="ignore"):
        return sum(rows, np.zeros(NUM_SUMS + 2, dtype=np.float32))


def where_cheapest(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor to sketch. One copy of a small tensor to the host costs less than the ops of a sketch on a device."""
    with unwatched():
        return on_host(tensor) if tensor.numel() <= _SMALL_ELEMENTS else tensor


def is_sketched_on_device(tensor: torch.Tensor) -> bool:
    return works_on_device(_SKETCHES, tensor)


def _sketch_one(tensor: torch.Tensor, drops_masks: bool) -> np.ndarray:
    if is_plain_host(tensor) and tensor.numel() <= _PIECE_ELEMENTS and not drops_masks:
        return _sketch_on_host(tensor)
    numbers = on_host(apply(_SKETCHES, partial(_sums_and_norm, drops_masks=drops_masks), tensor))
    return np.array([*numbers.tolist(), tensor.numel()], dtype=np.float32)


def _sums_and_norm(tensor: torch.Tensor, drops_masks: bool) -> torch.Tensor:
    """Lay the elements out in rows of `NUM_SUMS`, give each row a sign, and sum the columns."""
    parts = []
    start = 0
    for piece in _pieces(tensor):
        first_row, first_column = divmod(start, NUM_SUMS)
        start += piece.numel()
        num_rows = start // NUM_SUMS + 1 - first_row
        elements = (without_mask(piece) if drops_masks else piece).reshape(-1).float()
        rows = torch.constant_pad_nd(elements, (first_column, NUM_SUMS - start % NUM_SUMS)).view(num_rows, NUM_SUMS)
        rows = rows.mul_(fixed_signs(num_rows, tensor.device, first_row).unsqueeze(1))
        parts.append(torch.cat([rows.sum(0), torch.linalg.vector_norm(rows).unsqueeze(0)]))
    if len(parts) == 1:
        return parts[0]
    table = torch.stack(parts)
    return torch.cat([table.sum(0)[:NUM_SUMS], torch.linalg.vector_norm(table[:, NORM]).unsqueeze(0)])


def _sketch_on_host(tensor: torch.Tensor) -> np.ndarray:
    """The same numbers by matrix products, which need no copy. Those of NumPy ignore torch's precision switches."""
    num_rows = tensor.numel() // NUM_SUMS
    with plain_torch():
        flat = tensor.reshape(-1).float()
        norm = float(torch.linalg.vector_norm(flat))
        elements = flat.numpy(force=True)
        signs = fixed_signs(num_rows + 1, HOST).numpy()
    rows = elements[: num_rows * NUM_SUMS].reshape(num_rows, NUM_SUMS)
    last_row = elements[num_rows * NUM_SUMS :]
    in_blocks = num_rows - num_rows % _BLOCK_ROWS
    with np.errstate(all="ignore"):
        blocks = signs[:in_blocks].reshape(-1, 1, _BLOCK_ROWS) @ rows[:in_blocks].reshape(-1, _BLOCK_ROWS, NUM_SUMS)
        sums = blocks.sum((0, 1), dtype=np.float64) + signs[in_blocks:num_rows] @ rows[in_blocks:]
        sums[: len(last_row)] += signs[num_rows] * last_row
        return np.array([*sums, norm, tensor.numel()], dtype=np.float32)


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views of a tensor that hold its elements in order."""
    if tensor.numel() <= _PIECE_ELEMENTS:
        yield tensor
    elif len(tensor) == 1:
        yield from _pieces(tensor[0])
    else:
        length = max(len(tensor) * _PIECE_ELEMENTS // tensor.numel(), 1)
        for start in range(0, len(tensor), length):
            yield from _pieces(tensor[start : start + length])


def _sketch_trial(matrix: torch.Tensor) -> torch.Tensor:
    return torch.stack([_sums_and_norm(matrix, drops_masks=False), _sums_and_norm(matrix.t(), drops_masks=True)])


_SKETCHES = Instrument("sketches", _sketch_trial, tolerance=1e-6)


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
