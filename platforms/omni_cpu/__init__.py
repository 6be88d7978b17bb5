"""The hooks of the CPU platform."""

import omni_core
from omni_core import hookimpl

OMNI_INTERFACE = 2


@hookimpl
def omni_platforms(streams: "tuple[omni_core.NoiseStream, ...]") -> "list[omni_core.Platform]":
    from omni_cpu.platform import CpuPlatform

    return [CpuPlatform(streams)]
