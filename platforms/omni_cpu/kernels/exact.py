"""The CPU's kernels for `bit_exact`, which call `csrc/exact.c` and `csrc/exact_winograd.c`."""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from omni_core import AttentionBackend
from omni_core.sdk import ExactKernels, NativeOp
from omni_cpu.kernels import compiler
from omni_cpu.kernels.elementwise import ElementwiseKernel
from omni_cpu.kernels.exact_attention import ExactAttention

_FLAGS = ("-O3", "-fno-math-errno", "-fno-trapping-math")
_FEWEST_WINOGRAD_PLACES = 64  # for fewer, transforming the filters costs more than it saves


class NativeExactKernels(ExactKernels):
    """The bit-exact mode's kernels in C. They round weights as they read them, so they keep no second copy."""

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return _MATMUL(a.contiguous(), b)

    def convolution(self, x: Tensor, weight: Tensor, stride: Sequence[int], dilation: Sequence[int]) -> Tensor:
        x, weight = x.contiguous(), _readable(weight)
        if _suits_winograd(x, weight, stride, dilation):
            return _winograd(x, weight)
        starts, offsets = _windows(x.shape[1:], weight.shape[1:], (1, *stride), (1, *dilation))
        out = x.new_empty((len(x), len(weight), *starts.shape[1:]))
        addresses = [tensor.data_ptr() for tensor in (x, weight, out)]
        sizes = (len(x), math.prod(x.shape[1:]), starts.size, len(weight), offsets.size)
        _run("convolution", *addresses, starts.ctypes.data, offsets.ctypes.data, *sizes, weight.dtype is torch.bfloat16)
        return out

    def round_rows(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.contiguous()
        integers = torch.empty_like(x)
        units = x.new_empty((*x.shape[:-1], 1), dtype=torch.float64)
        addresses = (x.data_ptr(), integers.data_ptr(), units.data_ptr())
        _function("exact.c", "round_rows", 6)(*addresses, units.numel(), x.shape[-1], torch.get_num_threads())
        return integers, units.float()

    def sum_rows(self, x: Tensor) -> Tensor:
        return _SUM_ROWS(x.contiguous())

    def elementwise(self, graph: fx.Graph) -> Callable[..., Tensor | None]:
        return ElementwiseKernel(graph)

    def attention_backend(self) -> AttentionBackend:
        return ExactAttention()


class _Matmul(NativeOp):
    def prepare(self, args: tuple[Any, ...], out: Tensor | None) -> tuple[Callable[[], object], Tensor]:
        a, b = args
        batch, rows, terms = a.shape
        columns = b.shape[1]
        if out is None:
            out = a.new_empty((batch, rows, columns))
        if b.dtype is torch.float16 or not b.is_contiguous():  # the readable copy lasts only as long as each call
            return lambda: self.bind((a, _readable(b)), out)(), out
        addresses = (a.data_ptr(), b.data_ptr(), out.data_ptr())
        return partial(_run, "matmul", *addresses, batch, rows, columns, terms, b.dtype is torch.bfloat16), out


class _SumRows(NativeOp):
    def prepare(self, args: tuple[Any, ...], out: Tensor | None) -> tuple[Callable[[], object], Tensor]:
        [x] = args
        if out is None:
            out = x.new_empty(len(x))
        return partial(_run, "sum_rows", x.data_ptr(), out.data_ptr(), *x.shape), out


_MATMUL = _Matmul()
_SUM_ROWS = _SumRows()


def _suits_winograd(x: Tensor, weight: Tensor, stride: Sequence[int], dilation: Sequence[int]) -> bool:
    if weight.shape[2:] != (3, 3) or {*stride, *dilation} != {1}:
        return False
    _, channels, height, width = x.shape
    is_worth_it = (height - 2) * (width - 2) >= _FEWEST_WINOGRAD_PLACES
    return is_worth_it and channels % 16 == 0 and height % 2 == 0 and width % 2 == 0


def _winograd(x: Tensor, weight: Tensor) -> Tensor:
    batch, channels, height, width = x.shape
    out = x.new_empty((batch, len(weight), height - 2, width - 2))
    addresses = (x.data_ptr(), weight.data_ptr(), out.data_ptr())
    sizes = (batch, channels, height - 2, width - 2, len(weight))
    _run("winograd", *addresses, *sizes, weight.dtype is torch.bfloat16, source="exact_winograd.c")
    return out


def _readable(weight: Tensor) -> Tensor:
    if weight.dtype is torch.float16:
        weight = weight.float()
    return weight.contiguous()


@lru_cache(maxsize=32)
def _windows(
    shape: tuple[int, ...], window: tuple[int, ...], stride: tuple[int, ...], dilation: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Where each window starts in a sample, and where each of its terms is from there. Channels are the first axis."""
    starts = offsets = np.zeros((), np.int64)
    for axis, size in enumerate(shape):
        step = math.prod(shape[axis + 1 :])
        reach = (window[axis] - 1) * dilation[axis]
        starts = np.add.outer(starts, np.arange(0, size - reach, stride[axis]) * step)
        offsets = np.add.outer(offsets, np.arange(window[axis]) * dilation[axis] * step)
    return starts, offsets


def _run(name: str, *arguments: int, source: str = "exact.c") -> None:
    if _function(source, name, len(arguments) + 1)(*arguments, torch.get_num_threads()):
        raise MemoryError(f"the kernel {name} could not get its scratch memory")


@cache
def _function(source: str, name: str, num_arguments: int) -> Callable[..., int]:
    signature = ctypes.CFUNCTYPE(ctypes.c_long, *[ctypes.c_long] * num_arguments)
    return signature((name, compiler.library(source, *_FLAGS)))
