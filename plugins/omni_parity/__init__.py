"""The hooks of `omni parity`."""

from omni_core import Command, hookimpl

OMNI_INTERFACE = 1


@hookimpl
def omni_commands() -> list[Command]:
    return [Command("parity", "Compare two devices or dtypes on one request.", "omni_parity._cli:COMMANDS")]
