"""Builds the settings from keywords, `OMNI_*` variables and a TOML file, in that order of precedence."""

import difflib
import json
import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import SettingsError

from omni_core.errors import SetupError, describe, list_problems
from omni_core.settings import EnvironmentSource, Section, Settings, SettingsSection


def load_settings(sections: Sequence[type[SettingsSection]], given: Mapping[str, Any]) -> Settings:
    """Build the core's settings and each plugin's section. A name that none of them has is an error."""
    in_file = {}
    path = _config_path(given)
    if path:
        in_file = _read_toml(Path(path))
    _check_names([*given, *in_file], [Settings, *sections])

    settings = _build(Settings, in_file, given)
    for section_type in sections:
        try:
            section = _build(section_type, in_file, given)
        except SetupError as error:
            was_asked_for = given.keys() & section_type.model_fields.keys()
            if section_type.command is None or was_asked_for:
                raise
            # A bad variable for one command must not stop the others, so the error waits until the section is read.
            settings._sections[section_type] = error
            continue
        changed = section.model_dump(exclude_defaults=True)
        if changed and section_type.executor not in (None, settings.distributed_executor_backend):
            raise SetupError(f"{min(changed)} needs distributed_executor_backend {section_type.executor!r}")
        settings._sections[section_type] = section
    return settings


def source_of(name: str, given: Mapping[str, Any]) -> str:
    """Where a setting's value came from, to follow its name in an error. It is empty for a keyword or a flag."""
    if name in given:
        return ""
    for variable, value in os.environ.items():
        if value and variable.lower() == f"omni_{name}":
            return f" (from {variable})"
    return f" (from {_config_path(given)})"


def _config_path(given: Mapping[str, Any]) -> str | Path | None:
    return given.get("config") or _from_environment(Settings).get("config")


def _check_names(names: Iterable[str], sections: Sequence[type[SettingsSection]]) -> None:
    known = [name for section in sections for name in section.model_fields]
    for name in names:
        if name in known:
            continue
        message = f"unknown setting {name!r}"
        for similar in difflib.get_close_matches(name, known, n=1):
            message += f"; did you mean {similar!r}?"
        raise SetupError(message)


def _build(section_type: type[Section], in_file: Mapping[str, Any], given: Mapping[str, Any]) -> Section:
    values = {**in_file, **_from_environment(section_type), **given}
    try:
        return section_type(**{name: value for name, value in values.items() if name in section_type.model_fields})
    except ValidationError as error:
        raise SetupError(f"bad setting: {list_problems(error)}") from None


def _from_environment(section_type: type[SettingsSection]) -> dict[str, Any]:
    try:
        return EnvironmentSource(section_type)()
    except SettingsError as error:
        raise SetupError(f"bad setting: {error}") from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        return tomllib.loads(data.decode(json.detect_encoding(data)))
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read the settings in {path}: {describe(error)}") from None
