"""Chooses the kernel for a layer. The choice depends on shapes and never on timing, so that runs repeat."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_core.sdk import TrialError, try_fast_path
from omni_cpu import system
from omni_cpu.kernels import self_test
from omni_cpu.kernels.base import Kernel, Pair
from omni_cpu.kernels.native import NativeLinear, PointwiseConv, WinogradConv
from omni_cpu.kernels.onednn import PackedConv, PackedLinear
from omni_cpu.kernels.widened import WidenedConv

_WIDEST_PANEL = 64  # a multiple of this many output channels fills whole panels on any processor
_LARGE_OUTPUTS = 4096  # above this, as for a vocabulary, padding the last panel costs next to nothing
_WINOGRAD_INPUT_STEP = 32  # `DEPTH` in winograd.c


def choose_linear(shape: torch.Size, dtype: torch.dtype) -> Kernel | None:
    """The kernel for a linear layer whose weight has this shape and dtype, or None if torch's own must run."""
    outputs = shape[0]
    wastes_little = outputs % (_WIDEST_PANEL // 2) == 0 or outputs > _LARGE_OUTPUTS  # on padding its last panel
    suits_native = dtype == torch.float32 or (dtype == torch.bfloat16 and not _has_bfloat16_tiles())
    if suits_native and wastes_little and _works(NativeLinear(_WIDEST_PANEL, dtype), dtype):
        return NativeLinear(outputs, dtype)
    if _works(PackedLinear(), dtype):
        return PackedLinear()
    return None


def choose_conv(shape: torch.Size, dtype: torch.dtype, stride: Pair, padding: Pair, dilation: Pair) -> Kernel | None:
    """The kernel for a convolution whose weight has this shape and dtype, or None if torch's own must run."""
    outputs, inputs = shape[:2]
    window = shape[2:]
    if dtype == torch.float32 and outputs % _WIDEST_PANEL == 0 and stride == (1, 1) and dilation == (1, 1):
        suits_pointwise = window == (1, 1) and padding == (0, 0)
        if suits_pointwise and _works(PointwiseConv(_WIDEST_PANEL), dtype, window=(1, 1)):
            return PointwiseConv(outputs)
        suits_winograd = window == (3, 3) and padding == (1, 1) and inputs % _WINOGRAD_INPUT_STEP == 0
        if suits_winograd and _works(WinogradConv(), dtype, window=(3, 3)):
            return WinogradConv()
    if _works(PackedConv(padding=(1, 1), stride=(1, 1), dilation=(1, 1)), dtype, window=(3, 3)):
        return PackedConv(padding, stride, dilation)
    if dtype in (torch.bfloat16, torch.float16):
        return WidenedConv(padding, stride, dilation)
    return None


def _has_bfloat16_tiles() -> bool:
    """Whether the processor has Intel's AMX, with which oneDNN is several times as fast as any float32 code."""
    return "amx_bf16" in (system.cpu_info("flags") or "")


def _works(kernel: Kernel, dtype: torch.dtype, window: tuple[int, ...] = ()) -> bool:
    """Whether a kernel computes a small layer correctly: a convolution if it has a `window`, or else a linear layer."""
    return try_fast_path(f"{type(kernel).__name__} for {dtype}", partial(_try_kernel, kernel, dtype, window), once=True)


def _try_kernel(kernel: Kernel, dtype: torch.dtype, window: tuple[int, ...]) -> None:
    inputs = 32
    weight = _scattered_values((_WIDEST_PANEL, inputs, *window), dtype)
    bias = _scattered_values((_WIDEST_PANEL,), dtype)
    input_shape = (3, inputs, 7, 9) if window else (7, inputs)
    x = _scattered_values(input_shape, dtype)
    _compare_with_torch(kernel, x, weight, bias)
    # A small input and a weight that fits in bfloat16 take other paths through the C kernels.
    _compare_with_torch(kernel, x[:1], weight.bfloat16().to(dtype), bias)


def _compare_with_torch(kernel: Kernel, x: Tensor, weight: Tensor, bias: Tensor) -> None:
    if weight.dim() == 4:
        expected = F.conv2d(x.double(), weight.double(), bias.double(), padding=weight.shape[-1] // 2)
    else:
        expected = F.linear(x.double(), weight.double(), bias.double())
    tolerance = max(1e-4, 4 * torch.finfo(weight.dtype).eps) * expected.abs().max().item()
    packed = kernel.pack(weight, x)
    self_test.check_close(kernel.run(x, packed, bias), expected, tolerance)
    if not torch.equal(kernel.unpack(packed), weight):
        raise TrialError("unpacking does not restore its weight")


def _scattered_values(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Values from -1 to 1 that look random. A real draw here would take numbers from a request's noise."""
    return torch.arange(math.prod(shape)).square().cos().view(shape).to(dtype)
