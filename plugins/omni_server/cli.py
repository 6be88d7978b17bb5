"""The `omni serve` command, which loads the models and serves them until it gets a signal."""

import sys
from contextlib import ExitStack, closing
from typing import Annotated

import typer

from omni_core import AsyncOmni, Settings, SetupError, VideoRequest
from omni_core.sdk import require_mp4_writer, resolve_settings, with_flags
from omni_server.garbage import tune_collector
from omni_server.http_server import HttpServer, bind
from omni_server.jobs.manager import JobManager
from omni_server.jobs.store import JobStore
from omni_server.limits import RequestLimits
from omni_server.service import Service
from omni_server.settings import SERVING_DEFAULTS, ServerSettings
from omni_server.signals import exit_at_once, exit_with_cleanup, handle_signals_with

# At each socket call, the event loop may wait this long for a thread that is preparing a request.
_THREAD_SWITCH_SECONDS = 0.001


@with_flags()
def serve(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Hub names or folders.")],
    settings: dict[str, object],
) -> None:
    resolved = resolve_settings(settings)
    server_settings = resolved.section(ServerSettings)
    engine_settings = _defaults_for(resolved) | settings
    names = _served_names(models, server_settings)
    limits = RequestLimits(server_settings)
    if resolved.distributed_executor_backend == "ray":  # a private cluster has files to remove
        handle_signals_with(exit_with_cleanup)
    else:
        handle_signals_with(exit_at_once)

    with ExitStack() as stack:
        listener = stack.enter_context(bind(server_settings.host, server_settings.port))
        loaded = {}
        for name, model in zip(names, models, strict=True):
            loaded[name] = stack.enter_context(AsyncOmni(model, policy=limits.check, **engine_settings))

        jobs = None
        if any(issubclass(omni.engine.request_type, VideoRequest) for omni in loaded.values()):
            require_mp4_writer()
            store = stack.enter_context(closing(JobStore(server_settings.job_folder())))
            jobs = JobManager(loaded, store, server_settings.video_expiry)
        server = HttpServer(Service(loaded, server_settings, limits, jobs))

        tune_collector()
        sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
        server.run([listener])  # it handles the signals for as long as it runs
        handle_signals_with(exit_at_once)
    raise typer.Exit(server.exit_status)


def _defaults_for(settings: Settings) -> dict[str, object]:
    """A server's defaults for the core's settings, without those that the user has set in any way."""
    defaults = {name: value for name, value in SERVING_DEFAULTS.items() if name not in settings.model_fields_set}
    executor = defaults.get("distributed_executor_backend", settings.distributed_executor_backend)
    if executor == "inline":  # its worker is a thread, which cannot be stopped
        defaults.pop("step_timeout", None)
    return defaults


def _served_names(models: list[str], settings: ServerSettings) -> list[str]:
    """The name by which clients ask for each model."""
    names = models
    if settings.served_model_name:
        names = settings.served_model_name.split(",")
    if len(names) != len(models) or len(set(names)) != len(names):
        raise SetupError(f"the {len(models)} models need a name each, all different; see --served-model-name")
    return names
