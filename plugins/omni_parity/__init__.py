"""Says why two devices disagree. `record`, `check` and `assert_parity` serve a script that does not use the runtime."""

import lazy_loader

import omni_core
from omni_core import Command, hookimpl

OMNI_INTERFACE = 1

__getattr__, _, __all__ = lazy_loader.attach(__name__, submod_attrs={"script": ["assert_parity", "check", "record"]})


@hookimpl
def omni_commands() -> list[Command]:
    return [Command("parity", "Say why two devices or dtypes disagree.", "omni_parity.cli:COMMANDS")]


@hookimpl
def omni_settings() -> "list[type[omni_core.SettingsSection]]":
    from omni_parity.settings import ParitySettings

    return [ParitySettings]


@hookimpl
def omni_probes(settings: "omni_core.Settings") -> "list[omni_core.Probe]":
    from omni_parity.settings import HostOps, ParitySettings

    names = settings.section(ParitySettings).host_ops
    return [HostOps(frozenset(name.strip() for name in names.split(",")))] if names else []
