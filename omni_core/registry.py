"""Loads the plugins and finds what they supply. A broken plugin is noted, and the others carry on."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

import pluggy

from omni_core import hookspecs
from omni_core.errors import SetupError, describe

if TYPE_CHECKING:
    from omni_core import Platform, RunnerFamily, SettingsSection

_log = logging.getLogger("omni_core")


class Registry:
    def __init__(self, extra_plugins: Iterable[object] = ()) -> None:
        self.problems: dict[str, str] = {}  # by plugin, or by contested name
        self._manager = pluggy.PluginManager("omni_core")
        self._manager.add_hookspecs(hookspecs)
        for point in entry_points(group="omni_core"):
            self._register(point.value, point.load)
        for plugin in extra_plugins:
            name = getattr(plugin, "__name__", type(plugin).__name__)
            if not self._manager.is_registered(plugin):
                self._register(name, partial(lambda same: same, plugin))
            if not self._manager.is_registered(plugin):  # it was asked for, so going on without it would mislead
                raise SetupError(self.problems[name])
        self.collect("before_torch")

    def _register(self, name: str, load: Callable[[], object]) -> None:
        try:
            plugin = load()
            if (version := getattr(plugin, "OMNI_INTERFACE", None)) != hookspecs.INTERFACE_VERSION:
                raise SetupError(
                    f"it declares OMNI_INTERFACE = {version}, and this omni-core has interface "
                    f"{hookspecs.INTERFACE_VERSION}; install versions that match"
                )
            self._manager.register(plugin, name)
            self._manager.check_pending()
        except (Exception, SystemExit) as error:
            self._manager.unregister(name=name)
            self.problems[name] = f"plugin {name} failed to load: {describe(error)}"

    def collect(self, hook: str, *, required: bool = False, **arguments: Any) -> list[tuple[str, Any]]:
        """Each item that a hook supplies, with its plugin's name.

        A plugin that fails is noted in `problems`. With `required`, its failure raises.
        """
        found = []
        for implementation in getattr(self._manager.hook, f"omni_{hook}").get_hookimpls():
            plugin = implementation.plugin_name
            try:
                items = implementation.function(*(arguments[name] for name in implementation.argnames))
                found += [(plugin, item) for item in items or ()]
            except Exception as error:
                self.problems[plugin] = f"plugin {plugin} failed in omni_{hook}: {describe(error)}"
                if required:
                    raise SetupError(self.problems[plugin]) from error
        return found

    def named(self, kind: str) -> dict[str, Any]:
        """Items by name. A name that two plugins claim goes to neither, as their order is arbitrary."""
        claims: dict[str, list[tuple[str, Any]]] = {}
        for plugin, item in self.collect(f"{kind}s"):
            if name := getattr(item, "name", None):
                claims.setdefault(name, []).append((plugin, item))
            else:
                self.problems[plugin] = f"plugin {plugin} supplies a {kind} that has no name"
        for name, rivals in claims.items():
            if len(rivals) > 1:
                plugins = " and ".join(sorted(plugin for plugin, _ in rivals))
                self.problems[f"{kind} {name}"] = f"plugins {plugins} each claim the {kind} {name!r}; uninstall one"
        return {name: rivals[0][1] for name, rivals in sorted(claims.items()) if len(rivals) == 1}

    def find(self, kind: str, name: str) -> Any:
        items = self.platforms if kind == "platform" else self.named(kind)
        if name not in items:
            raise self._missing(f"no {kind} named {name!r} (installed: {', '.join(items)})")
        return items[name]

    def warn_of_problems(self) -> None:
        """An engine runs without a plugin that is broken, but not without saying so."""
        for problem in self.problems.values():
            _log.warning("%s", problem)

    def _missing(self, message: str) -> SetupError:
        return SetupError("; ".join([message, *self.problems.values()]))

    @cached_property
    def platforms(self) -> dict[str, Platform]:
        platforms, streams = self.named("platform"), tuple(self.named("noise_stream").values())
        for platform in platforms.values():
            platform.streams = streams
        return platforms

    def sections(self) -> list[type[SettingsSection]]:
        return [section for _, section in self.collect("settings")]

    def choose_platform(self, choice: str, is_local: bool = True) -> tuple[Platform, int]:
        """The platform and device index for `auto`, `NAME` or `NAME:INDEX`."""
        if choice == "auto":
            ranked = sorted(self.platforms.values(), key=lambda platform: -(platform.auto_priority or 0))
            for name in (platform.name for platform in ranked if platform.auto_priority is not None):
                with suppress(SetupError):
                    return self.choose_platform(name)
            raise self._missing("no platform is usable; `omni platforms` says why")
        name, colon, index = choice.partition(":")
        platform = self.find("platform", name)
        if not is_local:
            return platform, 0
        devices, reason = platform.status()
        if reason:
            raise SetupError(f"platform {name!r} is not usable: {reason}")
        if colon and not (index.isdecimal() and int(index) < len(devices)):
            raise SetupError(f"no device {choice!r}: the indexes of {name} run from 0 to {len(devices) - 1}")
        return platform, int(index or 0)

    def family_for(self, model: str) -> RunnerFamily:
        from omni_core.models import UncachedFileError  # it imports the hub's library, which `omni --help` need not

        families = self.named("runner")
        undecided: dict[str, UncachedFileError] = {}  # offline, with a cache that another library filled
        for family in sorted(families.values(), key=lambda family: -family.priority):
            try:
                serves = family.serves(model)
            except UncachedFileError as error:
                undecided[family.name] = error
                continue
            if serves:
                for name, reason in undecided.items():
                    _log.warning("the %s runner is passed over for the %s runner: %s", name, family.name, reason)
                return family
        if undecided:
            raise next(iter(undecided.values()))
        raise self._missing(f"no runner serves {model!r} (installed: {', '.join(families)})")


def get_platform(name: str) -> Platform:
    """An installed platform, whether or not it is usable on this machine."""
    return Registry().find("platform", name)
