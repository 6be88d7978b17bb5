"""A router for the routes that run a model."""

from collections.abc import Awaitable, Callable, Sequence

from fastapi import APIRouter, Request as HttpRequest
from fastapi.responses import JSONResponse, Response

from omni_core import Request
from omni_server.protocol.openapi import Body

Endpoint = Callable[[HttpRequest], Awaitable[Response]]


class ModelRouter(APIRouter):
    """A FastAPI router that also notes, for each path, what the middleware and the OpenAPI page need to know."""

    def __init__(self) -> None:
        super().__init__()
        self.bodies: dict[str, Body] = {}
        self.queued_types: dict[str, Sequence[type[Request]]] = {}

    def model_route(
        self,
        path: str,
        body: Body,
        *,
        queues: Sequence[type[Request]] = (),
        name: str | None = None,
        description: str | None = None,
        response_class: type[Response] = JSONResponse,
    ) -> Callable[[Endpoint], Endpoint]:
        """Return a decorator that adds a POST route, whose endpoint reads its own body.

        `queues` are the types of request that the endpoint gives to an engine. While no model of those types has room,
        a client is refused before its body is read. The name and the description default to the endpoint's.
        """
        self.bodies[path] = body
        if queues:
            self.queued_types[path] = queues
        return self.post(path, name=name, description=description, response_class=response_class)
