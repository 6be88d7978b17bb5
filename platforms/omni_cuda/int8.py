"""Linear layers whose weights and inputs are both 8-bit, on a GPU's integer tensor cores."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omni_core.sdk import (
    ExactKernels,
    QuantizedFormat,
    QuantizedWeight,
    TrialError,
    owned_parameters,
    replace_parameter,
    try_fast_path,
)

_FEWEST_ROWS = 17  # that `torch._int_mm` takes on CUDA
_SIZE_STEP = 8


class IntegerWeight(QuantizedWeight):
    """An int8 weight that multiplies as integers. It keeps the portable layout, so it can be offloaded as it is."""

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if not self.is_rounding_inputs:
            return super().linear(x, bias)
        codes, step, lowest = self.input_codes(x.reshape(-1, x.shape[-1]))
        num_rows = len(codes)
        # A further row of ones gives the sum of each output's codes.
        signed = F.pad((codes - 128).to(torch.int8), (0, 0, 0, max(_FEWEST_ROWS - num_rows, 1)), value=1)
        products = torch._int_mm(signed, self.codes.t())
        y = products[:num_rows] * step + products[num_rows] * (lowest + 128 * step)
        y = y * self.scales[:, 0, 0]
        if bias is not None:
            y = y + bias
        return y.to(x.dtype).unflatten(0, x.shape[:-1])


class IntegerKernels(ExactKernels):
    """The int8 product for `bit_exact`, which uses it on a GPU whose float64 matmul fails its trial."""

    def int8_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        missing_terms = -a.shape[1] % _SIZE_STEP
        padded_a = F.pad(a, (0, missing_terms, 0, max(_FEWEST_ROWS - len(a), 0)))
        padded_b = F.pad(b, (0, missing_terms, 0, -len(b) % _SIZE_STEP))
        return torch._int_mm(padded_a, padded_b.t())[: len(a), : len(b)]


def use_integer_matmul(module: nn.Module, device: torch.device) -> None:
    """Give each suitable weight the integer kernel, if that passes its trial on the device."""
    for weight, owners in owned_parameters(module):
        if type(weight) is not QuantizedWeight or not weight.format.rounds_inputs:
            continue
        fits = weight.dim() == 2 and all(size % _SIZE_STEP == 0 for size in weight.shape)
        if fits and try_fast_path(f"int8 products on {device}", partial(_try_kernel, device), once=True):
            replace_parameter(owners, _as_integer_weight(weight))


def _as_integer_weight(weight: QuantizedWeight) -> IntegerWeight:
    return IntegerWeight(weight.codes, weight.scales, weight.format, weight.shape, weight.dtype)


def _try_kernel(device: torch.device) -> None:
    values = torch.arange(64 * 64).square().cos().view(64, 64).to(device)
    scales = torch.tensor([0.01, 0], dtype=torch.bfloat16).repeat(64, 1, 1).to(device)
    codes = (values * 127).to(torch.int8)
    weight = QuantizedWeight(codes, scales, QuantizedFormat(8, rounds_inputs=True), values.shape, values.dtype)
    for x in (values[:3], values):
        expected = weight.linear(x, None)
        if not (_as_integer_weight(weight).linear(x, None) - expected).norm() < 1e-2 * expected.norm():
            raise TrialError("it gives a wrong result")
