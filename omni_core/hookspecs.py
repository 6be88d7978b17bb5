"""Every hook. A plugin is a module in the `omni_core` entry-point group that sets `OMNI_INTERFACE = 1`.

It is imported even for `omni --help`, so it imports what is heavy inside its hooks, or later.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import pluggy

if TYPE_CHECKING:
    from omni_core import Executor, NoiseStream, Platform, Probe, RunnerFamily, Scheduler, Settings, SettingsSection
    from omni_core.testing import TinyModel

INTERFACE_VERSION = 1
hookimpl = pluggy.HookimplMarker("omni_core")
_hookspec = pluggy.HookspecMarker("omni_core")


class Command(NamedTuple):
    name: str
    help: str
    target: str  # "module:attribute" of a Typer function, or of a dict of them for subcommands


@_hookspec
def omni_before_torch() -> None:
    """Prepare the environment, before the runtime imports torch."""


@_hookspec
def omni_platforms() -> list[Platform]: ...
@_hookspec
def omni_noise_streams() -> list[NoiseStream]: ...
@_hookspec
def omni_runners() -> list[RunnerFamily]: ...
@_hookspec
def omni_schedulers() -> list[type[Scheduler]]: ...
@_hookspec
def omni_executors() -> list[type[Executor]]: ...
@_hookspec
def omni_probes(settings: Settings) -> list[Probe]: ...
@_hookspec
def omni_settings() -> list[type[SettingsSection]]: ...
@_hookspec
def omni_commands() -> list[Command]: ...
@_hookspec
def omni_tiny_models() -> list[TinyModel]: ...
