"""The platform for Huawei's Ascend NPUs. Importing this module loads neither torch nor torch_npu."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from omni_core import (
    DeviceLostError,
    DeviceOutOfMemoryError,
    Kernels,
    OmniError,
    Settings,
    SideStream,
)
from omni_core.sdk import (
    CudaLikePlatform,
    TorchSideStream,
    pin_if_possible,
    switched,
)
from omni_npu import discovery, host_kernels, import_guard

if TYPE_CHECKING:
    from torch import Tensor


# After an "Inner error" the task queue has stopped and drops work silently, even if the cause was a lack of memory.
# Not every code from 507000 on belongs here: 507008 and 507033 are failures to start.
_DEVICE_LOST = re.compile(
    r"The Inner error is reported as above|FORCE STOP|UCE ERROR|HBM MULTI BIT ECC ERROR|SUSPECT (MEM|REMOTE) ERROR"
    r"|(HCCS|UB) LINK ERROR|HCCL OP RETRY FAILED"
    r"|error code(?: is|:)? ?(107022|50701[013-8]|50703[45]|50704[68]|50705[3-7]|507899|507904)\b"
)
_OUT_OF_MEMORY = re.compile(r"out of memory|error code(?: is|:)? ?(207001|207018)\b|EL0004|EL0018")

_log = logging.getLogger("omni_core")


class NpuPlatform(CudaLikePlatform):
    """Ascend NPUs, through the `torch.npu` that torch-npu adds."""

    name = "npu"
    collective_backend = "hccl"
    torch_extension = "torch_npu"
    # Listing the devices is slow, so the list is kept. It is pickled with the platform, so workers have it too.
    _devices: list[str] | None = None

    def discover(self) -> list[str]:
        if self._devices is None:
            self._devices = self._list_devices()
        import_guard.reveal()
        return list(self._devices)

    def _list_devices(self) -> list[str]:
        if import_guard.is_imported():  # there is nothing left to keep out of this process
            return discovery.list_devices_here(self.module)
        return discovery.list_devices()

    def has_hardware(self) -> bool:
        return discovery.has_hardware()

    def activate(self, settings: Settings) -> None:
        # At level 2, an op checks its arguments inside the task queue, which a refused trial would stop for good.
        if os.environ.get("TASK_QUEUE_ENABLE") == "2":
            _log.warning(
                "TASK_QUEUE_ENABLE is set to 1, since level 2 allows no device graphs and no trials of kernels"
            )
            os.environ["TASK_QUEUE_ENABLE"] = "1"
        import_guard.reveal()
        import torch_npu  # noqa: F401  # importing it registers the device with torch

        host_kernels.install()
        # With either of these on, convolutions go through a compiler, once for each new shape.
        self.module.set_compile_mode(jit_compile=False)
        self.module.config.allow_internal_format = False
        # Otherwise every GELU is the tanh form. Each kernel reads this only once, so it must precede the first op.
        if "TORCH_NPU_USE_COMPATIBLE_IMPL" not in os.environ:
            self.module.use_compatible_impl(True)

    def pin(self, tensor: Tensor) -> Tensor:
        return pin_if_possible(tensor)

    def side_stream(self, index: int) -> SideStream:
        return TorchSideStream(self.module, self.device(index))

    def kernels(self) -> Kernels:
        from omni_npu.kernel_set import NpuKernels

        return NpuKernels(self)

    def dtypes(self, index: int) -> tuple[str, ...]:
        if self.module.is_bf16_supported():
            return super().dtypes(index)
        return ("float32", "float16")

    @contextmanager
    def precision(self, settings: Settings) -> Iterator[None]:
        """Set the switches for HF32, which is Ascend's counterpart of TF32.

        `deterministic` needs none. torch's own switch covers the NPU, and must not be mixed with torch-npu's
        `set_deterministic_level`.
        """
        with (
            switched(_hf32_switch(self.module.matmul), allow_hf32=settings.allow_tf32),
            switched(_hf32_switch(self.module.conv), allow_hf32=settings.allow_tf32),
        ):
            yield

    def translate_error(self, error: BaseException) -> OmniError | None:
        text = str(error)
        if _DEVICE_LOST.search(text):
            return DeviceLostError(text)
        if _OUT_OF_MEMORY.search(text):
            return DeviceOutOfMemoryError.from_text(text)
        return super().translate_error(error)


class _Hf32Switch:
    """Stands for `torch.npu.matmul` or `torch.npu.conv`. It skips a write that changes nothing, as each calls CANN."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    @property
    def allow_hf32(self) -> bool:
        return self._owner.allow_hf32

    @allow_hf32.setter
    def allow_hf32(self, value: bool) -> None:
        if value != self._owner.allow_hf32:
            self._owner.allow_hf32 = value


@cache
def _hf32_switch(owner: object) -> _Hf32Switch:
    """One object for each owner, since that is how `switched` knows the blocks of other threads."""
    return _Hf32Switch(owner)
