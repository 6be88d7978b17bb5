"""Receives the bodies of requests, within limits on their size, their speed and the memory that all of them take."""

import asyncio
import time
from contextlib import suppress

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from omni_core import QueueFullError
from omni_server.errors import ShuttingDownError, SlowBodyError, TooLargeError
from omni_server.service import Service

_SMALL_BODY = 256 * 2**10  # bytes; such a body is never refused for the sake of others
_SLOWEST_RATE = 8 * 2**10  # bytes a second
_TICK_SECONDS = 1


class Upload:
    """The body of one request. A large one counts against `max_total_body_size` until `release` is called."""

    def __init__(self, service: Service, stated_size: int) -> None:
        self._service = service
        self._settings = service.settings
        self._stated_size = stated_size
        self._held = 0
        self._size = 0  # so far
        self._is_over = False  # it has ended, or the client has gone or stalled

    def check_stated_size(self) -> None:
        """Refuse before anything is read. Nothing is set aside yet, or a client could hold room by sending nothing."""
        self._check_size(self._stated_size)

    async def read(self, receive: Receive) -> bytearray:
        body = bytearray()
        started = time.monotonic()
        deadline = started + self._settings.body_timeout
        while True:
            message = await self._next_message(receive, min(deadline, started + self._settings.request_time_limit))
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk = message.get("body", b"")
            self._hold(self._size + len(chunk))
            body += chunk
            if self._is_over:
                return body
            if self._size > _SMALL_BODY:
                await self._take_turn()
            # Each byte buys a little time, so a trickle runs out of it as a stall does.
            deadline = min(deadline + len(chunk) / _SLOWEST_RATE, time.monotonic() + self._settings.body_timeout)

    async def discard_rest(self, receive: Receive) -> None:
        """Read what is left of a large body that was refused, for a limited time.

        Left to uvicorn, it would be read with no flow control, and a few dozen of those hold up the event loop.
        """
        if max(self._stated_size, self._size) <= _SMALL_BODY:
            return
        deadline = time.monotonic() + self._settings.body_timeout
        with suppress(SlowBodyError, ShuttingDownError):
            while not self._is_over:
                await self._next_message(receive, deadline)
                await self._take_turn()

    def release(self) -> None:
        self._service.body_bytes -= self._held
        self._held = 0

    async def _take_turn(self) -> None:
        """Let one large body read on in each round of the event loop, so that many do not make the rounds long."""
        async with self._service.upload_turn:
            await asyncio.sleep(0)

    async def _next_message(self, receive: Receive, deadline: float) -> Message:
        self._is_over = True  # unless a message comes that says otherwise
        while not self._service.out_of_time.is_set():
            left = deadline - time.monotonic()
            if left <= 0:
                raise SlowBodyError(f"the body came too slowly, and was given up after {self._size} bytes")
            try:
                async with asyncio.timeout(min(left, _TICK_SECONDS)):
                    message = await receive()
                self._is_over = not message.get("more_body")
                return message
            except TimeoutError:
                if self._service.is_stopping:  # a stalled client must not hold up the stop
                    break
        raise ShuttingDownError("the server is shutting down")

    def _hold(self, size: int) -> None:
        self._check_size(size)
        self._size = size
        if size > _SMALL_BODY:
            self._service.body_bytes += size - self._held
            self._held = size

    def _check_size(self, size: int) -> None:
        limit = int(self._settings.max_body_size)
        if size > limit:
            raise TooLargeError(f"the body is over this server's limit of {limit} bytes (--max-body-size)")
        others = self._service.body_bytes - self._held
        if size > _SMALL_BODY and others and others + size > self._settings.max_total_body_size:
            raise QueueFullError("the server holds too many large requests (--max-total-body-size); try again later")
