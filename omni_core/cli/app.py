"""Builds the `omni` command from the plugins' subcommands, and turns errors into one line and an exit status."""

import atexit
import gc
import pkgutil
import sys
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

from omni_core.cli.grouped_help import GroupedCommand
from omni_core.errors import InvalidRequestError, OmniError, SetupError, describe
from omni_core.hookspecs import Command
from omni_core.startup.logs import log_to_stderr
from omni_core.startup.registry import Registry

_HELP = "Run diffusers and transformers models: one seed, one result, on any device."
_FAILED = 1
_BAD_USAGE = 2
_INTERRUPTED = 130


def main() -> None:
    gc.set_threshold(50_000)  # at the usual 700, a fifth of the time to import torch and its kin is the collector's
    atexit.register(gc.freeze)  # and it would go through all of them again at the exit
    arguments = sys.argv[1:] or ["--help"]
    try:
        app = _build_app(chosen=arguments[0])
        sys.exit(app(arguments, standalone_mode=False))
    except KeyboardInterrupt:  # while the command's libraries are imported; later, Typer does the same
        sys.exit(_INTERRUPTED)
    except (SetupError, InvalidRequestError) as error:
        _exit_with(describe(error), _BAD_USAGE)
    except (OmniError, OSError) as error:
        _exit_with(describe(error), _FAILED)
    except Exception as error:
        if not hasattr(error, "format_message"):  # Typer's usage errors have no public base class
            raise
        _exit_with(error.format_message(), _BAD_USAGE)


def _exit_with(message: str, status: int) -> NoReturn:
    print(f"omni: {message}", file=sys.stderr)
    sys.exit(status)


def _build_app(chosen: str) -> typer.Typer:
    """The command with all its subcommands. Only the chosen one is imported; the others are there for the help."""
    registry = Registry()
    registry.collect("before_command")
    log_to_stderr()
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(help=_HELP)(_take_options)
    for command in registry.named("command").values():
        if command.name == chosen:
            _add_command(app, command)
        else:
            app.command(command.name, help=command.help)(_do_nothing)
    return app


def _add_command(app: typer.Typer, command: Command) -> None:
    try:
        target = pkgutil.resolve_name(command.target)
    except ImportError as error:
        raise SetupError(f"`omni {command.name}` needs a package that cannot be imported: {error}") from None
    if not isinstance(target, dict):
        app.command(command.name, help=command.help, cls=GroupedCommand)(target)
        return
    group = typer.Typer(rich_markup_mode=None)
    for name, function in target.items():
        group.command(name, cls=GroupedCommand)(function)
    app.add_typer(group, name=command.name, help=command.help)


def _print_version(is_given: bool) -> None:
    if is_given:
        print(f"omni-core {version('omni-core')}")
        raise typer.Exit


_VERSION_OPTION = typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")


def _take_options(show_version: Annotated[bool, _VERSION_OPTION] = False) -> None:
    """Declares the options that come before any subcommand."""


def _do_nothing() -> None:
    pass
