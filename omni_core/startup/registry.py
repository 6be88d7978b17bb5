"""Loads the plugins and finds what they supply. A broken plugin is noted, and the others carry on."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from functools import cached_property
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

import pluggy

from omni_core import hookspecs
from omni_core.errors import SetupError, describe

if TYPE_CHECKING:
    from omni_core.platform import Platform
    from omni_core.runner import RunnerFamily
    from omni_core.settings import Settings, SettingsSection

_log = logging.getLogger("omni_core")
# What these hooks supply works with any model, and so may the settings of a plugin that has one of them.
_HOOKS_FOR_ANY_MODEL = ("platforms", "noise_streams", "transforms", "probes", "schedulers", "executors")
_UPGRADE_FROM_1 = (
    "install a newer version of the plugin, or follow the steps under 'Interface 2' in omni-core's CHANGELOG.md: "
    "write make_preparer in place of preparer, give an executor its observer and a platform its streams, derive a "
    "platform from sdk.CudaLikePlatform and move its kernels to Platform.kernels, and set OMNI_INTERFACE = 2"
)


class Registry:
    """The installed plugins, and any that are given. Building one runs their `omni_before_torch` hooks."""

    def __init__(self, extra_plugins: Iterable[object] = ()) -> None:
        self.problems: dict[str, str] = {}  # by the plugin, or by the name that several plugins claim
        self._manager = pluggy.PluginManager("omni_core")
        self._manager.add_hookspecs(hookspecs)
        for entry_point in entry_points(group="omni_core"):
            self._register(entry_point.value, entry_point.load)
        for plugin in extra_plugins:
            self._register_given(plugin)
        self.collect("before_torch")

    def _register_given(self, plugin: object) -> None:
        """Register a plugin that the caller asked for. Going on without it would mislead, so a failure raises."""
        if self._manager.is_registered(plugin):
            return
        name = getattr(plugin, "__name__", type(plugin).__name__)
        self._register(name, lambda: plugin)
        if not self._manager.is_registered(plugin):
            raise SetupError(self.problems[name])

    def _register(self, name: str, load: Callable[[], object]) -> None:
        try:
            plugin = load()
            _check_interface(getattr(plugin, "OMNI_INTERFACE", None))
            self._manager.register(plugin, name)
            self._manager.check_pending()
        except (Exception, SystemExit) as error:
            self._manager.unregister(name=name)
            self.problems[name] = f"plugin {name} failed to load: {describe(error)}"

    def collect(self, hook: str, *, required: bool = False, **arguments: object) -> list[tuple[str, Any]]:
        """Call the hook `omni_<hook>` of every plugin, and return each item that they supply, with its plugin's name.

        A plugin that fails is noted in `problems`. With `required`, its failure raises `SetupError`.
        """
        found = []
        for implementation in self._implementations(hook):
            plugin = implementation.plugin_name
            try:
                if implementation.wrapper or implementation.hookwrapper:
                    raise SetupError("hook wrappers are not supported; write a plain hook that returns a list")
                items: Any = implementation.function(*(arguments[name] for name in implementation.argnames))
                found += [(plugin, item) for item in items or ()]
            except Exception as error:
                self.problems[plugin] = f"plugin {plugin} failed in omni_{hook}: {describe(error)}"
                if required and isinstance(error, SetupError):
                    raise SetupError(f"{error} (plugin {plugin})") from error
                if required:
                    raise SetupError(self.problems[plugin]) from error
        return found

    def _implementations(self, hook: str) -> list[pluggy.HookImpl]:
        """A hook's implementations in the order of registration, except where they say `tryfirst` or `trylast`.

        They are called one at a time, not through pluggy, so that one that raises does not hide the others.
        """
        implementations = getattr(self._manager.hook, f"omni_{hook}").get_hookimpls()
        return sorted(implementations, key=lambda implementation: (not implementation.tryfirst, implementation.trylast))

    def named(self, what: str, **arguments: object) -> dict[str, Any]:
        """The items of the hook `omni_<what>s`, by name.

        A name that two plugins claim goes to neither, because the order of plugins is arbitrary.
        """
        claims: dict[str, list[tuple[str, object]]] = {}
        for plugin, item in self.collect(f"{what}s", required=False, **arguments):
            name = getattr(item, "name", None)
            if name:
                claims.setdefault(name, []).append((plugin, item))
            else:
                self.problems[plugin] = f"plugin {plugin} supplies a {what} that has no name"

        items = {}
        for name, rivals in sorted(claims.items()):
            if len(rivals) == 1:
                [(_, items[name])] = rivals
            else:
                plugins = " and ".join(sorted(plugin for plugin, _ in rivals))
                self.problems[f"{what} {name}"] = f"plugins {plugins} each claim the {what} {name!r}; uninstall one"
        return items

    def find(self, what: str, name: str) -> Any:
        """The platform, scheduler or other item of that name. If there is none, the error lists those installed."""
        items = self.platforms if what == "platform" else self.named(what)
        if name not in items:
            raise self._not_found(f"no {what} named {name!r} (installed: {', '.join(items)})")
        return items[name]

    def warn_of_problems(self) -> None:
        """Log each problem. An engine runs without a plugin that is broken, but not without saying so."""
        for problem in self.problems.values():
            _log.warning("%s", problem)

    def _not_found(self, message: str) -> SetupError:
        """The error for something that is missing. It lists the broken plugins, which are a likely cause."""
        return SetupError("; ".join([message, *self.problems.values()]))

    @cached_property
    def platforms(self) -> dict[str, Platform]:
        streams = tuple(self.named("noise_stream").values())
        return self.named("platform", streams=streams)

    def sections(self) -> list[type[SettingsSection]]:
        """The plugins' sections of the settings. A name that two of them declare is noted as a problem."""
        found = self.collect("settings")
        owners: dict[str, str] = {}
        for plugin, section in found:
            for name in section.model_fields:
                owner = owners.setdefault(name, plugin)
                if owner != plugin:
                    self.problems[f"setting {name}"] = (
                        f"plugins {owner} and {plugin} both have a setting {name!r}, so both get the same value"
                    )
        return [section for _, section in found]

    def section_owners(self) -> dict[type[SettingsSection], tuple[type[RunnerFamily], ...]]:
        """The sections that only certain families read: those of a plugin that supplies only runners to an engine."""
        general = {each.plugin_name for hook in _HOOKS_FOR_ANY_MODEL for each in self._implementations(hook)}
        families = self.collect("runners")
        owners: dict[type[SettingsSection], tuple[type[RunnerFamily], ...]] = {}
        for plugin, section in self.collect("settings"):
            own_families = tuple(type(family) for supplier, family in families if supplier == plugin)
            if own_families and plugin not in general:
                owners[section] = owners.get(section, ()) + own_families
        return owners

    def choose_platform(self, choice: str, is_local: bool = True) -> tuple[Platform, int]:
        """The platform and device index for `auto`, `NAME` or `NAME:INDEX`.

        Unless `is_local`, the devices are on other machines, so a named platform need not be usable here.
        """
        if choice == "auto":
            return self._best_platform()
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

    def _best_platform(self) -> tuple[Platform, int]:
        candidates = [platform for platform in self.platforms.values() if platform.auto_priority is not None]
        for platform in sorted(candidates, key=lambda platform: -(platform.auto_priority or 0)):
            try:
                return self.choose_platform(platform.name)
            except SetupError as error:
                if platform.has_hardware():
                    _log.warning("this machine seems to have an accelerator, which is not used: %s", error)
        raise self._not_found("no platform is usable; `omni platforms` says why")

    def family_for(self, model: str, settings: Settings) -> RunnerFamily:
        """The runner family that the settings ask for, or else the one of the highest priority that serves a model."""
        # These import the hub's library, which `omni --help` need not.
        from omni_core.model_files.hub import UncachedFileError
        from omni_core.startup.unserved import why_unserved

        families = self.named("runner")
        for family in families.values():
            if family.is_chosen_by(settings):
                return family
        undecided: dict[str, UncachedFileError] = {}  # this happens offline, with a cache that another library filled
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
        message = f"no runner serves {model!r} (installed: {', '.join(families)})"
        explanation = why_unserved(model)
        if explanation:
            message += f": {explanation}"
        raise self._not_found(message)


def _check_interface(version: object) -> None:
    current = hookspecs.INTERFACE_VERSION
    if version == current:
        return
    advice = _UPGRADE_FROM_1 if version == 1 else "install versions that match"
    raise SetupError(f"it declares OMNI_INTERFACE = {version}, and this omni-core has interface {current}; {advice}")


def get_platform(name: str) -> Platform:
    """An installed platform, whether or not it is usable on this machine."""
    return Registry().find("platform", name)
