"""The NPU platform's hooks."""

import omni_core
from omni_core import hookimpl
from omni_npu import _import_guard

OMNI_INTERFACE = 1


@hookimpl
def omni_platforms(streams: "tuple[omni_core.NoiseStream, ...]") -> "list[omni_core.Platform]":
    from omni_npu._platform import NpuPlatform

    return [NpuPlatform(streams)]


@hookimpl
def omni_before_torch() -> None:
    _import_guard.hide()
