"""Makes an endpoint from each `Route` of each kind of request. `/v1/embeddings` is one of them."""

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import GenericAlias, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import numpy as np
from fastapi import Request as HttpRequest
from fastapi.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Route as HttpRoute

from omni_core import (
    ChatRequest,
    EmbedRequest,
    ImageRequest,
    InvalidRequestError,
    Output,
    Request,
    RequestKind,
    Result,
    Route,
    RouteOptions,
    SeededRequest,
    SetupError,
    VideoRequest,
)
from omni_server.context import context_of, wait_for
from omni_server.errors import field_error, item_error
from omni_server.protocol.openapi import Body, UploadedFile
from omni_server.protocol.parsing.bodies import read_body
from omni_server.protocol.parsing.field_limits import check_field, check_plugin_field, check_text_input, split_inputs
from omni_server.protocol.parsing.forms import MULTIPART
from omni_server.protocol.replies.headers import digest_header
from omni_server.protocol.replies.json_replies import BYTES_PER_VALUE, FEW_VALUES, json_reply, warnings_field
from omni_server.protocol.requests.fields import Fields, adapt_noise, names_in_body, take_options
from omni_server.protocol.requests.visual import adapt_visual
from omni_server.routes.router import ModelRouter
from omni_server.service import Service

_CORE_REQUEST_TYPES = (Request, SeededRequest, ChatRequest, EmbedRequest, ImageRequest, VideoRequest)
_TEXT_INPUTS = ("input", "prompt")  # the core's fields that hold a text or token ids
_PLAIN_PATH = re.compile(r"(/[\w.:~-]+)+")
_MANY_VALUES = FEW_VALUES + 1


def make_router(kinds: Iterable[RequestKind], own_routes: Sequence[BaseRoute]) -> ModelRouter:
    """Make a router with the routes of these kinds. Raises `SetupError` if a path is malformed or is taken."""
    router = ModelRouter()
    owners: dict[str, str] = {}  # by path
    for kind in kinds:
        for route in kind.routes:
            label = f"{type(route).__name__} of the kind {kind.name!r}"
            path = getattr(route, "path", None)
            if not isinstance(path, str) or not _PLAIN_PATH.fullmatch(path):
                raise SetupError(f"{label} needs a fixed path such as /v1/name, not {path!r}")
            rival = owners.get(path) or _own_route_at(path, own_routes)
            if rival:
                raise SetupError(f"{label} and {rival} both claim the path {path}; give one of them another path")
            owners[path] = label

            endpoint = _KindEndpoint(kind.request_type, route)
            description = inspect.cleandoc(type(route).__doc__ or "")
            name = path.rpartition("/")[2]
            add = router.model_route(
                path, endpoint.body(), queues=[kind.request_type], name=name, description=description
            )
            add(endpoint.respond)
    return router


def _own_route_at(path: str, own_routes: Sequence[BaseRoute]) -> str | None:
    """Describe the server's own route at this path, if any. Any method counts, as some paths need no key."""
    for route in own_routes:
        if isinstance(route, HttpRoute) and route.path_regex.match(path):
            return f"the server's own route {route.path}"
    return None


@dataclass(frozen=True)
class _ParsedBody:
    """What a body asks for."""

    model: str
    options: RouteOptions
    requests: list[Fields]


class _KindEndpoint:
    """Serves one `Route`: it turns a body into requests, runs them, and sends the route's reply."""

    def __init__(self, request_type: type[Request], route: Route) -> None:
        self._request_type = request_type
        self._route = route
        self._plugin_fields = _plugin_fields(request_type, route)
        self._input_name = route.input_name or route.inputs_field or ""
        self._input_info = request_type.model_fields.get(self._input_name)
        self._input_can_be_a_list = self._input_info is not None and _can_be_a_list(self._input_info.annotation)

    def body(self) -> Body:
        """The route's body, for the OpenAPI page."""
        parts = [self._request_type, self._route.options_type]
        name = self._route.inputs_field
        if name is None:
            return Body(parts)
        omit = [self._input_name] if self._route.input_name else []
        if self._route.takes_forms:
            return Body(parts, omit, {name: UploadedFile}, MULTIPART)
        one_input = self._input_info.annotation if self._input_info else Any
        return Body(parts, omit, other_fields={name: one_input | GenericAlias(list, one_input)})

    async def respond(self, request: HttpRequest) -> Response:
        context = context_of(request)
        inputs_field = self._route.inputs_field
        parsed = await read_body(
            request,
            self._parse_body,
            accepts_forms=self._route.takes_forms,
            inputs_field=inputs_field,
            plugin_fields=self._plugin_fields,
        )
        try:
            results = await wait_for(request, context.generate(parsed.model, parsed.requests))
        except InvalidRequestError as error:
            if inputs_field and len(parsed.requests) > 1:
                raise item_error(inputs_field, error, error.index) from None
            raise

        def make_body() -> Mapping[str, object] | str:
            body = self._route.reply(parsed.model, results, parsed.options)
            return body if isinstance(body, str) else {**warnings_field(context.warnings), **body}

        response = await json_reply(make_body, _count_values(results))
        if isinstance(response, PlainTextResponse):
            response.headers.update(digest_header(result.digest for result in results))
        return response

    def _parse_body(self, service: Service, fields: Fields) -> _ParsedBody:
        model = service.choose_model(fields.pop("model", None), self._request_type)
        options = take_options(fields, self._route.options_type)
        inputs = self._take_inputs(fields, service.settings.max_items)
        self._adapt(fields)

        requests = []
        for index, own_fields in enumerate(inputs):
            try:
                self._adapt(own_fields)
                requests.append(self._route.request_fields(fields | own_fields, options))
            except InvalidRequestError as error:
                if self._route.inputs_field and len(inputs) > 1:
                    raise item_error(self._route.inputs_field, error, index) from None
                raise
        return _ParsedBody(model, options, requests)

    def _take_inputs(self, fields: Fields, max_items: int) -> list[Fields]:
        """Remove the route's `inputs_field`, and return the fields that differ from one request to the next."""
        name = self._route.inputs_field
        has_default = self._input_info is not None and not self._input_info.is_required()
        if name is None or (name not in fields and has_default):
            return [{}]

        if self._route.input_name and (name not in fields or self._route.input_name in fields):
            raise field_error(name, f"this route takes its input as {name}")
        if not self._route.takes_several and isinstance(fields.get(name), list):
            raise field_error(name, "give only one")
        inputs = split_inputs(name, fields.pop(name, []), max_items, self._input_can_be_a_list)
        for value in inputs:
            if name in self._plugin_fields:
                check_plugin_field(name, value)
            elif name in _TEXT_INPUTS:
                check_text_input(name, value)
            else:
                check_field(name, value)
        return [{self._input_name: value} for value in inputs]

    def _adapt(self, fields: Fields) -> None:
        """Treat the core's fields as the server's own routes do. Above all, a picture can never be a path."""
        if not issubclass(self._request_type, SeededRequest):
            return
        plugin_values = {name: fields.pop(name) for name in fields.keys() & self._plugin_fields}
        if issubclass(self._request_type, ImageRequest | VideoRequest):
            adapt_visual(fields)
        else:
            adapt_noise(fields)
        fields.update(plugin_values)


def _plugin_fields(request_type: type[Request], route: Route) -> set[str]:
    """The names in a route's body that are not inherited from one of the core's request types."""
    names = {*names_in_body(request_type), *names_in_body(route.options_type)}
    if route.inputs_field:
        names.add(route.inputs_field)
    for core_type in _CORE_REQUEST_TYPES:
        if issubclass(request_type, core_type):
            names -= core_type.model_fields.keys()
    return names


def _can_be_a_list(annotation: object) -> bool:
    """Whether a field of this type takes a JSON list."""
    origin = get_origin(annotation) or annotation
    if origin is Annotated:
        return _can_be_a_list(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return any(_can_be_a_list(choice) for choice in get_args(annotation))
    return origin in (list, tuple, set, frozenset, Sequence, np.ndarray)


def _count_values(results: list[Result]) -> int:
    """About how many numbers and short texts the results hold. The count stops once they are many."""
    count = 0
    for result in results:
        for output in result.outputs:
            count += _count_in_output(output)
            if count >= _MANY_VALUES:
                return count
    return count


def _count_in_output(output: Output) -> int:
    if output.image is not None or output.frames or output.logprobs:
        return _MANY_VALUES
    count = len(output.token_ids)
    for value in (output.embedding, output.text, *output.data.values()):
        if value is None or isinstance(value, int | float):
            count += 1
        elif isinstance(value, str | bytes):
            count += 1 + len(value) // BYTES_PER_VALUE
        elif isinstance(value, np.ndarray | np.generic):
            count += value.size
        else:  # a list or an object, which could hold anything
            return _MANY_VALUES
    return count
