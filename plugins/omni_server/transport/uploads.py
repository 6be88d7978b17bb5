"""Receives the bodies of requests, within limits on their size, their speed and the memory that all of them take."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from omni_core import QueueFullError
from omni_server.errors import ShuttingDownError, SlowBodyError, TooLargeError
from omni_server.settings import ServerSettings
from omni_server.transport.shutdown import Shutdown

_SMALL_BODY = 256 * 2**10  # bytes; such a body is never refused for the sake of others
_MIN_RATE = 8 * 2**10  # bytes a second
_POLL_SECONDS = 1  # how often a stalled upload looks whether the server is stopping


@dataclass
class UploadBudget:
    """What the large bodies of one server share."""

    bytes_held: int = 0  # by the requests that have no answer yet
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # taken before each further chunk is read


class Upload:
    """The body of one request. A large one counts against `max_total_body_size` until `release` is called."""

    def __init__(self, stated_size: int, settings: ServerSettings, budget: UploadBudget, shutdown: Shutdown) -> None:
        self._stated_size = stated_size
        self._settings = settings
        self._budget = budget
        self._shutdown = shutdown
        self._bytes_read = 0
        self._bytes_held = 0  # of the budget
        self._is_over = False  # it has ended, or the client has gone or stalled

    def check_stated_size(self) -> None:
        """Refuse a body by its Content-Length. Nothing is set aside, or a client could hold room by sending nothing."""
        self._check_size(self._stated_size)

    async def read(self, receive: Receive) -> bytearray:
        """Receive the whole body, or raise as soon as it is too large or too slow."""
        body = bytearray()
        started = time.monotonic()
        stall_deadline = started + self._settings.body_timeout
        last_deadline = started + self._settings.request_time_limit
        while True:
            message = await self._next_message(receive, min(stall_deadline, last_deadline))
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            chunk = message.get("body", b"")
            self._grow_to(self._bytes_read + len(chunk))
            body += chunk
            if self._is_over:
                return body
            if self._bytes_read > _SMALL_BODY:
                await self._take_turn()
            # Each byte buys a little time, so a trickle runs out of it as a stall does.
            stall_deadline += len(chunk) / _MIN_RATE
            stall_deadline = min(stall_deadline, time.monotonic() + self._settings.body_timeout)

    async def discard_rest(self, receive: Receive) -> None:
        """Read what is left of a large body that was refused, for a limited time.

        Left to uvicorn, it would be read with no flow control, and a few dozen of those hold up the event loop.
        """
        if max(self._stated_size, self._bytes_read) <= _SMALL_BODY:
            return
        deadline = time.monotonic() + self._settings.body_timeout
        with suppress(SlowBodyError, ShuttingDownError):
            while not self._is_over:
                await self._next_message(receive, deadline)
                await self._take_turn()

    def release(self) -> None:
        """Give back this body's share of the budget. This may be called more than once."""
        self._budget.bytes_held -= self._bytes_held
        self._bytes_held = 0

    async def _take_turn(self) -> None:
        """Let one large body read on in each round of the event loop, so that many do not make the rounds long."""
        async with self._budget.turn:
            await asyncio.sleep(0)

    async def _next_message(self, receive: Receive, deadline: float) -> Message:
        self._is_over = True  # unless a message comes that says otherwise
        while not self._shutdown.out_of_time.is_set():
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                raise SlowBodyError(f"the body came too slowly, and was given up after {self._bytes_read} bytes")
            try:
                async with asyncio.timeout(min(seconds_left, _POLL_SECONDS)):
                    message = await receive()
            except TimeoutError:
                if self._shutdown.has_begun:  # a stalled client must not hold up the stop
                    break
            else:
                self._is_over = not message.get("more_body")
                return message
        raise ShuttingDownError("the server is shutting down")

    def _grow_to(self, size: int) -> None:
        self._check_size(size)
        self._bytes_read = size
        if size > _SMALL_BODY:
            self._budget.bytes_held += size - self._bytes_held
            self._bytes_held = size

    def _check_size(self, size: int) -> None:
        limit = int(self._settings.max_body_size)
        if size > limit:
            raise TooLargeError(f"the body is over this server's limit of {limit} bytes (--max-body-size)")
        held_by_others = self._budget.bytes_held - self._bytes_held
        if size > _SMALL_BODY and held_by_others and held_by_others + size > self._settings.max_total_body_size:
            raise QueueFullError("the server holds too many large requests (--max-total-body-size); try again later")
