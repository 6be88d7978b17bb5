"""The state of one HTTP request, and the way in which its route runs work and waits for it."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fastapi import Request as HttpRequest

from omni_core import ChatRequest, Progress, Result
from omni_server.api_keys import Client
from omni_server.errors import DisconnectedError, ShuttingDownError, TimeLimitError, attributing_to_fields
from omni_server.service import Service
from omni_server.transport.uploads import Upload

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
    client: Client | None = None  # once its key has been checked
    user_id: str = ""  # of the end user whom the body names
    warnings: list[str] = field(default_factory=list)  # for the response's header

    def warn(self, warnings: Iterable[str]) -> None:
        """Add warnings for the response, without repeating any."""
        self.warnings = list(dict.fromkeys([*self.warnings, *warnings]))

    async def generate(
        self,
        model: str,
        requests: Sequence[Mapping[str, object]],
        on_progress: Callable[[Progress], None] | None = None,
    ) -> list[Result]:
        """Run requests on a model and note their warnings. Their tokens count even if they fail or are cancelled."""
        service = self.service
        request_type = service.request_type_of(model)
        requests = [service.with_defaults(model, fields) for fields in requests]
        if issubclass(request_type, ChatRequest):
            requests = [self._with_cache_salt(fields) for fields in requests]
        try:
            with attributing_to_fields({*request_type.model_fields, *requests[0]}):
                results = await service.models[model].generate(requests, on_progress=on_progress)
        except BaseException as error:
            service.metrics.count_work(model, getattr(error, "results", None) or [])
            raise
        service.metrics.count_work(model, results)

        for result in results:
            for output in result.outputs:
                output.warnings = [service.without_paths(warning) for warning in output.warnings]
        self.warn(warning for result in results for warning in result.warnings)
        return results

    def _with_cache_salt(self, fields: Mapping[str, object]) -> dict[str, object]:
        assert self.client
        return {**fields, "cache_salt": self.client.cache_salt(self.user_id, fields.get("cache_salt"))}


def context_of(request: HttpRequest) -> RequestContext:
    return request.scope[SCOPE_KEY]


def client_of(request: HttpRequest) -> Client:
    """Return the client that sent a request. Call this only on a route that needs a key."""
    client = context_of(request).client
    assert client
    return client


def service_of(request: HttpRequest) -> Service:
    return context_of(request).service


async def wait_for(request: HttpRequest, work: Awaitable[T], watch_client: bool = True) -> T:
    """Return the result of the work. It is cancelled if the client leaves, time runs out, or the server must stop."""
    context = context_of(request)
    time_limit = context.service.settings.request_time_limit
    seconds_left = context.started + time_limit - time.monotonic()

    working = asyncio.ensure_future(work)
    stopping = asyncio.create_task(context.service.shutdown.out_of_time.wait())
    tasks: list[asyncio.Future[Any]] = [working, stopping]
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
