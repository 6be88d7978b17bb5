"""The platform for NVIDIA GPUs. Importing this module loads no torch."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from omni_core import (
    DeviceLostError,
    DeviceOutOfMemoryError,
    GeneratorNoise,
    Kernels,
    NoiseSource,
    OmniError,
    Settings,
    SetupError,
    SideStream,
)
from omni_core.sdk import (
    CudaLikePlatform,
    TorchSideStream,
    pin_if_possible,
    switched,
)
from omni_cuda.cards import Card
from omni_cuda.tf32 import TF32_OFF, TF32_ON, tf32_switches

if TYPE_CHECKING:
    from torch import Tensor


_DRIVER_NODE = Path("/dev/nvidiactl")
_PCI_DEVICES = Path("/sys/bus/pci/devices")  # Linux lists a card here whether or not it has a driver
_NVIDIA_GPU = re.compile(
    "pci:v000010DE.*bc03"
)  # the vendor, and the class of every GPU; NVIDIA makes other devices too
_AMD_DRIVER_NODE = Path("/dev/kfd")

# After one of these errors, the CUDA context is unusable until the process ends. The pattern needs the whole of
# "device-side assert triggered", because torch's advice after any error mentions "device-side assertions".
_DEVICE_LOST = re.compile(
    r"illegal memory access|the launch timed out|device-side assert triggered|hardware stack error"
    r"|illegal instruction was encountered|misaligned address|operation not supported on global/shared address space"
    r"|invalid program counter|unspecified launch failure|uncorrectable (ECC|NVLink) error"
)
# The values of `cudaError_t` for such errors. `torch.AcceleratorError` carries one as its `error_code`.
_DEVICE_LOST_CODES = {214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}
_OUT_OF_MEMORY = re.compile(r"out of memory|CU[A-Z]+_STATUS_\w*ALLOC(ATION)?_FAILED")
# cuBLAS and cuDNN say these things when they have no room for a handle or a workspace, and for other reasons too.
_PERHAPS_OUT_OF_MEMORY = re.compile(r"CU(BLAS|DNN)_STATUS_NOT_INITIALIZED|unable to find an engine")
_NEARLY_FULL = 0.95  # of a device's memory


class CudaPlatform(CudaLikePlatform):
    """NVIDIA GPUs, through `torch.cuda`."""

    name = "cuda"
    collective_backend = "nccl"
    resource = "GPU"

    def discover(self) -> list[str]:
        import torch

        _refuse_rocm()
        if not torch.backends.cuda.is_built():
            raise SetupError(f"torch {torch.__version__} is built without CUDA; install a CUDA build of torch")
        # torch gives some causes, such as a driver that is too old, only as warnings.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            is_available = self.module.is_available()
        if not is_available:
            reasons = [_why_no_device()]
            reasons += [str(warning.message) for warning in caught]
            raise SetupError("; ".join(reasons))
        return [self.module.get_device_name(index) for index in range(self.module.device_count())]

    def has_hardware(self) -> bool:
        import torch

        if _DRIVER_NODE.exists() or (torch.version.hip and _AMD_DRIVER_NODE.exists()):
            return True
        return any(_NVIDIA_GPU.search(path.read_text()) for path in _PCI_DEVICES.glob("*/modalias"))

    def activate(self, settings: Settings) -> None:
        _refuse_rocm()  # on a cluster, no one has discovered this node's devices
        if settings.deterministic:
            # Older versions of torch refuse deterministic cuBLAS calls without this.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

    def pin(self, tensor: Tensor) -> Tensor:
        return pin_if_possible(tensor)

    def side_stream(self, index: int) -> SideStream:
        return TorchSideStream(self.module, self.device(index))

    def kernels(self) -> Kernels:
        from omni_cuda.kernel_set import CudaKernels

        return CudaKernels(self)

    def record_event(self, index: int) -> Callable[[], object]:
        event = self.module.Event()
        event.record()
        return event.synchronize

    def dtypes(self, index: int) -> tuple[str, ...]:
        if self.module.is_bf16_supported(including_emulation=False):  # by default, even a T4 says yes
            return super().dtypes(index)
        return ("float32", "float16")

    def device_noise(self, seed: int, index: int) -> NoiseSource:
        """The GPU's own generator. It is named for the model of GPU, so that the name gives the same noise anywhere."""
        properties = self.module.get_device_properties(index)
        card = Card(properties.multi_processor_count, properties.max_threads_per_multi_processor)
        return GeneratorNoise(card.stream_name, seed, self.device(index))

    @contextmanager
    def precision(self, settings: Settings) -> Iterator[None]:
        import torch

        cudnn_switches = {}
        if settings.deterministic:
            cudnn_switches = {"deterministic": True, "benchmark": False}
        with (
            switched(tf32_switches, state=TF32_ON if settings.allow_tf32 else TF32_OFF),
            switched(torch.backends.cudnn, **cudnn_switches),
        ):
            yield

    def translate_error(self, error: BaseException) -> OmniError | None:
        text = str(error)
        if _DEVICE_LOST.search(text) or getattr(error, "error_code", None) in _DEVICE_LOST_CODES:
            return DeviceLostError(text)
        if _OUT_OF_MEMORY.search(text):
            return DeviceOutOfMemoryError.from_text(text)
        if _PERHAPS_OUT_OF_MEMORY.search(text) and self._is_nearly_full():
            return DeviceOutOfMemoryError(f"{text} (the device is nearly full, which is the likely cause)")
        return super().translate_error(error)

    def _is_nearly_full(self) -> bool:
        """Whether this thread's device has little memory left. It is False where no device has been used."""
        if not self.module.is_initialized():
            return False
        try:
            free, total = self.module.mem_get_info()
        except RuntimeError:
            return False
        return total - free > _NEARLY_FULL * total


def _refuse_rocm() -> None:
    """Raise `SetupError` for a ROCm build. It answers as `torch.cuda`, with other errors, noise and kernels."""
    import torch

    if torch.version.hip:
        raise SetupError(f"torch {torch.__version__} is built for AMD's ROCm, which needs a platform of its own")


def _why_no_device() -> str:
    """Ask NVIDIA's management library whether it is the driver or the GPU that is missing."""
    try:
        import pynvml
    except ImportError:
        return "no NVIDIA driver or GPU was found (with the [cuda] extra installed, this message says which)"
    try:
        pynvml.nvmlInit()
        try:
            driver_version = pynvml.nvmlSystemGetDriverVersion()
            count = pynvml.nvmlDeviceGetCount()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return f"no NVIDIA driver is installed or loaded ({error})"
    reason = f"driver {driver_version} has {count} GPUs, and torch can use none"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        reason += f"; CUDA_VISIBLE_DEVICES is {visible!r}"
    return reason
