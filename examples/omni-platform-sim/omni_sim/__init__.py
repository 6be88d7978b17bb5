import omni_core

OMNI_INTERFACE = 1


@omni_core.hookimpl
def omni_platforms() -> "list[omni_core.Platform]":
    from omni_sim.platform import SimPlatform  # not at the top: this module loads even for `omni --help`

    return [SimPlatform()]


@omni_core.hookimpl
def omni_settings() -> "list[type[omni_core.SettingsSection]]":
    from omni_sim.platform import SimSettings

    return [SimSettings]
