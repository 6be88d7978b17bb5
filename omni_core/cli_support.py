"""What plugins' commands share: flags made from the models that declare the fields, and progress bars."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer
from pydantic import BaseModel
from rich import progress
from rich.console import Console

from omni_core.errors import SetupError
from omni_core.registry import Registry
from omni_core.result import Progress
from omni_core.settings import Settings

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A hub name or a folder.")]
_SHORT_FLAGS = {"num_inference_steps": ["--steps"], "n": ["-n"]}


def with_flags(*requests: type[BaseModel], omit: Iterable[str] = ()) -> Callable[[Any], Any]:
    """Turn a command's `request` and `settings` parameters into flags. It gets dicts of those that were given."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        sections = [section for section in Registry().sections() if section.command in (None, command.__name__)]
        models: dict[str, Any] = {"request": requests, "settings": [Settings, *sections]}
        fields = {
            name: (group, field)
            for group in models
            for model in models[group]
            for name, field in model.model_fields.items()
            if name not in ("request_id", "priority", *omit)
        }

        @wraps(command)
        def run(**arguments: Any) -> None:
            groups: dict[str, dict[str, Any]] = {group: {} for group in models if models[group]}
            for name, (group, _) in fields.items():
                if (value := arguments.pop(name)) is not None:
                    groups[group][name] = value
            command(**arguments, **groups)

        parameters = [own for own in inspect.signature(command).parameters.values() if own.name not in models]
        for name, (_, field) in fields.items():
            flag, is_switch = name.replace("_", "-"), field.annotation is bool
            names = [f"--{flag}/--no-{flag}"] if is_switch else [*_SHORT_FLAGS.get(name, []), f"--{flag}"]
            default = "" if field.default is None else f" Default: {field.default}."
            option = typer.Option(None, *names, metavar="VALUE", help=f"{field.description or ''}{default}")
            repeats = any(get_origin(option) is list for option in get_args(field.annotation))
            kind = bool | None if is_switch else list[str] | None if repeats else str | None  # pydantic parses the text
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=kind))
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def check_writable(path: Path) -> None:
    """Find out before the work is done, not after."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SetupError(f"cannot write {path}: it must be a file in a writable folder that exists")


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[Progress], None]]:
    """An `on_progress` callback that draws on standard error."""
    columns = (progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn())
    label_column = progress.TextColumn("{task.description}", markup=False)
    console = Console(stderr=True)
    options: Any = {"console": console, "disable": not console.is_terminal, "redirect_stdout": sys.stdout.isatty()}
    with progress.Progress(label_column, *columns, **options) as bar:
        task = bar.add_task(label, total=None)
        yield lambda event: bar.update(task, completed=event.done, total=event.total)
