"""The ops that combine the elements along some axes, or put them in order. Of equal elements, the first always wins."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_bitexact.arithmetic import basic, functions, sums
from omni_bitexact.ops.pointwise import add, power
from omni_bitexact.ops.table import DEFINITIONS, defines, host_values, is_inexact, like, single, undefined

Axes = int | Sequence[int] | None
RowFunction = Callable[[Tensor], Tensor]


def reduce(function: RowFunction, x: Tensor, dim: Axes, keepdim: bool) -> Tensor:
    """Reduce some axes with a function that reduces the last axis and keeps it."""
    listed = [dim] if isinstance(dim, int) else dim or range(x.dim())
    axes = sorted(axis % x.dim() for axis in listed) if x.dim() else []
    if keepdim and axes == [x.dim() - 1]:
        return function(x)
    kept = [axis for axis in range(x.dim()) if axis not in axes]
    sizes = [x.shape[axis] for axis in kept]
    result = function(x.permute([*kept, *axes]).reshape([*sizes, math.prod(x.shape[axis] for axis in axes)]))
    return result.reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)] if keepdim else sizes)


def along(function: RowFunction, x: Tensor, dim: int) -> Tensor:
    """Apply a function of rows along any axis."""
    return function(single(x).transpose(dim, -1)).transpose(dim, -1).contiguous()


@defines("sum")
def total(x: Tensor, dim: Axes = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Any:
    if not (dtype or x.dtype).is_floating_point and not x.is_complex():
        return NotImplemented
    return like(reduce(sums.row_sum, single(x), dim, keepdim), dtype or x.dtype)


@defines("mean")
def mean(x: Tensor, dim: Axes = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    return like(reduce(sums.row_mean, single(x), dim, keepdim), dtype or x.dtype)


@defines("var")
def variance(x: Tensor, dim: Axes = None, correction: float | None = None, keepdim: bool = False) -> Tensor:
    def of_rows(rows: Tensor) -> Tensor:
        squares = sums.row_sum(sums.squared_difference(rows, sums.row_mean(rows)))
        return basic.divide(squares, rows.shape[-1] - (1 if correction is None else correction))

    return like(reduce(of_rows, single(x), dim, keepdim), x.dtype)


@defines("std")
def deviation(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return like(basic.sqrt(variance(single(x), *args, **kwargs)), x.dtype)


@defines("linalg_vector_norm")
def vector_norm(x: Tensor, order: float = 2, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    def of_rows(rows: Tensor) -> Tensor:
        if order == math.inf:
            return rows.abs().amax(-1, keepdim=True)
        return power(sums.row_sum(power(rows.abs(), order)), 1 / order)

    if order <= 0:
        raise undefined(f"the norm of order {order}")
    return like(reduce(of_rows, single(x), dim, keepdim), dtype or x.dtype)


@defines("_weight_norm_interface")
def weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    other_axes = [axis for axis in range(direction.dim()) if axis != dim % direction.dim()]
    norms = vector_norm(single(direction), dim=other_axes, keepdim=True)
    return like(basic.multiply(single(direction), basic.divide(single(length), norms)), direction.dtype), norms


@defines("logsumexp")
def logsumexp(x: Tensor, dim: Axes, keepdim: bool = False) -> Tensor:
    def of_rows(rows: Tensor) -> Tensor:
        top = rows.amax(-1, keepdim=True).nan_to_num(posinf=0, neginf=0)
        return basic.add(functions.log(sums.row_sum(sums.exp_below(rows, top))), top)

    return like(reduce(of_rows, single(x), dim, keepdim), x.dtype)


@defines("_softmax")
def softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    return like(along(sums.softmax, x, dim), None if half_to_float else x.dtype)


@defines("_log_softmax")
def log_softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    return like(along(sums.log_softmax, x, dim), None if half_to_float else x.dtype)


@defines("cumsum")
def cumsum(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    if not (dtype or x.dtype).is_floating_point:
        return NotImplemented
    return like(along(sums.running_sum, x, dim), dtype or x.dtype)


@defines("cumprod")
def cumprod(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """In order, in float64 on the host. Schedulers use it for their constants."""
    if not is_inexact(x):
        return NotImplemented
    products = np.cumprod(host_values(single(x)).astype(np.float64), axis=dim)
    return like(basic.flush(torch.from_numpy(products.astype(np.float32))).to(x.device), dtype or x.dtype)


@defines("index_add")
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Any:
    """Values for the same place are added in their order."""
    if not is_inexact(x):
        return NotImplemented
    rounds: list[list[int]] = []  # no place comes twice in one
    counts: dict[int, int] = {}
    for position, place in enumerate(host_values(index).tolist()):
        counts[place] = counts.get(place, -1) + 1
        if counts[place] == len(rounds):
            rounds.append([])
        rounds[counts[place]].append(position)
    result = x.clone()
    for positions in rounds:
        chosen = torch.tensor(positions).to(index.device)
        places = index.index_select(0, chosen).long()
        result.index_copy_(dim, places, add(result.index_select(dim, places), source.index_select(dim, chosen), alpha))
    return result


@defines("scatter_add")
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    """Values for the same place are added in their order."""
    if not is_inexact(x):
        return NotImplemented
    places = torch.arange(x.numel(), device=x.device).view(x.shape).gather(dim, index)
    values = source[tuple(slice(size) for size in index.shape)]
    return index_add(x.flatten(), 0, places.flatten(), values.flatten()).view(x.shape)


@defines("index_put", "_index_put_impl")
def index_put(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, unsafe: bool = False) -> Any:
    if accumulate and is_inexact(x):
        raise undefined("index_put with accumulate")
    return NotImplemented


@defines("scatter")
def scatter(x: Tensor, *args: Any, reduce: str | None = None) -> Any:
    if reduce and is_inexact(x):
        raise undefined("scatter with reduce")
    return NotImplemented


@defines("histc")
def histogram(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    """Counts on the host. A mixture of experts uses it for the number of tokens of each expert."""
    limits = (low, high) if low != high else None
    counts, _ = np.histogram(host_values(single(x)).astype(np.float64), bins, limits)
    return like(torch.from_numpy(counts).to(x.device), None).to(torch.float32 if x.dtype is torch.float64 else x.dtype)


def _first_extreme(is_max: bool, rows: Tensor) -> Tensor:
    extreme = rows.amax(-1, keepdim=True) if is_max else rows.amin(-1, keepdim=True)
    indices = torch.arange(rows.shape[-1], device=rows.device)
    return torch.where((rows == extreme) | (rows != rows), indices, len(indices)).amin(-1, keepdim=True)


def _index_of_extreme(is_max: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return reduce(partial(_first_extreme, is_max), x, dim, keepdim)


def _extreme(is_max: bool, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if not isinstance(dim, int):  # it gives no index
        return NotImplemented
    values = x.amax(dim, keepdim) if is_max else x.amin(dim, keepdim)
    return values, _index_of_extreme(is_max, x, dim, keepdim)


DEFINITIONS["argmax"] = partial(_index_of_extreme, True)
DEFINITIONS["argmin"] = partial(_index_of_extreme, False)
DEFINITIONS["max"] = partial(_extreme, True)
DEFINITIONS["min"] = partial(_extreme, False)


@defines("sort")
def sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    return tuple(torch.sort(basic.flush(x) if is_inexact(x) else x, stable=True, dim=dim, descending=descending))  # type: ignore[return-value]


@defines("topk")
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> tuple[Tensor, Tensor]:
    values, indices = sort(x, dim, descending=largest)
    return values.narrow(dim, 0, k).contiguous(), indices.narrow(dim, 0, k).contiguous()
