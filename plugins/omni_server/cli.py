"""`omni serve`."""

import asyncio
import gc
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import FrameType
from typing import Annotated, Any

import psutil
import typer
import uvicorn

from omni_core import AsyncOmni, SetupError, VideoRequest
from omni_core.sdk import resolve_settings, with_flags
from omni_server.app import make_app
from omni_server.jobs.manager import Jobs
from omni_server.jobs.store import Store
from omni_server.service import Service
from omni_server.settings import SERVING_DEFAULTS, ServerSettings

_LAST_ANSWERS_SECONDS = 5  # after the drain, to tell the remaining clients
_EXIT_STATUS: dict[int, int] = {signal.SIGINT: 130, signal.SIGTERM: 0}


@with_flags()
def serve(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Hub names or folders.")],
    settings: dict[str, Any],
) -> None:
    given = resolve_settings(settings)
    own = given.section(ServerSettings)
    defaults = {name: value for name, value in SERVING_DEFAULTS.items() if name not in given.model_fields_set}
    if given.distributed_executor_backend == "inline" and "distributed_executor_backend" not in defaults:
        defaults.pop("step_timeout", None)  # a thread cannot be stopped
    names = own.served_model_name.split(",") if own.served_model_name else models
    if len(set(names)) != len(models) or len(names) != len(models):
        raise SetupError(f"the {len(models)} models need a name each, all different; see --served-model-name")
    if given.distributed_executor_backend == "ray":  # a private cluster has files to remove
        _on_signals(_exit_with_cleanup)
    else:
        _on_signals(_exit_at_once)

    with ExitStack() as stack:
        listener = stack.enter_context(_bind(own))
        opened = {
            name: stack.enter_context(AsyncOmni(path, **defaults, **settings))
            for name, path in zip(names, models, strict=True)
        }
        service, jobs = Service(opened, own), None
        if service.serving(VideoRequest):
            usual = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "omni-core")
            jobs = Jobs(service, stack.enter_context(closing(Store(own.data_dir or usual))))
        gc.freeze()  # a full collection of the libraries' objects would stall every request
        gc.set_threshold(700)  # Python's default: the start-up's higher one makes each collection a long pause
        sys.setswitchinterval(0.001)  # the event loop waits this long, at each socket call, for a thread that prepares
        server = _Server(service, jobs)
        server.run([listener])  # it handles the signals for as long as it runs
        _on_signals(_exit_at_once)
    raise typer.Exit(server.exit_status)


def _bind(settings: ServerSettings) -> socket.socket:
    """Before the models load, so that a port in use is found at once."""
    try:
        addresses = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = addresses[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise SetupError(f"cannot listen on {settings.host}:{settings.port}: {error.strerror}") from None
    return listener


def _exit_at_once(number: int, frame: FrameType | None) -> None:
    """End the workers and this process, for a signal that comes while there is no work to save.

    An exception would be raised at some point inside a library's import or cleanup, which may print it, take it for
    a failure to load, or swallow it.
    """
    for worker in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            worker.kill()
    os._exit(_EXIT_STATUS[number])


def _exit_with_cleanup(number: int, frame: FrameType | None) -> None:
    _on_signals(_exit_at_once)
    sys.exit(_EXIT_STATUS[number])


def _on_signals(handler: Callable[[int, FrameType | None], None]) -> None:
    for number in _EXIT_STATUS:
        signal.signal(number, handler)


class _Server(uvicorn.Server):
    def __init__(self, service: Service, jobs: Jobs | None) -> None:
        self._service = service
        self._jobs = jobs
        self._is_hurried = False
        self.exit_status = 0
        config = uvicorn.Config(
            make_app(service, jobs),
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_keep_alive=30,
            proxy_headers=False,  # no route reads the client's address
        )
        super().__init__(config)

    async def startup(self, sockets: Any = None) -> None:
        if self._jobs:
            await self._jobs.start()
        await super().startup(sockets)
        host, port = sockets[0].getsockname()[:2]
        if ":" in host:
            host = f"[{host}]"
        print(f"serving {', '.join(self._service.models)} at http://{host}:{port}", flush=True)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal begins the drain. A further Ctrl-C cuts it short, and one more ends the process."""
        if not self.should_exit:
            self.should_exit = True
            self.exit_status = _EXIT_STATUS[sig]
        elif sig == signal.SIGINT:
            if self._is_hurried:
                _exit_at_once(sig, frame)
            self._is_hurried = True

    async def shutdown(self, sockets: Any = None) -> None:
        self._service.is_stopping = True
        clock = asyncio.create_task(self._limit_the_drain())
        drains = [super().shutdown(sockets)]
        if self._jobs:
            drains.append(self._jobs.stop())
        await asyncio.gather(*drains)
        clock.cancel()

    async def _limit_the_drain(self) -> None:
        """When time is up, cancel the work that is left, tell its clients, and drop those that do not listen."""
        deadline = time.monotonic() + self._service.settings.shutdown_timeout
        while time.monotonic() < deadline and not self._is_hurried:
            await asyncio.sleep(0.05)
        self._service.out_of_time.set()
        await asyncio.sleep(_LAST_ANSWERS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        for task in self.server_state.tasks:
            task.cancel()
