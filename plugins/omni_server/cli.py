"""The `omni serve` command, which opens its port, loads the models, and serves them until it gets a signal."""

import sys
from contextlib import ExitStack
from typing import Annotated

import typer

from omni_core.sdk import resolve_settings, with_flags
from omni_server.garbage import tune_collector
from omni_server.loading import load_models, service_awaiting
from omni_server.monitoring.request_log import start_logging
from omni_server.served_models import served_models
from omni_server.settings import SERVING_DEFAULTS, ServerSettings
from omni_server.transport.server import HttpServer, bind
from omni_server.transport.shutdown import exit_at_once, exit_with_cleanup, handle_signals_with

# At each socket call, the event loop may wait this long for a thread that is preparing a request.
_THREAD_SWITCH_SECONDS = 0.001


@with_flags(omit=["models"], defaults=SERVING_DEFAULTS)
def serve(
    settings: dict[str, object],
    sources: Annotated[list[str] | None, typer.Argument(metavar="MODEL...", help="Hub names or folders.")] = None,
) -> None:
    server_settings = resolve_settings(settings).section(ServerSettings)
    models = served_models(sources or [], settings)
    start_logging(server_settings.log_level)
    executors = {resolve_settings(settings | model.settings).distributed_executor_backend for model in models}
    abandon = exit_with_cleanup if "ray" in executors else exit_at_once  # a private cluster has files to remove
    handle_signals_with(abandon)
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)

    with bind(server_settings.host, server_settings.port) as listener, ExitStack() as engines:
        service = service_awaiting(models, server_settings)
        server = HttpServer(service)
        with server.running(listener, abandon):
            for loaded in load_models(models, settings, service, engines):
                if "inline" not in executors:
                    _leave_cores_to_workers()
                server.hand_over(loaded)
            tune_collector()
    raise typer.Exit(server.exit_status)


def _leave_cores_to_workers() -> None:
    """Prepare each request on one core. torch's threads spin while they wait, which stalls a CPU worker's threads."""
    import torch

    torch.set_num_threads(1)
