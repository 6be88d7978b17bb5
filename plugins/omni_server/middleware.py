"""What every request goes through: its id, the key, the body's limits, a last answer to any error, and the metrics."""

import asyncio
import hmac
import logging
import time
import traceback
import uuid
from contextlib import ExitStack
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omni_core import ChatRequest, EmbedRequest, ImageRequest, OmniError, VideoRequest
from omni_server.errors import DisconnectedError, UnauthorizedError, answer_to, error_response
from omni_server.protocol.uploads import Upload
from omni_server.service import Service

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
_CLIENT_LEFT = answer_to(DisconnectedError()).status


class _Exchange:
    """Watches the messages of one request, to learn how it ended."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, upload: Upload) -> None:
        self._receive = receive
        self._send = send
        self._upload = upload
        self._is_complete = False
        self._client_left = False
        self.sent_status = 0
        self.state: dict[str, Any] = {
            "id": uuid.uuid4().hex,
            "started": time.monotonic(),
            "upload": upload,
            "cleanup": ExitStack(),  # for what a route must undo once its response has been sent
        }
        scope["state"] = self.state

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect" and not self._is_complete:
            self._client_left = True
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._upload.release()  # or a client could hold the room by reading slowly
            self.sent_status = message["status"]
            MutableHeaders(scope=message)["x-request-id"] = self.state["id"]
        elif not message.get("more_body"):
            self._is_complete = True
        await self._send(message)

    async def refuse(self, response: Response) -> None:
        """Send a response at once, but end the exchange only after the body, which may still be on its way."""
        await self.send(
            {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
        )
        await self.send({"type": "http.response.body", "body": response.body, "more_body": True})
        await self._upload.discard_rest(self._receive)
        await self.send({"type": "http.response.body"})

    @property
    def status(self) -> int:
        """The status for the metrics. A stream has sent its 200 before its client leaves or its work fails."""
        if "late_status" in self.state:
            return self.state["late_status"]
        if self._client_left:
            return _CLIENT_LEFT
        return self.sent_status


class Gate:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        upload = Upload(self._service, int(headers.get("content-length", 0)))
        exchange = _Exchange(scope, receive, send, upload)
        try:
            self._check_key(scope["path"], headers.get("authorization", ""))
            upload.check_stated_size()
            if scope["method"] == "POST" and scope["path"] in _QUEUES:
                self._service.check_any_room(*_QUEUES[scope["path"]])
            await self._app(scope, exchange.receive, exchange.send)
        except ClientDisconnect:
            await _answer_error(DisconnectedError("the client left"), exchange)
        except Exception as error:
            await _answer_error(error, exchange)
        except asyncio.CancelledError:
            if not self._service.out_of_time.is_set():  # else uvicorn is ending what is left, and would log each
                raise
        finally:
            upload.release()
            exchange.state["cleanup"].close()
            self._count(scope, exchange)

    def _check_key(self, path: str, header: str) -> None:
        key = self._service.settings.api_key
        if key and path not in _OPEN_PATHS:
            scheme, _, given = header.encode("latin-1").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(given, key.get_secret_value().encode()):
                raise UnauthorizedError("this server needs its key, as the header Authorization: Bearer KEY")

    def _count(self, scope: Scope, exchange: _Exchange) -> None:
        route = scope["path"]
        if route not in _QUEUES:
            route = getattr(scope.get("route"), "path", "other")
        self._service.metrics.requests.labels(route, exchange.status).inc()
        self._service.metrics.seconds.labels(route).observe(time.monotonic() - exchange.state["started"])


async def _answer_error(error: Exception, exchange: _Exchange) -> None:
    if not isinstance(error, OmniError):
        logging.getLogger("omni_server").exception("request %s failed", exchange.state["id"])
    _forget_frames(error)
    if exchange.sent_status:
        exchange.state["late_status"] = answer_to(error).status
    else:
        await exchange.refuse(error_response(error))


def _forget_frames(error: BaseException) -> None:
    """An error's frames hold the parsed body, in cycles that only a full garbage collection would free."""
    cause: BaseException | None = error
    while cause:
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__context__
