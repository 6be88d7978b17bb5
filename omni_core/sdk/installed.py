"""Asks what the installed plugins supply, without loading a model."""

from collections.abc import Iterable, Mapping

from omni_core.kind import RequestKind
from omni_core.platform import Platform
from omni_core.request import Request
from omni_core.settings import Settings
from omni_core.startup.family_settings import share_settings as share_settings
from omni_core.startup.registry import Registry
from omni_core.startup.settings_sources import load_settings


def load_plugins() -> None:
    """Import the plugins and run their `omni_before_torch` hooks. A new process calls this before it imports torch."""
    Registry()


def resolve_settings(given: Mapping[str, object], plugins: Iterable[object] = ()) -> Settings:
    """The settings that an engine would have with these keywords, or the `SetupError` that it would raise for them."""
    registry = Registry(plugins)
    settings = load_settings(registry.sections(), given)
    registry.collect("check_settings", required=True, settings=settings)
    return settings


def check_model(model: str, given: Mapping[str, object], plugins: Iterable[object] = ()) -> type[Request]:
    """Return a model's type of request, or raise any `SetupError` that can be found without loading its weights."""
    from omni_core.startup.loading import ModelLoader  # it imports the hub's library, which `omni --help` need not

    return ModelLoader(model, plugins, (), (), given).check()


def choose_platform(choice: str, plugins: Iterable[object] = ()) -> tuple[Platform, int]:
    """The platform and device index for `auto`, `NAME` or `NAME:INDEX`. Raises `SetupError` if it is not usable."""
    return Registry(plugins).choose_platform(choice)


def installed_kinds() -> dict[str, RequestKind]:
    """Every kind of request, by name."""
    return Registry().named("kind")
