"""`omni serve`."""

import asyncio
import gc
import os
import signal
import socket
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Any

import typer
import uvicorn

from omni_core import AsyncOmni, SetupError, VideoRequest
from omni_core.cli_support import with_flags
from omni_core.registry import Registry
from omni_core.settings import load_settings
from omni_server._app import make_app
from omni_server._jobs import Jobs
from omni_server._service import Service
from omni_server._settings import SERVING_DEFAULTS, ServerSettings
from omni_server._store import Store

_LAST_ANSWERS_SECONDS = 5  # after the drain, to tell the remaining clients


@with_flags()
def serve(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Hub names or folders.")],
    settings: dict[str, Any],
) -> None:
    given = load_settings(Registry().sections(), settings)
    own = given.section(ServerSettings)
    defaults = {name: value for name, value in SERVING_DEFAULTS.items() if name not in given.model_fields_set}
    if given.distributed_executor_backend == "inline" and "distributed_executor_backend" not in defaults:
        defaults.pop("step_timeout", None)  # a thread cannot be stopped
    names = own.served_model_name.split(",") if own.served_model_name else models
    if len(set(names)) != len(models) or len(names) != len(models):
        raise SetupError(f"the {len(models)} models need a name each, all different; see --served-model-name")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # while loading, and when uvicorn passes it on at its end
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
        _Server(service, jobs).run([listener])


def _bind(settings: ServerSettings) -> socket.socket:
    """Before the models load, so that a port in use is found at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[
            0
        ]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise SetupError(f"cannot listen on {settings.host}:{settings.port}: {error.strerror}") from None
    return listener


class _Server(uvicorn.Server):
    def __init__(self, service: Service, jobs: Jobs | None) -> None:
        self._service, self._jobs = service, jobs
        grace = int(service.settings.shutdown_timeout) + _LAST_ANSWERS_SECONDS
        options: Any = {"lifespan": "off", "ws": "none", "log_level": "warning", "timeout_keep_alive": 30}
        options["proxy_headers"] = False  # no route reads the client's address
        super().__init__(uvicorn.Config(make_app(service, jobs), timeout_graceful_shutdown=grace, **options))

    async def startup(self, sockets: Any = None) -> None:
        if self._jobs:
            await self._jobs.start()
        await super().startup(sockets)
        host, port = sockets[0].getsockname()[:2]
        print(
            f"serving {', '.join(self._service.models)} at http://{f'[{host}]' if ':' in host else host}:{port}",
            flush=True,
        )

    async def shutdown(self, sockets: Any = None) -> None:
        asyncio.get_running_loop().call_later(self._service.settings.shutdown_timeout, self._service.out_of_time.set)
        await super().shutdown(sockets)
        if self._jobs:
            await self._jobs.stop()
