from omni_core import Platform, SettingsSection, hookimpl
from omni_sim.platform import SimPlatform, SimSettings

OMNI_INTERFACE = 1


@hookimpl
def omni_platforms() -> list[Platform]:
    return [SimPlatform()]


@hookimpl
def omni_settings() -> list[type[SettingsSection]]:
    return [SimSettings]
