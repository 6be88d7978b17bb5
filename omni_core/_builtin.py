"""The core's own scheduler, executors and commands, registered like any plugin's."""

import omni_core
from omni_core import Command, hookimpl

OMNI_INTERFACE = 1


@hookimpl
def omni_schedulers() -> "list[type[omni_core.Scheduler]]":
    return [omni_core.Scheduler]


@hookimpl
def omni_executors() -> "list[type[omni_core.Executor]]":
    from omni_core.executor import InlineExecutor
    from omni_core.process import ProcessExecutor

    return [InlineExecutor, ProcessExecutor]


@hookimpl
def omni_commands() -> list[Command]:
    return [
        Command("platforms", "What is installed, what is usable, and why not.", "omni_core.cli:platforms"),
        Command("conformance", "Check that a platform does all that is asked.", "omni_core.testing._cli:conformance"),
    ]
