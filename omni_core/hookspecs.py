"""Every hook. A plugin is a module in the `omni_core` entry-point group that sets `OMNI_INTERFACE = 2`.

A plugin is imported even for `omni --help`, so it imports heavy libraries inside its hooks, or later. A hook
implementation may leave out the parameters that it does not need.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import pluggy

if TYPE_CHECKING:
    from omni_core.executor import Executor
    from omni_core.kind import RequestKind
    from omni_core.noise import NoiseStream
    from omni_core.platform import Platform
    from omni_core.probe import Probe
    from omni_core.runner import RunnerFamily
    from omni_core.scheduler import SchedulerInterface
    from omni_core.settings import Settings, SettingsSection
    from omni_core.testing import OpUsage, TinyModel
    from omni_core.transform import ModelTransform

INTERFACE_VERSION = 2
hookimpl = pluggy.HookimplMarker("omni_core")
_hookspec = pluggy.HookspecMarker("omni_core")


class Command(NamedTuple):
    """A subcommand of `omni`. Its target is imported only when the command is run."""

    name: str
    help: str
    target: str  # "module:attribute" of a Typer function, or of a dict of them for further subcommands


@_hookspec
def omni_before_torch() -> None:
    """Prepare the environment, before the runtime imports torch."""


@_hookspec
def omni_before_command() -> None:
    """Prepare the environment of an `omni` command, for example to quieten a library's logging."""


@_hookspec
def omni_platforms(streams: tuple[NoiseStream, ...]) -> list[Platform]:
    """Kinds of device. Pass `streams`, the installed noise streams, to each platform's constructor."""


@_hookspec
def omni_noise_streams() -> list[NoiseStream]:
    """Values of `generator_device` that work on every platform."""


@_hookspec
def omni_runners() -> list[RunnerFamily]:
    """Families of models."""


@_hookspec
def omni_kinds() -> list[RequestKind]:
    """Kinds of request, with their HTTP routes."""


@_hookspec
def omni_schedulers() -> list[type[SchedulerInterface]]:
    """Schedulers, for the `scheduler` setting."""


@_hookspec
def omni_executors() -> list[type[Executor]]:
    """Executors, for the `distributed_executor_backend` setting."""


@_hookspec
def omni_transforms(settings: Settings) -> list[ModelTransform]:
    """The transforms to apply to the model of an engine that has these settings."""


@_hookspec
def omni_probes(settings: Settings) -> list[Probe]:
    """The probes to attach to the model of an engine that has these settings."""


@_hookspec
def omni_settings() -> list[type[SettingsSection]]:
    """Sections of the settings."""


@_hookspec
def omni_check_settings(settings: Settings) -> None:
    """Raise `SetupError` if a setting conflicts with this plugin. It is called before an engine loads anything."""


@_hookspec
def omni_commands() -> list[Command]:
    """Subcommands of `omni`."""


@_hookspec
def omni_tiny_models() -> list[TinyModel]:
    """Small models with which the conformance kit checks this plugin's runners on any platform."""


@_hookspec
def omni_op_census(model: str, request: dict[str, Any], settings: dict[str, Any]) -> list[OpUsage]:
    """The ops that a model needs on a device, for `omni conformance --model`. `settings` are keywords of `Omni`."""
