"""The kernels that the NPU platform offers to the runners."""

from collections.abc import Callable, Mapping
from typing import Any

from omni_core import AttentionBackend, Kernels, Platform, Settings
from omni_core.sdk import ExactKernels, capture_torch_graph
from omni_npu import host_kernels
from omni_npu.attention import FusedInferAttention
from omni_npu.int8 import IntegerKernels


class NpuKernels(Kernels):
    """Ascend's fused attention, its int8 matmul and its graphs."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform

    def attention_backend(self, settings: Settings) -> AttentionBackend:
        return FusedInferAttention()

    def capture_graph(self, index: int, work: Callable[[], object]) -> Callable[[], object]:
        npu = self._platform.module
        return capture_torch_graph(npu, npu.NPUGraph(), work)

    def exact_kernels(self) -> ExactKernels:
        return IntegerKernels()

    def host_references(self) -> Mapping[str, Callable[..., Any]]:
        return host_kernels.by_name()
