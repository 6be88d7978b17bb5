"""The hook of the torchax platform."""

import omni_core

OMNI_INTERFACE = 2


@omni_core.hookimpl
def omni_platforms(streams: "tuple[omni_core.NoiseStream, ...]") -> "list[omni_core.Platform]":
    from omni_jax.platform import JaxPlatform  # not at the top: this module loads even for `omni --help`

    return [JaxPlatform(streams)]
