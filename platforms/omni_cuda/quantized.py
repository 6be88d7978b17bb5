"""Quantised weights with CUDA's own kernels. They keep the portable layout, so they can be offloaded."""

from abc import abstractmethod
from functools import partial
from importlib import import_module

import torch
from torch import Tensor, nn

from omni_core.sdk import (
    QuantizedFormat,
    QuantizedWeight,
    TrialError,
    owned_parameters,
    replace_parameter,
    try_fast_path,
)

_GROUP_STEP = 32  # `STEP` in narrow_matmul.py
_MAX_ROUNDED_INPUTS = 2**16  # a program holds a whole row, and a longer sum of byte products could overflow
_FLOAT8_STEP = 16  # both sizes of a weight must be multiples of this
_TRIAL_ROWS = (1, 5, 40, 130, 520)  # each takes another kernel, or other tiles


class _CudaWeight(QuantizedWeight):
    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        is_ordinary = x.dtype == self.dtype and x.shape[-1] == self.shape[1] and x.numel() > 0
        if not is_ordinary or self.is_rounding_inputs != self.format.rounds_inputs:
            return super().linear(x, bias)
        return self.product(x.reshape(-1, x.shape[-1]), bias).view(*x.shape[:-1], self.shape[0])

    @abstractmethod
    def product(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        """`linear` for a matrix of the weight's own dtype."""


class TritonWeight(_CudaWeight):
    """A weight for the Triton kernels."""

    def product(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        _, rounds_inputs, is_float = self.format
        return torch.ops.omni_cuda.quantized_linear(rows, self.codes, self.scales, bias, rounds_inputs, is_float)


class Float8Weight(_CudaWeight):
    """A weight in float8, for the tensor cores of compute capability 8.9 and later."""

    def product(self, rows: Tensor, bias: Tensor | None) -> Tensor:
        if torch.compiler.is_compiling():  # the compiler fuses these ops into the layer before
            row_scales = self.float8_scales(rows)
            codes = (rows.float() * row_scales.reciprocal()).to(torch.float8_e4m3fn)
        else:
            codes, row_scales = torch.ops.omni_cuda.round_to_float8(rows)
        operands = (codes, self.codes.view(torch.float8_e4m3fn).t(), row_scales, self.scales[None, :, 0, 0].float())
        if rows.dtype == torch.bfloat16:
            return torch._scaled_mm(*operands, bias=bias, out_dtype=torch.bfloat16, use_fast_accum=True)
        # With a scale for each row, it gives only bfloat16.
        y = torch._scaled_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=True).to(rows.dtype)
        return y if bias is None else y + bias


def use_quantized_kernels(module: nn.Module, device: torch.device) -> None:
    """Give each quantised weight its kernel, if it has one and that passes its trial on the device."""
    for weight, owners in owned_parameters(module):
        if type(weight) is QuantizedWeight and _has_kernel(weight):
            format = weight.format
            code = f"{'fp' if format.is_float else 'int'}{format.bits}"
            name = f"{code} weights{' and inputs' * format.rounds_inputs} with {weight.dtype} on {device}"
            if weight.scales.dtype is not torch.bfloat16:
                name += f", and scales of {weight.scales.dtype}"
            if try_fast_path(name, partial(_try_kernel, format, weight.dtype, weight.scales.dtype, device), once=True):
                replace_parameter(owners, _with_kernel(weight))


def experts_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """The kernel of `Kernels.experts_kernel`."""
    if isinstance(weight, QuantizedWeight):
        return torch.ops.omni_cuda.experts_linear(x, weight.codes, weight.scales, ends, weight.format.is_float)
    return torch.ops.omni_cuda.experts_linear(x, weight, None, ends, False)


def _has_kernel(weight: QuantizedWeight) -> bool:
    num_outputs, num_inputs = weight.shape[-2:]
    if not weight.format.rounds_inputs:
        return weight.group_size % _GROUP_STEP == 0
    return num_inputs <= _MAX_ROUNDED_INPUTS and not (weight.format.is_float and num_outputs % _FLOAT8_STEP)


def _with_kernel(weight: QuantizedWeight) -> QuantizedWeight:
    kind = Float8Weight if weight.format.is_float and weight.format.rounds_inputs else TritonWeight
    return kind(weight.codes, weight.scales, weight.format, weight.shape, weight.dtype)


def _try_kernel(format: QuantizedFormat, dtype: torch.dtype, scale_dtype: torch.dtype, device: torch.device) -> None:
    import_module("omni_cuda.kernels.ops")  # this fails where there is no Triton
    outputs, inputs = 48, 256
    values = torch.arange(max(outputs, *_TRIAL_ROWS) * inputs).square().cos().view(-1, inputs)
    codes = (values[:outputs, : inputs * format.bits // 8] * 100).to(torch.int8)
    scales = values[:outputs, :16].unflatten(1, (8, 2)) / 16
    if format.is_float:
        scales = scales / 16  # so that the sums fit float16
    if format.rounds_inputs:
        codes = codes & -2  # in float8, the odd codes include NaN
        scales = scales[:, :1] * torch.tensor([1, 0])
    weight = QuantizedWeight(codes.to(device), scales.to(device, scale_dtype), format, (outputs, inputs), dtype)
    bias = values[0, :outputs].to(device, dtype)
    for num_rows in _TRIAL_ROWS:
        x = values[:num_rows].to(device, dtype)
        expected = weight.linear(x, bias).float()
        if not (_with_kernel(weight).linear(x, bias) - expected).norm() < 1e-2 * expected.norm():
            raise TrialError("it gives a wrong result")
