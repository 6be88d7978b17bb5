"""Keeps group norm exact on the channels-last tensors that the tuned convolutions return.

For that layout, torch takes the variance as the mean of the squares less the squared mean, summed in float32. This
loses digits in a large picture, and all of them where the mean is large. So a C kernel runs in its place or, failing
that, torch's kernel for the plain layout.
"""

import ctypes
import logging
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from omni_cpu.kernels import compiler

_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5, *[ctypes.c_long] * 4, ctypes.c_double, ctypes.c_long)


def group_norm(x: Tensor, num_groups: int, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    if bias is not None and _fits_kernel(x, num_groups, weight, bias) and _works():
        return _run(x, num_groups, weight, bias, eps)
    return torch.group_norm(x.contiguous(), num_groups, weight, bias, eps)


def _fits_kernel(x: Tensor, num_groups: int, weight: Tensor, bias: Tensor) -> bool:
    """The kernel itself checks nothing."""
    if x.dim() != 4 or not x.is_contiguous(memory_format=torch.channels_last):
        return False
    if num_groups < 1 or x.shape[1] % num_groups:
        return False
    is_float32 = all(tensor.dtype == torch.float32 and tensor.is_cpu for tensor in (x, weight, bias))
    return is_float32 and all(vector.shape == x.shape[1:2] and vector.is_contiguous() for vector in (weight, bias))


@cache
def _kernel() -> Callable[..., None]:
    return _SIGNATURE(("group_norm", compiler.library("group_norm.c")))


def _run(x: Tensor, num_groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    count, channels, height, width = x.shape
    per_channel = compiler.call(compiler.library("group_norm.c").scratch_size, height * width)
    scratch = x.new_empty(count * channels * per_channel, dtype=torch.float64)
    result = torch.empty_like(x)
    addresses = [tensor.data_ptr() for tensor in (x, weight, bias, result, scratch)]
    _kernel()(*addresses, count, height * width, channels, num_groups, eps, torch.get_num_threads())
    return result


@cache
def _works() -> bool:
    x = torch.arange(2 * 6 * 13 * 11).square().cos().view(2, 13, 11, 6).permute(0, 3, 1, 2).float()
    weight, bias = torch.linspace(-1, 2, 12, dtype=torch.float32).view(2, 6)
    expected = torch.group_norm(x.double(), 2, weight.double(), bias.double())
    try:
        if not (_run(x, 2, weight, bias, 1e-5) - expected).abs().max() <= 1e-5:
            raise RuntimeError("it gives a wrong result")
    except (RuntimeError, OSError) as error:
        logging.getLogger("omni_cpu").warning("the group norm kernel is off, so a slower one runs: %s", error)
        return False
    return True


def guard_norms_without_weights(root: nn.Module) -> None:
    """A norm that has a weight reaches `group_norm` through it. The others get their input in the plain layout."""
    for module in root.modules():
        is_norm = isinstance(module, nn.GroupNorm) or "GroupNorm" in type(module).__name__
        is_guarded = _to_plain_layout in module._forward_pre_hooks.values()
        if is_norm and getattr(module, "weight", None) is None and not is_guarded:
            module.register_forward_pre_hook(_to_plain_layout)


def remove_guards(root: nn.Module) -> None:
    for module in root.modules():
        for key, hook in list(module._forward_pre_hooks.items()):
            if hook is _to_plain_layout:
                del module._forward_pre_hooks[key]


def _to_plain_layout(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(value.contiguous() if isinstance(value, Tensor) else value for value in args)
