"""torch's own product of int8, for `bit_exact`."""

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_core.sdk import ExactKernels

_FEWEST_ROWS = 17  # that `torch._int_mm` takes on CUDA
_SIZE_STEP = 8


class IntegerKernels(ExactKernels):
    """The int8 product for `bit_exact`, which uses it on a GPU whose float64 matmul fails its trial."""

    def int8_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        missing_terms = -a.shape[1] % _SIZE_STEP
        padded_a = F.pad(a, (0, missing_terms, 0, max(_FEWEST_ROWS - len(a), 0)))
        padded_b = F.pad(b, (0, missing_terms, 0, -len(b) % _SIZE_STEP))
        return torch._int_mm(padded_a, padded_b.t())[: len(a), : len(b)]
