"""Works out which models a server loads, under which names, and with which settings and defaults for requests."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from omni_core import ClassifyRequest, EmbedRequest, InvalidRequestError, Request, Settings, SetupError
from omni_core.sdk import resolve_settings, share_settings
from omni_server.local_paths import public_name
from omni_server.settings import SERVING_DEFAULTS, ServerSettings

# The fields of a group are different ways to say one thing. A request that gives one gets no default for any.
_ALTERNATIVES = (
    {"size", "width", "height"},
    {"num_frames", "seconds"},
    {"response_format", "structured_outputs"},
)
_INPUTS = {"input": "", "audio": b""}  # they stand for the required fields while the defaults are checked


@dataclass(frozen=True)
class ServedModel:
    name: str  # by which clients ask for it, and which they are shown
    source: str  # a hub name or a folder
    settings: dict[str, object]  # the keywords of its engine
    request_defaults: dict[str, object]
    truncates_inputs: bool
    is_named_after_source: bool  # if so, clients may also ask for it by its source

    def checked_defaults(self, request_type: type[Request]) -> dict[str, object]:
        """Return the defaults for the model's requests. Raises `SetupError` if one of them is not a valid field."""
        defaults = self.request_defaults
        if self.truncates_inputs and issubclass(request_type, EmbedRequest | ClassifyRequest):
            defaults = {"truncate_prompt_tokens": -1, **defaults}
        required = {name for name, field in request_type.model_fields.items() if field.is_required()}
        if defaults and required <= _INPUTS.keys():
            try:
                request_type(**{name: _INPUTS[name] for name in required} | defaults)
            except InvalidRequestError as error:
                raise SetupError(f"request_defaults: {error}") from None
        return defaults


def served_models(sources: list[str], given: Mapping[str, object]) -> list[ServedModel]:
    """The models that the command names, and then those that only the settings' `models` table has.

    Each has only its own settings so far. No model's files are read, so this is quick.
    """
    server_settings = resolve_settings(given).section(ServerSettings)
    tables = dict(server_settings.models or {})
    if server_settings.served_model_name:
        names = server_settings.served_model_name.split(",")
    else:
        names = _default_names(sources, taken=[name for name, table in tables.items() if "model" in table])
        for name, path in zip(names, sources, strict=True):
            if path in tables:  # a table may be named after a model's path
                tables[name] = tables.get(name, {}) | tables.pop(path)
    if len(names) != len(sources) or len(set(names)) != len(names):
        raise SetupError(f"the {len(sources)} models need a name each, all different; see --served-model-name")
    by_name: dict[str, str | None] = dict(zip(names, sources, strict=True))
    for name in tables:
        by_name.setdefault(name, None)
    if not by_name:
        raise SetupError("name a model to serve, as an argument or as a [models.NAME] table of the --config file")

    models = []
    for name, source in by_name.items():
        try:
            models.append(_served_model(name, source, dict(tables.get(name, {})), given, server_settings))
        except SetupError as error:
            raise SetupError(f"models.{name}: {error}") from None
    return models


def with_shared_settings(models: list[ServedModel], given: Mapping[str, object]) -> list[ServedModel]:
    """Raises `SetupError` for a model that no runner serves, and for a setting that no model can use."""
    keywords = share_settings(given, [(model.source, model.settings) for model in models])
    return [replace(model, settings=settings) for model, settings in zip(models, keywords, strict=True)]


def with_defaults(fields: Mapping[str, object], defaults: Mapping[str, object]) -> dict[str, object]:
    """A request's fields, with its model's defaults for what it leaves unsaid."""
    if not defaults:
        return dict(fields)
    usable = dict(defaults)
    for group in _ALTERNATIVES:
        if not group.isdisjoint(fields):
            usable = {name: value for name, value in usable.items() if name not in group}
    template_defaults = usable.pop("chat_template_kwargs", None)
    own_arguments = fields.get("chat_template_kwargs", {})
    if "messages" in fields and isinstance(template_defaults, dict) and isinstance(own_arguments, dict):
        return {**usable, **fields, "chat_template_kwargs": template_defaults | own_arguments}
    return {**usable, **fields}


def _default_names(sources: list[str], taken: list[str]) -> list[str]:
    """Name each model without its path. Where a folder's base name is in use, it gets a number, as in `final-2`."""
    names: dict[str, str] = {}
    for source in dict.fromkeys(sources):
        name = base_name = public_name(source)
        number = 1
        while name != source and name in (*names.values(), *sources, *taken):
            number += 1
            name = f"{base_name}-{number}"
        names[source] = name
    return [names[source] for source in sources]


def _served_model(
    name: str, source: str | None, table: dict[str, object], given: Mapping[str, object], shared: ServerSettings
) -> ServedModel:
    own_source = table.pop("model", source)
    if not isinstance(own_source, str):
        raise SetupError('no served model has this name; correct it, or add model = "HUB NAME OR FOLDER" to the table')
    if source not in (None, own_source):
        raise SetupError(f"its model is {own_source!r}, and the command gives this name to {source!r}")
    request_defaults = table.pop("request_defaults", {})
    if not isinstance(request_defaults, dict):
        raise SetupError("request_defaults must be a table")
    truncates_inputs = table.pop("truncate_inputs", shared.truncate_inputs)
    if not isinstance(truncates_inputs, bool):
        raise SetupError("truncate_inputs must be true or false")
    for key in table.keys() & {"config", *ServerSettings.model_fields}:
        raise SetupError(f"{key} belongs to the whole server; move it above the tables")

    settings = _serving_defaults(resolve_settings({**given, **table})) | table
    is_named_after_source = source is not None and not shared.served_model_name
    return ServedModel(name, own_source, settings, request_defaults, truncates_inputs, is_named_after_source)


def _serving_defaults(settings: Settings) -> dict[str, object]:
    """A server's defaults for the core's settings, without those that the user has set in any way."""
    defaults = {name: value for name, value in SERVING_DEFAULTS.items() if name not in settings.model_fields_set}
    executor = defaults.get("distributed_executor_backend", settings.distributed_executor_backend)
    if executor == "inline":  # its worker is a thread, which cannot be stopped
        defaults.pop("step_timeout", None)
    return defaults
