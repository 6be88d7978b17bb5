"""A few numbers from which the distance between two large tensors can be estimated.

They are sums of all the elements under fixed signs. A norm or a mean would not notice elements that trade places.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

SUMS = 17  # a prime, so that one bad channel or row reaches them all
UNLIKE = 2.0  # the distance of tensors that cannot be compared
_signs: dict[torch.device, torch.Tensor] = {}


def signs(count: int, device: torch.device) -> torch.Tensor:
    """From an integer hash of the index (SplitMix64), so they are the same with any library on any machine."""
    if device not in _signs or len(_signs[device]) < count:
        bits = np.arange(1, max(count, 2**16) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
        with torch.inference_mode(False):
            _signs[device] = torch.from_numpy((bits >> np.uint64(63)).astype(np.float32) * 2 - 1).to(device)
    return _signs[device][:count]


def without_mask(tensor: torch.Tensor) -> torch.Tensor:
    """Minus infinity and the dtype's lowest number mean the same."""
    return tensor.masked_fill(tensor <= torch.finfo(tensor.dtype).min / 2, 0) if tensor.is_floating_point() else tensor


def sketch(tensors: Iterable[torch.Tensor]) -> np.ndarray:
    """The sums, then the norm and the number of elements."""
    total = np.zeros(SUMS + 2, dtype=np.float32)
    for tensor in tensors:
        part = _sketch(tensor)
        if not np.isfinite(part).all():
            part = _sketch(without_mask(tensor))
        total += np.append(part, tensor.numel())
    return total


def _sketch(tensor: torch.Tensor) -> np.ndarray:
    count, rows = tensor.numel(), tensor.numel() // SUMS + 1
    table = torch.empty(rows * SUMS, dtype=torch.float32, device=tensor.device)
    table[count:] = 0
    table[:count].view(tensor.shape).copy_(tensor)
    norm = torch.linalg.vector_norm(table)
    sums = table.view(rows, SUMS).mul_(signs(rows, tensor.device)[:, None]).sum(0)
    return torch.cat([sums, norm[None]]).cpu().numpy()


def sketch_distance(first: Any, second: Any) -> np.ndarray:
    """Of two sketches, or two tables of them: about the norm of the difference over that of the larger tensor."""
    first, second = np.asarray(first, np.float64), np.asarray(second, np.float64)
    with np.errstate(all="ignore"):
        gap = np.linalg.norm((first - second)[..., :SUMS], axis=-1)
        share = np.where(gap == 0, 0, gap / np.maximum(first[..., SUMS], second[..., SUMS]))
    return np.nan_to_num(share, nan=UNLIKE).clip(max=UNLIKE)
