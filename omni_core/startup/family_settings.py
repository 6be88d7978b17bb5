"""Refuses a setting that a model's runner family cannot use, which would otherwise seem to be in force.

A setting counts if it differs from its default, whether it came from a keyword, a variable or the config file.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from omni_core.errors import SetupError
from omni_core.runner import RunnerFamily
from omni_core.settings import Settings, SettingsSection
from omni_core.startup.registry import Registry
from omni_core.startup.settings_sources import load_settings, source_of


def unusable_settings(
    registry: Registry, family: RunnerFamily, settings: Settings, request_type: type | None = None
) -> dict[str, object]:
    """The changed settings that the family cannot use, each with its default.

    `request_type` is the model's own, once its preparer is built. A family need not state its types before then.
    """
    owners = registry.section_owners()

    def is_usable(section: type[SettingsSection], name: str) -> bool:
        if section.command:  # such as the server's port, which is not the model's setting
            return True
        if section in owners and not isinstance(family, owners[section]):
            return False
        if request_type and section is not Settings and not section.applies_to(name, request_type):
            return False
        return family.uses_setting(section, name)

    unusable = {}
    usable = set()  # two sections may have a setting of one name
    for section in settings.valid_sections():
        changed = section.model_dump(exclude_defaults=True)
        for name, field in type(section).model_fields.items():
            if is_usable(type(section), name):
                usable.add(name)
            elif name in changed:
                unusable[name] = field.get_default(call_default_factory=True)
    return {name: default for name, default in unusable.items() if name not in usable}


def refuse_for_model(names: Collection[str], model: str, family: RunnerFamily, given: Mapping[str, object]) -> None:
    """Raise `SetupError` if there are any names, which are those of settings that the model cannot use."""
    if names:
        raise SetupError(f"the {family.name} runner, which serves {model}, cannot use {_describe(names, given)}")


def _describe(names: Iterable[str], given: Mapping[str, object]) -> str:
    """The end of an error. It says where each setting was made, as a variable is easily forgotten."""
    listed = [name + source_of(name, given) for name in sorted(names)]
    return f"{', '.join(listed)}; leave {'it' if len(listed) == 1 else 'them'} unset"


def share_settings(
    shared: Mapping[str, Any], models: Sequence[tuple[str, Mapping[str, Any]]], plugins: Iterable[object] = ()
) -> list[dict[str, Any]]:
    """Return the keywords of each model's engine, for a program that serves several. It loads no weights.

    `models` pairs each hub name or folder with that model's own settings. `shared`, the `OMNI_*` variables and the
    config file hold for every model that can use them. `SetupError` is raised for a shared setting that no model can
    use, and for a model's own setting that it cannot use.
    """
    registry = Registry(plugins)
    shared_settings = load_settings(registry.sections(), shared)
    keywords = []
    unusable_by_model = []
    for model, own in models:
        given = {**shared, **own}
        settings = load_settings(registry.sections(), given)
        family = _family_of(registry, model, settings)
        defaults = unusable_settings(registry, family, settings)
        refuse_for_model(defaults.keys() & own.keys(), model, family, given)
        keywords.append(given | defaults)
        unusable_by_model.append(set(unusable_settings(registry, family, shared_settings)))
    unused = set.intersection(*unusable_by_model) if models else set()
    if unused:
        raise SetupError(f"no served model can use {_describe(unused, shared)}")
    return keywords


def usable_keywords(model: str, given: Mapping[str, Any], plugins: Iterable[object] = ()) -> dict[str, Any]:
    """The keywords, with each setting that the model cannot use put back to its default."""
    registry = Registry(plugins)
    settings = load_settings(registry.sections(), given)
    return {**given, **unusable_settings(registry, _family_of(registry, model, settings), settings)}


def _family_of(registry: Registry, model: str, settings: Settings) -> RunnerFamily:
    from omni_core.startup.named_model import model_to_load  # it imports the hub's library, which `--help` need not

    return registry.family_for(*model_to_load(model, settings))
