"""The kernels that the CUDA platform offers to the runners."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omni_core import AttentionBackend, Kernels, Platform, RecurrentKernels, Settings, write_to_slots
from omni_core.sdk import ExactKernels, TrialError, capture_torch_graph, try_fast_path
from omni_cuda.attention import CudaAttention
from omni_cuda.exact.kernel_set import CudaExactKernels
from omni_cuda.quantized import TritonWeight, experts_linear, use_quantized_kernels

_EXPERTS_STEP = 32  # the inputs of an expert must be a multiple of this
_GROUPED_MM_CARDS = (9, 10)  # by compute capability; on others, torch's grouped product waits for the device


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

    def experts_kernel(self, weight: Tensor) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
        if type(weight) is not TritonWeight:
            if type(weight) is not nn.Parameter or not weight.is_contiguous() or weight.shape[2] % _EXPERTS_STEP:
                return None
            if weight.dtype is torch.bfloat16 and self._platform.module.get_device_capability()[0] in _GROUPED_MM_CARDS:
                return None
        return experts_linear if _has_triton() else None

    def recurrent_kernels(self) -> RecurrentKernels | None:
        return import_module("omni_cuda.kernels.recurrent").TritonRecurrence() if _has_triton() else None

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


def _has_triton() -> bool:
    return try_fast_path("Triton", partial(import_module, "omni_cuda.kernels.ops"))


def _try_linear(device: torch.device) -> None:
    """Try both kernels at their widest tiles. The sums are of small whole numbers, so the answer is exact."""
    from omni_cuda.kernels import ops  # this fails where there is no Triton

    weight = torch.arange(40 * 2048).square().remainder(7).remainder(3).sub(1).view(40, 2048).float()
    bias = torch.arange(40.0)
    for x in (weight[:1], weight[:5]):
        output = ops.linear(*(tensor.to(device, torch.float16) for tensor in (x, weight, bias)))
        if not torch.equal(output.cpu(), F.linear(x, weight, bias).half()):
            raise TrialError("it gives a wrong result")
