"""Group norm that stays exact on the channels-last tensors that the tuned convolutions return.

For that layout, torch takes the variance as the mean of the squares less the squared mean, summed in float32. This
loses digits in a large picture, and all of them where the mean is large. So `csrc/group_norm.c` runs in its place or,
failing that, torch's kernel for the plain layout.
"""

import ctypes
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from omni_core.sdk import try_fast_path
from omni_cpu.kernels import compiler, self_test


def group_norm(x: Tensor, num_groups: int, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """Compute `F.group_norm`, for an input in any layout."""
    if bias is not None and _can_use_kernel(x, num_groups, weight, bias):
        return _run(x, num_groups, weight, bias, eps)
    return torch.group_norm(x.contiguous(), num_groups, weight, bias, eps)


def _can_use_kernel(x: Tensor, num_groups: int, weight: Tensor, bias: Tensor) -> bool:
    """Whether the C kernel serves these arguments. It checks nothing itself."""
    if x.dim() != 4 or not x.is_contiguous(memory_format=torch.channels_last):
        return False
    channels = x.shape[1]
    if num_groups < 1 or channels % num_groups:
        return False
    for tensor in (x, weight, bias):
        if tensor.dtype != torch.float32 or not tensor.is_cpu:
            return False
    for vector in (weight, bias):
        if vector.shape != (channels,) or not vector.is_contiguous():
            return False
    return _works()


def _run(x: Tensor, num_groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    count, channels, height, width = x.shape
    pixels = height * width
    scratch_per_channel = compiler.call(compiler.library("group_norm.c").scratch_size, pixels)
    scratch = x.new_empty(count * channels * scratch_per_channel, dtype=torch.float64)
    y = torch.empty_like(x)
    addresses = [tensor.data_ptr() for tensor in (x, weight, bias, y, scratch)]
    _function()(*addresses, count, pixels, channels, num_groups, eps, torch.get_num_threads())
    return y


@cache
def _function() -> Callable[..., None]:
    addresses = [ctypes.c_void_p] * 5
    sizes = [ctypes.c_long] * 4
    argument_types = [*addresses, *sizes, ctypes.c_double, ctypes.c_long]
    return compiler.typed_function(compiler.library("group_norm.c"), "group_norm", argument_types)


def _works() -> bool:
    return try_fast_path("group norm in C", _try_kernel, once=True)


def _try_kernel() -> None:
    num_groups = 2
    channels_last = torch.arange(2 * 13 * 11 * 6).square().cos().view(2, 13, 11, 6)
    x = channels_last.permute(0, 3, 1, 2).float()
    weight, bias = torch.linspace(-1, 2, 12, dtype=torch.float32).view(2, 6)
    expected = torch.group_norm(x.double(), num_groups, weight.double(), bias.double())
    self_test.check_close(_run(x, num_groups, weight, bias, 1e-5), expected, 1e-5)
