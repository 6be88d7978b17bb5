"""What all the requests of one server share: its models, limits, threads and metrics."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from omni_core import AsyncOmni, ChatRequest, OmniError, Request
from omni_server.api_keys import ApiKeys
from omni_server.errors import NotFoundError, field_error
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


class Service:
    """The served models by name, and the state that the routes share.

    Each model's engine must have `limits.check` as its policy. `jobs` is None if no model makes video. `aliases`
    gives the served name for each path that a client may send in its place.
    """

    def __init__(
        self,
        models: Mapping[str, AsyncOmni],
        settings: ServerSettings,
        limits: RequestLimits,
        jobs: VideoJobManager | None = None,
        request_defaults: Mapping[str, Mapping[str, object]] | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        self.models = models
        self.settings = settings
        self.limits = limits
        self.jobs = jobs
        self._request_defaults = request_defaults or {}  # by model
        self._served_names = {**(aliases or {}), **{name: name for name in models}}
        owners = [(name, model) for model in self.models_for(ChatRequest) for name in _adapters_of(models[model])]
        counts = Counter([*self._served_names, *(name for name, _ in owners)])
        # The model of each adapter that a client may name in place of a model, because nothing else has its name.
        self.adapters = {name: model for name, model in owners if counts[name] == 1}
        self.api_keys = ApiKeys(settings.api_key or [])
        engines = [omni.engine for omni in models.values()]
        self.without_paths = PathFilter([(engine.model, engine.settings.all_values()) for engine in engines])
        self.started_at = int(time.time())
        self.metrics = Metrics(models, jobs)
        self.shutdown = Shutdown()
        self.upload_budget = UploadBudget()
        self.full_collections = FullCollections()
        # Large bodies take turns on a thread of their own. That bounds their memory, and smaller ones pass them.
        self.small_body_threads = ThreadPoolExecutor(2, "omni-parse")
        self.large_body_thread = ThreadPoolExecutor(1, "omni-parse-large")
        self.tokenizing_thread = ThreadPoolExecutor(1, "omni-tokenize")

    def request_type_of(self, model: str) -> type[Request]:
        return self.models[model].engine.request_type

    def models_for(self, *request_types: type[Request]) -> list[str]:
        """The names of the models that take any of these types of request."""
        return [name for name in self.models if issubclass(self.request_type_of(name), request_types)]

    def find_model(self, name: object) -> str:
        """Return the served name of the model that a client asks for, or raise `NotFoundError`."""
        if isinstance(name, str) and name in self._served_names:
            return self._served_names[name]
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
