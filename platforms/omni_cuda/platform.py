"""NVIDIA GPUs."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from omni_core import (
    DeviceLostError,
    DeviceOutOfMemoryError,
    GeneratorNoise,
    Memory,
    NoiseSource,
    OmniError,
    Platform,
    Settings,
    SetupError,
    switched,
)
from omni_cuda.streams import stream_name

# These stay with the context until the process ends. The boilerplate after any error says "device-side assertions".
_LOST = re.compile(
    r"illegal memory access|the launch timed out|device-side assert triggered|hardware stack error"
    r"|illegal instruction was encountered|misaligned address|operation not supported on global/shared address space"
    r"|invalid program counter|unspecified launch failure|uncorrectable (ECC|NVLink) error"
)
_LOST_CODES = {214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}
_OUT_OF_MEMORY = re.compile(r"out of memory|CU[A-Z]+_STATUS_\w*ALLOC(ATION)?_FAILED")


class CudaPlatform(Platform):
    name = "cuda"
    resource = "GPU"

    def discover(self) -> list[str]:
        import torch

        if not torch.backends.cuda.is_built():
            raise SetupError(f"torch {torch.__version__} is built without CUDA; install a CUDA build of torch")
        with warnings.catch_warnings(record=True) as complaints:
            warnings.simplefilter("always")
            available = self.module.is_available()
        if not available:
            raise SetupError("; ".join([_why_no_device(), *(str(complaint.message) for complaint in complaints)]))
        return [self.module.get_device_name(index) for index in range(self.module.device_count())]

    def activate(self, settings: Settings) -> None:
        if settings.deterministic:  # older torch refuses deterministic cuBLAS calls without it
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

    def memory(self, index: int) -> Memory:
        return Memory(*self.module.mem_get_info(index))

    def dtypes(self, index: int) -> tuple[str, ...]:
        return super().dtypes(index) if self.module.is_bf16_supported() else ("float32", "float16")

    def device_noise(self, seed: int, index: int) -> NoiseSource:
        """Named for this model of GPU, so that the name in a result gives the same noise on any other device."""
        card = self.module.get_device_properties(index)
        name = stream_name(card.multi_processor_count, card.max_threads_per_multi_processor)
        return GeneratorNoise(name, seed, self.device(index))

    @contextmanager
    def precision(self, settings: Settings) -> Iterator[None]:
        import torch

        exact = {"deterministic": True, "benchmark": False} if settings.deterministic else {}
        # The allow_tf32 flags, not fp32_precision: once that is set, code that reads the flags raises.
        with (
            switched(torch.backends.cuda.matmul, allow_tf32=settings.allow_tf32),
            switched(torch.backends.cudnn, allow_tf32=settings.allow_tf32, **exact),
        ):
            yield

    def translate_error(self, error: BaseException) -> OmniError | None:
        text = str(error)
        if _LOST.search(text) or getattr(error, "error_code", None) in _LOST_CODES:
            return DeviceLostError(text)
        if _OUT_OF_MEMORY.search(text) or type(error).__name__ == "OutOfMemoryError":
            return DeviceOutOfMemoryError.from_text(text)
        return super().translate_error(error)


def _why_no_device() -> str:
    try:
        import pynvml
    except ImportError:
        return "no NVIDIA driver or GPU was found (with the [cuda] extra installed, this message says which)"
    try:
        pynvml.nvmlInit()
        try:
            driver, count = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlDeviceGetCount()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return f"no NVIDIA driver is installed or loaded ({error})"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    hint = "" if visible is None else f"; CUDA_VISIBLE_DEVICES is {visible!r}"
    return f"driver {driver} has {count} GPUs, and torch can use none{hint}"
