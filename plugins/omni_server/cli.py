"""The `omni serve` command, which loads the models and serves them until it gets a signal."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Annotated

import typer

from omni_core import AsyncOmni, OmniError, SetupError, VideoRequest
from omni_core.sdk import check_model, resolve_settings, with_flags
from omni_io import require_mp4_writer
from omni_server.garbage import tune_collector
from omni_server.jobs.manager import VideoJobManager
from omni_server.jobs.store import VideoJobStore
from omni_server.limits import RequestLimits
from omni_server.monitoring.request_log import start_logging
from omni_server.served_models import ServedModel, served_models
from omni_server.service import Service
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
    executors = {resolve_settings(model.settings).distributed_executor_backend for model in models}
    if "ray" in executors:  # a private cluster has files to remove
        handle_signals_with(exit_with_cleanup)
    else:
        handle_signals_with(exit_at_once)

    with bind(server_settings.host, server_settings.port) as listener, open_service(models, server_settings) as service:
        server = HttpServer(service)
        if "inline" not in executors:
            _leave_cores_to_workers()
        tune_collector()
        sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
        server.run([listener])  # it takes over the signals
    raise typer.Exit(server.exit_status)


@contextmanager
def open_service(models: list[ServedModel], settings: ServerSettings) -> Iterator[Service]:
    """Load the models, and open the store of video jobs if any of them makes video."""
    for model in models[1:]:  # so that none is refused only after those before it have loaded
        with _naming(model, among=len(models)):
            check_model(model.source, model.settings)

    limits = RequestLimits(settings)
    loaded = {}
    request_defaults = {}
    with ExitStack() as stack:
        for model in models:
            with _naming(model, among=len(models)):
                omni = stack.enter_context(AsyncOmni(model.source, policy=limits.check, **model.settings))
                loaded[model.name] = omni
                request_defaults[model.name] = model.checked_defaults(omni.engine.request_type)

        aliases = {model.source: model.name for model in models if model.is_named_after_source}
        jobs = None
        if any(issubclass(omni.engine.request_type, VideoRequest) for omni in loaded.values()):
            require_mp4_writer()
            store = stack.enter_context(closing(VideoJobStore(settings.job_folder())))
            jobs = VideoJobManager(loaded, store, settings.video_expiry, aliases)
        yield Service(loaded, settings, limits, jobs, request_defaults, aliases)


def _leave_cores_to_workers() -> None:
    """Prepare each request on one core. torch's threads spin while they wait, which stalls a CPU worker's threads."""
    import torch

    torch.set_num_threads(1)


@contextmanager
def _naming(model: ServedModel, among: int) -> Iterator[None]:
    """If there are several models, say which one an error is about."""
    try:
        yield
    except OmniError as error:
        if among == 1:
            raise
        advice = ""
        if isinstance(error, SetupError) and any(name in str(error) for name in model.settings):
            advice = "; a [models.NAME] table in the --config file gives a model settings of its own"
        raise type(error)(f"{model.name}: {error}{advice}") from None
