"""Compares a model's results on two devices or dtypes, and says why they differ.

The plugin supplies `omni parity`, the settings `host_ops` and `float32_modules`, and the census of
`omni conformance --model`. `record`, `check` and `assert_parity` do the same comparison for a script that does not use
the runtime.
"""

from typing import TYPE_CHECKING, Any

import lazy_loader

import omni_core
from omni_core import Command, hookimpl

if TYPE_CHECKING:
    from omni_core.testing import OpUsage

OMNI_INTERFACE = 2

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
    from omni_parity.ops.host_ops import HostOps
    from omni_parity.settings import ParitySettings

    names = settings.section(ParitySettings).host_ops
    if not names:
        return []
    return [HostOps(frozenset(name.strip() for name in names.split(",")))]


@hookimpl
def omni_transforms(settings: "omni_core.Settings") -> "list[omni_core.ModelTransform]":
    from omni_parity.settings import ParitySettings

    names = settings.section(ParitySettings).float32_modules
    if not names:
        return []
    from omni_parity.float32_modules import Float32Modules

    return [Float32Modules([name.strip() for name in names.split(",") if name.strip()])]


@hookimpl
def omni_op_census(model: str, request: dict[str, Any], settings: dict[str, Any]) -> "list[OpUsage]":
    from omni_parity.census import take_census

    return take_census(model, request, settings)
