"""Listens for connections, and stops gracefully on a signal."""

import asyncio
import logging
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType

import uvicorn

from omni_core import SetupError
from omni_server.app import make_app
from omni_server.service import Service
from omni_server.transport.connections import Connection, ConnectionMonitor
from omni_server.transport.shutdown import EXIT_STATUS, exit_at_once, handle_signals_with

_LAST_ANSWERS_SECONDS = 5  # after the drain, to tell the remaining clients
_POLL_SECONDS = 0.05
_TICKS_PER_SECOND = 10  # of uvicorn's main loop
_log = logging.getLogger("omni_server")


def bind(host: str, port: int) -> socket.socket:
    """Claim the address without listening yet, so that a port in use is found before the models load."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, socket_type, protocol, _, address = addresses[0]
        listener = socket.socket(family, socket_type, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise SetupError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return listener


class HttpServer(uvicorn.Server):
    """Serves the application. On a signal it drains: the requests and video jobs under way get time to finish."""

    def __init__(self, service: Service) -> None:
        self._monitor = ConnectionMonitor(service.settings)
        config = uvicorn.Config(
            make_app(service),
            http=partial(Connection, monitor=self._monitor),  # type: ignore[arg-type]
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_keep_alive=30,
            proxy_headers=False,  # no route reads the client's address
        )
        super().__init__(config)
        self.exit_status = 0
        self._service = service
        self._is_hurried = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        if self._service.jobs:
            await self._service.jobs.start()
        await super().startup(sockets)
        host, port = sockets[0].getsockname()[:2]
        if ":" in host:  # IPv6
            host = f"[{host}]"
        print(f"serving {', '.join(self._service.models)} at http://{host}:{port}", flush=True)

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SECOND == 0:
            self._monitor.drop_stalled()
        return await super().on_tick(counter)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        handle_signals_with(self.handle_exit)
        yield
        handle_signals_with(exit_at_once)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal begins the drain. A further Ctrl-C cuts it short, and one more ends the process."""
        if not self.should_exit:
            self.should_exit = True
            self.exit_status = EXIT_STATUS[sig]
        elif sig == signal.SIGINT:
            if self._is_hurried:
                exit_at_once(sig, frame)
            self._is_hurried = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        service = self._service
        service.shutdown.has_begun = True
        seconds = service.settings.shutdown_timeout
        _log.info("stopping; the requests and video jobs under way have %g s to finish", seconds)
        timer = asyncio.create_task(self._limit_the_drain())
        drains = [super().shutdown(sockets)]
        if service.jobs:
            drains.append(service.jobs.stop(service.shutdown.out_of_time))
        await asyncio.gather(*drains)
        timer.cancel()
        _log.info("stopped")

    async def _limit_the_drain(self) -> None:
        """When time is up, cancel the work that is left, tell its clients, and drop those that do not listen."""
        deadline = time.monotonic() + self._service.settings.shutdown_timeout
        while time.monotonic() < deadline and not self._is_hurried:
            await asyncio.sleep(_POLL_SECONDS)
        _log.warning("cancelling the work that is left")
        self._service.shutdown.out_of_time.set()

        await asyncio.sleep(_LAST_ANSWERS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        for task in self.server_state.tasks:
            task.cancel()
