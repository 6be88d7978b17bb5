"""The ops that make values from nothing: ranges, casts and noise. Most are computed on the host, and then moved."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_bitexact.arithmetic import basic, functions
from omni_bitexact.narrow_weight import NarrowWeight
from omni_bitexact.ops.table import DEFINITIONS, defines, like, single, undefined

NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_BLOCK = 16  # torch turns so many uniform values into as many normal ones


def _delivered(values: np.ndarray | Tensor, dtype: torch.dtype | None, device: Any) -> Tensor:
    if isinstance(values, np.ndarray):
        is_whole = dtype is not None and not dtype.is_floating_point
        values = torch.from_numpy(values.astype(np.int64 if is_whole else np.float32))
    return values.to(device or "cpu", dtype or torch.float32)


@defines("arange")
def arange(*bounds: float, dtype: torch.dtype | None = None, device: Any = None, **options: Any) -> Any:
    if not any(isinstance(bound, float) for bound in bounds) and not (dtype and dtype.is_floating_point):
        return NotImplemented
    start, end, step = (0, *bounds, 1)[:3] if len(bounds) == 1 else (*bounds, 1)[:3]
    if all(isinstance(bound, int) for bound in bounds):  # made on the device, so that a graph can hold it
        return torch.arange(start, end, step, device=device).float().to(dtype)
    return _delivered(np.arange(math.ceil((end - start) / step)) * float(step) + start, dtype, device)


@defines("linspace")
def linspace(
    start: Any, end: Any, count: int, dtype: torch.dtype | None = None, device: Any = None, **_: Any
) -> Tensor:
    values = np.arange(count) * ((float(end) - float(start)) / max(count - 1, 1)) + float(start)
    if count > 1:
        values[-1] = float(end)
    return _delivered(values, dtype, device)


@defines("_to_copy")
def to_copy(x: Tensor, **options: Any) -> Any:
    """A tensor of float64, as NumPy gives them, is narrowed before it can reach a device that has none."""
    if type(x) is NarrowWeight or x.dtype not in NARROWER:
        return NotImplemented
    dtype = options.get("dtype") or NARROWER[x.dtype]
    return x.to(dtype, copy=True).to(options.get("device") or x.device)


def _uniform(count: int, generator: torch.Generator | None, dtype: torch.dtype = torch.float32) -> Tensor:
    """The host's generator makes these from integers alone."""
    if generator is not None and generator.device.type != "cpu":
        raise undefined("the noise of a device's own generator")
    return torch.rand(count, generator=generator, dtype=dtype, device="cpu")


def _open_uniform(count: int, generator: torch.Generator | None) -> Tensor:
    """The values that torch draws in float64, in float32 and still below 1."""
    return _uniform(count, generator, torch.float64).float().clamp(max=1 - 2**-24)


def _box_muller(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    radius = basic.sqrt(basic.multiply(functions.log1p(-first), -2.0))
    angle = basic.multiply(second, 2 * math.pi)
    return basic.multiply(radius, functions.cos(angle)), basic.multiply(radius, functions.sin(angle))


def _normal(count: int, generator: torch.Generator | None) -> Tensor:
    """From 16 values on, they come from the same uniform values as torch's, so only rounding sets them apart."""

    def of_blocks(uniform: Tensor) -> Tensor:
        return torch.stack(_box_muller(*uniform.view(-1, 2, _BLOCK // 2).unbind(1)), dim=1).flatten()

    uniform = _uniform(max(count, _BLOCK), generator)
    values = of_blocks(uniform[: len(uniform) // _BLOCK * _BLOCK])
    if count > _BLOCK and count % _BLOCK:  # the last block is drawn anew, and overlaps the one before it
        return torch.cat([values[: count - _BLOCK], of_blocks(_uniform(_BLOCK, generator))])
    return values[:count]


@defines("randn")
def randn(shape: Sequence[int], generator: Any = None, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    return _delivered(_normal(math.prod(shape), generator).view(tuple(shape)), dtype, device)


@defines("rand")
def rand(shape: Sequence[int], generator: Any = None, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    return _delivered(_uniform(math.prod(shape), generator).view(tuple(shape)), dtype, device)


@defines("rand_like")
def rand_like(x: Tensor, generator: Any = None, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    return rand(x.shape, generator, dtype or x.dtype, device or x.device)


@defines("normal")
def normal(x: Any, mean: Any = 0.0, std: Any = 1.0, generator: Any = None, **options: Any) -> Tensor:
    if isinstance(std, list | tuple):  # this form takes the mean, the deviation and a shape
        values = basic.multiply_add(_normal(math.prod(std), generator), mean, x).view(tuple(std))
        return _delivered(values, options.get("dtype"), options.get("device"))
    if not isinstance(x, Tensor) or isinstance(mean, Tensor):
        raise undefined("this form of normal")
    if x.dim() > 1 and not x.is_contiguous() and x.mT.is_contiguous():  # torch draws these in pairs, in float64
        angles, radii = _open_uniform(x.numel() + x.numel() % 2, generator).view(-1, 2).unbind(1)
        values = torch.stack(_box_muller(radii, angles), dim=1).flatten()[: x.numel()]
        return like(basic.multiply_add(values, std, mean).view(x.mT.shape).mT, x.dtype)
    return like(basic.multiply_add(_normal(x.numel(), generator), std, mean).view(x.shape), x.dtype)


@defines("uniform")
def uniform(x: Tensor, low: float = 0.0, high: float = 1.0, generator: Any = None) -> Tensor:
    return like(basic.multiply_add(_uniform(x.numel(), generator), high - low, low).view(x.shape), x.dtype)


@defines("exponential")
def exponential(x: Tensor, rate: float = 1.0, generator: Any = None) -> Tensor:
    """From the same uniform values as torch's, which it draws in float64."""
    return like(basic.divide(functions.log1p(-_open_uniform(x.numel(), generator)), -rate).view(x.shape), x.dtype)


@defines("bernoulli")
def bernoulli(x: Tensor, p: Any = None, generator: Any = None) -> Tensor:
    drawn = _uniform(x.numel(), generator).view(x.shape).to(x.device)
    return (drawn < single(x if p is None else p)).to(x.dtype)


@defines("multinomial")
def multinomial(weights: Tensor, count: int, replacement: bool = False, generator: Any = None) -> Tensor:
    """As in torch, the choice whose weight is largest once divided by an exponential value."""
    if count != 1:
        raise undefined("multinomial with several samples")
    scores = basic.divide(single(weights), exponential(single(weights), generator=generator).to(weights.device))
    return DEFINITIONS["argmax"](scores, -1, True)
