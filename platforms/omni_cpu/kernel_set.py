"""The kernels that the CPU platform offers to the runners."""

from collections.abc import Callable

from torch import nn

from omni_core import AttentionBackend, Kernels, RecurrentKernels, Settings
from omni_core.sdk import ExactKernels
from omni_cpu import system, tuning
from omni_cpu.kernels.attention import NativeAttention
from omni_cpu.kernels.exact import NativeExactKernels
from omni_cpu.kernels.recurrent import NativeRecurrence
from omni_cpu.replay.graph import capture


class CpuKernels(Kernels):
    """C kernels for layers and attention. A graph is a recording of a step's ops."""

    graphs_by_default = True

    def __init__(self, fuses_ops: bool) -> None:
        self._fuses_ops = fuses_ops

    def tune(self, module: nn.Module) -> None:
        tuning.tune(module)

    def untune(self, module: nn.Module) -> None:
        tuning.untune(module)

    def attention_backend(self, settings: Settings) -> AttentionBackend:
        return NativeAttention()

    def recurrent_kernels(self) -> RecurrentKernels:
        return NativeRecurrence()

    def capture_graph(self, index: int, work: Callable[[], object]) -> Callable[[], object]:
        return capture(work, self._fuses_ops)

    def exact_kernels(self) -> ExactKernels:
        system.keep_freed_memory()
        return NativeExactKernels()
