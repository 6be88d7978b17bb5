"""Listens for connections from before the models load, and stops gracefully on a signal."""

import asyncio
import logging
import math
import os
import signal
import socket
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from types import FrameType

import uvicorn

from omni_core import SetupError
from omni_server.app import make_app
from omni_server.service import Loaded, Service
from omni_server.transport.connections import Connection, ConnectionMonitor
from omni_server.transport.shutdown import EXIT_STATUS, SignalHandler, exit_at_once, handle_signals_with

_LAST_ANSWERS_SECONDS = 5  # after the drain, to tell the remaining clients
_POLL_SECONDS = 0.05
_SIGNAL_SECONDS = 0.1  # a signal that reaches another thread does not wake the main one, which must handle it
_TICKS_PER_SECOND = 10  # of uvicorn's main loop
_log = logging.getLogger("omni_server")


def bind(host: str, port: int) -> socket.socket:
    """Open the port. A client that connects waits until the server runs."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, socket_type, protocol, _, address = addresses[0]
        listener = socket.socket(family, socket_type, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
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
        self._loaded: SimpleQueue[Loaded] = SimpleQueue()
        self._is_loading = bool(service.loading)  # as the main thread knows it, which is sooner than the service
        self._num_handed_over = 0
        self._url = ""
        self._stop_signal: int = signal.SIGTERM
        self._drain_at = math.inf
        self._is_hurried = False

    @contextmanager
    def running(self, listener: socket.socket, abandon: SignalHandler) -> Iterator[None]:
        """Serve on another thread while the main one loads the models, and afterwards until a signal has ended it.

        Loading cannot be interrupted. So for a signal during it, `abandon` ends the process, after any drain.
        """

        def on_signal(number: int, frame: FrameType | None) -> None:
            if self._is_loading and (serving.done() or not self._num_handed_over):
                abandon(number, frame)
            self.handle_exit(number, frame)

        def on_stopped(done: Future[None]) -> None:
            if self._is_loading and self._service.shutdown.is_announced:
                os.kill(os.getpid(), self._stop_signal)

        with ThreadPoolExecutor(1, "omni-http") as thread:
            serving = thread.submit(self.run, [listener])
            serving.add_done_callback(on_stopped)
            handle_signals_with(on_signal)
            try:
                yield
                self._is_loading = False
                while not wait([serving], _SIGNAL_SECONDS).done:
                    pass
                serving.result()
            finally:
                self.should_exit = True
        handle_signals_with(exit_at_once)

    def hand_over(self, loaded: Loaded) -> None:
        """Begin to serve these models. Any thread may call this."""
        self._num_handed_over += 1
        self._loaded.put(loaded)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        if self._service.jobs:  # it came with its models
            await self._service.jobs.start()
        await super().startup(sockets)
        host, port = sockets[0].getsockname()[:2]
        self._url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        _log.info("listening at %s", self._url)

    async def on_tick(self, counter: int) -> bool:
        service = self._service
        while not self._loaded.empty():
            loaded = self._loaded.get()
            if loaded.jobs:
                await loaded.jobs.start()
            service.add(loaded)
            self._monitor.reserve_files()
            if not service.loading:
                print(f"serving {', '.join(service.models)} at {self._url}", flush=True)
        if counter % _TICKS_PER_SECOND == 0:
            self._monitor.drop_stalled()
        return await super().on_tick(counter) or time.monotonic() >= self._drain_at

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal begins the stop. A further Ctrl-C cuts it short, and one more ends the process."""
        shutdown = self._service.shutdown
        if not shutdown.is_announced:
            shutdown.is_announced = True
            self._stop_signal = sig
            self.exit_status = EXIT_STATUS[sig]
            delay = self._service.settings.shutdown_delay if sig == signal.SIGTERM else 0
            self._drain_at = time.monotonic() + delay
        elif sig == signal.SIGINT:
            if self._is_hurried:
                exit_at_once(sig, frame)
            self._is_hurried = self.should_exit = True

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
