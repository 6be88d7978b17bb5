"""Puts the routes, the middleware and the OpenAPI page together as one ASGI application."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request as HttpRequest
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from omni_core import InvalidRequestError, RequestKind
from omni_core.sdk import installed_kinds
from omni_server.errors import MethodNotAllowedError, NotFoundError, error_response, field_error
from omni_server.protocol.openapi import add_bodies
from omni_server.routes import chat, images, kinds, meta, responses, speech, tokenize, videos
from omni_server.routes.router import ModelRouter
from omni_server.service import Service
from omni_server.transport.middleware import RequestMiddleware

_FRAMEWORK_ERRORS = {404: NotFoundError, 405: MethodNotAllowedError}


class _Application(FastAPI):
    """FastAPI, with an OpenAPI page that also describes the bodies that the routes parse for themselves."""

    def __init__(self) -> None:
        super().__init__(title="omni-core", version=version("omni-core"), redoc_url=None)
        self.model_routers: list[ModelRouter] = []

    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is None:
            bodies = {path: body for router in self.model_routers for path, body in router.bodies.items()}
            self.openapi_schema = add_bodies(super().openapi(), bodies)
        return self.openapi_schema


def make_app(service: Service) -> FastAPI:
    """Build the application. Raises `SetupError` if a plugin's route has a path that cannot be used."""
    app = _Application()
    app.add_exception_handler(HTTPException, _answer_routing_error)
    app.add_exception_handler(RequestValidationError, _answer_invalid_parameter)

    own_routers = [chat.router, responses.router, tokenize.router, images.router, videos.router, speech.router]
    taken = app.routes + [route for router in [*own_routers, meta.router] for route in router.routes]
    # Routes are tried in order. Those of the request kinds come first, as embeddings are the quickest requests.
    app.model_routers = [kinds.make_router(_kinds_to_serve(service), taken), *own_routers]

    queued_types = {}
    for router in app.model_routers:
        app.include_router(router)
        queued_types.update(router.queued_types)
    app.include_router(meta.router)
    app.add_middleware(RequestMiddleware, service=service, queued_types=queued_types)
    if service.settings.allowed_origins:  # it is outermost, since a browser's preflight request has no key
        origins = service.settings.allowed_origins
        app.add_middleware(CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"])
    return app


def _kinds_to_serve(service: Service) -> Sequence[RequestKind]:
    """The installed kinds of request and those of the served models, each once."""
    served = [omni.engine.kind for omni in service.models.values()]
    unique = {}
    for kind in [*installed_kinds().values(), *served]:
        unique[kind.name, type(kind)] = kind  # each engine has its own instance of an installed kind
    return list(unique.values())


async def _answer_routing_error(request: HttpRequest, error: Exception) -> Response:
    """Report an unknown path or method in the API's own form."""
    assert isinstance(error, HTTPException)
    error_type = _FRAMEWORK_ERRORS.get(error.status_code, InvalidRequestError)
    response = error_response(error_type(f"{request.method} {request.scope['path']:.100}: {error.detail}"))
    response.headers.update(error.headers or {})
    return response


async def _answer_invalid_parameter(request: HttpRequest, error: Exception) -> Response:
    """Report a bad parameter of the query or the path in the API's own form."""
    assert isinstance(error, RequestValidationError)
    problem = error.errors()[0]
    return error_response(field_error(problem["loc"][-1], problem["msg"]))
