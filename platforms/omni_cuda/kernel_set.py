"""The kernels that the CUDA platform offers to the runners."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omni_core import AttentionBackend, Kernels, Platform, Settings, write_to_slots
from omni_core.sdk import ExactKernels, TrialError, capture_torch_graph, try_fast_path
from omni_cuda.attention import CudaAttention
from omni_cuda.exact.kernel_set import CudaExactKernels
from omni_cuda.quantized import use_quantized_kernels


class CudaKernels(Kernels):
    """Triton kernels for attention and for products of few rows, the integer tensor cores, and CUDA graphs."""

    graphs_by_default = True
    compile_by_default = True

    def __init__(self, platform: Platform) -> None:
        self._platform = platform

    def tune(self, module: nn.Module) -> None:
        use_quantized_kernels(module, self._current_device())

    def linear_kernel(self) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
        if try_fast_path("products of few rows in Triton", partial(_try_linear, self._current_device())):
            return torch.ops.omni_cuda.linear.default
        return F.linear

    def attention_backend(self, settings: Settings) -> AttentionBackend:
        return CudaAttention()

    def capture_graph(self, index: int, work: Callable[[], object]) -> Callable[[], object]:
        cuda = self._platform.module
        return capture_torch_graph(cuda, cuda.CUDAGraph(), work)

    def exact_kernels(self) -> ExactKernels:
        return CudaExactKernels()

    def host_references(self) -> Mapping[str, Callable[..., Any]]:
        return {"linear": F.linear, "write_cache_": write_to_slots}

    def _current_device(self) -> torch.device:
        return self._platform.device(self._platform.module.current_device())


def _try_linear(device: torch.device) -> None:
    """Try both kernels at their widest tiles. The sums are of small whole numbers, so the answer is exact."""
    from omni_cuda.kernels import ops  # this fails where there is no Triton

    weight = torch.arange(40 * 2048).square().remainder(7).remainder(3).sub(1).view(40, 2048).float()
    bias = torch.arange(40.0)
    for x in (weight[:1], weight[:5]):
        output = ops.linear(*(tensor.to(device, torch.float16) for tensor in (x, weight, bias)))
        if not torch.equal(output.cpu(), F.linear(x, weight, bias).half()):
            raise TrialError("it gives a wrong result")
