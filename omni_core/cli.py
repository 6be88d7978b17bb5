"""The `omni` command. Only the subcommand that is asked for is imported."""

import atexit
import gc
import json
import os
import pkgutil
import sys
from typing import Annotated

import typer

from omni_core.errors import InvalidRequestError, OmniError, SetupError, describe
from omni_core.registry import Registry


def platforms(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    registry = Registry()
    found = {name: platform.status() for name, platform in registry.platforms.items()}
    for kind in ("runner", "scheduler", "executor", "command"):
        registry.named(kind)  # finds their problems
    if as_json:
        rows = [{"name": name, "usable": not why, "devices": all, "reason": why} for name, (all, why) in found.items()]
        return print(json.dumps({"platforms": rows, "problems": list(registry.problems.values())}, indent=2))
    for name, (devices, reason) in found.items():
        print(f"{name:<6} not usable: {reason}" if reason else f"{name:<6} usable: {', '.join(devices)}")
    for problem in registry.problems.values():
        print(problem)


def main() -> None:
    try:
        _run_command()
    except KeyboardInterrupt:  # while the command's libraries are imported; later, Typer does the same
        sys.exit(130)


def _run_command() -> None:
    gc.set_threshold(50_000)  # at the usual 700, a fifth of the time to import torch and its kin is the collector's
    atexit.register(gc.freeze)  # and it would go through all of them again at the exit
    for variable in ("DIFFUSERS_VERBOSITY", "TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"):
        os.environ.setdefault(variable, "error")
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(help="Run diffusers and transformers models: one seed, one result, on any device.")(lambda: None)
    for command in Registry().named("command").values():
        target = pkgutil.resolve_name(command.target) if sys.argv[1:2] == [command.name] else lambda: None
        if isinstance(target, dict):
            app.add_typer(group := typer.Typer(rich_markup_mode=None), name=command.name, help=command.help)
            for name, function in target.items():
                group.command(name)(function)
        else:
            app.command(command.name, help=command.help)(target)
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], standalone_mode=False))
    except (OmniError, OSError) as error:
        message, status = describe(error), 2 if isinstance(error, SetupError | InvalidRequestError) else 1
    except Exception as error:
        if not hasattr(error, "format_message"):  # Typer's usage errors have no public base class
            raise
        message, status = error.format_message(), 2
    print(f"omni: {message}", file=sys.stderr)
    sys.exit(status)
