"""A router for the routes that run a model."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from fastapi import APIRouter, Request as HttpRequest
from fastapi.responses import Response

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
        self, path: str, body: Body, *, queues: Sequence[type[Request]] = (), **options: Any
    ) -> Callable[[Endpoint], Endpoint]:
        """Return a decorator that adds a POST route, whose endpoint reads its own body.

        `queues` are the types of request that the endpoint gives to an engine. While no model of those types has room,
        a client is refused before its body is read. The other options are those of `APIRouter.post`.
        """
        self.bodies[path] = body
        if queues:
            self.queued_types[path] = queues
        return self.post(path, **options)
