"""The state of one HTTP request, and the way in which its route waits for work."""

import asyncio
import time
import uuid
from collections.abc import Coroutine
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fastapi import Request as HttpRequest

from omni_server.errors import DisconnectedError, ShuttingDownError, TimeLimitError
from omni_server.protocol.uploads import Upload
from omni_server.service import Service

T = TypeVar("T")
SCOPE_KEY = "omni_server.context"  # where the middleware puts the context, in the request's ASGI scope


@dataclass
class RequestContext:
    """What the middleware and a route both need to know about a request."""

    service: Service
    upload: Upload
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    started: float = field(default_factory=time.monotonic)
    cleanup: ExitStack = field(default_factory=ExitStack)  # for what a route must undo once its response has been sent
    late_status: int | None = None  # of an error that came after the response had begun


def context_of(request: HttpRequest) -> RequestContext:
    return request.scope[SCOPE_KEY]


def service_of(request: HttpRequest) -> Service:
    return context_of(request).service


async def wait_for(request: HttpRequest, work: Coroutine[Any, Any, T], watch_client: bool = True) -> T:
    """Return the result of the work. It is cancelled if the client leaves, time runs out, or the server must stop."""
    context = context_of(request)
    time_limit = context.service.settings.request_time_limit
    seconds_left = context.started + time_limit - time.monotonic()

    working = asyncio.create_task(work)
    stopping = asyncio.create_task(context.service.shutdown.out_of_time.wait())
    tasks: list[asyncio.Task[object]] = [working, stopping]
    if watch_client:
        tasks.append(asyncio.create_task(_wait_for_disconnect(request)))
    try:
        done, _ = await asyncio.wait(tasks, timeout=seconds_left, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()

    if working in done:
        return working.result()
    if stopping in done:
        raise ShuttingDownError("the server is shutting down")
    if done:
        raise DisconnectedError("the client left")
    raise TimeLimitError(f"the request took over {time_limit:g} s")


async def _wait_for_disconnect(request: HttpRequest) -> None:
    while True:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            return
