"""What all the requests of one server share: its models, limits, threads and metrics."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from omni_core import AsyncOmni, ChatRequest, OmniError, Request
from omni_server.api_keys import ApiKeys
from omni_server.errors import LoadingError, NotFoundError, field_error
from omni_server.garbage import FullCollections
from omni_server.jobs.manager import VideoJobManager
from omni_server.limits import RequestLimits
from omni_server.local_paths import PathFilter
from omni_server.monitoring.metrics import Metrics
from omni_server.monitoring.request_log import record_of_request
from omni_server.served_models import with_defaults
from omni_server.settings import ServerSettings
from omni_server.transport.shutdown import Shutdown
from omni_server.transport.uploads import UploadBudget


class Loaded(NamedTuple):
    """Models that are ready to be served, by name. Each one's engine must have `limits.check` as its policy."""

    models: Mapping[str, AsyncOmni]
    request_defaults: Mapping[str, Mapping[str, object]] = {}  # by model
    jobs: VideoJobManager | None = None  # if these make video


class Service:
    """The served models by name, and the state that the routes share.

    `names` are those of all its models, which `add` brings as they load. `aliases` gives the served name for each path
    that a client may send in its place.
    """

    def __init__(
        self,
        settings: ServerSettings,
        limits: RequestLimits,
        names: Sequence[str],
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        self.settings = settings
        self.limits = limits
        self.names = names
        self.aliases = aliases or {}
        self.models: dict[str, AsyncOmni] = {}  # those that have loaded
        self.loading = list(names)
        self.jobs: VideoJobManager | None = None
        # The model of each adapter that a client may name in place of a model, because nothing else has its name.
        self.adapters: dict[str, str] = {}
        self._request_defaults: dict[str, Mapping[str, object]] = {}  # by model
        self._served_names = {**self.aliases, **{name: name for name in names}}
        self.api_keys = ApiKeys(settings.api_key or [])
        self.without_paths = PathFilter([])
        self.started_at = int(time.time())
        self.metrics = Metrics(lambda: (self.models, self.jobs))
        self.shutdown = Shutdown()
        self.upload_budget = UploadBudget()
        self.full_collections = FullCollections()
        # Large bodies take turns on a thread of their own. That bounds their memory, and smaller ones pass them.
        self.small_body_threads = ThreadPoolExecutor(2, "omni-parse")
        self.large_body_thread = ThreadPoolExecutor(1, "omni-parse-large")
        self.tokenizing_thread = ThreadPoolExecutor(1, "omni-tokenize")

    def add(self, loaded: Loaded) -> None:
        """Begin to serve some models. Each attribute is replaced whole, as other threads may be reading it."""
        models = {**self.models, **loaded.models}
        self._request_defaults = {**self._request_defaults, **loaded.request_defaults}
        engines = [omni.engine for omni in models.values()]
        self.without_paths = PathFilter([(engine.model, engine.settings.all_values()) for engine in engines])
        self.jobs = loaded.jobs or self.jobs
        self.models = {name: models[name] for name in self.names if name in models}
        owners = [(name, model) for model in self.models_for(ChatRequest) for name in _adapters_of(models[model])]
        counts = Counter([*self._served_names, *(name for name, _ in owners)])
        self.adapters = {name: model for name, model in owners if counts[name] == 1}
        self.loading = [name for name in self.names if name not in models]

    def require_all_loaded(self) -> None:
        """Raise `LoadingError` while any model is loading, for an answer that would depend on it."""
        if self.loading:
            raise LoadingError(f"the server is still loading {', '.join(self.loading)}; /ready says when it is done")

    def request_type_of(self, model: str) -> type[Request]:
        return self.models[model].engine.request_type

    def models_for(self, *request_types: type[Request]) -> list[str]:
        """The names of the models that take any of these types of request."""
        return [name for name in self.models if issubclass(self.request_type_of(name), request_types)]

    def find_model(self, name: object) -> str:
        """Return the served name of the model that a client asks for, or raise `NotFoundError`."""
        if isinstance(name, str) and self._served_names.get(name) in self.models:
            return self._served_names[name]
        self.require_all_loaded()  # the name may also be an adapter's
        raise NotFoundError(
            f"no model named {name!r:.100}; this server has: {', '.join([*self.models, *self.adapters])}"
        )

    def choose_model(self, name: object, *request_types: type[Request]) -> str:
        """Return the model that a body names or, if it names none, the only one that could serve it.

        The model must take one of the request types. Without a name, models of the first type are preferred.
        """
        candidates = self.models_for(request_types[0]) or self.models_for(*request_types)
        listed = ", ".join(candidates) or "none"
        if name is None or name == "":
            self.require_all_loaded()
            if len(candidates) != 1:
                raise field_error("model", f"name one of those that serve this route: {listed}")
            name = candidates[0]
        name = self.find_model(name)
        if not issubclass(self.request_type_of(name), request_types):
            raise field_error("model", f"{name} does not serve this route; these do: {listed}")
        record_of_request().model = name
        return name

    def take_chat_model(self, fields: dict[str, Any], *other_types: type[Request]) -> str:
        """Remove a body's `model`, and choose it. An adapter's name stands for its model, and becomes `lora`."""
        name = fields.pop("model", None)
        if isinstance(name, str) and name in self.adapters:
            if "lora" in fields:
                raise field_error("lora", "model names an adapter already; name its model, and give all adapters here")
            fields["lora"] = name
            name = self.adapters[name]
        return self.choose_model(name, ChatRequest, *other_types)

    def with_defaults(self, model: str, fields: Mapping[str, object]) -> dict[str, object]:
        """A request's fields, with the defaults that the settings give this model."""
        return with_defaults(fields, self._request_defaults.get(model, {}))

    def check_any_room(self, request_types: Sequence[type[Request]]) -> None:
        """Raise if every model that takes these types of request would refuse a call now."""
        engines = [self.models[name].engine for name in self.models_for(*request_types)]
        if not engines:
            return
        for engine in engines[:-1]:
            with suppress(OmniError):
                engine.check_room()
                return
        engines[-1].check_room()


def _adapters_of(omni: AsyncOmni) -> list[str]:
    settings = omni.engine.settings
    return [name for name in settings.lora_modules or () if name != settings.default_lora]
