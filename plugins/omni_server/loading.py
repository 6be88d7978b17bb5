"""Checks all the models of a server, and then loads them one after another."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager

from omni_core import AsyncOmni, OmniError, Request, SetupError, VideoRequest
from omni_core.sdk import check_model
from omni_io import require_mp4_writer
from omni_server.jobs.manager import VideoJobManager
from omni_server.jobs.store import VideoJobStore
from omni_server.limits import RequestLimits
from omni_server.served_models import ServedModel, with_shared_settings
from omni_server.service import Loaded, Service
from omni_server.settings import ServerSettings


def service_awaiting(models: list[ServedModel], settings: ServerSettings) -> Service:
    """A service that knows the names of its models, and has none of them yet."""
    aliases = {model.source: model.name for model in models if model.is_named_after_source}
    return Service(settings, RequestLimits(settings), [model.name for model in models], aliases)


def load_models(
    models: list[ServedModel], shared: Mapping[str, object], service: Service, stack: ExitStack
) -> Iterator[Loaded]:
    """Yield each model once it has loaded. Those that make video come last and together, as they share the jobs."""
    models = with_shared_settings(models, shared)
    store = None

    def checked_defaults(model: ServedModel, request_type: type[Request]) -> dict[str, object]:
        nonlocal store
        if issubclass(request_type, VideoRequest) and store is None:
            require_mp4_writer()
            store = stack.enter_context(closing(VideoJobStore(service.settings.job_folder())))
        return model.checked_defaults(request_type)

    for model in models if len(models) > 1 else ():  # so that none is refused only after others have loaded
        with _naming(model, among=len(models)):
            checked_defaults(model, check_model(model.source, model.settings))

    videos = {}
    defaults = {}
    for model in models:
        with _naming(model, among=len(models)):
            omni = stack.enter_context(AsyncOmni(model.source, policy=service.limits.check, **model.settings))
            defaults[model.name] = checked_defaults(model, omni.engine.request_type)
        if issubclass(omni.engine.request_type, VideoRequest):
            videos[model.name] = omni
        else:
            yield Loaded({model.name: omni}, dict(defaults))
    if store:
        yield Loaded(videos, defaults, VideoJobManager(videos, store, service.settings.video_expiry, service.aliases))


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
