"""The hooks of the Ascend NPU platform."""

import omni_core
from omni_core import hookimpl
from omni_npu import host_kernels, import_guard

OMNI_INTERFACE = 2


@hookimpl
def omni_platforms(streams: "tuple[omni_core.NoiseStream, ...]") -> "list[omni_core.Platform]":
    from omni_npu.platform import NpuPlatform

    return [NpuPlatform(streams)]


@hookimpl
def omni_before_torch() -> None:
    import_guard.hide()
    host_kernels.install()  # every engine runs this hook, so one on the CPU has them whoever imported torch_npu
