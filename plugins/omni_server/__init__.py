"""The plugin that supplies `omni serve`, an HTTP server with OpenAI's API."""

import omni_core
from omni_core import Command, hookimpl

OMNI_INTERFACE = 2


@hookimpl
def omni_commands() -> list[Command]:
    return [Command("serve", "Serve models over an OpenAI-compatible API.", "omni_server.cli:serve")]


@hookimpl
def omni_settings() -> "list[type[omni_core.SettingsSection]]":
    from omni_server.settings import ServerSettings

    return [ServerSettings]
