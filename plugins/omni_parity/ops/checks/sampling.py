"""Chooses the part of a large op that the host repeats, and copies only that part from the device."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from omni_core.sdk import QuantizedWeight
from omni_parity.ops.backend import (
    HOST,
    Instrument,
    apply,
    expanded_on_host,
    is_plain_host,
    on_host,
    plain_torch,
    to_device,
    to_host,
    unwatched,
)
from omni_parity.ops.op_call import OpCall

Picks = dict[int, list[int]]  # the chosen indices along some axes; the other axes are taken whole

_OUTPUT_ELEMENTS = 2**14  # of a sample
_GOLDEN_FRACTION = 0.6180339887  # its multiples spread evenly, and do not line up with a kernel's tiles


@dataclass(frozen=True)
class Sample:
    """A small call on the host, whose output should equal a part of a larger call's."""

    call: OpCall
    picks: Picks  # where that part lies in the larger output


@dataclass(frozen=True)
class Picker:
    """Picks indices of an op's output. Each axis gets its last index, where kernels go wrong most, and a spread."""

    turn: int  # another turn picks other indices
    effort: int = 1  # how many times the usual size a sample may have
    focus: tuple[int, ...] = ()  # an element of the output that is to be included

    @property
    def budget(self) -> int:
        """How many elements of the output to pick."""
        return _OUTPUT_ELEMENTS * self.effort

    def pick(self, sizes: dict[int, int], count: int) -> Picks:
        """Indices along axes of the given sizes, with about `count` combinations in all."""
        picks = {}
        shortest_first = sorted(sizes, key=sizes.__getitem__)
        for position, axis in enumerate(shortest_first):
            quota = max(round(max(count, 1) ** (1 / (len(sizes) - position))), 2)
            if quota < sizes[axis]:
                picks[axis] = self._indices(axis, sizes[axis], quota)
            count //= max(min(quota, sizes[axis]), 1)
        return picks

    def _indices(self, axis: int, size: int, quota: int) -> list[int]:
        spacing = size / (quota - 1)
        spread = (np.arange(quota - 1) + self.turn * _GOLDEN_FRACTION % 1) * spacing
        indices = {size - 1, *spread.astype(int).tolist(), *self.focus[axis : axis + 1]}
        if quota > 3:
            indices.add(0)
        return sorted(indices)


def take(tensor: Tensor, picks: Picks) -> Tensor:
    """A copy of the picked part of a tensor, on the host."""
    if not picks:
        return to_host(tensor)
    if isinstance(tensor, QuantizedWeight) and tensor.device != HOST:
        with plain_torch():
            rows = torch.tensor(picks[0]) if 0 in picks else None
        return take(expanded_on_host(tensor, rows), {axis: indices for axis, indices in picks.items() if axis})
    if tensor.device == HOST and not is_plain_host(tensor):
        # A weight in a kernel's own layout may be able to give a part of itself, which is quicker than all of it.
        with suppress(RuntimeError, AssertionError), unwatched():
            return on_host(_select(tensor, picks))
    return on_host(apply(_SAMPLES, lambda values: _select(values, picks), tensor))


def take_broadcast(tensor: Tensor, picks: Picks, num_axes: int) -> Tensor:
    """As `take`, for a tensor that is broadcast to an output with `num_axes` axes."""
    shift = num_axes - tensor.dim()
    own_picks = {axis - shift: indices for axis, indices in picks.items() if axis >= shift}
    return take(tensor, {axis: indices for axis, indices in own_picks.items() if tensor.shape[axis] != 1})


def _select(tensor: Tensor, picks: Picks) -> Tensor:
    for axis in sorted(picks, key=lambda axis: len(picks[axis]) / tensor.shape[axis]):  # the sharpest cut first
        indices = torch.from_numpy(np.array(picks[axis], dtype=np.int64))
        tensor = tensor.index_select(axis, to_device(indices, tensor.device))
    return tensor


def _sampling_trial(matrix: Tensor) -> Tensor:
    picks = {0: [0, 5, 17], 1: [2, 3, 25]}
    return torch.cat([_select(view, picks) for view in (matrix, matrix.t(), matrix[1:, ::2])])


_SAMPLES = Instrument("samples", _sampling_trial)
