"""Huawei Ascend NPUs, through torch-npu."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from omni_core import (
    DeviceLostError,
    DeviceOutOfMemoryError,
    Memory,
    OmniError,
    Platform,
    Settings,
    SetupError,
    switched,
)
from omni_npu import import_guard

# After an "Inner error" the task queue has stopped and drops work quietly, even when the cause was memory.
# Not every 507xxx belongs here: 507008 and 507033 are failures to start.
_LOST = re.compile(
    r"The Inner error is reported as above|FORCE STOP|UCE ERROR|HBM MULTI BIT ECC ERROR|SUSPECT (MEM|REMOTE) ERROR"
    r"|(HCCS|UB) LINK ERROR|HCCL OP RETRY FAILED"
    r"|error code(?: is|:)? ?(107022|50701[013-8]|50703[45]|50704[68]|50705[3-7]|507899|507904)\b"
)
_OUT_OF_MEMORY = re.compile(r"out of memory|error code(?: is|:)? ?(207001|207018)\b|EL0004|EL0018")
_LIST_DEVICES = """
import json, torch, torch_npu
print(json.dumps([torch.npu.get_device_name(index) for index in range(torch.npu.device_count())]))
"""
_LISTING_TIMEOUT_S = 120


class NpuPlatform(Platform):
    name = "npu"
    torch_extension = "torch_npu"
    _devices: list[str] | None = None  # once they are found. It is pickled with the platform, so workers have it too.

    def discover(self) -> list[str]:
        if self._devices is None:
            self._devices = self._list_devices()
        import_guard.reveal()
        return list(self._devices)

    def _list_devices(self) -> list[str]:
        """This takes many seconds."""
        if not import_guard.is_installed():
            raise SetupError("torch-npu is not installed; install omni-core with its [npu] extra")
        # Importing torch_npu cannot be undone, so a child process does it.
        child = subprocess.run(
            [sys.executable, "-P", "-c", _LIST_DEVICES],
            env={**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_LISTING_TIMEOUT_S,
        )
        if child.returncode:
            raise SetupError(_explain(child.stderr, child.returncode))
        # CANN logs to standard output too.
        devices = json.loads(re.findall(r'^\[(?:".*")?\]$', child.stdout, re.MULTILINE)[-1])
        if not devices:
            visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
            hint = (
                "run npu-smi info" if visible is None else f"ASCEND_RT_VISIBLE_DEVICES is {visible!r}, and must ascend"
            )
            raise SetupError(f"torch-npu finds no device; {hint}")
        return devices

    def activate(self, settings: Settings) -> None:
        import_guard.reveal()
        import torch_npu  # noqa: F401

    def memory(self, index: int) -> Memory:
        return Memory(*self.module.mem_get_info(index))

    def dtypes(self, index: int) -> tuple[str, ...]:
        return super().dtypes(index) if self.module.is_bf16_supported() else ("float32", "float16")

    @contextmanager
    def precision(self, settings: Settings) -> Iterator[None]:
        # torch's own determinism switch covers the NPU, and must not be mixed with set_deterministic_level.
        with (
            switched(self.module.matmul, allow_hf32=settings.allow_tf32),
            switched(self.module.conv, allow_hf32=settings.allow_tf32),
        ):
            yield

    def translate_error(self, error: BaseException) -> OmniError | None:
        text = str(error)
        if _LOST.search(text):
            return DeviceLostError(text)
        if _OUT_OF_MEMORY.search(text) or type(error).__name__ == "OutOfMemoryError":
            return DeviceOutOfMemoryError.from_text(text)
        return super().translate_error(error)


def _explain(stderr: str, status: int) -> str:
    if library := re.search(r"(lib\w+\.so)\S*: cannot open shared object file", stderr):
        return f"CANN is not installed, or its set_env.sh was not sourced ({library[1]} was not found)"
    if "Two accelerators cannot be used" in stderr:
        return "torch-npu needs the CPU build of torch, and this one is built for another accelerator"
    causes = re.findall(r"^[\w.]*(?:Error|Exception): .*", stderr, re.MULTILINE)
    return f"torch-npu does not load: {causes[0] if causes else f'exit status {status}'}"
