"""Gives each request an id, checks its key, refuses it early if it can, answers any error, and logs it."""

import asyncio
import logging
import time
import traceback
from collections.abc import Mapping, Sequence

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omni_core import OmniError, Request
from omni_server.context import SCOPE_KEY, RequestContext
from omni_server.errors import DisconnectedError, error_info, error_response
from omni_server.monitoring.request_log import RequestRecord, current_record, id_for, log_request
from omni_server.protocol.replies.headers import warnings_header
from omni_server.service import Service
from omni_server.transport.uploads import Upload

_PATHS_WITHOUT_KEY = {"/health", "/ready", "/metrics", "/docs", "/openapi.json"}
_CLIENT_LEFT_STATUS = error_info(DisconnectedError()).status
_log = logging.getLogger("omni_server")


class RequestMiddleware:
    """Wraps the routes. Under a flood a refusal must cost little, so it comes before the routing and the body.

    `queued_types` has the paths that queue work in an engine, each with the types of request that it may queue.
    """

    def __init__(self, app: ASGIApp, service: Service, queued_types: Mapping[str, Sequence[type[Request]]]) -> None:
        self._app = app
        self._service = service
        self._queued_types = queued_types

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        service = self._service
        headers = Headers(scope=scope)
        stated_size = int(headers.get("content-length", 0))
        upload = Upload(stated_size, service.settings, service.upload_budget, service.shutdown)
        context = RequestContext(service, upload)
        scope[SCOPE_KEY] = context
        record = RequestRecord(id_for(headers.get("x-request-id", ""), context.id))
        current_record.set(record)
        exchange = _Exchange(context, record, receive, send)
        try:
            if scope["path"] not in _PATHS_WITHOUT_KEY:
                context.client = service.api_keys.client_of(headers.get("authorization", ""))
            upload.check_stated_size()
            if scope["method"] == "POST" and scope["path"] in self._queued_types:
                service.check_any_room(self._queued_types[scope["path"]])
            await self._app(scope, exchange.receive, exchange.send)
        except ClientDisconnect:
            await exchange.fail(DisconnectedError("the client left"))
        except Exception as error:
            await exchange.fail(error)
        except asyncio.CancelledError:
            if not service.shutdown.out_of_time.is_set():  # else uvicorn is ending what is left, and would log each
                raise
        finally:
            upload.release()
            context.cleanup.close()
            seconds = time.monotonic() - context.started
            route = self._route_label(scope)
            service.metrics.count_request(route, record.model, exchange.status, seconds)
            log_request(record, scope["method"], route, exchange.status, seconds)

    def _route_label(self, scope: Scope) -> str:
        """The route's path as it was declared, so that a client cannot make up labels."""
        if scope["path"] in self._queued_types:  # an early refusal never reaches the router
            return scope["path"]
        return getattr(scope.get("route"), "path", "other")


class _Exchange:
    """Passes on the ASGI messages of one request, and learns from them how the request ended."""

    def __init__(self, context: RequestContext, record: RequestRecord, receive: Receive, send: Send) -> None:
        self._context = context
        self._record = record
        self._receive = receive
        self._send = send
        self._sent_status = 0  # until the response begins
        self._is_complete = False
        self._client_left = False

    @property
    def status(self) -> int:
        """The status for the metrics. A stream has sent its 200 before its client leaves or its work fails."""
        if self._context.late_status:
            return self._context.late_status
        if self._client_left:
            return _CLIENT_LEFT_STATUS
        return self._sent_status

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect" and not self._is_complete:
            self._client_left = True
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._context.upload.release()  # or a client could hold its share of the budget by reading slowly
            self._sent_status = message["status"]
            headers = {"x-request-id": self._record.id, **warnings_header(self._context.warnings)}
            if self._context.service.shutdown.is_announced:  # so no request is sent on a connection as it is closed
                headers["connection"] = "close"
            MutableHeaders(scope=message).update(headers)
        elif not message.get("more_body"):
            self._is_complete = True
        await self._send(message)

    async def fail(self, error: Exception) -> None:
        """Answer with the error. If the response has begun, it is left unfinished, which closes the connection."""
        if not isinstance(error, OmniError):
            _log.exception("request %s failed", self._record.id)
        self._record.error_code = error_info(error).code
        _clear_frames(error)
        if self._sent_status:
            self._context.late_status = error_info(error).status
        else:
            await self._refuse(error_response(error, self._context.service.without_paths))

    async def _refuse(self, response: Response) -> None:
        """Send a response at once, but end the exchange only after the body, which may still be on its way."""
        head = {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
        await self.send(head)
        await self.send({"type": "http.response.body", "body": response.body, "more_body": True})
        await self._context.upload.discard_rest(self._receive)
        await self.send({"type": "http.response.body"})


def _clear_frames(error: BaseException) -> None:
    """Free an error's frames. They hold the parsed body, in cycles that only a full garbage collection would free."""
    cause: BaseException | None = error
    while cause:
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__context__
