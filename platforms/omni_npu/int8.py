"""Ascend's int8 matmul, which gives `bit_exact` its products on a device that has no float64."""

import torch
from torch import Tensor

from omni_core.sdk import ExactKernels

_MOST_TERMS = 65535  # that the kernel takes


class IntegerKernels(ExactKernels):
    def int8_matmul(self, a: Tensor, b: Tensor) -> Tensor | None:
        if a.shape[1] > _MOST_TERMS:
            return None
        scale = torch.ones(1, device=a.device)  # it must be given, and has no effect on a result in int32
        return torch.ops.npu.npu_quant_matmul(a, b.t(), scale, output_dtype=torch.int32)
