"""The hooks of the simulated accelerator."""

import omni_core

OMNI_INTERFACE = 2


@omni_core.hookimpl
def omni_platforms(streams: "tuple[omni_core.NoiseStream, ...]") -> "list[omni_core.Platform]":
    from omni_sim.platform import SimPlatform  # not at the top: this module loads even for `omni --help`

    return [SimPlatform(streams)]


@omni_core.hookimpl
def omni_settings() -> "list[type[omni_core.SettingsSection]]":
    from omni_sim.platform import SimSettings

    return [SimSettings]
