"""Makes a command's flags from the fields of requests and settings, so that each is declared only once."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Annotated, get_args, get_origin

import typer
from pydantic import BaseModel, ByteSize
from pydantic.fields import FieldInfo
from typer.core import TyperOption

from omni_core.settings import Settings, SettingsSection
from omni_core.startup.registry import Registry

CommandFunction = Callable[..., None]
ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a folder.")]
_SHORT_FLAGS = {"num_inference_steps": ["--steps"], "n": ["-n"]}
_NEVER_FLAGS = ("request_id", "priority")
_REQUEST_GROUP = "Request"
# The core's settings that have a heading of their own.
_GROUPS = {
    "Batches and queue": ("max_num_", "max_waiting_", "max_input_", "scheduler"),
    "Workers": ("distributed_", "step_timeout", "worker_", "data_parallel_", "pipeline_parallel_"),
}


def with_flags(
    *requests: type[BaseModel], omit: Iterable[str] = (), defaults: Mapping[str, object] | None = None
) -> Callable[[CommandFunction], CommandFunction]:
    """Decorate a Typer command, to replace its `settings` and `request` parameters with a flag for each field.

    `settings` becomes the settings of the core and of the plugins. `request` becomes the fields of the given request
    types, if there are any. The command receives each as a dict of the flags that the user gave. `defaults` are
    for the help, if the command has other defaults than the fields do.
    """
    left_out = {*_NEVER_FLAGS, *omit}

    def decorate(command: CommandFunction) -> CommandFunction:
        sections = [section for section in Registry().sections() if section.command in (None, command.__name__)]
        sections = sorted([Settings, *sections], key=lambda section: section.command is None)  # a command's own first
        setting_fields = _fields_of(sections, left_out)
        request_fields = _fields_of(requests, left_out | setting_fields.keys())

        @wraps(command)
        def run(**arguments: object) -> None:
            arguments.pop("help_all", None)
            if requests:
                arguments["request"] = _take_given(arguments, request_fields)
            arguments["settings"] = _take_given(arguments, setting_fields)
            command(**arguments)

        own_parameters = inspect.signature(command).parameters.values()
        parameters = [parameter for parameter in own_parameters if parameter.name not in ("request", "settings")]
        for name, field in request_fields.items():
            parameters.append(_as_flag(name, field, field.default, _REQUEST_GROUP))
        for name, field in setting_fields.items():
            default = (defaults or {}).get(name, field.default)
            parameters.append(_as_flag(name, field, default, _group_of(name, sections, requests)))
        parameters.append(_help_all_flag())
        # Typer reads both the signature and the annotations.
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _fields_of(models: Iterable[type[BaseModel]], left_out: set[str]) -> dict[str, FieldInfo]:
    return {name: field for model in models for name, field in model.model_fields.items() if name not in left_out}


def _group_of(name: str, sections: Sequence[type[SettingsSection]], requests: Sequence[type[BaseModel]]) -> str | None:
    """The heading under which the help lists a setting. It is None if the setting is for other kinds of model."""
    section = next(section for section in sections if name in section.model_fields)
    if requests and not any(section.applies_to(name, request_type) for request_type in requests):
        return None
    if section is Settings:
        return next((group for group, starts in _GROUPS.items() if name.startswith(starts)), section.title)
    return section.title


def _take_given(arguments: dict[str, object], names: Iterable[str]) -> dict[str, object]:
    """Remove the named flags from the arguments, and return those that the user gave."""
    given = {}
    for name in names:
        value = arguments.pop(name)
        if value is not None:
            given[name] = value
    return given


def _as_flag(name: str, field: FieldInfo, default: object, group: str | None) -> inspect.Parameter:
    """The Typer parameter for a field. Its value stays text, for pydantic to parse. With no group, it is hidden."""
    flag = name.replace("_", "-")
    spellings = [*_SHORT_FLAGS.get(name, []), f"--{flag}"]
    annotation: object = str | None
    if field.annotation in (bool, bool | None):
        spellings = [f"--{flag}/--no-{flag}"]
        annotation = bool | None
    elif any(get_origin(choice) is list for choice in (field.annotation, *get_args(field.annotation))):
        annotation = list[str] | None  # the flag may be repeated

    help_text = field.description or ""
    if isinstance(default, ByteSize):
        default = default.human_readable()
    if default is not None and not field.is_required() and field.default_factory is None:
        help_text += f" Default: {default}."
    option = typer.Option(None, *spellings, metavar="VALUE", help=help_text, rich_help_panel=group, hidden=not group)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=annotation)


def _help_all_flag() -> inspect.Parameter:
    """The flag `--help-all`, which also shows the settings that a command accepts for other kinds of model."""

    def show_all(context: typer.Context, is_given: bool) -> None:
        if not is_given:
            return
        for option in context.command.params:
            if isinstance(option, TyperOption) and option.hidden:
                option.hidden = False
                option.rich_help_panel = "For other kinds of model"
        print(context.get_help())
        raise typer.Exit

    help_text = "Also show the settings for other kinds of model."
    option = typer.Option(False, "--help-all", callback=show_all, is_eager=True, help=help_text)
    return inspect.Parameter("help_all", inspect.Parameter.KEYWORD_ONLY, default=option, annotation=bool)
