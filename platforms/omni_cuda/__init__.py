"""The hooks of the CUDA platform, and of the noise streams that emulate a GPU on any machine."""

import omni_core
from omni_core import hookimpl

OMNI_INTERFACE = 2


@hookimpl
def omni_platforms(streams: "tuple[omni_core.NoiseStream, ...]") -> "list[omni_core.Platform]":
    from omni_cuda.platform import CudaPlatform

    return [CudaPlatform(streams)]


@hookimpl
def omni_noise_streams() -> "list[omni_core.NoiseStream]":
    from omni_cuda.streams import CudaStreams

    return [CudaStreams()]
