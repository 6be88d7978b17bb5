"""Bounds what a connection can take before a route sees it, and drops clients that stall.

uvicorn limits neither a request's headers nor the time that they take, and waits for ever for a client to read. The
time limits here are checked once a second, so sending a reply costs nothing more.
"""

import heapq
import math
import resource
import time
from typing import Any

import psutil
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from omni_server.errors import HeadersTooLargeError, error_response
from omni_server.settings import ServerSettings

_MAX_HEAD_SIZE = 64 * 2**10  # bytes of a request's first line and headers, or of a chunked body's trailer
_MAX_HEADERS = 256
_MAX_PIPELINED = 64  # requests that wait on one connection
_SPARE_FILES = 64  # descriptors for videos, restarted workers and the connections that are being accepted
_DROPPED_SHARE = 16  # one in so many connections makes room at a time, as finding them takes a look at all


class ConnectionMonitor:
    """Drops the connections whose clients keep the server waiting: for too long, or while descriptors run short."""

    def __init__(self, settings: ServerSettings) -> None:
        self.connections: set[Connection] = set()
        self._time_limit = settings.request_time_limit
        self._stall_limit = min(settings.body_timeout, settings.request_time_limit)
        self.reserve_files()

    def reserve_files(self) -> None:
        """Set aside the descriptors that are in use for anything but connections, such as workers."""
        self._reserved_files = psutil.Process().num_fds() - len(self.connections) + _SPARE_FILES

    def add(self, connection: "Connection") -> None:
        """Note a new connection. If it takes one of the last descriptors, drop those that have been silent longest."""
        max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        room = max(max_files - self._reserved_files, max_files // 2)
        if max_files != resource.RLIM_INFINITY and len(self.connections) >= room:
            waiting = [each for each in self.connections if each.waits_for_client]
            for each in heapq.nsmallest(room // _DROPPED_SHARE + 1, waiting, key=lambda each: each.last_active):
                each.drop()
        self.connections.add(connection)

    def drop_stalled(self) -> None:
        """Drop the clients whose headers are late or who have stopped reading. Call this about once a second.

        A stalled body is left to its route, which answers with a 408.
        """
        now = time.monotonic()
        for connection in list(self.connections):
            connection.note_progress(now)
            has_late_head = now - connection.head_began > self._stall_limit
            # Until its time is up, a client may put off reading, as when it reads several streams in turn.
            is_unread = now - connection.unread_since > self._stall_limit
            if has_late_head or (is_unread and now - connection.request_began > self._time_limit):
                connection.drop()


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP/1.1 protocol, with limits on a request's head and the times that `ConnectionMonitor` needs."""

    def __init__(self, *arguments: Any, monitor: ConnectionMonitor, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._monitor = monitor
        now = time.monotonic()
        self.last_active = now  # when the client last sent something or was answered
        self.request_began = now
        self.head_began = now  # this and the next are infinite while the server waits for no such thing
        self.unread_since = math.inf
        self._unsent_size = 0  # bytes, at the last look
        self._head_size = 0  # bytes since the end of the last head, request or piece of a body
        self._ignores_input = False

    @property
    def waits_for_client(self) -> bool:
        """Whether the client owes a request or the rest of one, or has stopped reading."""
        return self._is_between_requests or self.cycle.more_body or self.unread_since < math.inf

    @property
    def _is_between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def drop(self) -> None:
        self._monitor.connections.discard(self)
        self.transport.abort()  # `close` would wait for the client to read what is left

    def note_progress(self, now: float) -> None:
        """Look whether the client has read anything since the last call."""
        size = self.transport.get_write_buffer_size()
        if size == 0:
            self.unread_since = math.inf
        elif size != self._unsent_size:
            self.unread_since = now
        self._unsent_size = size

    # What the event loop calls

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._monitor.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._monitor.connections.discard(self)
        super().connection_lost(error)

    def resume_writing(self) -> None:
        self._unsent_size = 0
        super().resume_writing()

    def data_received(self, data: bytes | memoryview) -> None:
        """Feed the parser in pieces and count them, since it would buffer an unfinished header of any size."""
        self.last_active = time.monotonic()
        if self._is_between_requests:
            self.head_began = min(self.head_began, self.last_active)
        while data and not self._ignores_input and not self.transport.is_closing():
            room = _MAX_HEAD_SIZE - self._head_size
            piece, data = data[:room], data[room:]
            self._head_size += len(piece)
            super().data_received(piece)
            if self._head_size >= _MAX_HEAD_SIZE:
                self._refuse_head()
            elif len(self.pipeline) > _MAX_PIPELINED:  # a client sends again what a closed connection left unanswered
                self.cycle.keep_alive = False
                self._ignores_input = True

    # What the parser and uvicorn call

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= _MAX_HEADERS:
            self._refuse_head()
            raise HeadersTooLargeError  # it stops the parser, and uvicorn then calls `send_400_response`
        super().on_header(name, value)

    def send_400_response(self, *arguments: Any) -> None:
        if not self._ignores_input:
            super().send_400_response(*arguments)

    def on_headers_complete(self) -> None:
        self._head_size = 0
        self.head_began = math.inf
        self.request_began = self.last_active
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_size = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_size = 0
        if self.cycle.response_complete:  # the end of a refused body, after which uvicorn has no timer for idleness
            self.head_began = self.last_active
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self.last_active = time.monotonic()
        super().on_response_complete()

    def _refuse_head(self) -> None:
        """Answer with a 431. The connection stays open for now, or a client that is still sending would miss it."""
        if self._ignores_input:
            return
        self._ignores_input = True
        if not self._is_between_requests:
            self.drop()
            return
        limits = f"{_MAX_HEAD_SIZE} bytes or {_MAX_HEADERS} headers"
        response = error_response(HeadersTooLargeError(f"the request's head is over this server's limit of {limits}"))
        headers = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
        self.transport.write(b"HTTP/1.1 431 Request Header Fields Too Large\r\n%s\r\n%s" % (headers, response.body))
        self.transport.write_eof()
