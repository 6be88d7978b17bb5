"""Tries the Triton kernels for linear layers and for sampling on the device, before a language model gets them."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_core import Platform
from omni_core.sdk import describe

_log = logging.getLogger("omni_cuda")


def choose_linear(platform: Platform, index: int) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """Return the op `omni_cuda::linear` if it passes its trial on the device, or else `F.linear`."""
    if _passes(_try_linear, platform, index, "products of few rows are off, so decoding is slower"):
        return torch.ops.omni_cuda.linear.default
    return F.linear


def choose_cutoff(platform: Platform, index: int) -> Callable[[Tensor, Tensor, bool], Tensor] | None:
    """Return the op `omni_cuda::cutoff` if it passes its trial on the device."""
    if _passes(_try_cutoff, platform, index, "top_k and top_p are off, so sampling is slower"):
        return torch.ops.omni_cuda.cutoff.default
    return None


def _passes(trial: Callable[[torch.device], bool], platform: Platform, index: int, consequence: str) -> bool:
    try:
        failure = None if trial(platform.device(index)) else "they give a wrong result"
    except Exception as error:
        if platform.translate_error(error):
            raise
        failure = describe(error)
    if failure:
        _log.warning("the Triton kernels for %s: %s", consequence, failure)
    return failure is None


def _try_linear(device: torch.device) -> bool:
    """Try both kernels at their widest tiles. The sums are of small whole numbers, so the answer is exact."""
    from omni_cuda.kernels import ops

    weight = torch.arange(40 * 2048).square().remainder(7).remainder(3).sub(1).view(40, 2048).float()
    bias = torch.arange(40.0)
    for x in (weight[:1], weight[:5]):
        output = ops.linear(*(tensor.to(device, torch.float16) for tensor in (x, weight, bias)))
        if not torch.equal(output.cpu(), F.linear(x, weight, bias).half()):
            return False
    return True


def _try_cutoff(device: torch.device) -> bool:
    """Try rows that have each whole number up to 5,000 once, so the answers are known and the sums exact."""
    from omni_cuda.kernels import ops

    values = torch.arange(5001).mul(7).remainder(5001).float().expand(2, -1).to(device)
    by_count = ops.cutoff(values - 4000, torch.tensor([[3.0], [2001.0]]).to(device), True)
    by_value = ops.cutoff(values, torch.tensor([[10_000.0], [torch.inf]]).to(device), False)
    return torch.cat([by_count, by_value]).flatten().tolist() == [998, -1000, 4998, -torch.inf]
