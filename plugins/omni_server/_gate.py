"""What every request goes through: its id, the key, the body's limit, a last answer to any error, and the metrics."""

import hmac
import logging
import time
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omni_core import ChatRequest, EmbedRequest, ImageRequest, OmniError, VideoRequest
from omni_server._errors import DisconnectedError, TooLargeError, UnauthorizedError, error_response
from omni_server._service import Service

_OPEN_PATHS = {"/health", "/metrics", "/docs", "/openapi.json"}
# Under a flood, a refusal must cost as little as it can, so it comes before the routing and the body.
_QUEUES: dict[str, tuple[type, ...]] = {
    "/v1/chat/completions": (ChatRequest, ImageRequest),
    "/v1/completions": (ChatRequest,),
    "/v1/embeddings": (EmbedRequest,),
    "/v1/images/generations": (ImageRequest,),
    "/v1/images/edits": (ImageRequest,),
    "/v1/videos/sync": (VideoRequest,),
}


class Gate:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id, started, status, received = uuid.uuid4().hex, time.monotonic(), 0, 0
        scope["state"] = {"id": request_id, "started": started}

        async def counted_receive() -> Message:
            nonlocal received
            message = await receive()
            self._check_size(received := received + len(message.get("body", b"")))
            return message

        async def marked_send(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, MutableHeaders(scope=message)["x-request-id"] = message["status"], request_id
            await send(message)

        async def fail(error: Exception) -> None:
            if not isinstance(error, OmniError):
                logging.getLogger("omni_server").exception("request %s failed", request_id)
            if not status:
                await error_response(error)(scope, receive, marked_send)

        try:
            headers = Headers(scope=scope)
            self._check_key(scope["path"], headers.get("authorization", ""))
            self._check_size(int(headers.get("content-length", 0)))
            if scope["method"] == "POST" and scope["path"] in _QUEUES:
                self._service.check_any_room(*_QUEUES[scope["path"]])
            await self._app(scope, counted_receive, marked_send)
        except ClientDisconnect:
            await fail(DisconnectedError("the client left"))
        except Exception as error:
            await fail(error)
        finally:
            route = scope["path"] if scope["path"] in _QUEUES else getattr(scope.get("route"), "path", "other")
            self._service.metrics.requests.labels(route, status).inc()
            self._service.metrics.seconds.labels(route).observe(time.monotonic() - started)

    def _check_key(self, path: str, header: str) -> None:
        if (key := self._service.settings.api_key) and path not in _OPEN_PATHS:
            scheme, _, given = header.encode("latin-1").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(given, key.get_secret_value().encode()):
                raise UnauthorizedError("this server needs its key, as the header Authorization: Bearer KEY")

    def _check_size(self, size: int) -> None:
        if size > (limit := self._service.settings.max_body_size):
            raise TooLargeError(f"the body is over this server's limit of {int(limit)} bytes (--max-body-size)")
