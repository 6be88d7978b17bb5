"""Chooses the function for a language model's linear layers: the Triton kernels for few rows, if they work here."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_core import Platform
from omni_core.sdk import describe

_log = logging.getLogger("omni_cuda")
LinearKernel = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def choose_linear(platform: Platform, index: int) -> LinearKernel:
    """Return the op `omni_cuda::linear` if it passes its trial on the device, or else `F.linear`."""
    try:
        from omni_cuda.kernels import ops

        _try_kernel(ops.linear, platform.device(index))
    except Exception as error:
        if platform.translate_error(error):
            raise
        _log.warning("the Triton kernels for products of few rows are off, so decoding is slower: %s", describe(error))
        return F.linear
    return torch.ops.omni_cuda.linear.default


def _try_kernel(kernel: LinearKernel, device: torch.device) -> None:
    """Try both kernels at their widest tiles. The sums are of small whole numbers, so the answer is exact."""
    weight = torch.arange(40 * 2048).square().remainder(7).remainder(3).sub(1).view(40, 2048).float()
    bias = torch.arange(40.0)
    for x in (weight[:1], weight[:5]):
        output = kernel(*(tensor.to(device, torch.float16) for tensor in (x, weight, bias)))
        if not torch.equal(output.cpu(), F.linear(x, weight, bias).half()):
            raise RuntimeError("they give a wrong result")
